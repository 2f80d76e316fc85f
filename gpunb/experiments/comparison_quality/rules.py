"""The methods of comparison that are scored: warm-ups, stopping rules and decision rules.

`RULES` holds gpunb's decision rule and its peers. One that a notebook defines is an `OwnRule`.
"""

import functools
import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gpunb.comparison.stored import Process, estimate_change, mean_clock
from gpunb.comparison.verdict import AMBIGUOUS, CONFIDENCE, FAST, MARGIN, SAME, SLOW
from gpunb.display import one_line
from gpunb.errors import InputError, suggest
from gpunb.presentation import OURS
from gpunb.timing import sampling

T = TypeVar("T")

_NEAR = 0.005  # Within this fraction, NVBench's robust rule takes two times for alike.
Decision = tuple[str, tuple[float, float] | None]  # the verdict, and the ratio's interval if any


@dataclass(frozen=True)
class Samples:
    """The times of one run, or of several joined, with the SM clock of each."""

    seconds: np.ndarray
    clocks: np.ndarray  # Hz, one for each sample; NaN or empty where unknown

    @functools.cached_property
    def process(self) -> Process:
        """As gpunb's own rule sees them."""
        return Process.of(self.seconds, mean_clock(self.clocks))


def threshold(base: Samples, new: Samples, margin: float = 0.01) -> str:
    """A change in the median beyond a fixed fraction."""
    return _by_sign(float(np.median(new.seconds) / np.median(base.seconds)) - 1, margin)


def u_test(base: Samples, new: Samples, alpha: float = 0.05) -> str:
    """The Mann–Whitney U test. As its users do, it takes "not significant" for SAME."""
    from scipy.stats import mannwhitneyu

    result = mannwhitneyu(new.seconds, base.seconds, method="asymptotic")
    if not result.pvalue < alpha:
        return SAME
    return SLOW if result.statistic > len(base.seconds) * len(new.seconds) / 2 else FAST


def nvbench_legacy(base: Samples, new: Samples, noise_multiple: float = 1.0) -> str:
    """The change in the mean, against the smaller relative standard deviation."""
    noise = min(side.seconds.std(ddof=1) / side.seconds.mean() for side in (base, new))
    if not noise > 0:
        return AMBIGUOUS
    return _by_sign(new.seconds.mean() / base.seconds.mean() - 1, noise * noise_multiple)


def nvbench_robust(base: Samples, new: Samples, gap: float = 0.005) -> str:
    """NVBench's default preset. A gap between the [min, Q3] ranges is a change.

    The sides are the SAME if their medians are near and each covers the other's values.
    """
    times = base.seconds, new.seconds
    cycles = None
    if all(len(side.clocks) and np.isfinite(side.clocks).all() for side in (base, new)):
        cycles = base.seconds * base.clocks, new.seconds * new.clocks
    if apart := _gap(*times, gap):
        return apart if cycles and _gap(*cycles, gap) == apart else AMBIGUOUS
    centres = sorted(_quantile(side, 0.5) for side in times)
    alike = centres[1] / centres[0] - 1 <= _NEAR and _overlap(*times) >= 0.5
    pairs = [times, cycles] if cycles else [times]
    covered = alike and all(_covers(a, b) and _covers(b, a) for a, b in pairs)
    return SAME if covered else AMBIGUOUS


def _by_sign(change: float, limit: float) -> str:
    return SAME if abs(change) <= limit else SLOW if change > 0 else FAST


def _quantile(values: np.ndarray, share: float) -> float:
    place = math.floor(share * (len(values) - 1) + 0.5)
    return float(np.partition(values, place)[place])


def _span(values: np.ndarray) -> tuple[float, float]:
    return float(values.min()), _quantile(values, 0.75)


def _gap(base: np.ndarray, new: np.ndarray, gap: float) -> str | None:
    (base_low, base_high), (new_low, new_high) = _span(base), _span(new)
    if new_low / base_high - 1 >= gap:
        return SLOW
    return FAST if base_low / new_high - 1 >= gap else None


def _overlap(base: np.ndarray, new: np.ndarray) -> float:
    lows, highs = zip(_span(base), _span(new), strict=True)
    shared, narrower = min(highs) - max(lows), min(np.subtract(highs, lows))
    return shared / narrower if narrower else float(shared >= 0)


def _covers(cover: np.ndarray, values: np.ndarray) -> bool:
    """Whether 97% of the samples, and 80% of their common values, have a neighbour in `cover`."""
    distinct, counts = np.unique(np.log(values), return_counts=True)
    others, reach = np.unique(np.log(cover)), math.log1p(_NEAR)
    near = np.searchsorted(others, distinct + reach, "right") > np.searchsorted(
        others, distinct - reach
    )
    common = counts >= max(2, math.ceil(0.001 * len(values)))
    if not common.any() or counts[~common].sum() > 0.01 * len(values):
        common[:] = True
    return bool(counts[near].sum() >= 0.97 * len(values) and near[common].mean() >= 0.8)


class _Playback:
    """Feeds recorded samples to the timer's own rules, as if each had taken a millisecond."""

    def __init__(self, samples: np.ndarray) -> None:
        self.used, self._samples = 0, samples

    def take(self) -> float:
        self.used += 1
        return float(self._samples[min(self.used, len(self._samples)) - 1])

    def clock(self) -> float:
        return self.used / 1000


def _until_level(samples: np.ndarray) -> int:
    playback = _Playback(samples)
    return sampling.warm_up(playback.take, 0.4 * len(samples) / 1000, playback.clock)[0]


def _until_precise(samples: np.ndarray) -> int:
    playback = _Playback(samples)
    return len(sampling.collect(playback.take, 0.005, len(samples) / 1000, playback.clock)[0])


def _until_quiet(samples: np.ndarray) -> int:
    counts = range(10, len(samples))
    quiet = (n for n in counts if samples[:n].std(ddof=1) < 0.005 * samples[:n].mean())
    return next(quiet, len(samples))


def _ours(base: Sequence[Samples], new: Sequence[Samples], margin: float = MARGIN) -> Decision:
    before, after = ([run.process for run in side] for side in (base, new))
    estimate = estimate_change(before, after)
    return estimate.verdict(margin, 1 - CONFIDENCE), estimate.interval(1 - CONFIDENCE)


def _pooled(rule: Callable[..., str]) -> Callable[..., Decision]:
    """Lets a rule for two sets of samples judge two lists of runs, by joining each side's runs."""

    def joined(runs: Sequence[Samples]) -> Samples:
        seconds, clocks = [run.seconds for run in runs], [run.clocks for run in runs]
        return Samples(np.concatenate(seconds), np.concatenate(clocks))

    return lambda base, new, *threshold: (rule(joined(base), joined(new), *threshold), None)


@dataclass(frozen=True)
class Rule:
    """`decide(base_runs, new_runs)` takes its threshold as an optional third argument."""

    decide: Callable[..., Decision]
    thresholds: Sequence[float]  # to try, for the chart of false alarms against detection


# A warm-up gives how many samples to drop, and a stopping rule how many of the rest to keep.
WARM_UPS: dict[str, Callable[[np.ndarray], int]] = {"level": _until_level, "none": lambda _: 0}
STOPS: dict[str, Callable[[np.ndarray], int]] = {
    "precision": _until_precise,
    "deviation": _until_quiet,
    "100 samples": lambda _: 100,
    "all": len,
}
RULES = {
    OURS: Rule(_ours, (0, 0.001, 0.0025, 0.005, 0.01)),
    "NVBench legacy": Rule(_pooled(nvbench_legacy), (0.25, 0.5, 1, 2, 4)),
    "NVBench robust": Rule(_pooled(nvbench_robust), (0, 0.001, 0.0025, 0.005, 0.01)),
    "U test": Rule(_pooled(u_test), (0.05, 1e-3, 1e-6, 1e-12, 1e-18)),
    "1% threshold": Rule(_pooled(threshold), (0.001, 0.0025, 0.005, 0.01, 0.02)),
}


def named(kind: str, name: str, table: dict[str, T]) -> T:
    """The entry of `table` called `name`. `kind` says what it is, for the error message."""
    if name not in table:
        raise InputError(f"No {kind} is called {name!r}. {suggest(name, table)}")
    return table[name]


class OwnRule:
    """A decision rule of your own, to put in a list of rules beside the built-in ones' names.

    `function(base, new)` gets each side's times, as an array of seconds, and returns "FAST",
    "SLOW", "SAME" or "AMBIGUOUS". Tables call it by its `name` with " (yours)" added, so that it
    cannot pass for a built-in rule. Calling it gives the verdict, or says what went wrong.
    """

    def __init__(self, name: str, function: Callable[[np.ndarray, np.ndarray], str]) -> None:
        if not callable(function):
            raise InputError(
                f"The rule {name!r} must be a function, not {type(function).__name__}. "
                "Pass the function itself, without calling it."
            )
        self.name, self.function = f"{name} (yours)", function

    def __call__(self, base: np.ndarray, new: np.ndarray) -> str:
        try:
            # Copies, since the function may sort them, and other rules judge the same samples.
            verdict = self.function(np.array(base), np.array(new))
        except Exception as error:
            raise InputError(
                f"The rule {self.name!r} raised {type(error).__name__}: {one_line(error, 200)}\n"
                f"It was given two arrays of seconds, with {len(base)} and {len(new)} samples. "
                "Mend it, and run its cell and those below it again."
            ) from error
        if isinstance(verdict, np.ndarray) and not verdict.ndim:  # as from np.where
            verdict = verdict.item()
        if not isinstance(verdict, str) or verdict not in (FAST, SLOW, SAME, AMBIGUOUS):
            raise InputError(
                f"The rule {self.name!r} returned {one_line(reprlib.repr(verdict))}. It must "
                'return "FAST", "SLOW", "SAME" or "AMBIGUOUS", whatever the samples.'
            )
        return str(verdict)


def chosen_rules(rules: Sequence[str | OwnRule]) -> dict[str, Rule]:
    """Each of `rules`, by the name that the tables give it."""
    chosen: dict[str, Rule] = {}
    for rule in rules:
        if isinstance(rule, str):
            chosen[rule] = named("rule", rule, RULES)
        elif not isinstance(rule, OwnRule):
            raise InputError(
                f"A rule must be a name or an OwnRule, not {type(rule).__name__}. "
                'Wrap a function as study.OwnRule("its name", function).'
            )
        elif rule.name in chosen:
            raise InputError(f"Two rules are called {rule.name!r}. Give each a name of its own.")
        else:
            chosen[rule.name] = _at_one_threshold(rule)
    return chosen


def _at_one_threshold(rule: OwnRule) -> Rule:
    """Any threshold is inside the function, so the tables do not know it."""
    return Rule(_pooled(lambda base, new, *_: rule(base.seconds, new.seconds)), [math.nan])


def kept_samples(seconds: np.ndarray, clocks: np.ndarray, warm_up: str, stop: str) -> Samples:
    """The part of a recording that these two rules would have kept."""
    first = named("warm-up", warm_up, WARM_UPS)(seconds)
    kept = slice(first, first + named("stopping rule", stop, STOPS)(seconds[first:]))
    return Samples(seconds[kept], clocks[kept])
