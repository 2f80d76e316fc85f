"""Sampling two functions in turn, so that drift of the machine falls on both alike."""

import math
import time
from collections.abc import Callable

import numpy as np

from gpunb.comparison.verdict import AMBIGUOUS, Estimate

Sampler = Callable[[], float]

FIRST_LOOK = 16
LEAST_BLOCKS = 3
MOST_BLOCKS = 4096
_OUTLIER_DEVIATIONS = 3
_LEAST_TO_TAME = 10
_ORDERS = ((0, 1, 1, 0), (1, 0, 0, 1))


class Blocks:
    """Samples in blocks of ABBA or BAAB, chosen at random. A steady drift cancels in each."""

    def __init__(
        self,
        base: Sampler,
        new: Sampler,
        resolution: float,
        coarsest_step: float = 0.0,
        seed: int | None = None,
    ) -> None:
        """The timer steps by `resolution` at the finest, and on some cards by `coarsest_step`."""
        self.samples: tuple[list[float], list[float]] = ([], [])
        self._samplers = (base, new)
        self._resolution, self._coarsest_step = resolution, coarsest_step
        self._rng = np.random.default_rng(seed)

    def __len__(self) -> int:
        return len(self.samples[0]) // 2

    def take(self) -> None:
        for side in _ORDERS[self._rng.integers(2)]:
            self.samples[side].append(self._samplers[side]())

    def estimate(self) -> Estimate:
        """The mean of the blocks' log ratios, with outliers pulled in as Huber does."""
        base, new = (np.reshape(side, (-1, 2)).mean(axis=1) for side in self.samples)
        ratios, seconds = np.log(new / base), float(max(np.median(base), np.median(new)))
        tamed = ratios
        if len(ratios) >= _LEAST_TO_TAME:
            middle = np.median(ratios)
            deviation = 1.4826 * np.median(np.abs(ratios - middle))
            # A coarse timer shows a small change as a rare whole step, which is no outlier.
            fence = max(_OUTLIER_DEVIATIONS * deviation, self._coarsest_step / seconds)
            tamed = np.clip(ratios, middle - fence, middle + fence)
        inside = int((tamed == ratios).sum())
        error = float(tamed.std(ddof=1)) * math.sqrt(len(ratios)) / inside
        # Noise lets a mean see between the timer's steps. Times that never vary cannot.
        floor = self._resolution / seconds / (2 if np.ptp(tamed) else 1)
        return Estimate(float(tamed.mean()), error, inside - 1, floor)

    def until_decided(
        self,
        margin: float,
        alpha: float,
        seconds: float,
        clock: Callable[[], float] = time.perf_counter,
    ) -> tuple[Estimate, float]:
        """Look each time the blocks double. Returns the last estimate and that look's alpha.

        The looks spend 1/2, 1/6, 1/12, ... of `alpha`, so all together they cannot exceed it.
        """
        deadline = clock() + seconds
        look = 0
        while True:
            while len(self) < LEAST_BLOCKS or (
                len(self) < FIRST_LOOK << look and clock() < deadline
            ):
                self.take()
            look += 1
            estimate, spent = self.estimate(), alpha / (look * (look + 1))
            # Near the margin, a timer's resolution can leave no room for any amount of data.
            hopeless = estimate.reach(spent) < 1.2 * estimate.floor
            ended = hopeless or clock() >= deadline or len(self) >= MOST_BLOCKS
            if ended or estimate.verdict(margin, spent) != AMBIGUOUS:
                return estimate, spent
