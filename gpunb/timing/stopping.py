"""When to stop warming up, and when to stop sampling."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

LEAST_SAMPLES = 10
MOST_SAMPLES = 5000
# A precise answer from a shorter stretch would describe one moment of the machine.
LEAST_SECONDS = 0.05
FIRST_WINDOW_SECONDS = 0.025
_WINDOW_SAMPLES = 3

Clock = Callable[[], float]
Samples = Sequence[float] | np.ndarray


def median_interval(samples: Samples) -> tuple[float, float]:
    """A 95% interval for the median from order statistics, if the samples are independent."""
    ordered = np.sort(samples)
    outside = max(math.floor((len(ordered) - 1.96 * math.sqrt(len(ordered)) - 1) / 2), 0)
    return float(ordered[outside]), float(ordered[-1 - outside])


def relative_error(samples: Samples) -> float:
    low, high = median_interval(samples)
    return (high - low) / 2 / float(np.median(samples)) if high > low else 0.0


def differ(earlier: Samples, later: Samples, margin: float) -> bool:
    """Whether two medians lie further apart than their intervals and a relative margin."""
    (low_a, high_a), (low_b, high_b) = median_interval(earlier), median_interval(later)
    return low_a > high_b * (1 + margin) or low_b > high_a * (1 + margin)


def warm_up(
    take: Callable[[], float], seconds: float, clock: Clock = time.perf_counter
) -> tuple[int, bool]:
    """Sample in windows of doubling length until two agree. Returns the count, and if they did."""
    deadline = clock() + seconds
    count, window_seconds = 0, FIRST_WINDOW_SECONDS
    previous: list[float] = []
    while clock() < deadline:
        window, window_end = [take()], clock() + window_seconds
        while clock() < deadline and (len(window) < _WINDOW_SAMPLES or clock() < window_end):
            window.append(take())
        count += len(window)
        if previous and not differ(previous, window, 0.01):
            return count, True
        previous, window_seconds = window, 2 * window_seconds
    return count, False


def collect(
    take: Callable[[], float], precision: float, seconds: float, clock: Clock = time.perf_counter
) -> tuple[list[float], str]:
    """At least one sample, and what ended the sampling."""
    started = clock()
    samples: list[float] = []
    next_look = LEAST_SAMPLES
    while len(samples) < MOST_SAMPLES:
        samples.append(take())
        elapsed = clock() - started
        if len(samples) >= next_look and elapsed >= LEAST_SECONDS:
            if precision and relative_error(samples) <= precision:
                return samples, "precision"
            next_look = len(samples) * 5 // 4
        if elapsed >= seconds:
            return samples, "time budget"
    return samples, "sample limit"
