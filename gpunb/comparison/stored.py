"""Verdicts on stored samples. The unit of replication is the process, not the sample.

Samples within a process share its memory placement and its moment, so they agree with each other
far better than with a rerun's. A test that counts samples takes that for a change.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median, median_low
from typing import Any

import numpy as np

from gpunb.comparison.cost import HOST_NOISE
from gpunb.comparison.verdict import (
    CONFIDENCE,
    MARGIN,
    Comparison,
    Estimate,
    checked_rule,
    tail_note,
)
from gpunb.errors import InputError, real_number
from gpunb.timing import Measurement
from gpunb.timing.resolution import FINEST_STEP, timer_step

SUITE_CONFIDENCE = 0.95
# How much a time varies between processes. docs/comparing.md says where each figure comes from.
RERUN_NOISE = 0.002
RERUN_NOISE_SECONDS = 60e-9
UNKNOWN_CLOCK_NOISE = 0.01
_SHORTEST_LAUNCH = 1e-6
_ROUNDING = 1e-9  # relative
TRIM = 0.1
_STRETCHES = 8
_TICKS = 2  # A sample this near the centre may owe its distance to a coarse timer alone.

_MOST_LEVELS = 16
_SHORTEST_SPELL = 8  # samples
_CHANCE_RANGE = 5  # standard errors, which the levels of a steady run seldom span
# With a third of a spell as each side's deviation, a 99% interval just covers a whole one.
_SPELL_DEVIATIONS = 3
_ENOUGH_BENCHMARKS = 4  # to blame the machine rather than the code

_ENOUGH_RUNS = 5  # to tell which of them is unlike the others
_FAR_OFF = 4.0  # standard deviations of the others


@dataclass(frozen=True)
class Process:
    """What one process found for one benchmark."""

    seconds: float
    error: float  # relative, from within the process; infinite for a single sample
    varied: bool = True
    clock: float | None = None  # the mean SM clock
    on_host: bool = False  # timed by the host's clock, or too short to have been a launch
    tail: float = 1.0  # the plain mean over the trimmed one
    drift: float = 0.0  # stands for `unsteadiness` where there are no samples
    step: float = FINEST_STEP  # of the timer, as far as is known
    calls: int = 1  # that each sample is the mean of
    overhead: float = 0.0  # that was subtracted from each sample
    samples: np.ndarray | None = dataclasses.field(default=None, repr=False, compare=False)

    @classmethod
    def of(
        cls, samples: np.ndarray, clock: float | None = None, step: float = FINEST_STEP
    ) -> "Process":
        """Neighbouring samples are correlated, so the error comes from whole stretches of them."""
        ordered = np.sort(samples)
        cut = int(TRIM * len(ordered))
        kept = ordered[cut : len(ordered) - cut]
        trimmed = float(kept.mean())
        if len(samples) == 1:
            return cls(trimmed, math.inf, False, clock, step=step, samples=samples)
        # A coarse timer tells a time by how often it reads the next tick, which trimming distorts.
        blur = _blur(step, trimmed)
        centre = trimmed
        if blur:
            near = np.clip(ordered - trimmed, -blur, blur)
            centre += float(near.mean() - near[cut : len(near) - cut].mean())
        low, high = min(kept[0], trimmed - blur), max(kept[-1], trimmed + blur)
        clipped = np.clip(samples, low, high) / centre
        count = min(_STRETCHES, len(samples))
        means = clipped[: len(samples) // count * count].reshape(count, -1).mean(axis=1)
        # Clipped samples vary less than the trimmed mean does.
        error = means.std(ddof=1) / math.sqrt(count) * len(samples) / len(kept)
        if blur:  # Stretches often agree by luck, where a reading may vary by half a step.
            error = max(error, step / 2 / centre / math.sqrt(len(kept)))
        is_per_item = centre < _SHORTEST_LAUNCH and not clock
        is_per_item = is_per_item and any(0 < gap < FINEST_STEP / 2 for gap in np.diff(kept))
        return cls(
            centre,
            float(error),
            bool(max(ordered[0], low) < min(ordered[-1], high)),
            clock,
            on_host=is_per_item,
            tail=float(samples.mean()) / centre,
            step=step,
            samples=samples,
        )

    @classmethod
    def on_hosts_clock(cls, samples: np.ndarray) -> "Process":
        return dataclasses.replace(cls.of(samples), on_host=True)

    @classmethod
    def of_measurement(cls, measurement: Measurement) -> "Process":
        samples = np.asarray(measurement.samples, float)
        if measurement.source == "cpu" or measurement.mode == "wall":
            return cls.on_hosts_clock(samples)
        calls = measurement.calls_per_sample
        step = max((getattr(measurement, "timer_step", None) or 0) / calls, FINEST_STEP)
        process = cls.of(samples, mean_clock(measurement.sm_clocks), step)
        on_host = process.on_host and measurement.source != "gpu"
        return dataclasses.replace(
            process, on_host=on_host, calls=calls, overhead=measurement.overhead
        )

    def with_step(self, step: float) -> "Process":
        """As it is, given that the timer is now known to be this coarse."""
        if step <= self.step or self.samples is None or self.on_host:
            return self
        again = self.of(self.samples, self.clock, step)
        return dataclasses.replace(again, on_host=False, calls=self.calls, overhead=self.overhead)

    @functools.cached_property
    def shown_step(self) -> float:
        if self.samples is None or self.on_host:
            return FINEST_STEP
        return timer_step(self.samples * self.calls) / self.calls

    @functools.cached_property
    def unsteadiness(self) -> float:
        """The relative deviation between reruns that its own drift or tail suggests."""
        if self.samples is None:
            return self.drift
        blur = _blur(self.step, self.seconds)
        # Slow calls pull the mean from the median, and how many there are changes from run to run.
        pull = abs(self.seconds - float(np.median(self.samples))) - blur / _TICKS
        skew = pull / self.seconds - 2 * self.error
        return max(_spell(self.samples, blur) / _SPELL_DEVIATIONS, skew)

    @property
    def usual_noise(self) -> float:
        """The relative standard deviation to expect between reruns."""
        steady = math.hypot(RERUN_NOISE, RERUN_NOISE_SECONDS / self.seconds)
        if self.on_host:
            return HOST_NOISE
        return steady if self.clock else max(steady, UNKNOWN_CLOCK_NOISE)


def _blur(step: float, seconds: float) -> float:
    return min(_TICKS * step, seconds) if step > FINEST_STEP else 0.0


def _spell(samples: np.ndarray, blur: float) -> float:
    """The log ratio of a run's slowest stretch to its fastest, beyond what chance explains."""
    count = min(_MOST_LEVELS, len(samples) // _SHORTEST_SPELL)
    if count < 2:
        return 0.0
    length = len(samples) // count
    starts = np.linspace(0, len(samples) - length, count, dtype=int)
    stretches = np.sort(samples[starts[:, None] + np.arange(length)])
    cut = length // 4
    low, high = stretches[:, [cut]], stretches[:, [-1 - cut]]
    levels = np.log(np.clip(stretches, low - blur, high + blur).mean(axis=1))
    # A spell that began and ended within one stretch is too brief to fill another run.
    levels[1:-1] = np.median([levels[:-2], levels[1:-1], levels[2:]], axis=0)
    # Neighbours show the noise without the drift, once the largest jumps are capped.
    jumps = np.abs(np.diff(np.log(samples)))
    cap = 2 * np.sort(jumps)[len(jumps) * 3 // 4] + blur / samples.mean()
    error = math.sqrt((np.minimum(jumps, cap) ** 2).mean() / 2 / length)
    # A coarse timer's phase wanders too, which moves a level by up to half a step.
    chance = math.hypot(_CHANCE_RANGE * error, blur / _TICKS / 2 / samples.mean())
    return math.sqrt(max(np.ptp(levels) ** 2 - chance**2, 0))


def mean_clock(clocks: np.ndarray) -> float | None:
    """The mean SM clock of a run, or None unless it is known for every sample."""
    return float(clocks.mean()) if len(clocks) and (clocks > 0).all() else None


@dataclass(frozen=True)
class Sides:
    """The processes that a verdict on one benchmark rests on."""

    base: list[Process]
    new: list[Process]
    far_off: dict[str, float]  # by side: the time of one that was left out, over the others'

    @classmethod
    def of(cls, base: Sequence[Process], new: Sequence[Process]) -> "Sides":
        # Finding a step is slow, so only each side's most varied run is searched.
        shown = (max(side, key=lambda process: process.error).shown_step for side in (base, new))
        step = max(*shown, *(process.step for process in (*base, *new)))
        sides = {
            name: [process.with_step(step) for process in side]
            for name, side in (("base", base), ("new", new))
        }
        far_off = _far_off(sides)
        for name, (place, _) in far_off.items():
            del sides[name][place]
        return cls(sides["base"], sides["new"], {name: by for name, (_, by) in far_off.items()})

    @property
    def unsteadiness(self) -> float:
        """Of the sides with one run. What one of them met, the other may have met throughout."""
        lone = [side[0].unsteadiness for side in (self.base, self.new) if len(side) == 1]
        return max(lone, default=0.0)

    def estimate(self, noise: float | None = None, unsteadiness: float = 0.0) -> Estimate:
        """Welch's, over processes. A side with only one is given the likely noise of a rerun.

        `unsteadiness` is what other benchmarks of the same runs showed. `noise` overrides it.
        """
        base, new = self.base, self.new
        logs = [_logs(base), _logs(new)]
        seen = [float(side.var(ddof=1)) for side in logs if len(side) > 1]
        variances, degrees = [], []
        for side, values in zip((base, new), logs, strict=True):
            if len(side) > 1:
                # Processes that agree better than their own samples allow do so by luck.
                variances.append(max(float(values.var(ddof=1)), _within(side) ** 2) / len(side))
                degrees.append(len(side) - 1.0)
            else:
                likely = max(side[0].usual_noise, self.unsteadiness, unsteadiness)
                assumed = (likely if noise is None else noise) ** 2
                variances.append(max([assumed, *seen]) + side[0].error ** 2)
                degrees.append(math.inf)
        total = sum(variances)
        shares = 0.0
        if 0 < total < math.inf:
            shares = sum((v / total) ** 2 / n for v, n in zip(variances, degrees, strict=True))
        clock_change = 0.0
        if all(process.clock for process in base + new):
            before, after = (fmean(process.clock or 0 for process in side) for side in (base, new))
            clock_change = math.log(after / before)
        return Estimate(
            float(logs[1].mean() - logs[0].mean()),
            math.sqrt(total),
            1 / shares if shares else math.inf,
            _ROUNDING + self._unresolved() / math.exp(max(side.mean() for side in logs)),
            clock_change,
        )

    def notes(self, noise: float | None = None) -> list[str]:
        """What the verdict leaves out, and what widened its interval."""
        before, after = (median(process.tail for process in side) for side in (self.base, self.new))
        ratio = math.exp(_logs(self.new).mean() - _logs(self.base).mean())
        notes = tail_note(ratio, ratio * after / before)
        notes += [
            f"One {name} run was left out, being {by - 1:+.1%} from the others. If that recurs, "
            "look for what differs between processes."
            for name, by in self.far_off.items()
        ]
        if noise is None and self.unsteadiness > 2 * self.base[0].usual_noise:
            notes.append(
                "The times were unsteady within a run, so the interval allows for reruns that vary "
                f"by {self.unsteadiness:.1%}. Take more runs, or use a quieter machine."
            )
        return notes

    def _unresolved(self) -> float:
        """The seconds by which the timer may mislead, however many samples there are."""
        sides, everything = (self.base, self.new), self.base + self.new
        step = max(process.step for process in everything)
        # Samples that never vary all fell within one tick, which says no more than that.
        tick = 0.0 if any(process.varied for process in everything) else step
        if step == FINEST_STEP and tick:  # Runs that differ by less were not read in such ticks.
            times = (sorted({process.seconds for process in side}) for side in sides)
            gaps = [b - a for side in times for a, b in pairwise(side) if b > a * (1 + _ROUNDING)]
            return min([tick, *gaps])
        if step == FINEST_STEP or min(map(len, sides)) >= _ENOUGH_RUNS:
            return tick
        # The overhead was read in the same ticks, and may account for the whole difference.
        before, after = (fmean(process.overhead for process in side) for side in sides)
        return tick + abs(after - before)


def _logs(side: Sequence[Process]) -> np.ndarray:
    return np.log([process.seconds for process in side])


def _within(side: Sequence[Process]) -> float:
    return median(process.error if math.isfinite(process.error) else 0 for process in side)


def _far_off(sides: dict[str, list[Process]]) -> dict[str, tuple[int, float]]:
    """The place of at most one process a side, with its time over the others'.

    Both sides set the scale. Where several processes stray, that is how this benchmark varies.
    """
    if min(map(len, sides.values())) < _ENOUGH_RUNS:
        return {}
    farthest, variances = {}, []
    for name, side in sides.items():
        logs = _logs(side)
        place = int(np.abs(logs - logs.mean()).argmax())
        others = np.delete(logs, place)
        variances.append(max(others.var(ddof=1), _within(side) ** 2, RERUN_NOISE**2))
        farthest[name] = place, float(logs[place] - others.mean())
    limit = _FAR_OFF * math.sqrt(max(variances))
    return {name: (at, math.exp(by)) for name, (at, by) in farthest.items() if abs(by) > limit}


def shared_unsteadiness(suite: Sequence[Sides]) -> float:
    """What most benchmarks of the same runs showed. The rest may have sat within one spell."""
    shown = [sides.unsteadiness for sides in suite]
    return median_low(shown) if len(shown) >= _ENOUGH_BENCHMARKS else 0.0


def estimate_change(
    base: Sequence[Process], new: Sequence[Process], noise: float | None = None
) -> Estimate:
    return Sides.of(base, new).estimate(noise)


def suite_alphas(
    estimates: Sequence[Estimate], margin: float | Sequence[float], alpha: float, suite_alpha: float
) -> list[float]:
    """Holm's steps: the alpha at which to judge each, so that any false alarm stays unlikely."""
    margins = margin if isinstance(margin, Sequence) else [margin] * len(estimates)
    chances = list(map(_least_alpha, estimates, margins))
    undecided = sorted(range(len(estimates)), key=chances.__getitem__, reverse=True)
    alphas = [alpha] * len(estimates)
    while count := len(undecided):
        step = min(alpha, suite_alpha / count)
        is_last = chances[undecided[-1]] >= step
        while undecided and (is_last or chances[undecided[-1]] < step):
            alphas[undecided.pop()] = step
    return alphas


def _least_alpha(estimate: Estimate, margin: float) -> float:
    """Above this, the verdict is FAST or SLOW."""
    from scipy.special import stdtr

    low, high = sorted((estimate.centre, estimate.centre + estimate.clock_change))
    beyond = max(low, -high) - math.log1p(margin) - estimate.floor
    if beyond <= 0 or not estimate.error:
        return float(beyond <= 0)
    return 2 * float(stdtr(estimate.degrees, -beyond / estimate.error))


def one_run_note(base_runs: int, new_runs: int) -> list[str]:
    if min(base_runs, new_runs) > 1:
        return []
    return [
        "One run cannot show how reruns vary, so the interval allows for the usual noise between "
        "runs. Eight runs a side would measure it."
    ]


def checked_samples(samples: Any, name: str, group: str = "side") -> np.ndarray:
    try:
        values = np.asarray(getattr(samples, "samples", samples), float)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 1 or not len(values):
        raise InputError(
            f"{name} must be a 1-D array of seconds, with at least one. Each {group} is a list "
            "of such arrays, one for each process: write [samples] for a single run."
        )
    bad = ~(np.isfinite(values) & (values > 0))
    if bad.any():
        raise InputError(
            f"Sample {bad.argmax()} of {name} is {values[bad][0]}. Times must be finite and above "
            "zero; remove it or measure again."
        )
    return values


def compare_samples(
    base_runs: Sequence[Any],
    new_runs: Sequence[Any],
    *,
    margin: float = MARGIN,
    confidence: float = CONFIDENCE,
    noise: float | None = None,
) -> Comparison:
    """Give a verdict on times that were taken earlier, in one or more processes for each side.

    Each process counts as one observation, its 10% trimmed mean, since samples from one process
    agree with each other far better than with a rerun's. Eight processes a side is a good number.
    From five a side, one that is far from all the others is left out, with a warning.

    Args:
        base_runs: A list with a 1-D array of seconds, or a `Measurement`, for each process.
        new_runs: The same for the changed version.
        margin: A change smaller than this fraction counts as none.
        confidence: Of the interval.
        noise: The relative standard deviation between reruns, assumed for a side that has only
            one. None takes 0.2% combined with 60 ns for GPU times whose SM clock is known, at
            least 1% for other GPU times and bare arrays, and 5% for host times and for times per
            item under 1 µs. It takes more if the run's samples drift or have a heavy tail.

    Returns:
        A `Comparison`. Its `base` and `new` hold each side's samples, joined.

    Raises:
        InputError: If a side is empty, or a time is not finite and above 0.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> base = [rng.normal(100e-6, 1e-6, 50) for _ in range(8)]
        >>> new = [rng.normal(105e-6, 1e-6, 50) for _ in range(8)]
        >>> compare_samples(base, new).verdict
        'SLOW'
    """
    rule = checked_rule(margin, confidence)
    noise = None if noise is None else real_number("noise", noise, 0, 1)
    processes, pooled = [], []
    for name, runs in (("base_runs", base_runs), ("new_runs", new_runs)):
        if not hasattr(runs, "__len__") or not len(runs):
            raise InputError(f"{name} must be a list with the samples of at least one process.")
        samples = [checked_samples(run, f"{name}[{place}]") for place, run in enumerate(runs)]
        processes.append(
            [
                Process.of_measurement(run) if isinstance(run, Measurement) else Process.of(values)
                for run, values in zip(runs, samples, strict=True)
            ]
        )
        pooled.append(Measurement(np.concatenate(samples), "stored", "recorded", "samples"))
    base, new = processes
    sides = Sides.of(base, new)
    result = Comparison.of(
        sides.estimate(noise),
        rule,
        (min(len(base), len(new)), "runs a side"),
        (pooled[0], pooled[1]),
        one_run_note(len(base), len(new)) + sides.notes(noise),
    )
    return dataclasses.replace(result, reason=" ".join([result.reason, *result.warnings]))
