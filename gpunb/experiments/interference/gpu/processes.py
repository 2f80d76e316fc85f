"""Jobs in processes of their own.

Importing PyTorch takes longer than a trial, so one process does that, and each job's is forked from
it. A process ends when its connection closes, so that none outlives a parent that was killed.
"""

import contextlib
import dataclasses
import faulthandler
import functools
import importlib
import multiprocessing
import os
import pickle
import pkgutil
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import cloudpickle
import psutil

from gpunb.device import Device
from gpunb.device.memory import held_gpu_memory
from gpunb.errors import InputError
from gpunb.experiments.interference.gpu import streams
from gpunb.experiments.interference.gpu.serving import Spell, serve, working_bytes
from gpunb.experiments.interference.gpu.streams import Calls, Tenant
from gpunb.experiments.interference.gpu.stress import Stuck
from gpunb.timing.gpu import Work

Maker = str | Callable[[], Any]

LONGEST_START = 600.0
# None may start CUDA, or a forked process could not use it. PyTorch's optimisers load the last.
_SLOW_IMPORTS = ("cupy", "torch", "torch._dynamo")
_WITHOUT_STARTING_CUDA = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class JobFailed(RuntimeError):
    """A job raised an error in its process, or the process died."""


def job_from(maker: Maker, name: str) -> Work:
    """A function that returns another makes the job. Any other is the job itself."""
    try:
        make = pkgutil.resolve_name(maker) if isinstance(maker, str) else maker
    except (ModuleNotFoundError, AttributeError, ValueError) as error:
        raise InputError(f'{name} names nothing: {error}. Write it as "module:function".') from None
    return job if callable(job := make()) else make


class Process:
    """One job's process, which `close` ends. `printed` gives the end of its output."""

    def __init__(self, connection: Connection, printed: Callable[[], str]) -> None:
        self.name, self.rough_seconds = "a job", 0.0
        self._connection, self._printed = connection, printed
        self._process = psutil.Process(self.answer(LONGEST_START))

    def make_job(self, name: str, maker: Maker, card: Device, variables: Mapping[str, str]) -> None:
        """CUDA starts there only now, so it sees these environment variables."""
        try:
            job = cloudpickle.dumps(maker)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"{name} cannot be sent to another process ({error}). Pass a function that makes "
                "its own arrays and models, and returns the job."
            ) from None
        self.name = name
        self.send((name, job, dataclasses.replace(card, ordinal=0), dict(variables)))

    def await_job(self) -> None:
        if not self.rough_seconds:
            self.rough_seconds, self.working_bytes, self.held_bytes = self.answer(LONGEST_START)

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `answer` tells why it has gone.
            self._connection.send(message)

    def answer(self, seconds: float) -> Any:
        """Waits for it up to so long, and then as long as for jobs that hang."""
        limit = seconds + streams.HANG_SECONDS + 20 * self.rough_seconds
        if not self._connection.poll(limit):
            raise Stuck(limit, f"The process of {self.name} is being ended.")
        try:
            answer = self._connection.recv()
        except (EOFError, OSError):
            cause = self._printed() or "It printed nothing. The host may have run out of memory."
            answer = JobFailed(f"The process of {self.name} died. {cause}")
        if isinstance(answer, Exception):
            raise answer
        return answer

    def dismiss(self) -> None:
        """Tell it to end, without waiting for that."""
        self._connection.close()

    def close(self) -> None:
        """It first finishes its work on the card, if it has begun any and does not hang."""
        self.dismiss()
        try:
            psutil.wait_procs([self._process], streams.HANG_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # and any that the job started
            psutil.wait_procs([self._process], streams.HANG_SECONDS)


class Starter:
    """Starts processes, with the slow libraries that this one has imported. Close it after them."""

    def __init__(self, card: Device) -> None:
        self.card = card
        self._forker: subprocess.Popen[bytes] | None = None
        self._connection, self._theirs = Pipe()
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (`close` closes it.)

    def import_ahead(self) -> None:
        """Begin the imports now, and do not wait for them."""
        if self._forker:
            return
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        own = {"CUDA_VISIBLE_DEVICES": self.card.uuid or "0", "PYTHONPATH": path}
        libraries = [name for name in _SLOW_IMPORTS if name in sys.modules]
        code = f"import {__name__} as m; m.fork_on_request({self._theirs.fileno()}, {libraries})"
        with self._theirs:  # In a session of its own, an interrupt cannot reach it.
            self._forker = subprocess.Popen(
                [sys.executable, "-u", "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[self._theirs.fileno()],
                env=os.environ | own | _WITHOUT_STARTING_CUDA,
                start_new_session=True,
            )

    @contextlib.contextmanager
    def process(self, name: str, maker: Maker, variables: Mapping[str, str]) -> Iterator[Process]:
        self.import_ahead()
        # Earlier output is other jobs', unless it tells why the forker has gone.
        has_gone = self._forker and self._forker.poll() is not None
        printed = functools.partial(
            self._printed, 0 if has_gone else self._output.seek(0, os.SEEK_END)
        )
        ours, theirs = Pipe()
        with theirs, contextlib.suppress(OSError):  # `Process` tells why the forker has gone.
            send_handle(self._connection, theirs.fileno(), 0)
        with ours, contextlib.closing(Process(ours, printed)) as process:
            process.make_job(name, maker, self.card, variables)
            yield process

    def close(self) -> None:
        if self._forker:
            self._forker.kill()
            self._forker.wait()
        for each in (self._connection, self._theirs, self._output):
            each.close()

    def _printed(self, since: int) -> str:
        self._output.seek(since)
        text = self._output.read().decode(errors="replace")
        before, crash, stack = text.partition("Fatal Python error")  # innermost call first
        return before[-1500:] + crash + stack[:500]


@dataclasses.dataclass(frozen=True)
class InProcesses:
    """`Jobs` that each have a process."""

    processes: tuple[Process, Process]

    def __post_init__(self) -> None:
        for process in self.processes:
            process.await_job()

    def slowest(self) -> float:
        return max(process.rough_seconds for process in self.processes)

    def run(self, spells: dict[int, Spell]) -> dict[int, Calls]:
        for at, spell in spells.items():
            self.processes[at].send(spell)
        return {
            at: self.processes[at].answer(max(spell.end - time.monotonic(), 0))
            for at, spell in spells.items()
        }

    def memory(self) -> tuple[tuple[int, int], int]:
        a, b = self.processes
        return (a.working_bytes, b.working_bytes), a.held_bytes + b.held_bytes


def fork_on_request(descriptor: int, libraries: list[str]) -> None:
    """What the starter's process does. A request is the connection for a new process."""
    for library in libraries:
        with contextlib.suppress(ImportError):
            importlib.import_module(library)
    requests = Connection(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that those that end leave no zombies
    with contextlib.suppress(EOFError):
        while True:
            with Connection(recv_handle(requests)) as parent:
                multiprocessing.get_context("fork").Process(target=_work_for, args=[parent]).start()


def _work_for(parent: Connection) -> None:
    """What a job's process does."""
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    faulthandler.enable()
    parent.send(os.getpid())
    name, job, card, variables = parent.recv()
    os.environ.update(variables)
    spells, halted = queue.SimpleQueue[Spell | None](), threading.Event()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                spells.put(parent.recv())
        halted.set()
        spells.put(None)
        time.sleep(streams.HANG_SECONDS)
        os.killpg(os.getpid(), signal.SIGKILL)  # It leads its own group.

    threading.Thread(target=listen, daemon=True).start()
    try:
        fn = job_from(pickle.loads(job), name)
        with card.use():
            tenant = Tenant.move_in(name, fn, streams.shared_lanes(card)[0])
            parent.send((tenant.rough_seconds, working_bytes(tenant), held_gpu_memory(0)))
            while spell := spells.get():
                parent.send(tenant.lane.submit(lambda: serve(tenant, spell, halted)).result())
    except Exception as error:  # A user's job may fail in any way.
        failure = JobFailed(f"{name} failed in its process.\n{traceback.format_exc()}")
        with contextlib.suppress(OSError):
            parent.send(error if type(error) is InputError else failure)
