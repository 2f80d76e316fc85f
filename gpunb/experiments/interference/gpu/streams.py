"""Keeps functions running on streams of their own, and times the calls that overlapped.

A *lane* is a stream with a thread that launches into it, for both CuPy and PyTorch. Two lanes share
all SMs, or split them through green contexts. The thread stays far enough ahead of the GPU that its
stream never idles, and records an event, called a *mark*, after every call. A stream *runs dry*
when the GPU catches up with the thread.
"""

import contextlib
import functools
import gc
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from gpunb.cuda import driver
from gpunb.device import Device
from gpunb.errors import DeviceError
from gpunb.experiments.interference.gpu.stress import Stuck, leaving_the_gpu_free, nvtx_range
from gpunb.timing.gpu import Work

Result = TypeVar("Result")

# If a stream ran dry in more of its calls than this, the host set the pace.
HOST_BOUND = 0.2
LEAST_CALLS = 4
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_QUEUED_SECONDS = 0.004
_PATIENCE = 5.0  # seconds to wait for a job that is being starved
HANG_SECONDS = 10.0  # beyond 20 calls alone, for queued work to end
_POLL = 0.001


class Lane:
    """A stream and its thread. Lanes are reused, since libraries keep state for each of these."""

    def __init__(self, card: Device, stream: Any, sms: int = 0) -> None:
        self.card = card
        self.stream = stream
        self.sms = sms  # 0 if it may use them all
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Work]] = queue.SimpleQueue()
        # Python could never exit if it had to join a thread that waits for a hung card.
        threading.Thread(
            target=_work_on, args=[self._tasks], name="gpunb-lane", daemon=True
        ).start()

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        """Make its stream the current one, in this thread."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.card.use())
            stack.enter_context(self.stream)
            if torch := _torch():
                stack.enter_context(torch.cuda.device(self.card.ordinal))
                same = torch.cuda.ExternalStream(self.stream.ptr, self.card.ordinal)
                stack.enter_context(torch.cuda.stream(same))
            yield

    def submit(self, work: Callable[[], Result]) -> "Future[Result]":
        """Run `work` in the lane's thread, under this thread's PyTorch modes."""
        modes = torch_modes(_torch())

        def in_lane() -> Result:
            with self.use(), contextlib.ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode())
                try:
                    return work()
                finally:
                    self.stream.synchronize()

        self._tasks.put((future := Future[Result](), in_lane))
        return future

    def mark(self) -> Any:
        """An event after everything that is queued so far."""
        return self.stream.record(self.card.xp.cuda.Event())


def _work_on(tasks: "queue.SimpleQueue[tuple[Future[Any], Work]]") -> None:
    while True:
        future, work = tasks.get()
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        del future, work  # They may hold a model on the card.


@functools.cache
def shared_lanes(card: Device) -> tuple[Lane, ...]:
    with card.use():
        return tuple(Lane(card, card.xp.cuda.Stream(non_blocking=True)) for _ in range(2))


@functools.cache
def split_lanes(card: Device, sms: int) -> tuple[Lane, ...]:
    return tuple(Lane(card, stream, count) for stream, count in split_streams(card, sms))


@functools.cache
def lanes_by_priority(card: Device) -> tuple[Lane, ...]:
    """The first has the card's highest priority, and the second its lowest."""
    with card.use():
        card.synchronize()
        lowest, highest = driver.call("cuCtxGetStreamPriorityRange")
        made = (
            driver.call("cuStreamCreateWithPriority", _NON_BLOCKING, p) for p in (highest, lowest)
        )
        return tuple(Lane(card, _as_cupy_stream(card, int(each))) for each in made)


@functools.cache
def uneven_lanes(card: Device, sms: int) -> tuple[Lane, ...]:
    """The first has about so many SMs, and the second the rest."""
    return tuple(Lane(card, *each) for each in split_streams(card, sms, takes_rest=True))


def torch_modes(torch: Any) -> list[Callable[[], contextlib.AbstractContextManager[Any]]]:
    """PyTorch keeps these for each thread, and they decide which kernels a model runs."""
    if torch is None:
        return []
    if hasattr(torch, "get_autocast_dtype"):
        dtype, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
    else:  # before PyTorch 2.4
        dtype, enabled = torch.get_autocast_gpu_dtype(), torch.is_autocast_enabled()
    return [
        functools.partial(torch.inference_mode, torch.is_inference_mode_enabled()),
        functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()),
        functools.partial(torch.autocast, "cuda", dtype=dtype, enabled=enabled),
    ]


def _torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_available() else None


def split_streams(card: Device, sms: int, takes_rest: bool = False) -> list[tuple[Any, int]]:
    """Two CuPy streams with their numbers of SMs, which are as near `sms` as the card allows.

    They last as long as the process.
    """
    try:
        with card.use():
            card.synchronize()  # This makes the primary context current.
            handle = driver.call("cuDeviceGet", card.ordinal)
            groups = _two_groups(handle, sms, takes_rest)
            return [(_stream_on(card, handle, group), group.sm.smCount) for group in groups]
    except (RuntimeError, AttributeError) as error:  # Old bindings lack the names.
        raise DeviceError(
            f"The SMs of {card.name} cannot be split ({error}). That takes green contexts, "
            "whose streams came with CUDA 12.5 (driver 555). Update the driver, or use shared SMs."
        ) from None


def _two_groups(handle: Any, sms: int, takes_rest: bool = False) -> list[Any]:
    from cuda.bindings.driver import CUdevResourceType

    kind = CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = driver.call("cuDeviceGetDevResource", handle, kind)
    if takes_rest:
        groups, count, rest = driver.call("cuDevSmResourceSplitByCount", 1, whole, 0, sms)
        if not count or groups[0].sm.smCount >= whole.sm.smCount:
            raise DeviceError(
                f"The card gives out its SMs in groups, so {sms} for the first job would leave "
                "none for the second."
            )
        return [groups[0], rest]
    # The driver rounds a request up, after which two groups may no longer fit.
    for request in range(sms, 0, -1):
        groups, count, _ = driver.call("cuDevSmResourceSplitByCount", 2, whole, 0, request)
        if count == 2:
            return list(groups)
    raise RuntimeError("it has too few for two groups")


def _stream_on(card: Device, handle: Any, group: Any) -> Any:
    from cuda.bindings.driver import CUgreenCtxCreate_flags

    description = driver.call("cuDevResourceGenerateDesc", [group], 1)
    flags = int(CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    context = driver.call("cuGreenCtxCreate", description, handle, flags)
    stream = driver.call("cuGreenCtxStreamCreate", context, _NON_BLOCKING, 0)
    return _as_cupy_stream(card, int(stream))


def _as_cupy_stream(card: Device, address: int) -> Any:
    cuda = card.xp.cuda
    if hasattr(cuda.Stream, "from_external"):  # CuPy 14 deprecates the other way.
        return cuda.Stream.from_external(_Foreign(address))
    return cuda.ExternalStream(address, card.ordinal)


class _Foreign:
    def __init__(self, address: int) -> None:
        self._address = address

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._address


@dataclass(frozen=True)
class Calls:
    """The times of the calls that count, and how many others were rejected."""

    seconds: np.ndarray
    ran_dry: float  # the share of them in which the GPU had caught up with the host
    rejected: int
    served: float | None = None  # calls a second, for a job whose `seconds` include queueing
    unserved: int = 0  # calls that were still waiting at the end, and count as ended then

    @property
    def mean(self) -> float:
        """The mean gives the throughput. A median would not, when a few calls wait for long."""
        return float(self.seconds.mean()) if len(self.seconds) else math.nan

    @property
    def per_second(self) -> float:
        return 1 / self.mean if self.served is None else self.served


@dataclass(frozen=True)
class Timeline:
    """When each call on one stream ended, in seconds."""

    marks: np.ndarray  # call i lies between marks i and i + 1
    ran_dry: np.ndarray  # for each call

    def within(self, start: float, end: float, company: Sequence["Timeline"] = ()) -> Calls:
        """The calls from `start` to `end`, less those during a stall here or in `company`."""
        inside = self._inside(start, end)
        ran_dry = float(self.ran_dry[inside].mean()) if inside.any() else 0.0
        seconds = np.diff(self.marks)
        for line in company or [self]:
            stalled = np.interp(self.marks, line.marks, line._time_stalled(start, end))
            inside &= np.diff(stalled) <= HOST_BOUND * seconds
        return Calls(seconds[inside], ran_dry, int((~inside).sum()))

    def _inside(self, start: float, end: float) -> np.ndarray:
        return (self.marks[:-1] >= start) & (self.marks[1:] <= end)

    def _time_stalled(self, start: float, end: float) -> np.ndarray:
        """The seconds lost up to each mark. Running dry is a stall of the host only if rare."""
        dry = self.ran_dry[self._inside(start, end)]
        stalls = self.ran_dry & (dry.sum() <= HOST_BOUND * len(dry))
        return np.concatenate([[0], np.cumsum(np.diff(self.marks) * stalls)])


def calls_in_company(timelines: Sequence[Timeline]) -> list[Calls]:
    """The calls made after every lane had finished its first, and before any finished its last."""
    start = max(line.marks[1] if len(line.marks) > 1 else math.inf for line in timelines)
    end = min(line.marks[-1] for line in timelines)
    return [line.within(start, end, timelines) for line in timelines]


@dataclass(frozen=True)
class Tenant:
    """A function with the lane that it runs in. `move_in` loads its kernels and times one call."""

    name: str
    fn: Work
    lane: Lane
    rough_seconds: float
    returns_a_function: bool

    @classmethod
    def move_in(cls, name: str, fn: Work, lane: Lane) -> "Tenant":
        def warm_up() -> tuple[float, bool]:
            returns_a_function = callable(fn())
            lane.stream.synchronize()
            started = time.perf_counter()
            fn()
            lane.stream.synchronize()
            return time.perf_counter() - started, returns_a_function

        # A lane does not wait for the default stream, which may still be making fn's inputs.
        lane.card.synchronize()
        with leaving_the_gpu_free():
            return cls(name, fn, lane, *lane.submit(warm_up).result())


class Feeder:
    """Calls a tenant's function in its lane's thread, from `start` until `halted` is set.

    The threads signal through plain attributes, since an interrupt can leave a lock held.
    """

    def __init__(self, tenant: Tenant) -> None:
        self.finished = 0  # marks that the GPU has passed
        self.halted = False
        self.error: BaseException | None = None
        self._started = self._ended = False
        self.tenant = tenant
        self._marks: list[Any] = []
        self._ran_dry: list[bool] = []

    def start(self) -> None:
        def end(spell: "Future[None]") -> None:
            self.error = spell.exception()
            self._ended = True

        self.tenant.lane.submit(self._feed).add_done_callback(end)
        self._started = True

    def is_running(self) -> bool:
        return self._started and not self._ended

    def has_begun(self) -> bool:
        return len(self._marks) > 1

    def timeline(self, origin: Any) -> Timeline:
        since = self.tenant.lane.card.xp.cuda.get_elapsed_time
        marks = np.array([since(origin, mark) for mark in self._marks]) / 1e3
        return Timeline(marks, np.array(self._ran_dry, bool))

    def _feed(self) -> None:
        tenant, marks = self.tenant, self._marks
        depth = min(max(math.ceil(_QUEUED_SECONDS / tenant.rough_seconds), 3), 128)
        with nvtx_range(tenant.name):
            marks.append(tenant.lane.mark())
            while not self.halted:
                tenant.fn()
                marks.append(tenant.lane.mark())
                while self.finished < len(marks) and marks[self.finished].done:
                    self.finished += 1
                self._ran_dry.append(self.finished >= len(marks) - 1)
                if len(marks) - self.finished > depth:
                    marks[self.finished].synchronize()


def await_end(is_running: Callable[[], bool], tenants: Sequence[Tenant]) -> None:
    """Of work that has been told to stop."""
    limit = HANG_SECONDS + 20 * sum(tenant.rough_seconds for tenant in tenants)
    deadline = time.perf_counter() + limit
    while is_running():
        if time.perf_counter() > deadline:
            raise Stuck(limit)
        time.sleep(_POLL)


@contextlib.contextmanager
def feeding(feeders: Sequence[Feeder]) -> Iterator[Callable[[Callable[[], bool]], None]]:
    """Starts the feeders in order, and gives a function that waits until a condition holds."""

    def raise_errors() -> None:
        for feeder in feeders:
            if feeder.error:
                raise feeder.error

    def wait_until(condition: Callable[[], bool]) -> None:
        while not condition():
            raise_errors()
            time.sleep(_POLL)

    def begin(feeder: Feeder) -> None:
        feeder.start()
        latest = time.perf_counter() + _PATIENCE  # Its very first call may hang.
        wait_until(lambda: feeder.has_begun() or time.perf_counter() > latest)

    try:
        gc.freeze()  # A collection that visits every object outlasts the queued work many times.
        with leaving_the_gpu_free():
            try:
                for feeder in feeders:
                    begin(feeder)
                yield wait_until
            finally:
                for feeder in feeders:
                    feeder.halted = True
            await_end(lambda: any(f.is_running() for f in feeders), [f.tenant for f in feeders])
    except Stuck:
        feeders = ()
        raise
    finally:
        gc.unfreeze()
        while any(feeder.is_running() for feeder in feeders):
            time.sleep(_POLL)
    raise_errors()


def keep_busy(tenants: Sequence[Tenant], seconds: float) -> list[Calls]:
    """Run them together for `seconds`, and on until each has had a few calls or is starved."""
    feeders = [Feeder(tenant) for tenant in tenants]
    origin = tenants[0].lane.mark()
    with feeding(feeders) as wait_until:
        soonest = time.perf_counter() + seconds
        latest = soonest + _PATIENCE + 20 * sum(tenant.rough_seconds for tenant in tenants)
        wait_until(lambda: min(f.finished for f in feeders) > 1 or time.perf_counter() > latest)
        wanted = [feeder.finished + LEAST_CALLS + 1 for feeder in feeders]

        def enough() -> bool:
            served = all(f.finished >= count for f, count in zip(feeders, wanted, strict=True))
            return time.perf_counter() > (soonest if served else latest)

        wait_until(enough)
    return calls_in_company([feeder.timeline(origin) for feeder in feeders])
