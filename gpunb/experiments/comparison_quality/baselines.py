"""The decision rules that gpunb's is scored against. Each sees the two sides' samples pooled."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from gpunb.comparison.stored import Process, mean_clock
from gpunb.comparison.verdict import AMBIGUOUS, FAST, SAME, SLOW


@dataclass(frozen=True)
class Samples:
    seconds: np.ndarray
    clocks: np.ndarray  # Hz, one for each sample; NaN or empty where unknown

    @functools.cached_property
    def process(self) -> Process:
        """As gpunb's own rule sees them."""
        return Process.of(self.seconds, mean_clock(self.clocks))


def threshold(base: Samples, new: Samples, margin: float = 0.01) -> str:
    return _by_sign(float(np.median(new.seconds) / np.median(base.seconds)) - 1, margin)


def u_test(base: Samples, new: Samples, alpha: float = 0.05) -> str:
    """Mann and Whitney's. As its users do, it takes "not significant" for SAME."""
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
    """Its default preset: a gap between [min, Q3] intervals, or else mutual coverage."""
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


_NEAR = 0.005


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
