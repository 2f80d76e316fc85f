"""The ways in which two jobs can share a card. Each sets the jobs up for a `with` block."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpunb.device import Device
from gpunb.device.memory import release_memory
from gpunb.device.selection import require_gpu
from gpunb.errors import InputError, real_number, whole_number
from gpunb.experiments.interference.gpu import mps, serving, streams
from gpunb.experiments.interference.gpu.processes import (
    InProcesses,
    JobFailed,
    Maker,
    Starter,
    job_from,
)
from gpunb.experiments.interference.gpu.serving import InThreads, Jobs
from gpunb.experiments.interference.gpu.streams import Lane, Tenant
from gpunb.experiments.interference.gpu.stress import Sizes
from gpunb.timing.gpu import Work

TURNS, MPS = PROCESS_MODES = ("turns", "mps")
STREAMS, PRIORITIES, SPLITS = "streams", "priorities", "splits"
KINDS = (STREAMS, PRIORITIES, SPLITS, TURNS, MPS)

Makers = Mapping[str, Maker]  # of both jobs, by what messages call them
Rates = tuple[float | None, float | None]
Deployed = contextlib.AbstractContextManager[Jobs]

_FASTEST_RATE = 1e5
_CORES_TO_START_AHEAD = 8  # With fewer, the other processes' imports could disturb a trial.


def checked_rates(rates: object) -> Rates:
    if not isinstance(rates, tuple | list) or len(rates) != 2:
        raise InputError(f"rates must be a pair such as (200, None), not {rates!r}.")
    a, b = (None if r is None else real_number("A rate", r, 1e-3, _FASTEST_RATE) for r in rates)
    return a, b


def require_makers(makers: Makers) -> None:
    for name, maker in makers.items():
        if not (isinstance(maker, str) or callable(maker)):
            raise InputError(
                f'{name} must be a function or a name such as "serve:make", not {maker!r}.'
            )


@contextlib.contextmanager
def _in_processes(
    makers: Makers, starter: Starter, variables: Sequence[Mapping[str, str]]
) -> Iterator[InProcesses]:
    with contextlib.ExitStack() as stack:
        a, b = (
            stack.enter_context(starter.process(name, maker, own))
            for (name, maker), own in zip(makers.items(), variables, strict=True)
        )
        stack.callback(a.dismiss)  # so that both end at once
        yield InProcesses((a, b))


def taking_turns(makers: Makers, starter: Starter) -> Deployed:
    return _in_processes(makers, starter, [mps.OUTSIDE] * 2)


@contextlib.contextmanager
def under_mps(
    makers: Makers, starter: Starter, of_second: Mapping[str, str] | None = None
) -> Iterator[Jobs]:
    """Raises `NoMps` unless both processes are clients of the daemon."""
    with mps.private_daemon(starter.card) as daemon, contextlib.ExitStack() as stack:
        variables = daemon.variables, {**daemon.variables, **(of_second or {})}
        try:
            jobs = stack.enter_context(_in_processes(makers, starter, variables))
        except JobFailed as failure:
            last_line = str(failure).rstrip().rpartition("\n")[2]
            if "MPS" in last_line:  # as CUDA words its errors 805 to 810
                raise mps.NoMps(f"a process could not join it ({last_line})") from None
            raise
        daemon.require_clients(2)
        yield jobs


def two_lanes(
    *, priority: bool = False, sms: int | None = None, device: str | Device = "auto"
) -> tuple[Lane, Lane]:
    """Make two streams for two jobs of one process, as `best_sharing` does.

    Args:
        priority: Whether the first has the card's highest priority.
        sms: About how many streaming multiprocessors (SMs) the first has to itself. The second
            then has the rest. With None they share all.
        device: The GPU: "auto", "gpu", "gpu:1", "gpu:UUID" or a `Device`.

    Returns:
        Two lanes. Inside `with lane.use():`, both CuPy and PyTorch launch on that lane's stream.

    Raises:
        InputError: Both options are given.
        DeviceError: There is no usable GPU, or its SMs cannot be split.

    Example:
        >>> import cupy
        >>> urgent, background = two_lanes(priority=True)
        >>> with urgent.use():
        ...     x = cupy.ones(1000)
    """
    if priority and sms is not None:
        raise InputError("Streams on separate SMs need no priority. Give one of the two.")
    card = require_gpu(device, "two_lanes")
    if sms is None:
        first, second = (streams.lanes_by_priority if priority else streams.shared_lanes)(card)
    else:
        first, second = streams.uneven_lanes(card, whole_number("sms", sms, 1))
    return first, second


class Way(NamedTuple):
    name: str
    setup: str  # the lines that a user would write
    jobs: Callable[[], Deployed]
    unconfined: Callable[[], Deployed] | None = None  # the same jobs, if `jobs` confines the first
    percent: int = 100  # of the SMs, that the background job may use
    with_percent: "Callable[[int], Way] | None" = None  # if that can be changed


class Ways:
    """Those for an urgent job and a background job, of which the card holds one copy at a time."""

    def __init__(self, makers: Makers, card: Device, notes: list[str]) -> None:
        self._makers, self._card, self._notes = makers, card, notes
        self._made: dict[str, Work] = {}
        self._starter = Starter(card)

    def of(self, kinds: Sequence[str]) -> Iterator[Way]:
        """One of each kind. Where the share can be changed, it has the first that is tried."""
        if {STREAMS, PRIORITIES, SPLITS} & set(kinds):
            self._tenants()  # Making the jobs shows which libraries they import.
        if {TURNS, MPS} & set(kinds) and (os.cpu_count() or 1) >= _CORES_TO_START_AHEAD:
            self._starter.import_ahead()
        if STREAMS in kinds:
            yield self._in_threads("two streams")
        if {PRIORITIES, SPLITS} & set(kinds):
            yield from self._unequal_streams(kinds)
        if TURNS in kinds:
            setup = "# Start the two programs as they are, with no MPS daemon."
            yield Way("processes in turns", setup, functools.partial(self._apart, taking_turns))
        if MPS in kinds:
            yield self._under_mps(100)

    def close(self) -> None:
        self._starter.close()
        self._unmake()

    def _unmake(self) -> None:
        self._made = {}
        release_memory(self._card)

    def _under_mps(self, percent: int) -> Way:
        own = mps.for_the_background(percent)
        setup = (
            f"export {mps.PIPES}=$(mktemp -d) CUDA_MPS_LOG_DIRECTORY=$(mktemp -d)\n"
            f"{mps.CONTROL} -d\n"
            "python urgent.py &\n"
            f"{' '.join(map('='.join, own.items()))} python background.py\n"
            f"wait; echo quit | {mps.CONTROL}"
        )
        jobs = functools.partial(self._apart, functools.partial(under_mps, of_second=own))
        name = f"MPS, {percent}% for the background"
        return Way(name, setup, jobs, percent=percent, with_percent=self._under_mps)

    def _split(self, percent: int) -> Way:
        sms = max(1, Sizes.of(self._card).sms * (100 - percent) // 100)
        way = self._in_threads(f"{percent}% of the SMs for the background", sms=sms)
        unconfined = self._in_threads("").jobs
        return way._replace(unconfined=unconfined, percent=percent, with_percent=self._split)

    def _unequal_streams(self, kinds: Sequence[str]) -> Iterator[Way]:
        urgent_is_graph, background_is_graph = map(serving.replays_a_graph, self._tenants())
        if PRIORITIES in kinds:
            if urgent_is_graph:
                self._notes.append(
                    "The urgent job replays a graph, which may keep the priority of the stream "
                    "that it was captured on. To try priorities, capture it on an urgent one."
                )
            yield self._in_threads("stream priorities", priority=True)
        if SPLITS in kinds and background_is_graph:
            self._notes.append("Not tried: splits. The background job's graph would ignore them.")
        elif SPLITS in kinds:
            yield self._split(50)

    def _in_threads(self, name: str, **options: Any) -> Way:
        arguments = ", ".join(f"{key}={value}" for key, value in options.items())
        setup = (
            "from gpunb.experiments.interference import two_lanes\n"
            f"urgent, background = two_lanes({arguments})\n"
            "# Run each job in a thread of its own, in `with urgent.use():` or the other's."
        )
        return Way(name, setup, lambda: contextlib.nullcontext(InThreads(self._tenants(**options))))

    def _tenants(self, **options: Any) -> list[Tenant]:
        lanes = two_lanes(device=self._card, **options)
        self._made = self._made or {k: job_from(maker, k) for k, maker in self._makers.items()}
        return list(map(Tenant.move_in, self._made, self._made.values(), lanes))

    def _apart(self, deploy: Callable[[Makers, Starter], Deployed]) -> Deployed:
        self._unmake()
        return deploy(self._makers, self._starter)
