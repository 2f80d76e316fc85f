"""Jobs in processes of their own.

A process ends when its connection closes, so that none outlives a parent that was killed.
"""

import contextlib
import dataclasses
import importlib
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
from typing import Any

import cloudpickle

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
_SLOW_IMPORTS = ("cupy", "torch")  # Neither starts CUDA.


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
    """One job's process. It imports its libraries at once, and `close` ends it."""

    def __init__(self, card: Device) -> None:
        self.name, self.rough_seconds, self._card = "", 0.0, card
        self._connection, theirs = Pipe()
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it.)
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        env = os.environ | {"CUDA_VISIBLE_DEVICES": card.uuid or "0", "PYTHONPATH": path}
        with theirs:  # In a session of its own, an interrupt cannot kill it in mid-kernel.
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as m; m.work_for({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                stdout=self._printed,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=env,
                start_new_session=True,
            )
        self.send([name for name in list(sys.modules) if name in _SLOW_IMPORTS])

    def make_job(self, name: str, maker: Maker, variables: Mapping[str, str]) -> None:
        """CUDA starts there only now, so it sees these environment variables."""
        try:
            job = cloudpickle.dumps(maker)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"{name} cannot be sent to another process ({error}). Pass a function that makes "
                "its own arrays and models, and returns the job."
            ) from None
        self.name = name
        self.send((name, job, dataclasses.replace(self._card, ordinal=0), dict(variables)))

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
            self._printed.seek(0)
            printed = self._printed.read()[-2000:].decode(errors="replace")
            answer = JobFailed(
                f"The process of {self.name} died ({self._process.wait()}). {printed}"
            )
        if isinstance(answer, Exception):
            raise answer
        return answer

    def dismiss(self) -> None:
        """Tell it to end, without waiting for that."""
        self._connection.close()
        if not self.name:  # It has no job to finish.
            self._process.kill()

    def close(self) -> None:
        """It first finishes its work on the card, if it has begun any and does not hang."""
        self.dismiss()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(streams.HANG_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # and any that the job started
            self._process.wait()
            self._printed.close()


class Starter:
    """Starts processes. With `ahead`, so many more import their libraries before they are due."""

    def __init__(self, card: Device, ahead: int = 0) -> None:
        self.card, self._ahead, self._waiting = card, ahead, list[Process]()

    @contextlib.contextmanager
    def process(self, name: str, maker: Maker, variables: Mapping[str, str]) -> Iterator[Process]:
        while len(self._waiting) <= self._ahead:
            self._waiting.append(Process(self.card))
        with contextlib.closing(self._waiting.pop(0)) as process:
            process.make_job(name, maker, variables)
            yield process

    def close(self) -> None:
        while self._waiting:
            self._waiting.pop().close()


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


def work_for(descriptor: int) -> None:
    """What a job's process does."""
    parent = Connection(descriptor)
    for library in parent.recv():
        with contextlib.suppress(ImportError):
            importlib.import_module(library)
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
