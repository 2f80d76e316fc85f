"""Sends cases to the workers of a Dask cluster, one at a time for each GPU.

Dask knows nothing of which workers share a card, so cases are dealt out here, and Dask only
carries them.
"""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpunb.app.running.dask import worker
from gpunb.app.running.dask.connection import PATIENCE, Member, Workers
from gpunb.app.running.execution.process import Chore
from gpunb.app.running.execution.this_machine import card_named_by
from gpunb.app.running.plan.case import Attempt, Case, Place, Variant
from gpunb.app.running.progress import Progress
from gpunb.app.running.resume.dependencies import Digests, digests_of
from gpunb.errors import InputError

MOST_LOSSES = 3
_POLL_SECONDS = 0.25


@dataclass
class _Turn:
    """The variants of one case. They run on one card, or they could not be compared."""

    cases: deque[Case]
    losses: int = 0
    address: str = ""
    future: Any = None


class Cluster:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    def check(self, cases: list[Case], out: Path) -> None:
        self._workers.variants = {case.variant for case in cases if not case.command}
        for case in cases:
            if named := card_named_by(case):
                raise InputError(
                    f"{case.name} has device={named}, but on a cluster each case takes a free "
                    "card. Set device to gpu."
                )
            if not case.repeat:
                worker.to_send(case, Place.here(case, out))

    def digests(self, needs: list[str], variant: Variant, place: Place) -> Digests:
        address, future = "", None
        while True:
            ready = self._workers.ready()
            if address not in self._workers.members:
                address = next(iter(ready), "")
                future = address and self._workers.submit(
                    address, digests_of, needs, variant, place
                )
            elif future and future.done():
                return dict(future.result())
            time.sleep(_POLL_SECONDS)

    def run(
        self, cases: list[Case], out: Path, progress: Progress, meanwhile: Chore
    ) -> Iterator[tuple[Case, Attempt]]:
        self._workers.say = progress.say
        turns = itertools.groupby(cases, lambda case: case.turn)
        waiting = deque(_Turn(deque(variants)) for _, variants in turns)
        running: dict[str, _Turn] = {}  # by card, or by worker if it has none
        while waiting or running:
            ready = self._workers.ready()
            for slot, turn in list(running.items()):
                if result := self._result_of(turn):
                    yield turn.cases.popleft(), result
                if not turn.cases or turn.address not in self._workers.members:
                    del running[slot]
                    waiting.extendleft([turn] if turn.cases else [])
            for slot, address in _free_slots(ready, running):
                if waiting:
                    running[slot] = waiting.popleft()
                    running[slot].address = address
            for slot, turn in list(running.items()):
                if turn.future is None and (failure := self._send(turn, slot, out)):
                    yield turn.cases.popleft(), failure
            progress.now(f"{len(running)} running")
            meanwhile()
            time.sleep(_POLL_SECONDS)

    def _send(self, turn: _Turn, slot: str, out: Path) -> Attempt | None:
        """Returns a failure if its first case cannot be packed."""
        case = turn.cases[0]
        try:
            parcel = worker.pack(case, Place.here(case, out))
        except (InputError, OSError) as error:
            return Attempt.lost(case, error)
        gpu = None if slot == turn.address else slot
        turn.future = self._workers.submit(turn.address, worker.serve, parcel, gpu)
        return None

    def _result_of(self, turn: _Turn) -> Attempt | None:
        """None while its first case is running, and if that must run again."""
        future, is_alive, error = turn.future, turn.address in self._workers.members, ""
        if future is None or (is_alive and not future.done()):
            return None
        case, turn.future = turn.cases[0], None
        try:
            if is_alive and not (result := future.result(timeout=10 * PATIENCE)).interrupted:
                return result
        except Exception as fault:  # Dask has many ways to say that a worker is gone.
            error = f" {type(fault).__name__}: {fault}"
        future.cancel()
        turn.losses += 1
        if turn.losses < MOST_LOSSES:
            self._workers.say(f"{case.label} lost its worker, and will run again.")
            return None
        turn.losses = 0
        return Attempt.lost(case, f"It lost {MOST_LOSSES} workers.{error}")


def _free_slots(ready: dict[str, Member], running: dict[str, _Turn]) -> Iterator[tuple[str, str]]:
    """Each with a worker that can serve it. `running` may grow meanwhile."""
    # Workers that see one card go first, so that those that see all take what is left.
    for address, member in sorted(ready.items(), key=lambda pair: len(pair[1].cards or ())):
        for slot in member.cards or [address]:
            busy = sum(turn.address == address for turn in running.values())
            if slot not in running and busy < member.threads:
                yield slot, address
