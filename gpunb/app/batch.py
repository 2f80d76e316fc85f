"""Runs cases one after another into a folder, and then the summary of that folder."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from gpunb.app.execution import Execution, execute
from gpunb.app.parameters import declared_by
from gpunb.app.plan import Case
from gpunb.app.sharing import anonymise, save_notebook
from gpunb.files import bundled, file_stem
from gpunb.inputs.notebooks import joined
from gpunb.privacy import scrub
from gpunb.record.reading import Reader
from gpunb.record.run import new_run_id


@dataclass(frozen=True)
class Outcome:
    path: Path
    error: str | None


def run_batch(cases: list[Case], folder: Path) -> tuple[list[Outcome], Outcome]:
    """A failed case does not stop the others. Returns their outcomes, and the summary's."""
    folder.mkdir(parents=True, exist_ok=True)
    layout = "{desc} {bar} {n}/{total} [{elapsed}, {remaining} left]"
    # Without a terminal there is no bar, only the line for each case.
    with tqdm(total=len(cases) + 1, bar_format=layout, leave=False, disable=None) as progress:
        outcomes = []
        for number, case in enumerate(cases, 1):
            progress.set_description_str(case.name)
            started = time.monotonic()
            outcome = _run_case(case, folder, progress.refresh)
            outcomes.append(outcome)
            ending = f"FAILED. {outcome.error}\n    See {outcome.path}" if outcome.error else "ok"
            seconds = time.monotonic() - started
            progress.write(f"[{number}/{len(cases)}] {case.name} ({seconds:.0f} s): {ending}")
            sys.stdout.flush()
            progress.update()
        progress.set_description_str("summary")
        summary = Case("summary", declared_by(bundled("notebooks") / "summary.ipynb"), {})
        execution = execute(summary, folder, progress.refresh)
        return outcomes, _save(execution, execution.error, folder / "summary.ipynb")


def _run_case(case: Case, folder: Path, tick: Callable[[], object]) -> Outcome:
    execution = execute(case, folder, tick)
    records = Reader().in_notebook(execution.notebook, case.name)
    error = execution.error
    if not error and any(record["status"] != "complete" for record in records):
        error = "A check failed."
    code = [joined(cell["source"]) for cell in execution.notebook["cells"] if "outputs" in cell]
    if not error and not records and any("start_run(" in source for source in code):
        error = "The notebook left no record. End it with run.finish()."
    run_id = records[-1]["run_id"] if records else new_run_id()
    name = f"{file_stem(scrub(case.name))}-{run_id}{'.failed' if error else ''}.ipynb"
    return _save(execution, error, folder / name)


def _save(execution: Execution, error: str | None, path: Path) -> Outcome:
    notebook = execution.notebook
    notebook["metadata"].setdefault("gpunb", {})["error"] = scrub(error, words=True)
    anonymise(notebook)
    save_notebook(notebook, path)
    if execution.interrupted:
        raise KeyboardInterrupt
    return Outcome(path, error)
