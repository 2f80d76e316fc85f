"""The folder that a batch writes to, and which cases have finished there.

Its notebooks are the only state that --resume reads.
"""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpunb.app.running.plan.case import Attempt, Case, Outcome, Place, Variant
from gpunb.app.running.resume.dependencies import Digests, digests_of, travels
from gpunb.app.sharing import anonymise, save_notebook, scrub_error
from gpunb.errors import InputError
from gpunb.files import file_stem, write_atomically
from gpunb.inputs.notebooks import Notebook, read_notebook
from gpunb.privacy import restore, scrub
from gpunb.record.loading import FAILED, RETRIED, Reader, marks_of
from gpunb.record.run import new_run_id

MARKS_VERSION = 1

FINISHED = "finished"


class FolderFull(Exception):
    """Not even a note of failure can be written, so later cases would be lost too."""


@dataclass(frozen=True)
class _Failure:
    key: str
    name: tuple[str, int] | None  # with its repeat, if the case has been edited since
    files: list[Path]


class ResultFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.finished: dict[str, list[Digests]] = defaultdict(list)  # by the case's key
        self._failures: list[_Failure] = []

    def recall(self, cases: list[Case]) -> None:
        """Learn what earlier batches left here. A file that is not whole counts for nothing."""
        variants = {case.variant.name for case in cases}
        keys = {case.key(verbatim): case.key() for case in cases for verbatim in (False, True)}
        for file in (f for name in variants for f in sorted((self.path / name).glob("*.ipynb"))):
            with contextlib.suppress(InputError, KeyError, TypeError, AttributeError):
                notebook = read_notebook(file)
                marks = marks_of(notebook)
                case = marks["case"]
                if case["version"] != MARKS_VERSION:
                    continue
                key = keys.get(case["key"], case["key"])
                if marks["error"]:
                    records = [r for run in case["runs"] for r in file.parent.glob(f"*-{run}.json")]
                    name = None if case["key"] in keys else (case["name"], case["repeat"])
                    self._failures.append(_Failure(key, name, [*records, file]))
                elif case["runs"] == _run_ids(notebook):
                    needs = {restore(need): digest for need, digest in case["needs"].items()}
                    self.finished[key].append(needs)

    def prepare(self, cases: list[Case]) -> None:
        """Make the folder, and refuse it if these cases' results could not be saved there."""
        for folder in sorted({self.path, *(self.path / case.variant.name for case in cases)}):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryFile(dir=folder, prefix=".", buffering=0) as probe:
                    probe.write(b"\n")
            except OSError as fault:
                raise InputError(
                    f"Results cannot be written to {folder}: {fault.strerror}. "
                    "Choose another folder with --out."
                ) from None

    def save(self, case: Case, attempt: Attempt) -> Outcome:
        try:
            for name, content in attempt.files.items():
                write_atomically(self.path / name, content)
            outcome = _write(case, attempt, self.path / case.variant.name)
        except OSError as fault:
            return self._rescue(case, attempt, fault)
        if not outcome.error:
            self._retire_failures_of(case)
        return outcome

    def _rescue(self, case: Case, attempt: Attempt, fault: OSError) -> Outcome:
        error = f"Its notebook could not be saved: {fault.strerror}."
        with contextlib.suppress(OSError):  # The temporary folder may be on another disk.
            copy = _write(case, attempt, Path(tempfile.gettempdir(), "gpunb-rescued"))
            error += f" A copy is in {copy.path}."
        try:
            return _write(case, Attempt.lost(case, error), self.path / case.variant.name)
        except OSError:
            raise FolderFull(f"{case.label} ran. {error}") from None

    def _retire_failures_of(self, case: Case) -> None:
        """Left in view, they would fail `gpunb compare` and be listed in every summary."""
        folder = self.path / case.variant.name
        key, name = case.key(), (scrub(case.name), case.repeat)
        for failure in self._failures:
            if failure.files[-1].parent == folder and (failure.key == key or failure.name == name):
                for file in failure.files:
                    with contextlib.suppress(OSError):  # Another batch may have moved it.
                        (folder / RETRIED).mkdir(exist_ok=True)
                        file.rename(folder / RETRIED / file.name)


def save_marked(notebook: Notebook, path: Path, error: str | None, **marks: Any) -> Outcome:
    anonymise(notebook)
    marks["error"] = scrub_error(error, notebook)
    notebook["metadata"]["gpunb"] = marks_of(notebook) | marks
    save_notebook(notebook, path)
    return Outcome(path, error)


def failure_named(file: str) -> tuple[str, str] | None:
    """The notebook and the run's id, if a batch gave that name to a failed case's file."""
    parts = Path(file).name.removesuffix(FAILED).split("-")
    return (parts[0], "-".join(parts[-2:])) if file.endswith(FAILED) else None


def _write(case: Case, attempt: Attempt, folder: Path) -> Outcome:
    runs = _run_ids(attempt.notebook)
    if attempt.error:  # A kernel that dies may have written a record, but not yet shown it.
        runs = list(dict.fromkeys(runs + attempt.runs))
    described = {
        "version": MARKS_VERSION,
        "name": scrub(case.name),
        "repeat": case.repeat,
        "key": case.key(),
        "needs": scrub(attempt.needs),
        "runs": runs,
    }
    name = f"{file_stem(scrub(case.name))}-{runs[-1] if runs else new_run_id()}"
    path = folder / (name + (FAILED if attempt.error else ".ipynb"))
    return save_marked(attempt.notebook, path, attempt.error, case=described)


def _run_ids(notebook: Notebook) -> list[str]:
    try:
        return [record["run_id"] for record in Reader().in_notebook(notebook, "the notebook")]
    except InputError:
        return []


def resume_status(
    cases: list[Case],
    folder: ResultFolder,
    digests_there: Callable[[list[str], Variant, Place], Digests],
) -> list[str]:
    """For each case: FINISHED, what has changed since it finished, or nothing.

    `digests_there` looks at the machine that would run the cases.
    """
    folder.recall(cases)
    known: dict[object, Digests] = {}

    def changes(case: Case, then: Digests) -> list[str]:
        place = Place.here(case, folder.path)
        now = known.setdefault((case.variant, place), {})
        unknown = then.keys() - now.keys()
        now |= digests_of(filter(travels, unknown), case.variant, place)
        if fixed := [need for need in unknown if not travels(need)]:
            now |= digests_there(fixed, case.variant, place)
        return sorted({need.partition(":")[2] for need in then if now[need] != then[need]})

    found = []
    for case in cases:
        earlier = folder.finished.get(case.key(), [])
        changed = [changes(case, then) for then in earlier]
        if [] in changed:
            del earlier[changed.index([])]  # A plan may list one case twice.
            found.append(FINISHED)
        else:
            found.append(f"{', '.join(changed[-1][:3])} changed" if changed else "")
    return found
