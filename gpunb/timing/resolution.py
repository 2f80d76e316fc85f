"""The step by which a card's event timer moves, and a median and interval that allow for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Samples = Sequence[float] | np.ndarray

FINEST_STEP = 32e-9
# On some cards, such as the RTX A6000, times cluster on steps as long as this.
COARSEST_STEP = 1.024e-6
_LEAST_SAMPLES = 8
_LEAST_COHERENCE = 0.8
# Within one step only a mean can be seen, and a time's slow tail puts that above its median. The
# interval is widened by these shares of a step, downwards and upwards.
_UNSEEN_SKEW = (1 / 16, 1 / 64)


def timer_step(samples: np.ndarray) -> float:
    """The longest step on whose multiples the samples cluster, whatever was subtracted from all.

    Samples that all fall on one step show none, and give the finest.
    """
    if len(samples) < _LEAST_SAMPLES:
        return FINEST_STEP
    offsets = samples - np.sort(samples)[len(samples) // 2]
    spread, step = np.ptp(np.percentile(samples, [2, 98])), COARSEST_STEP
    while step > FINEST_STEP:
        phases, is_far = np.exp(2j * np.pi * offsets / step), np.abs(offsets) > step / 2
        is_clustered = spread > 0.75 * step and abs(phases.mean()) > _LEAST_COHERENCE
        # One tight cluster with a few outliers is no grid, unless those lie on it too.
        if is_clustered and is_far.any() and phases[is_far].real.mean() > 0.5:
            return step
        step /= 2
    return FINEST_STEP


def median_interval(samples: Samples) -> tuple[float, float]:
    """A 95% interval for the median from order statistics, if the samples are independent."""
    ordered = np.sort(samples)
    outside = max(math.floor((len(ordered) - 1.96 * math.sqrt(len(ordered)) - 1) / 2), 0)
    return float(ordered[outside]), float(ordered[-1 - outside])


def between_steps(samples: Samples, step: float) -> tuple[float, float, float]:
    """The low end of a 95% interval, the centre and the high end, for a coarse timer's samples.

    A time that starts at a random phase reads as the step below or above it, and is right on
    average. So this is Huber's estimate: a mean within one step, and a median beyond it.
    """
    ordered = np.sort(samples)
    sums = np.concatenate([[0], ordered.cumsum()])
    knots = np.unique([ordered - step, ordered + step])
    below, within = (np.searchsorted(ordered, knots + shift) for shift in (-step, step))
    # At each knot, the sum of its distances above the samples, each clipped to a step.
    pull = step * (below + within - len(ordered)) + knots * (within - below)
    pull = np.maximum.accumulate(pull - (sums[within] - sums[below]))
    centre = np.interp(0, pull, knots)
    # Two steps are added, as samples that all agree so far may not do so for ever.
    reach = 1.96 * math.sqrt((np.clip(ordered - centre, -step, step) ** 2).sum() + 2 * step**2)
    low, high = np.interp([-reach, reach], pull, knots)
    return float(low), float(centre), float(high)


@dataclass(frozen=True)
class Calibration:
    """How to read one timer's samples. The default is the host's clock, which needs nothing."""

    step: float | None = None
    calls: int = 1
    overhead: float = 0.0
    overhead_error: float = 0.0  # half the width of its 95% interval, on a coarse timer

    @property
    def coarse_step(self) -> float:
        """The step per call if the timer is coarser than the finest, and otherwise 0."""
        return self.step / self.calls if self.step and self.step > FINEST_STEP else 0.0

    def net(self, raw: Samples) -> np.ndarray:
        return np.maximum(np.array(raw) - self.overhead, FINEST_STEP if self.overhead else 1e-12)

    def median(self, samples: Samples) -> float:
        step = self.coarse_step
        return between_steps(samples, step)[1] if step else float(np.median(samples))

    def interval(self, samples: Samples) -> tuple[float, float]:
        if not (step := self.coarse_step):
            low, high = median_interval(samples)
            padding = max((self.step or 0) / self.calls - (high - low), 0) / 2
            return low - padding, high + padding
        low, centre, high = between_steps(samples, step)
        down, up = (
            math.hypot(reach, self.overhead_error) + skew * step
            for reach, skew in zip((centre - low, high - centre), _UNSEEN_SKEW, strict=True)
        )
        return max(centre - down - raised_by(samples, step), 0.0), centre + up

    def relative_error(self, samples: Samples) -> float:
        """Half the width of the median's interval, as a fraction of the median."""
        low, high = self.interval(samples)
        return (high - low) / 2 / self.median(samples) if high > low else 0.0

    def is_within(self, samples: Samples, steps: int) -> bool:
        """Whether the interval spans no more than so many steps of the finest timer."""
        low, high = self.interval(samples)
        return bool(self.step) and high - low < (steps + 0.5) * FINEST_STEP / self.calls


def raised_by(samples: Samples, step: float) -> float:
    """The most that a mean gained when samples below the overhead were raised above zero."""
    return step * float(np.mean(np.asarray(samples) <= FINEST_STEP))
