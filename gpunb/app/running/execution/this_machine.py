"""Runs cases on this machine, each with a card to itself."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import filelock

from gpunb.app.running.execution.command import program_of
from gpunb.app.running.execution.failures import record_error
from gpunb.app.running.execution.process import USES, Chore, Tick, execute, scratch_folder
from gpunb.app.running.plan.case import Attempt, Case, Place, Variant
from gpunb.app.running.progress import Progress
from gpunb.app.running.resume.dependencies import Digests, digests_of, locate
from gpunb.app.running.resume.tracking import DependencyTracker, read_listing
from gpunb.app.sharing import scrub_error
from gpunb.device.selection import Device, choose_card, visible_cards
from gpunb.errors import DeviceError, InputError

# A case that itself calls `gpunb run` must not wait for its own card.
_HELD_VARIABLE = "GPUNB_HELD_CARD"


class ThisMachine:
    """Runs cases here, one after another. A `Cluster` has the same three methods."""

    def __init__(self, gpu: str | None = None) -> None:
        self._gpu = gpu

    def check(self, cases: list[Case], out: Path) -> None:
        """Raises if any of the cases cannot run here."""
        for case in cases:
            card_for(case, self._gpu)
        for variant in {case.variant for case in cases if not case.command}:
            require_kernel(variant)
        for case in (case for case in cases if case.command and not case.repeat):
            if case.variant.python:
                locate(["gpunb"], case.variant)  # It raises unless that Python works.
            if "/" not in case.command[0]:  # An earlier case may build such a program.
                program_of(case, Place.here(case, out))

    def digests(self, needs: list[str], variant: Variant, place: Place) -> Digests:
        """Of the dependencies that do not travel with a case."""
        return digests_of(needs, variant, place)

    def run(
        self, cases: list[Case], out: Path, progress: Progress, meanwhile: Chore
    ) -> Iterator[tuple[Case, Attempt]]:
        """Each case once, as it ends. `meanwhile` is called when it disturbs no timing."""

        def waiting() -> None:
            progress.say_once("Another run has the GPU. Waiting for it.")
            meanwhile()

        for case in cases:
            progress.now(case.label)
            try:
                with scratch_folder() as scratch:
                    place = Place.here(case, out)
                    result = attempt(
                        case, place, scratch, self._gpu, progress.tick, waiting, meanwhile=meanwhile
                    )
            except (InputError, OSError) as error:
                result = Attempt.lost(case, error)
            yield case, result


def require_kernel(variant: Variant) -> None:
    if variant.python and not locate(["ipykernel"], variant)["ipykernel"]:
        raise InputError(
            f"The variant {variant.name!r} has no ipykernel. Install gpunb, which brings it, "
            f"with {variant.python} -m pip."
        )


def attempt(
    case: Case,
    place: Place,
    scratch: Path,
    gpu: str | None,
    tick: Tick,
    waiting: Tick,
    unset: Sequence[str] = (),
    meanwhile: Chore = lambda: None,
) -> Attempt:
    """`waiting` takes the place of `tick` while another run has the card.

    `unset` names environment variables that the case is not to inherit.
    """
    with holding(card_for(case, gpu), bool(gpu), waiting) as env:
        tracker = DependencyTracker(case, place)
        variables = dict.fromkeys(unset) | env
        result = execute(case, place, scratch, tick, variables, tracker.source_hash(), meanwhile)
    error = result.error or record_error(result.notebook, _script_of(case, place))
    uses = read_listing(scratch / USES)
    needs = {} if error else tracker.needs(uses)
    error = scrub_error(error, result.notebook)
    loaded = dict.fromkeys(uses["read"], "") | dict(json.loads(each) for each in uses["module"])
    return replace(result, error=error, needs=needs, runs=list(uses["run"]), loaded=loaded)


def _script_of(case: Case, place: Place) -> str | None:
    if not case.command:
        return None
    file = place.beside / case.declared.notebook.name
    return file.read_text(errors="replace") if file.suffix and file.is_file() else ""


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
