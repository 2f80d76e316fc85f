"""Where cases run. This machine is one such place, and cluster.py has the other."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from gpunb.app.running.attempt import attempt
from gpunb.app.running.cards import card_for
from gpunb.app.running.case import Attempt, Case, Place, Variant
from gpunb.app.running.digests import Digests, digests_of, locate
from gpunb.app.running.execution import Chore, scratch_folder
from gpunb.app.running.progress import Progress
from gpunb.errors import InputError


class Site(Protocol):
    def check(self, cases: list[Case], out: Path) -> None:
        """Raises if any of the cases cannot run here."""

    def digests(self, needs: list[str], variant: Variant, place: Place) -> Digests:
        """Of needs that do not travel with a case."""

    def run(
        self, cases: list[Case], out: Path, progress: Progress, meanwhile: Chore
    ) -> Iterator[tuple[Case, Attempt]]:
        """Each case once, as it ends. `meanwhile` is called when it disturbs no timing."""


class ThisMachine:
    def __init__(self, gpu: str | None = None) -> None:
        self._gpu = gpu

    def check(self, cases: list[Case], out: Path) -> None:
        for case in cases:
            card_for(case, self._gpu)
        for variant in {case.variant for case in cases}:
            require_kernel(variant)

    def digests(self, needs: list[str], variant: Variant, place: Place) -> Digests:
        return digests_of(needs, variant, place)

    def run(
        self, cases: list[Case], out: Path, progress: Progress, meanwhile: Chore
    ) -> Iterator[tuple[Case, Attempt]]:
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
