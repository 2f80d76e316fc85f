"""Which card a case runs on, and keeping other cases off it meanwhile."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from gpunb.app.running.case import Case
from gpunb.app.running.execution import Tick
from gpunb.device.selection import Device, choose_card, visible_cards
from gpunb.errors import DeviceError

# A case that itself calls `gpunb run` must not wait for its own card.
_HELD_VARIABLE = "GPUNB_HELD_CARD"


def card_for(case: Case, gpu: str | None) -> Device | None:
    """`gpu` is the choice made for the whole run. None means that the case needs no card."""
    if gpu and (named := card_named_by(case)):
        raise DeviceError(f"{case.name} has device={named}, and --gpu chooses too. Keep one.")
    selector = gpu or card_named_by(case)
    if case.values.get("device") == "cpu" or not (selector or visible_cards()):
        return None
    return choose_card(visible_cards(), selector or "0")


def card_named_by(case: Case) -> str | None:
    device = str(case.values.get("device")).strip()
    return device if device.lower().startswith("gpu:") else None


@contextlib.contextmanager
def holding(card: Device | None, alone: bool, waiting: Tick) -> Iterator[dict[str, str]]:
    """Waits for the card, and gives the case's environment. `alone` hides the other cards."""
    if card is None or card.uuid is None:
        yield {}
        return
    env = {_HELD_VARIABLE: card.uuid}
    if alone:
        env["CUDA_VISIBLE_DEVICES"] = (
            card.uuid.replace("GPU", "MIG") if card.is_slice else card.uuid
        )
    ours = os.environ.get(_HELD_VARIABLE) == card.uuid
    with contextlib.nullcontext() if ours else machine_lock(card.uuid, waiting):
        yield env


@contextlib.contextmanager
def machine_lock(name: str, waiting: Tick) -> Iterator[None]:
    """Held against every gpunb on this machine. The system frees it if its holder dies."""
    # Not TMPDIR, which may differ between users and jobs.
    folder = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    lock = filelock.FileLock(Path(folder, f"gpunb-{name}.lock"), mode=0o666)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.5)
        except filelock.Timeout:
            waiting()
    try:
        yield
    finally:
        lock.release()
