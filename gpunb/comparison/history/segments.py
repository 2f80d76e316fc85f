"""Cuts a history into segments, each level or sloping, by penalised least squares."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from gpunb.comparison.history.revisions import Revisions
from gpunb.comparison.verdict import Estimate

_SHORTEST_SLOPE = 8  # revisions; a shorter slope would swallow steps
_SLOPE_PRICE = 0.8  # in cuts
_BLOCK = 64  # revisions whose costs are worked out at once, and earlier starts that are kept
_MOST_CORRELATION = 0.9
_MOST_FITS = 5
_REFIT_AT = 1.2  # times the variance that the last fit assumed


@dataclass(frozen=True)
class Segment:
    """A straight line through the log times of neighbouring revisions."""

    rows: slice  # of the measured revisions
    first: int  # its first and last places in the history
    last: int
    middle: float
    level: float  # at the middle
    level_variance: float
    slope: float = 0.0
    slope_variance: float = 0.0

    @classmethod
    def through(cls, revisions: Revisions, rows: slice, is_sloping: bool) -> "Segment":
        x, y, weights = (
            revisions.places[rows],
            revisions.levels[rows],
            1 / revisions.variances[rows],
        )
        total = weights.sum()
        middle, level = weights @ x / total, weights @ y / total
        flat = cls(rows, int(x[0]), int(x[-1]), middle, level, 1 / total)
        if not is_sloping:
            return flat
        spread = weights @ (x - middle) ** 2
        slope = weights @ ((x - middle) * (y - level)) / spread
        return dataclasses.replace(flat, slope=slope, slope_variance=1 / spread)

    def at(self, places: np.ndarray | int) -> np.ndarray:
        return self.level + self.slope * (np.asarray(places) - self.middle)


@dataclass(frozen=True)
class Fit:
    """The segments of a history."""

    revisions: Revisions
    segments: list[Segment]
    threshold: float  # the standard errors that chance seldom gives anywhere in such a history

    @classmethod
    def of(cls, revisions: Revisions, alpha: float) -> "Fit":
        """Noise that wanders makes long stretches less certain, so the fit may be repeated."""
        from scipy.special import stdtrit

        # Any revision could have been the step, so they share the chance of a false alarm.
        threshold = -float(stdtrit(revisions.degrees, alpha / 2 / len(revisions.places)))
        for _ in range(_MOST_FITS):
            fit = cls(revisions, _best_segments(revisions, threshold**2), threshold)
            excess = fit._excess_variance()
            if excess < _REFIT_AT:
                break
            revisions = dataclasses.replace(revisions, variances=revisions.variances * excess)
            if len(fit.segments) == 1 and not fit.segments[0].slope:
                break
        return fit

    def levels(self) -> np.ndarray:
        """The fitted log time of each measured revision."""
        return np.concatenate([s.at(self.revisions.places[s.rows]) for s in self.segments])

    def change(self, before: Segment, start: int, after: Segment, end: int) -> Estimate:
        """From one segment's line at the place `start` to another's, or its own, at `end`."""
        if before is after:
            variance = before.slope_variance * (end - start) ** 2
        else:
            variance = sum(
                segment.level_variance + segment.slope_variance * (place - segment.middle) ** 2
                for segment, place in ((before, start), (after, end))
            )
        centre = float(after.at(end) - before.at(start))
        return Estimate(centre, math.sqrt(variance), self.revisions.degrees, 0)

    def jump(self, before: Segment, after: Segment) -> Estimate:
        """The least that the lines differ between two neighbours. It is 0 at a mere bend."""
        ends = [self.change(before, at, after, at) for at in (before.last, after.first)]
        least = min(ends, key=lambda change: abs(change.centre))
        do_cross = ends[0].centre * ends[1].centre < 0
        return dataclasses.replace(least, centre=0.0) if do_cross else least

    def likely_cuts(self, before: Segment, after: Segment, alpha: float) -> range:
        """The rows that could be the first of `after`, by their likelihood."""
        rows = slice(before.rows.start, after.rows.stop)
        places, levels = self.revisions.places[rows], self.revisions.levels[rows]
        misfits = (levels - before.at(places)) ** 2 - (levels - after.at(places)) ** 2
        costs = np.cumsum(misfits / self.revisions.variances[rows])[:-1]
        chosen = costs[after.rows.start - rows.start - 1]
        # Siegmund's (1988) confidence set for a change point, for a small alpha.
        likely = np.flatnonzero(costs <= chosen - 2 * math.log(alpha / 2)) + rows.start + 1
        return range(likely[0], likely[-1] + 1)

    def _excess_variance(self) -> float:
        """The residuals' long-run variance over the assumed one, taking them to be AR(1)."""
        residuals = (self.revisions.levels - self.levels()) / np.sqrt(self.revisions.variances)
        squares = residuals @ residuals
        if not squares:
            return 0.0
        # Each fitted number absorbs some of the variance, and some of the correlation.
        fitted = sum(2 if segment.slope else 1 for segment in self.segments)
        correlation = residuals[1:] @ residuals[:-1] / squares + fitted / len(residuals)
        correlation = min(max(correlation, 0), _MOST_CORRELATION)
        return squares / max(len(residuals) - fitted, 1) * (1 + correlation) / (1 - correlation)


def _best_segments(revisions: Revisions, penalty: float) -> list[Segment]:
    """Optimal partitioning (Jackson et al., 2005), where each cut costs `penalty`.

    Of the older starts it keeps only the most promising, which makes the time linear.
    """
    x, y = revisions.places - revisions.places.mean(), revisions.levels - revisions.levels.mean()
    terms = np.array([np.ones(len(x)), x, y, x * x, x * y, y * y]) / revisions.variances
    sums = np.pad(terms.cumsum(axis=1), ((0, 0), (1, 0)))
    best = np.zeros(len(x) + 1)  # the least cost of so many rows
    last_segment = {}
    starts = np.array([0])
    for first in range(1, len(x) + 1, _BLOCK):
        ends = np.arange(first, min(first + _BLOCK, len(x) + 1))
        starts = np.append(starts, ends)
        costs, is_sloping = _costs(sums, starts, ends, _SLOPE_PRICE * penalty)
        for row, end in enumerate(ends.tolist()):
            totals = best[starts] + costs[row]
            at = totals.argmin()
            best[end] = totals[at] + penalty
            last_segment[end] = int(starts[at]), bool(is_sloping[row, at])
        older = totals[: -len(ends)].argsort()[:_BLOCK]
        starts = np.append(starts[older], ends)

    segments, end = [], len(x)
    while end:
        start, slopes = last_segment[end]
        segments.append(Segment.through(revisions, slice(start, end), slopes))
        end = start
    return segments[::-1]


def _costs(
    sums: np.ndarray, starts: np.ndarray, ends: np.ndarray, slope_penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """By end and start: a segment's weighted squared residuals, and whether a slope pays."""
    weight, x, y, xx, xy, yy = sums[:, ends, None] - sums[:, None, starts]
    lengths = ends[:, None] - starts
    with np.errstate(divide="ignore", invalid="ignore"):  # in segments too short to be used
        level = yy - y * y / weight
        saving = (xy - x * y / weight) ** 2 / (xx - x * x / weight) - slope_penalty
        is_sloping = (lengths >= _SHORTEST_SLOPE) & (saving > 0)
        return np.where(lengths > 0, level - np.where(is_sloping, saving, 0), np.inf), is_sloping
