"""What the notebook measures: verdicts on changes of known size, and how often they are right.

Live trials compare kernels on the GPU in hand. Replays compare recorded processes, and need no GPU.
Both give a table with a row for each verdict, which `on_unchanged` and `on_changed` score.
"""

import dataclasses
import itertools
import math
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpunb.comparison import compare, stored
from gpunb.comparison.verdict import AMBIGUOUS, CONFIDENCE, FAST, MARGIN, SAME, SLOW, Estimate
from gpunb.device import Device
from gpunb.device.info import LOCKED_CLOCKS
from gpunb.errors import InputError, whole_number
from gpunb.experiments.comparison_quality.gpu import BUILDS, KERNELS, SOURCE, Benchmarks, Kernel
from gpunb.experiments.comparison_quality.histories import Histories, Scenario, detectors
from gpunb.experiments.comparison_quality.recordings import Recordings, load_recordings, record
from gpunb.experiments.comparison_quality.rules import (
    OURS,
    OwnRule,
    Samples,
    chosen_rules,
    named,
)
from gpunb.experiments.comparison_quality.wrong_kernels import (
    Example,
    Versions,
    check_each,
    examples,
)
from gpunb.timing import measure
from gpunb.timing.gpu import GpuTimer, Work
from gpunb.timing.sampling import WallSampler

__all__ = [
    "SOURCE",
    "Example",
    "Histories",
    "Kernel",
    "KernelPairs",
    "OwnRule",
    "Pair",
    "Replay",
    "Scenario",
    "Versions",
    "check_each",
    "detectors",
    "examples",
    "load_recordings",
    "on_changed",
    "on_unchanged",
    "record",
    "run_trials",
]

ALTERATIONS = {"dependent arithmetic": "arithmetic", "shared-memory traffic": "shared_traffic"}
_LARGE_DOSE = 4000
_BATCHES = 8
_BATCH_SECONDS = 0.015

PARTS = {"whole": (0, 2), "first half": (0, 1), "second half": (1, 2)}
_SEED = 0
Draw = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Pair:
    """Two functions to compare, and the right answer.

    Attributes:
        kernel: A name for the work, for the table.
        change: A name for what differs between the two.
        base: The function to compare against, which takes no arguments.
        new: The changed function.
        effect: The true new / base − 1. NaN if it is unknown, which leaves the pair unscored.
    """

    kernel: str
    change: str
    base: Work
    new: Work
    effect: float


class KernelPairs:
    """Makes a `Pair` for each of `kernels`, which are by name, and each way of changing it.

    Make it and use it within `card.use()`. `step_seconds` adds a row to its list `linearity`: the
    cost of one added step, and the fraction by which half the dose strays from a straight line.
    """

    def __init__(self, card: Device, kernels: Mapping[str, Kernel] = KERNELS) -> None:
        self._card = card
        self.kernels = dict(kernels)
        self._bench = Benchmarks(kernels=self.kernels.values())
        self._original = self._bench.load()
        self._builds = {}
        for build in BUILDS:
            # NVRTC 12.4 and 12.5 ignore the option that bypasses L1.
            if build != "placebo" and not self._bench.changes_the_code(build):
                warnings.warn(f"The {build} build is left out: it changes nothing.", stacklevel=2)
                continue
            try:
                self._builds[build] = self._bench.load(build)
            except RuntimeError as error:
                # A driver older than NVRTC runs its machine code, but cannot read its PTX.
                if "PTX" not in str(error):
                    raise
                warnings.warn(f"The {build} build is left out: {error}", stacklevel=2)
        self.linearity: list[dict[str, Any]] = []

    def kernels_are_right(self) -> bool:
        """Whether every build of every kernel agrees with NumPy."""
        functions = {kernel.function for kernel in self.kernels.values()}
        modules = self._builds.values()
        return all(self._bench.matches_reference(m, name) for m in modules for name in functions)

    def unchanged(self) -> Iterator[Pair]:
        """Pairs of the same machine code, loaded twice."""
        for name in self.kernels:
            yield Pair(name, "none", self.launch(name), self._launch(name, "placebo"), 0.0)

    def launch(self, name: str, change: str | None = None, steps: int = 0) -> Work:
        """A function that launches the kernel `name`, slowed by so many `steps` of a `change`.

        The changes are "dependent arithmetic" and "shared-memory traffic".
        """
        chains = {named("change", change, ALTERATIONS): steps} if change else {}
        return self._launch(name, **chains)

    def seconds(self, name: str, change: str | None = None, steps: int = 0) -> float:
        """The median time of `launch(name, change, steps)`."""
        return measure(self.launch(name, change, steps), device=self._card, max_time=0.05).median

    def step_seconds(self, name: str, change: str, plain: float) -> float:
        """What one step of `change` adds to the kernel `name`, which takes `plain` seconds."""
        single, double = (self.seconds(name, change, n * _LARGE_DOSE) for n in (1, 2))
        step = (double - plain) / (2 * _LARGE_DOSE)
        bend = (single - plain) / (step * _LARGE_DOSE) - 1
        self.linearity.append({"kernel": name, "change": change, "step": step, "bend": bend})
        return step

    def dosed(self, effects: Sequence[float]) -> Iterator[Pair]:
        """Pairs in which a dose of extra steps slows the new side by each fraction in `effects`.

        Both sides run one binary. Two large doses give the cost of a step, and so the true effect.
        """
        for name in self.kernels:
            plain = self.seconds(name)
            for change in ALTERATIONS:
                step = self.step_seconds(name, change, plain)
                for effect in effects:
                    steps = max(round(effect * plain / step), 1)
                    altered = self.launch(name, change, steps)
                    yield Pair(name, change, self.launch(name), altered, steps * step / plain)

    def rebuilt(self) -> Iterator[Pair]:
        """Pairs that differ in compiler options. The host's clock gives the true effect.

        Only kernels whose names end in "long" are used, since that clock cannot time short ones.
        """
        for name in (name for name in self.kernels if name.endswith("long")):
            for build in self._builds:
                base, new = self._launch(name), self._launch(name, build)
                truth = host_timed_change(base, new)
                is_known = truth.verdict(MARGIN, 0.01) != AMBIGUOUS
                effect = math.expm1(truth.centre) if is_known else math.nan
                yield Pair(name, build, base, new, effect)

    def _launch(self, name: str, build: str | None = None, /, **chains: int) -> Work:
        module = self._builds[build] if build else self._original
        return self._bench.launcher(module, self.kernels[name], **chains)


def host_timed_change(base: Work, new: Work) -> Estimate:
    """A second instrument: the host's clock around long batches, less the flushes in them."""
    timer = GpuTimer()

    def batch(fn: Work) -> WallSampler:
        sampler = WallSampler(lambda: (timer.flush_l2(), fn()), wait=timer.synchronize)
        sampler()
        sampler.calls = math.ceil(_BATCH_SECONDS / sampler())
        return sampler

    samplers = [batch(fn) for fn in (lambda: None, base, new)]
    flush, before, after = np.array([[take() for take in samplers] for _ in range(_BATCHES)]).T
    logs = np.log((after - np.median(flush)) / (before - np.median(flush)))
    return Estimate.of_repeats(logs)


def run_trials(
    pairs: Iterable[Pair], repeats: int, rules: Sequence[str | OwnRule], card: Device
) -> pd.DataFrame:
    """Run `compare` on each pair `repeats` times on `card`, swapping the order every other time.

    Each of the `rules` judges the same samples. Returns a row for each trial and rule, with
    the true effect, the verdict and, for gpunb's rule, the interval as low and high. The column
    clocks_locked is true if NVML gave "application clocks" as a reason for the card's clock.
    Clocks can be locked without that.
    """
    rows, chosen = [], chosen_rules(rules)
    for pair in pairs:
        for repeat in range(repeats):
            swapped = repeat % 2 == 1
            started = time.perf_counter()
            result = compare(*(pair.base, pair.new)[:: -1 if swapped else 1], device=card)
            facts = {
                "kernel": pair.kernel,
                "kernel_seconds": min(result.base.median, result.new.median),
                "change": pair.change,
                "effect": 1 / (1 + pair.effect) - 1 if swapped else pair.effect,
                "size": abs(pair.effect),
                "seconds": time.perf_counter() - started,
                "ratio": result.ratio,
                "clocks_locked": LOCKED_CLOCKS in result.new.throttle_reasons,
            }
            sides = [[Samples(side.samples, side.sm_clocks)] for side in (result.base, result.new)]
            for name, rule in chosen.items():
                verdict, (low, high) = result.verdict, result.interval
                if name != OURS:
                    verdict, _ = rule.decide(*sides)
                    low = high = math.nan
                rows.append(facts | {"rule": name, "verdict": verdict, "low": low, "high": high})
    return pd.DataFrame(rows)


class Replay:
    """Compares recorded processes with each other, after scaling one side by a known amount.

    `warm_up` and `stop` decide which samples of the `recordings` are kept. `warm_up` is "level",
    as in `measure`, or "none". `stop` is "precision", as in `measure`, "deviation" (once that is
    under 0.5%), "100 samples" or "all".

    Each method makes `draws` random choices of two sides, which have `runs` processes each and
    share none.
    """

    def __init__(self, recordings: Recordings, warm_up: str, stop: str) -> None:
        self._count = len(recordings.seconds)
        self._runs = recordings.kept(warm_up, stop)
        typical = np.median(recordings.seconds, axis=(0, 2))
        self._seconds = dict(zip(recordings.kernels, typical, strict=True))

    def trials(
        self, rules: Sequence[str | OwnRule], sizes: Sequence[float], runs: int, draws: int
    ) -> pd.DataFrame:
        """A row for each verdict of the `rules`, on unchanged runs and on changed ones.

        A run is scaled up and down by each fraction in `sizes`, in whole and by halves.
        """
        effects = [sign * size for size in sizes for sign in (1, -1)]
        changes = [(0.0, "whole"), *itertools.product(effects, PARTS)]
        rows, chosen = [], chosen_rules(rules)
        for kernel, effect, part, sides in self._sides(changes, runs, draws):
            seconds = sum(float(run.seconds.sum()) for side in sides for run in side)
            for name, rule in chosen.items():
                verdict, interval = rule.decide(*sides)
                # Half a run altered has no one true ratio for an interval to cover.
                low, high = interval if interval and part == "whole" else (math.nan, math.nan)
                facts = (kernel, self._seconds[kernel], part, effect, abs(effect), seconds)
                rows.append((*facts, name, verdict, low, high))
        columns = ["kernel", "kernel_seconds", "change", "effect", "size", "seconds"]
        return pd.DataFrame(rows, columns=[*columns, "rule", "verdict", "low", "high"])

    def trade_off(
        self, rules: Sequence[str | OwnRule], effect: float, runs: int, draws: int
    ) -> pd.DataFrame:
        """False alarms and detection of `effect`, for each rule at each of its thresholds.

        An `OwnRule` has one row, whose threshold is NaN.
        """
        rows, chosen = [], chosen_rules(rules)
        for _, change, _, sides in self._sides([(0.0, "whole"), (effect, "whole")], runs, draws):
            for name, rule in chosen.items():
                for threshold in rule.thresholds:
                    verdict, _ = rule.decide(*sides, threshold)
                    hit = verdict == SLOW if change else verdict in (FAST, SLOW)
                    rates = (math.nan, float(hit)) if change else (float(hit), math.nan)
                    rows.append((name, threshold, *rates))
        hits = pd.DataFrame(rows, columns=["rule", "threshold", "false_alarms", "detection"])
        table = hits.groupby(["rule", "threshold"], sort=False, dropna=False).mean()
        return table.reset_index().assign(effect=effect)

    def suites(self, sizes: Sequence[float], runs: int, draws: int) -> pd.DataFrame:
        """How often gpunb's rule flags a change when it judges all the kernels as one suite.

        Returns a row for unchanged suites, and one for each kernel slowed by each of `sizes`.
        """
        processes = [[run.process for run in side] for side in self._runs.values()]
        alphas = 1 - CONFIDENCE, 1 - stored.SUITE_CONFIDENCE

        def verdicts(estimates: list) -> list[str]:
            steps = stored.suite_alphas(estimates, MARGIN, *alphas)
            return [e.verdict(MARGIN, step) for e, step in zip(estimates, steps, strict=True)]

        rows = []
        for base, new in self._draws(runs, draws):
            same = [
                stored.estimate_change([each[i] for i in base], [each[i] for i in new])
                for each in processes
            ]
            rows.append(("any", math.nan, 0.0, bool({FAST, SLOW} & set(verdicts(same)))))
            for (place, kernel), size in itertools.product(enumerate(self._runs), sizes):
                slowed = dataclasses.replace(
                    same[place], centre=same[place].centre + math.log1p(size)
                )
                verdict = verdicts([*same[:place], slowed, *same[place + 1 :]])[place]
                rows.append((kernel, self._seconds[kernel], size, verdict == SLOW))
        table = pd.DataFrame(rows, columns=["kernel", "kernel_seconds", "size", "flagged"])
        keys = ["kernel", "kernel_seconds", "size"]
        return table.groupby(keys, sort=False, dropna=False).mean().reset_index()

    def _draws(self, runs: int, draws: int) -> Iterator[Draw]:
        if 2 * whole_number("runs a side", runs, 1) > self._count:
            raise InputError(
                f"{runs} runs a side need {2 * runs} processes; there are {self._count}."
            )
        rng = np.random.default_rng(_SEED)
        for _ in range(whole_number("draws", draws, 1)):
            order = rng.permutation(self._count)
            yield order[:runs], order[runs : 2 * runs]

    def _sides(
        self, changes: Sequence[tuple[float, str]], runs: int, draws: int
    ) -> Iterator[tuple[str, float, str, tuple[list[Samples], list[Samples]]]]:
        for (base, new), (kernel, each), (effect, part) in itertools.product(
            self._draws(runs, draws), self._runs.items(), changes
        ):
            altered = [_scaled(each[place], effect, part) for place in new]
            yield kernel, effect, part, ([each[place] for place in base], altered)


def _scaled(run: Samples, effect: float, part: str) -> Samples:
    first, last = (len(run.seconds) * half // 2 for half in PARTS[part])
    seconds = run.seconds.copy()
    seconds[first:last] *= 1 + effect
    return Samples(seconds, run.clocks)


def on_unchanged(trials: pd.DataFrame) -> pd.DataFrame:
    """Score the `trials` whose true change is within the margin, in a row for each rule.

    The rates are false_alarms (FAST or SLOW), same, ambiguous, and coverage (the share of intervals
    that hold the true ratio). `seconds` is the median cost of a verdict: wall time in a live trial,
    and the samples' GPU time in a replay.
    """
    rows = trials[trials["size"] < MARGIN]
    verdict = rows["verdict"]
    outcomes = {"false_alarms": verdict.isin([FAST, SLOW]), "same": verdict == SAME}
    return _rates(rows, outcomes, ["rule"])


def on_changed(trials: pd.DataFrame, by: Sequence[str] = ("rule", "size")) -> pd.DataFrame:
    """Score the `trials` that had a real change, in a row for each value of the columns `by`.

    The rates are detection (the right one of FAST and SLOW), reversals (the wrong one), false_same,
    ambiguous and coverage. Sizes are rounded to whole percent, since a real dose misses its aim.
    """
    rows = trials[trials["size"] >= MARGIN].assign(size=lambda table: table["size"].round(2))
    verdict, slower = rows["verdict"], rows["effect"] > 0
    outcomes = {
        "detection": verdict == np.where(slower, SLOW, FAST),
        "reversals": verdict == np.where(slower, FAST, SLOW),
        "false_same": verdict == SAME,
    }
    return _rates(rows, outcomes, by)


def _rates(rows: pd.DataFrame, outcomes: dict[str, pd.Series], by: Sequence[str]) -> pd.DataFrame:
    truth = 1 + rows["effect"]
    covered = ((rows["low"] <= truth) & (truth <= rows["high"])).astype(float)
    outcomes |= {
        "ambiguous": rows["verdict"] == AMBIGUOUS,
        "coverage": covered.where(rows["low"].notna()),
    }
    groups = rows.assign(**outcomes).groupby(list(by), sort=False)
    table = groups[list(outcomes)].mean()
    return table.assign(seconds=groups["seconds"].median(), trials=groups.size()).reset_index()
