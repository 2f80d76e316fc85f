"""What a Dask worker does for `gpunb run --scheduler`."""

import contextlib
import os
import sysconfig
from dataclasses import dataclass, replace
from pathlib import Path

import gpunb
from gpunb.app.running.execution.process import scratch_folder
from gpunb.app.running.execution.this_machine import attempt, require_kernel
from gpunb.app.running.plan.case import Attempt, Case, Place, Variant
from gpunb.app.running.resume.dependencies import (
    MOST_FILES,
    doubtful_folders,
    files_under,
    needs_of,
    package_digest,
    path_of,
    travels,
)
from gpunb.app.sharing import anonymise
from gpunb.device.selection import visible_cards
from gpunb.display import byte_size
from gpunb.errors import InputError
from gpunb.git import working_tree
from gpunb.privacy import scrub

MOST_BYTES = 2**28
PYTHON = sysconfig.get_python_version()
_PACKAGE = Path(gpunb.__file__).parent


@dataclass(frozen=True)
class Parcel:
    """A case with the files that it needs, under their paths on the machine that sent it."""

    case: Case
    place: Place
    files: dict[Path, tuple[bytes, int]]  # content and mode
    folders: list[Path]


def survey(code: str, python: str, variants: set[Variant]) -> tuple[str, ...]:
    """Its cards. Raises unless it has the sender's gpunb (a digest), Python and variants."""
    if code != own_code():
        raise InputError("It has other gpunb code than this machine.")
    if python != PYTHON:  # A pickled path does not cross every change of version.
        raise InputError(f"It has Python {PYTHON}, and this machine {python}.")
    for variant in variants:
        require_kernel(variant)
    return tuple(str(card.uuid) for card in visible_cards())


def own_code() -> str:
    place = Place(_PACKAGE, _PACKAGE, _PACKAGE / "bundled")
    parts = {"gpunb": _PACKAGE, "gpunb.experiments": _PACKAGE / "experiments"}
    return str([package_digest(name, path, place) for name, path in parts.items()])


def to_send(case: Case, place: Place) -> tuple[list[Path], list[Path]]:
    """Files, and the folders that were named, since those may be empty."""
    paths = [path_of(need, place) for need in needs_of(case, place) if travels(need)]
    if doubtful := [place.current / word for word in doubtful_folders(case, place)]:
        # Only running the case shows whether it reads these, so they go along if there is room.
        with contextlib.suppress(InputError):
            return _within_limits(paths + doubtful, case, place)
    return _within_limits(paths, case, place)


def _within_limits(paths: list[Path], case: Case, place: Place) -> tuple[list[Path], list[Path]]:
    files = sorted({file for path in paths for file in files_under(path, place)})
    size = sum(file.stat().st_size for file in files)
    if size > MOST_BYTES or len(files) > MOST_FILES:
        largest = max(files, key=lambda file: file.stat().st_size)
        raise InputError(
            f"{case.name} reads {len(files):,} files of {byte_size(size)}, {largest.name} among "
            f"them, and at most {MOST_FILES:,} files of {byte_size(MOST_BYTES)} travel with a "
            "case. Put large data on the workers, and name it by its absolute path there."
        )
    return files, [path for path in paths if path.is_dir()]


def pack(case: Case, place: Place) -> Parcel:
    files, folders = to_send(case, place)
    case = replace(case, git=working_tree(place.current))
    return Parcel(case, place, {f: (f.read_bytes(), f.stat().st_mode) for f in files}, folders)


def serve(parcel: Parcel, gpu: str | None) -> Attempt:
    """Runs the case in a copy of the sender's folders, and returns its results as well."""
    try:
        with scratch_folder() as scratch:
            place = _unpack(parcel, scratch)
            tick = _stop_if_unwanted
            result = attempt(parcel.case, place, scratch, gpu, tick, tick, _set_by_dask())
            made = files_under(place.results, place)
            files = {str(file.relative_to(place.results)): file.read_bytes() for file in made}
            anonymise(result.notebook)  # The sender cannot know this machine's names.
            return replace(result, needs=scrub(result.needs), files=files)
    except (InputError, OSError) as error:
        return Attempt.lost(parcel.case, error)
    except KeyboardInterrupt:  # Dask would take it for the worker's own.
        return Attempt.lost(parcel.case, "Interrupted.", interrupted=True)


def _unpack(parcel: Parcel, scratch: Path) -> Place:
    def copy_of(path: Path) -> Path:
        return scratch.joinpath("files", *Path(os.path.normpath(path)).parts[1:])

    place = Place(copy_of(parcel.place.current), copy_of(parcel.place.beside), scratch / "results")
    folders = [*parcel.folders, *(file.parent for file in parcel.files)]
    for folder in (place.current, place.beside, *map(copy_of, folders)):
        folder.mkdir(parents=True, exist_ok=True)
    for file, (content, mode) in parcel.files.items():
        if not copy_of(file).exists():
            copy_of(file).write_bytes(content)
            copy_of(file).chmod(mode)
    return place


def _set_by_dask() -> list[str]:
    """A nanny holds its worker to one BLAS thread, which would slow every CPU baseline."""
    import dask
    from distributed import get_worker

    imposed = {"PYTHONHASHSEED": 6640} | dask.config.get("distributed.nanny.pre-spawn-environ", {})
    names = [name for name, value in imposed.items() if os.environ.get(name) == str(value)]
    return names if get_worker().nanny else []


def _stop_if_unwanted() -> None:
    """Dask cannot stop a running task, but marks it when its client has gone."""
    from distributed import get_worker

    worker = get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    if task is None or task.state == "cancelled" or worker.status.name.startswith("clos"):
        raise KeyboardInterrupt
