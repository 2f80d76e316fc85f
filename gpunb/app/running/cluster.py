"""Sends cases to the workers of a Dask cluster, one at a time for each GPU.

Dask knows nothing of which workers share a card, so cases are dealt out here, and Dask only
carries them.
"""

import functools
import itertools
import logging
import operator
import secrets
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpunb.app.running import worker
from gpunb.app.running.cards import card_named_by
from gpunb.app.running.case import Attempt, Case, Place, Variant
from gpunb.app.running.digests import Digests, digests_of
from gpunb.app.running.execution import without_outputs
from gpunb.app.running.progress import Progress
from gpunb.errors import InputError

MOST_LOSSES = 3
_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.25


class ClusterLost(Exception):
    """The scheduler went away."""


@dataclass
class _Turn:
    """The variants of one case. They run on one card, or they could not be compared."""

    cases: deque[Case]
    losses: int = 0
    address: str = ""
    future: Any = None


@dataclass
class _Workers:
    surveys: dict[str, Any] = field(default_factory=dict)  # futures, by address
    cards: dict[str, tuple[str, ...]] = field(default_factory=dict)  # of those fit to serve
    threads: dict[str, int] = field(default_factory=dict)
    has_had_gpus: bool = False


class Cluster:
    def __init__(self, address: str, say: Callable[[str], object]) -> None:
        self._address, self._say = address, say
        self._client: Any = None
        self._workers = _Workers()
        self._code = worker.own_code()
        self._is_waiting = False

    def check(self, cases: list[Case], out: Path) -> None:
        for case in cases:
            if named := card_named_by(case):
                raise InputError(
                    f"{case.name} has device={named}, but on a cluster each case takes a free "
                    "card. Set device to gpu."
                )
            if not case.repeat:
                worker.files_to_send(case, Place.here(case, out))

    def digests(self, needs: list[str], variant: Variant, place: Place) -> Digests:
        while True:
            if address := next(iter(self._look()), None):
                future = self._submit(address, digests_of, needs, variant, place)
                while not future.done() and address in self._look():
                    time.sleep(_POLL_SECONDS)
                if future.done() and address in self._look():
                    return dict(future.result())
            time.sleep(_POLL_SECONDS)

    def run(
        self, cases: list[Case], out: Path, progress: Progress
    ) -> Iterator[tuple[Case, Attempt]]:
        self._say = progress.say
        turns = itertools.groupby(cases, lambda case: case.turn)
        waiting = deque(_Turn(deque(variants)) for _, variants in turns)
        running: dict[str, _Turn] = {}  # by card, or by worker if it has none
        while waiting or running:
            workers = self._look()
            for slot, turn in list(running.items()):
                result = self._result_of(turn, workers)
                if result:
                    yield turn.cases.popleft(), result
                if not turn.cases or turn.address not in workers:
                    del running[slot]
                    waiting.extendleft([turn] if turn.cases else [])
            for slot, address in self._free_slots(workers, running):
                if waiting:
                    running[slot] = waiting.popleft()
                    running[slot].address = address
            for slot, turn in running.items():
                if turn.future is None:
                    parcel = worker.pack(turn.cases[0], Place.here(turn.cases[0], out))
                    gpu = None if slot == turn.address else slot
                    turn.future = self._submit(turn.address, worker.serve, parcel, gpu)
            progress.now(f"{len(running)} running")
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        """The workers then stop any case that is still running."""
        if self._client:
            self._client.close(timeout=_CONNECT_SECONDS)

    def _result_of(self, turn: _Turn, workers: dict[str, tuple[str, ...]]) -> Attempt | None:
        """None while its first case is running, and if that must run again."""
        case, future, error = turn.cases[0], turn.future, None
        if future is None or (turn.address in workers and not future.done()):
            return None
        turn.future = None
        try:
            if turn.address in workers:
                result: Attempt = future.result(timeout=10 * _CONNECT_SECONDS)
                if not result.interrupted:
                    return result
        except Exception as fault:  # Dask has many ways to say that a worker is gone.
            error = f"{type(fault).__name__}: {fault}"
        future.cancel()
        turn.losses += 1
        if turn.losses < MOST_LOSSES:
            self._say(f"{case.label} lost its worker, and will run again.")
            return None
        turn.losses = 0
        return Attempt(without_outputs(case), f"It lost {MOST_LOSSES} workers. {error or ''}")

    def _free_slots(
        self, workers: dict[str, tuple[str, ...]], running: dict[str, _Turn]
    ) -> Iterator[tuple[str, str]]:
        """Each with a worker that can serve it. `running` may grow meanwhile."""
        # Workers that see one card go first, so that those that see all take what is left.
        for address, cards in sorted(workers.items(), key=lambda pair: len(pair[1])):
            for slot in cards or [address]:
                busy = sum(turn.address == address for turn in running.values())
                if slot not in running and busy < self._workers.threads[address]:
                    yield slot, address

    def _look(self) -> dict[str, tuple[str, ...]]:
        """The workers that can take a case now, with their cards."""
        known = self._workers
        known.threads = self._ask_for_workers()
        for address in known.threads.keys() - known.surveys.keys():
            known.surveys[address] = self._submit(address, worker.survey)
        for address, future in list(known.surveys.items()):
            if address not in known.threads:
                del known.surveys[address]
                known.cards.pop(address, None)
            elif address not in known.cards and future.done():
                self._admit(address, future)
        known.has_had_gpus |= any(known.cards.values())
        # Until all have answered, the GPUs may just be slower to speak than the CPUs.
        cpus_serve = not known.has_had_gpus and known.cards.keys() == known.threads.keys()
        fit = {address: cards for address, cards in known.cards.items() if cards or cpus_serve}
        is_waiting = not fit and known.cards.keys() == known.threads.keys()
        if is_waiting and not self._is_waiting:
            self._say(f"Waiting for a worker{' with a GPU' * known.has_had_gpus} to join.")
        self._is_waiting = is_waiting
        return fit

    def _admit(self, address: str, future: Any) -> None:
        remedy = "Install the same gpunb here, on the scheduler and on every worker."
        try:
            found = future.result(timeout=_CONNECT_SECONDS)
        except Exception as fault:
            if address in self._ask_for_workers():
                raise InputError(f"{address} cannot run gpunb: {fault!r}. {remedy}") from None
            return
        if found.code != self._code:
            raise InputError(f"{address} has other gpunb code than this machine. {remedy}")
        self._workers.cards[address] = found.cards

    def _ask_for_workers(self) -> dict[str, int]:
        client = self._client = self._client or _connect(self._address)
        try:
            if client.status == "running":
                return dict(client.nthreads())
        except (OSError, AttributeError):  # A client that is reconnecting has no scheduler.
            pass
        raise ClusterLost(f"The scheduler at {self._address} went away.")

    def _submit(self, address: str, function: Callable[..., Any], *arguments: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            # As a partial, so that Dask does not take the arguments apart in search of tasks.
            task = functools.partial(function, *arguments)
            key = f"gpunb-{function.__name__}-{secrets.token_hex(8)}"
            return self._client.submit(operator.call, task, key=key, workers=[address])


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask. Run `pip install distributed`.") from None
    for handler in logging.getLogger("distributed").handlers:  # It logs tracebacks as it retries.
        handler.setLevel(logging.CRITICAL + 1)
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address!r}: {error}. Give the address that "
            "`dask scheduler` printed, such as tcp://HOST:8786."
        ) from None
