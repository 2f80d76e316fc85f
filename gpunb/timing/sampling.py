"""Takes samples: how to time one, when to stop warming up and sampling, and which to set aside.

`measure` and `compare` are both built from these parts.
"""

import contextlib
import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpunb.cuda import probes
from gpunb.device.info import Monitor
from gpunb.display import quantity
from gpunb.timing.gpu import SHORTEST_HOLD, GpuTimer, HoldExpired, Work

BATCH_SECONDS = 2e-3
# The launch queue holds about a thousand; behind the blocker, a full one would stall the host.
MOST_QUEUED_CALLS = 100
LONGEST_HOLD = 1.0
_ATTEMPTS = 3

LEAST_SAMPLES = 10
MOST_SAMPLES = 5000
# A precise answer from a shorter stretch would describe one moment of the machine.
LEAST_SECONDS = 0.05
_FIRST_WINDOW_SECONDS = 0.025
_WINDOW_SAMPLES = 3

Clock = Callable[[], float]
Samples = Sequence[float] | np.ndarray

THROTTLE_THRESHOLD = 0.75  # of the top SM clock


class Unholdable(Exception):
    """This function cannot be timed while the GPU is held back. The message says why."""


class NoGpuWork(Exception):
    """This function launched nothing on the GPU being timed."""


def nothing() -> None:
    pass


def near_empty(seconds: float, overhead: float) -> bool:
    """Whether a time, net of an empty kernel's, is too small to tell from none."""
    return seconds < overhead / 10


def repeated(fn: Work, calls: int) -> Work:
    def batch() -> None:
        for _ in range(calls):
            fn()

    return fn if calls == 1 else batch


@dataclass
class WallSampler:
    """The host's clock, from an idle device until `wait` returns."""

    fn: Work
    setup: Work = nothing
    flush: Work = nothing
    wait: Work = nothing
    calls: int = 1

    def __call__(self) -> float:
        work = repeated(self.fn, self.calls)
        self.setup()
        self.wait()
        self.flush()
        self.wait()
        started = time.perf_counter()
        work()
        self.wait()
        return (time.perf_counter() - started) / self.calls

    def overhead(self) -> float:
        """Nothing is subtracted from the host's clock."""
        return 0.0

    def fill_batch(self) -> None:
        """Doubles the calls in a sample until it lasts a millisecond."""
        while self() * self.calls < BATCH_SECONDS / 2:
            self.calls *= 2


@dataclass
class EventSampler:
    """CUDA events around calls that were queued before the GPU could start them."""

    fn: Work
    timer: GpuTimer
    setup: Work
    flush: Work
    calls: int = 1
    expired: int = 0
    host_seconds: list[float] = field(default_factory=list)
    _unheld_seconds: float = 0.0

    def __call__(self) -> float:
        limit = min(SHORTEST_HOLD + 3 * self._unheld_seconds * self.calls, LONGEST_HOLD)
        for _ in range(_ATTEMPTS):
            self.setup()
            self.timer.synchronize()
            self.flush()
            try:
                (seconds,) = self.timer.intervals([repeated(self.fn, self.calls)], limit)
            except HoldExpired:
                self.expired += 1
            else:
                self.host_seconds.append(self.timer.host_seconds / self.calls)
                return seconds / self.calls
        raise Unholdable("it waits for the GPU (it synchronises, copies to the host or compiles)")

    def try_out(self, batch: bool, patience: float) -> None:
        """Raises if events cannot time this function. Otherwise sizes the batch."""
        self.setup()
        self.timer.synchronize()
        self._unheld_seconds = WallSampler(self.fn)()
        if self._unheld_seconds > LONGEST_HOLD / 4:
            raise Unholdable(f"it keeps the host for {quantity(self._unheld_seconds, 's')} a call")
        deadline = time.perf_counter() + patience
        trials = [self()]
        while len(trials) < 9 and time.perf_counter() < deadline:
            trials.append(self())
        idle = self.timer.typical(nothing, 9, self.flush)
        if statistics.median(trials) < (idle + self.overhead()) / 2:
            if self.timer.covers_all_streams:
                raise NoGpuWork
            raise Unholdable("it launched nothing on this stream, and the driver follows no other")
        if batch:
            self._fill_batch(max(statistics.median(trials), self._unheld_seconds))

    def overhead(self) -> float:
        """What the same measurement reads for an empty kernel."""
        work = repeated(probes.empty, self.calls)
        return self.timer.typical(work, 25 if self.calls == 1 else 7, self.flush) / self.calls

    def _fill_batch(self, call_seconds: float) -> None:
        self.calls = min(math.ceil(BATCH_SECONDS / call_seconds), MOST_QUEUED_CALLS)
        while self.calls > 1:
            try:
                self()
                break
            except Unholdable:  # Each call makes so many launches that the queue fills.
                self.calls = max(self.calls // 8, 1)
        self.expired = 0


def median_interval(samples: Samples) -> tuple[float, float]:
    """A 95% interval for the median from order statistics, if the samples are independent."""
    ordered = np.sort(samples)
    outside = max(math.floor((len(ordered) - 1.96 * math.sqrt(len(ordered)) - 1) / 2), 0)
    return float(ordered[outside]), float(ordered[-1 - outside])


def relative_error(samples: Samples) -> float:
    """Half the width of the median's interval, as a fraction of the median."""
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
    count, window_seconds = 0, _FIRST_WINDOW_SECONDS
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
    """Sample until the median is precise or time is up. Returns the samples, and what ended it."""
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


@dataclass
class ClockLog:
    """Wraps a sampler, and notes the SM clock after each sample. An unknown clock is NaN."""

    take: Callable[[], float]
    monitor: Monitor | None
    clocks: list[float] = field(default_factory=list)
    reasons: set[str] = field(default_factory=set)

    def __call__(self) -> float:
        seconds = self.take()
        self.clocks.append((self.monitor and self.monitor.sm_clock()) or math.nan)
        # Reasons take the driver far longer to give than a clock.
        if self.monitor and len(self.clocks) % 64 == 1:
            self.reasons.update(self.monitor.throttle_reasons() or ())
        return seconds

    def throttled(self, threshold: float) -> tuple[np.ndarray, list[str]]:
        """Which samples to set aside, and a warning if any ran slow. Never all of them."""
        highest = (self.monitor and self.monitor.max_sm_clock()) or math.nan
        slow = np.array(self.clocks) < threshold * highest
        if not slow.any():
            return slow, []
        # If most ran slow, that is the clock that the card can hold, and the rest were a burst.
        are_exceptions = (~slow).sum() >= max(LEAST_SAMPLES, slow.sum())
        outcome = "were set aside" if are_exceptions else "were kept, as too few others were taken"
        cause = f" ({', '.join(sorted(self.reasons))})" if self.reasons else ""
        advice = "Let the card cool"
        if self.reasons == {"power cap"}:
            advice = "Compare only at the same power limit"
        return slow & are_exceptions, [
            f"{slow.sum()} of {len(slow)} samples ran below {threshold:.0%} of the top SM "
            f"clock{cause} and {outcome}. {advice}, or lower throttle_threshold."
        ]


def known_clocks(clocks: Samples) -> np.ndarray:
    """The clocks as a `Measurement` holds them: one for every sample, or none at all."""
    return np.array(clocks if np.isfinite(clocks).all() else [])


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """Pause Python's garbage collector, one pass of which takes many milliseconds in a notebook."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
