"""What a Dask worker does for `gpunb run --scheduler`."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import gpunb
from gpunb.app.running.attempt import attempt
from gpunb.app.running.case import Attempt, Case, Place
from gpunb.app.running.digests import package_digest
from gpunb.app.running.execution import scratch_folder, without_outputs
from gpunb.app.running.needs import MOST_FILES, files_under, needs_of, path_of, travels
from gpunb.app.running.sites import require_kernel
from gpunb.device.selection import visible_cards
from gpunb.display import byte_size
from gpunb.errors import InputError

MOST_BYTES = 2**28
_PACKAGE = Path(gpunb.__file__).parent


@dataclass(frozen=True)
class Survey:
    code: str | None  # the digest of its gpunb
    cards: tuple[str, ...]


@dataclass(frozen=True)
class Parcel:
    """A case with the files that it needs, under their paths on the machine that sent it."""

    case: Case
    place: Place
    files: dict[Path, tuple[bytes, int]]  # content and mode


def survey() -> Survey:
    return Survey(own_code(), tuple(str(card.uuid) for card in visible_cards()))


def own_code() -> str | None:
    return package_digest(_PACKAGE, Place(_PACKAGE, _PACKAGE, _PACKAGE / "bundled"))


def files_to_send(case: Case, place: Place) -> list[Path]:
    paths = [path_of(need, place) for need in needs_of(case, place) if travels(need)]
    files = sorted({file for path in paths for file in files_under(path, place)})
    size = sum(file.stat().st_size for file in files)
    if size > MOST_BYTES or len(files) > MOST_FILES:
        largest = max(files, key=lambda file: file.stat().st_size)
        raise InputError(
            f"{case.name} reads {len(files):,} files of {byte_size(size)}, {largest.name} among "
            f"them, and at most {MOST_FILES:,} files of {byte_size(MOST_BYTES)} travel with a "
            "case. Put large data on the workers, and name it by its absolute path there."
        )
    return files


def pack(case: Case, place: Place) -> Parcel:
    files = {f: (f.read_bytes(), f.stat().st_mode) for f in files_to_send(case, place)}
    return Parcel(case, place, files)


def serve(parcel: Parcel, gpu: str | None) -> Attempt:
    """Runs the case in a copy of the sender's folders, and returns its results as well."""
    try:
        require_kernel(parcel.case.variant)
        with scratch_folder() as scratch:
            place = _unpack(parcel, scratch)
            result = attempt(parcel.case, place, scratch, gpu, _stop_if_unwanted, _stop_if_unwanted)
            made = files_under(place.results, place)
            files = {str(file.relative_to(place.results)): file.read_bytes() for file in made}
            return replace(result, files=files)
    except (InputError, OSError) as error:
        return Attempt(without_outputs(parcel.case), str(error))
    except KeyboardInterrupt:  # Dask would take it for the worker's own.
        return Attempt(without_outputs(parcel.case), "Interrupted.", interrupted=True)


def _unpack(parcel: Parcel, scratch: Path) -> Place:
    def copy_of(path: Path) -> Path:
        return scratch.joinpath("files", *Path(os.path.normpath(path)).parts[1:])

    place = Place(copy_of(parcel.place.current), copy_of(parcel.place.beside), scratch / "results")
    for folder in (place.current, place.beside, *(copy_of(file).parent for file in parcel.files)):
        folder.mkdir(parents=True, exist_ok=True)
    for file, (content, mode) in parcel.files.items():
        if not copy_of(file).exists():
            copy_of(file).write_bytes(content)
            copy_of(file).chmod(mode)
    return place


def _stop_if_unwanted() -> None:
    """Dask cannot stop a running task, but marks it when its client has gone."""
    from distributed import get_worker

    worker = get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    if task is None or task.state == "cancelled" or worker.status.name.startswith("clos"):
        raise KeyboardInterrupt
