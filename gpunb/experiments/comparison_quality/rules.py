"""The methods of comparison that are scored: warm-ups, stopping rules and decision rules.

To try another, add it to `WARM_UPS`, `STOPS` or `RULES`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gpunb.comparison.stored import Process, estimate_change, mean_clock
from gpunb.comparison.verdict import AMBIGUOUS, CONFIDENCE, FAST, MARGIN, SAME, SLOW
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


def kept_samples(seconds: np.ndarray, clocks: np.ndarray, warm_up: str, stop: str) -> Samples:
    """The part of a recording that these two rules would have kept."""
    first = named("warm-up", warm_up, WARM_UPS)(seconds)
    kept = slice(first, first + named("stopping rule", stop, STOPS)(seconds[first:]))
    return Samples(seconds[kept], clocks[kept])
