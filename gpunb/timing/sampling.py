"""Takes samples: how to time one, when to stop warming up and sampling, and which to set aside.

`measure` and `compare` are both built from these parts.
"""

import contextlib
import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from gpunb.cuda import probes
from gpunb.device.info import OVERLOADS, POWER_CAP, Monitor
from gpunb.display import quantity
from gpunb.timing.gpu import SHORTEST_HOLD, GpuTimer, HoldExpired, Work
from gpunb.timing.resolution import Calibration, Samples, between_steps

BATCH_SECONDS = 2e-3
# The launch queue holds about a thousand; behind the blocker, a full one would stall the host.
MOST_QUEUED_CALLS = 100
LONGEST_HOLD = 1.0
_ATTEMPTS = 3
_SECONDS_TO_FILL_QUEUE = 1e-3  # No host launches faster than this.
_IDLE_TRIALS, _IDLE_SECONDS = 400, 0.05
_OVERHEAD_ERROR = 0.002  # of the time that it is subtracted from

LEAST_SAMPLES = 10
MOST_SAMPLES = 5000
# A precise answer from a shorter stretch would describe one moment of the machine.
LEAST_SECONDS = 0.05
_FIRST_WINDOW_SECONDS = 0.025
_WINDOW_SAMPLES = 3

Clock = Callable[[], float]
_HOST_CLOCK = Calibration()

THROTTLE_THRESHOLD = 0.75  # of the run's own top SM clock


class Unholdable(Exception):
    """This function cannot be timed while the GPU is held back. The message says why."""


class NoGpuWork(Exception):
    """This function launched nothing on the GPU being timed. The message says so."""


def nothing() -> None:
    pass


def now() -> float:
    return time.perf_counter()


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

    def calibrate(self, raw: float, seconds: float) -> Calibration:
        """Nothing is subtracted from the host's clock."""
        return Calibration(calls=self.calls)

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
    name: str = "it"  # as a warning calls the function
    expired: int = 0
    host_seconds: list[float] = field(default_factory=list)
    _unheld_seconds: float = 0.0

    def __call__(self) -> float:
        limit = min(SHORTEST_HOLD + 3 * self._unheld_seconds * self.calls, LONGEST_HOLD)
        work = repeated(self.fn, self.calls)
        for _ in range(_ATTEMPTS):
            self.setup()
            self.timer.synchronize()
            self.flush()
            try:
                (seconds,) = self.timer.intervals([work], limit)
            except HoldExpired:
                self.expired += 1
            else:
                self.host_seconds.append(self.timer.host_seconds / self.calls)
                return seconds / self.calls
        raise Unholdable(f"{self.name} {self._why_it_stalls(limit)}")

    def _why_it_stalls(self, limit: float) -> str:
        if self._unheld_seconds > _SECONDS_TO_FILL_QUEUE and self.calls == 1:
            self.setup()
            if self.timer.fills_queue(self.fn, limit):
                return (
                    "makes more launches than the GPU's queue holds, about 1,000. For GPU time "
                    "alone, capture it in a CUDA graph, or time a part of it"
                )
        return (
            "waits for the GPU (it synchronises, copies to the host or compiles). For GPU time "
            "alone, time only the part that launches work"
        )

    def try_out(self, batch: bool, patience: float) -> None:
        """Raises if events cannot time this function. Otherwise sizes the batch."""
        self.setup()
        self.timer.synchronize()
        self._unheld_seconds = WallSampler(self.fn)()
        if self._unheld_seconds > LONGEST_HOLD / 4:
            raise Unholdable(
                f"{self.name} keeps the host for {quantity(self._unheld_seconds, 's')} a call. For "
                "GPU time alone, time only the part that launches work"
            )
        trials = self._trials(9, patience)
        if self._seems_idle(trials):
            if self.timer.covers_all_streams:
                raise NoGpuWork(f"{self.name} launched nothing on the card")
            raise Unholdable(
                f"{self.name} launched nothing on this stream, and the driver follows no other"
            )
        if batch:
            self._fill_batch(max(statistics.median(trials), self._unheld_seconds))

    def _trials(self, most: int, seconds: float) -> list[float]:
        deadline, trials = time.perf_counter() + seconds, [self()]
        while len(trials) < most and time.perf_counter() < deadline:
            trials.append(self())
        return trials

    def _seems_idle(self, trials: list[float]) -> bool:
        reading, empty = Calibration(self.timer.step), self.overhead()
        if reading.median(trials) > empty + 2 * reading.coarse_step:
            return False
        # It may launch only now and then, or so little that a few samples cannot tell.
        trials = trials + self._trials(_IDLE_TRIALS, _IDLE_SECONDS)
        idle = self.timer.typical(nothing, 25, self.flush)
        busy = sum(seconds > 2 * empty for seconds in trials)
        return busy < 3 and reading.median(trials) < (idle + empty) / 2

    def overhead(self) -> float:
        """What the same measurement reads for an empty kernel."""
        return self.calibrate(math.inf, 0).overhead

    def calibrate(self, raw: float, seconds: float) -> Calibration:
        """Times an empty kernel: on a coarse timer, for up to `seconds`, as `raw` needs it."""
        work, step = repeated(probes.empty, self.calls), self.timer.step
        deadline = time.perf_counter() + seconds
        times = self.timer.times(work, 25 if self.calls == 1 else 7, self.flush)
        if not Calibration(step).coarse_step:
            return Calibration(step, self.calls, statistics.median(times) / self.calls)
        while True:
            low, centre, high = (each / self.calls for each in between_steps(times, step))
            error = (high - low) / 2
            if error < _OVERHEAD_ERROR * (raw - centre) or time.perf_counter() >= deadline:
                return Calibration(step, self.calls, centre, error)
            times += self.timer.times(work, len(times) // 4, self.flush)

    def _fill_batch(self, call_seconds: float) -> None:
        self.calls = min(math.ceil(BATCH_SECONDS / call_seconds), MOST_QUEUED_CALLS)
        while self.calls > 1:
            try:
                self()
                break
            except Unholdable:  # Each call makes so many launches that the queue fills.
                self.calls = max(self.calls // 8, 1)
        self.expired = 0


def differ(
    earlier: Samples, later: Samples, margin: float, reading: Calibration = _HOST_CLOCK
) -> bool:
    """Whether two medians lie further apart than their intervals and a relative margin."""
    (low_a, high_a), (low_b, high_b) = reading.interval(earlier), reading.interval(later)
    return low_a > high_b * (1 + margin) or low_b > high_a * (1 + margin)


def warm_up(take: Callable[[], float], seconds: float, clock: Clock = now) -> tuple[int, bool]:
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
    take: Callable[[], float],
    precision: float,
    seconds: float,
    clock: Clock = now,
    calibration: Callable[[], Calibration] = Calibration,
) -> tuple[list[float], str]:
    """Sample until the median, less the overhead, is precise or time is up.

    Returns the raw samples, and what ended it.
    """
    started = clock()
    samples: list[float] = []
    next_look = LEAST_SAMPLES
    while len(samples) < MOST_SAMPLES:
        samples.append(take())
        elapsed = clock() - started
        if precision and len(samples) >= next_look and elapsed >= LEAST_SECONDS:
            reading = calibration()
            net = reading.net(samples)
            if reading.relative_error(net) <= precision:
                return samples, "precision"
            if reading.is_within(net, steps=1):
                return samples, "timer step"
            next_look = len(samples) * 5 // 4
        if elapsed >= seconds:
            return samples, "time budget"
    return samples, "sample limit"


@dataclass
class ClockLog:
    """Wraps a sampler, and notes each sample and the SM clock after it. An unknown clock is NaN."""

    take: Callable[[], float]
    monitor: Monitor | None
    samples: list[float] = field(default_factory=list)
    clocks: list[float] = field(default_factory=list)
    reasons: set[str] = field(default_factory=set)

    def __call__(self) -> float:
        seconds = self.take()
        self.samples.append(seconds)
        self.clocks.append((self.monitor and self.monitor.sm_clock()) or math.nan)
        # Reasons take the driver far longer to give than a clock.
        if self.monitor and len(self.clocks) % 64 == 1:
            self.reasons.update(self.monitor.throttle_reasons() or ())
        return seconds

    def throttled(self, threshold: float) -> tuple[np.ndarray, list[str]]:
        """Which samples to set aside, and a warning if any ran slow. Never all of them.

        Slow is judged against the run's own clock, as many cards never hold their top one.
        """
        clocks = np.array(self.clocks)
        known = clocks[np.isfinite(clocks)]
        own = float(np.percentile(known, 90, method="higher")) if len(known) else math.nan
        slow = clocks < threshold * own
        cause = f" ({', '.join(sorted(self.reasons))})" if self.reasons else ""
        is_overloaded = bool(self.reasons & OVERLOADS)
        if not slow.any():
            top = (is_overloaded and self.monitor and self.monitor.max_sm_clock()) or math.nan
            if not own < threshold * top:
                return slow, []
            return slow, [
                f"The SM clock was held at {quantity(own, 'Hz')} of {quantity(top, 'Hz')} "
                f"throughout{cause}. Let the card cool, and check its power supply."
            ]
        # If most ran slow, that is the clock that the card can hold, and the rest were a burst.
        are_exceptions = (~slow).sum() >= max(LEAST_SAMPLES, slow.sum())
        outcome = "were set aside" if are_exceptions else "were kept, as too few others were taken"
        advice = "Let the card cool" if is_overloaded else "Measure again"
        if self.reasons == {POWER_CAP}:
            advice = "Compare only at the same power limit"
        return slow & are_exceptions, [
            f"{slow.sum()} of {len(slow)} samples ran below {threshold:.0%} of this run's SM clock "
            f"of {quantity(own, 'Hz')}{cause} and {outcome}. {advice}, or lower throttle_threshold."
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
