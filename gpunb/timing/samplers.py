"""The ways to take one sample of a function, and the choice among them."""

import math
import statistics
import time
from dataclasses import dataclass, field

from gpunb.cuda import probes
from gpunb.display import quantity
from gpunb.timing.gpu import SHORTEST_HOLD, GpuTimer, HoldExpired, Work

BATCH_SECONDS = 2e-3
# The launch queue holds about a thousand; behind the blocker, a full one would stall the host.
MOST_QUEUED_CALLS = 100
LONGEST_HOLD = 1.0
_ATTEMPTS = 3


class Unholdable(Exception):
    """This function cannot be timed behind a blocker. The message says why."""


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

    def fill_batch(self) -> None:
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
