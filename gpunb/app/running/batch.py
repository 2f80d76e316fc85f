"""Runs cases into a folder, and then the summary of that folder."""

import contextlib
import hashlib
from pathlib import Path

from gpunb.app.running.cards import machine_lock
from gpunb.app.running.case import Case, Place
from gpunb.app.running.execution import execute, scratch_folder
from gpunb.app.running.folder import Outcome, ResultFolder, save_marked
from gpunb.app.running.painter import Painter
from gpunb.app.running.parameters import declared_by
from gpunb.app.running.progress import Progress
from gpunb.app.running.sites import Site
from gpunb.errors import InputError
from gpunb.files import bundled
from gpunb.inputs.notebooks import read_notebook
from gpunb.record.reading import marks_of


def run_batch(
    cases: list[Case], folder: ResultFolder, site: Site, skipped: int = 0
) -> tuple[list[Outcome], Outcome]:
    """A failed case does not stop the others. Returns their outcomes, and the summary's."""
    folder.path.mkdir(parents=True, exist_ok=True)
    outcomes = []
    with (
        contextlib.closing(Progress(cases, skipped)) as progress,
        contextlib.closing(Painter(progress)) as painter,
    ):
        for case, attempt in site.run(cases, folder.path, progress, painter.catch_up):
            outcomes.append(folder.save(case, attempt))
            if attempt.interrupted:
                raise KeyboardInterrupt
            progress.ended(case, outcomes[-1], attempt.seconds)
            painter.put_off(outcomes[-1].path)
        progress.now("summary")
        summary = _summarise(folder.path, progress, painter)
        painter.catch_up()
        return outcomes, summary


def _summarise(folder: Path, progress: Progress, painter: Painter) -> Outcome:
    case = Case("summary", declared_by(bundled("notebooks") / "summary.ipynb"), {})
    path = _summary_path(folder)
    name = hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]
    try:
        # Of two batches in one folder, the summary that is saved last must have been read last.
        with machine_lock(name, progress.tick), scratch_folder() as scratch:
            place = Place.here(case, folder)
            result = execute(case, place, scratch, progress.tick, meanwhile=painter.catch_up)
            if result.interrupted:
                raise KeyboardInterrupt
            outcome = save_marked(result.notebook, path, result.error)
            painter.draw(path)
            return outcome
    except OSError as error:
        return Outcome(path, f"It could not be saved: {error.strerror}.")


def _summary_path(folder: Path) -> Path:
    """A notebook of that name that `gpunb run` did not write is the user's own."""
    path = folder / "summary.ipynb"
    with contextlib.suppress(InputError):
        if "error" not in marks_of(read_notebook(path)):
            return folder / "summary-of-runs.ipynb"
    return path
