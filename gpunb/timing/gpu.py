"""Times GPU work with CUDA events, leaving out the time that it takes to launch.

A one-thread kernel, the blocker, holds the stream while the host queues the events and the work.
The GPU then runs them with no gaps. A hold has a time limit, so that it cannot hang the card.
"""

import contextlib
import functools
import itertools
import threading
import time
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from gpunb.cuda import driver, probes
from gpunb.timing.resolution import COARSEST_STEP, FINEST_STEP, Calibration, timer_step

Work = Callable[[], object]

SHORTEST_HOLD = 0.05
# The step of the finest event timer. No time is reported as less.
RESOLUTION = FINEST_STEP
_STEP_SAMPLES = 64
_steps_by_card: dict[int, float] = {}


class HoldExpired(RuntimeError):
    """The host did not finish queueing in time: it was waiting for the GPU, or was very slow."""


class GpuTimer:
    """Times work on CuPy's current device and stream, and on other streams if the driver can."""

    def __init__(self) -> None:
        import cupy

        self._cuda = cupy.cuda
        self._ordinal = cupy.cuda.Device().id
        self._blocker = probes.Blocker()
        self._everything = cupy.cuda.Event(disable_timing=True)
        self._events: list[cupy.cuda.Event] = []
        self._launches_queue = True
        self.host_seconds = 0.0  # what the last timed work took to queue
        # Loading a kernel can wait for the GPU, so it must not happen behind the blocker.
        probes.empty()
        self._context = driver.call("cuCtxGetCurrent")
        try:
            driver.call("cuCtxRecordEvent", self._context, self._everything.ptr)
            self.covers_all_streams = True
        except RuntimeError:  # It came with CUDA 12.5.
            self.covers_all_streams = False
        self.synchronize()

    def synchronize(self) -> None:
        self._cuda.runtime.deviceSynchronize()

    @functools.cached_property
    def flush_l2(self) -> Work:
        """Reads twice the cache's size. Writing would leave the timed work lines to write back."""
        return probes.Reader(2 * self._cuda.Device().attributes["L2CacheSize"])

    @property
    def step(self) -> float:
        """The timer's step. Spins of many lengths show it, where one kernel's samples may not."""
        if self._ordinal not in _steps_by_card:
            probes.spin(0)  # Loads it.
            lengths = np.linspace(0, 4 * COARSEST_STEP, _STEP_SAMPLES)
            times = [self._patiently([functools.partial(probes.spin, n)]) for n in lengths]
            _steps_by_card[self._ordinal] = timer_step(np.ravel(times))
        return _steps_by_card[self._ordinal]

    def intervals(self, steps: Sequence[Work], limit: float = SHORTEST_HOLD) -> list[float]:
        """The raw seconds between events recorded around each step. A limit of 0 holds nothing."""
        while len(self._events) <= len(steps):
            self._events.append(self._cuda.Event())
        events = self._events[: len(steps) + 1]
        stream = self._cuda.get_current_stream()
        try:
            self._blocker.hold(limit)
            events[0].record(stream)
            if self.covers_all_streams:
                driver.call("cuCtxWaitEvent", self._context, events[0].ptr)
            started = time.perf_counter()
            for step, event in zip(steps, events[1:], strict=True):
                step()
                self.host_seconds = time.perf_counter() - started
                if self.covers_all_streams:
                    driver.call("cuCtxRecordEvent", self._context, self._everything.ptr)
                    stream.wait_event(self._everything)
                event.record(stream)
        finally:
            self._blocker.release()
            self.synchronize()
        if limit and self._blocker.gave_up:
            raise HoldExpired
        return [self._cuda.get_elapsed_time(*pair) / 1e3 for pair in itertools.pairwise(events)]

    def fills_queue(self, work: Work, limit: float) -> bool:
        """Whether work stalls behind the blocker for want of room, rather than to wait.

        A second thread sees which of its own calls stall too. A full queue stops even a query of
        its stream, or else only some launches. A copy stops every launch, and a wait stops none.
        """
        stream, spare = self._cuda.get_current_stream(), self._cuda.Stream(non_blocking=True)
        is_full = False

        def stalls(call: Work) -> bool:
            call()
            return self._blocker.gave_up

        def look() -> None:
            nonlocal is_full
            if self._blocker.gave_up:  # This thread woke too late to tell.
                return
            with self._cuda.Device(self._ordinal):
                if stalls(lambda: stream.done):
                    is_full = True
                    return
                with spare:
                    if stalls(probes.empty):
                        return
                with stream:
                    is_full = stalls(probes.empty)

        other = threading.Timer(0.7 * limit, look)
        with contextlib.suppress(HoldExpired):
            try:
                self.intervals([other.start, work], limit)
            finally:
                other.cancel()
                if other.is_alive():
                    other.join()
        return is_full

    def times(self, work: Work, samples: int, before: Work = lambda: None) -> list[float]:
        """Raw times of work that is known never to wait for the GPU."""
        times = []
        for _ in range(samples):
            before()
            times += self._patiently([work])
        return times

    def typical(self, work: Work, samples: int, before: Work = lambda: None) -> float:
        """The median of `times`."""
        return Calibration(self.step).median(self.times(work, samples, before))

    def time_steps(self, steps: Sequence[Work]) -> list[float]:
        """Each step's seconds, less an empty kernel's. The steps must be safe to repeat."""
        overhead = self._step_overhead
        return [max(seconds - overhead, RESOLUTION) for seconds in self._patiently(steps)]

    @functools.cached_property
    def _step_overhead(self) -> float:
        return self.typical(probes.empty, 25)

    def _patiently(self, steps: Sequence[Work]) -> list[float]:
        if self._launches_queue:
            # A hold can expire once for a first load, or a host that was descheduled.
            for limit in (SHORTEST_HOLD, 20 * SHORTEST_HOLD):
                with contextlib.suppress(HoldExpired):
                    return self.intervals(steps, limit)
            self._launches_queue = False
            warnings.warn("Launches block, as under a debugger: times include them.", stacklevel=2)
        return self.intervals(steps, 0)
