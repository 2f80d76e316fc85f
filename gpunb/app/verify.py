"""`gpunb verify`: what a notebook or a record can show about itself."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpunb.app.sharing import hash_as_run
from gpunb.display import counted, one_line
from gpunb.errors import InputError
from gpunb.inputs.notebooks import error_of, is_code, joined, read_notebook
from gpunb.record.format import Edited, Record
from gpunb.record.loading import CaseFailed, Reader, files_in, is_notebook, marks_of

CAVEAT = (
    "A hash catches accidents. It is no signature: whoever edits a record can hash it again.\n"
    "Only the record and the code are covered, not the text, tables and pictures on show; "
    "`gpunb report` draws from the record alone."
)
_MOST_CELLS_NAMED = 5

Cell = dict[str, Any]


@dataclass
class Findings:
    """On one file."""

    file: Path
    lines: list[tuple[str, str]] = field(default_factory=list)
    passed: bool = True
    is_bad_input: bool = False

    def note(self, topic: str, text: str, ok: bool = True) -> None:
        self.lines.append((topic, text if ok else f"FAILED: {text}"))
        self.passed &= ok

    def __str__(self) -> str:
        warned = any(topic == "warning" for topic, _ in self.lines)
        verdict = "FAILED" if not self.passed else "OK, with warnings" if warned else "OK"
        lines = (f"  {topic:<8} {one_line(text, 500)}" for topic, text in self.lines)
        return "\n".join([f"{one_line(self.file)}: {verdict}", *lines])


def verify(paths: list[Path]) -> Iterator[Findings]:
    """A file that cannot be read fails, and the rest go on. Summaries are passed over."""
    for path in paths:
        in_folder = path.is_dir()
        files = list(files_in(path))
        for file in files or [path]:
            findings = Findings(file)
            try:
                if not files:
                    raise InputError(f"{path} holds no notebook or record.")
                _examine(file, findings, in_folder)
            except InputError as error:
                findings.is_bad_input = file == path and not isinstance(error, Edited)
                findings.note("record", str(error), ok=False)
            if findings.lines:
                yield findings


def _examine(file: Path, findings: Findings, in_folder: bool) -> None:
    reader = Reader(lean=True)
    if not is_notebook(file):
        reader.read(file, foreign_is_fine=in_folder)
        for record in reader.records():
            _describe(record, findings)
            findings.note("source", "not checked: that takes the notebook")
        return
    notebook = read_notebook(file)
    try:
        reader.read_notebook(notebook, file)
    except CaseFailed:
        findings.note("case", str(marks_of(notebook)["error"]), ok=False)
    cells = [cell for cell in notebook["cells"] if is_code(cell) and joined(cell["source"]).strip()]
    holders = [
        (record, cell) for cell in notebook["cells"] for record in reader.in_cell(cell, file)
    ]
    end = len(cells)
    for record, holder in holders:
        _describe(record, findings)
        end = next((n for n, cell in enumerate(cells, 1) if cell is holder), len(cells))
        _check_source(record, cells[:end], findings)
    if end < len(cells):
        findings.note("note", f"{counted(len(cells) - end, 'cell')} after the record: not covered")


def _describe(record: Record, findings: Findings) -> None:
    what = f"{record['run_id']} of {record['experiment']}, started {record['started']}"
    complete = record["status"] == "complete"
    findings.note("run", what if complete else f"{what}, is {record['status']}", complete)
    findings.note("record", f"whole and unedited; format {record['version']}")
    if values := ", ".join(f"{name}={value!r}" for name, value in record["parameters"].items()):
        findings.note("with", values)
    device = record["device"]
    driver = f"driver {device['driver_version']}" if device["driver_version"] else None
    about = filter(None, (device["name"], device["uuid"], driver))
    findings.note("device", f"{device['kind'].upper()}: {', '.join(about)}")
    for check in record["checks"]:
        text = f"{check['name']}. {check['detail']}"
        findings.note("check", f"passed: {text}" if check["ok"] else text, check["ok"])
    if not record["checks"]:
        findings.note("check", "none was made")


def _check_source(record: Record, cells: list[Cell], findings: Findings) -> None:
    """`cells` are those with code, down to the one that holds the record."""
    if (history := record.get("cells")) is None:
        findings.note("warning", "The record lists no cells, so the source cannot be checked.")
        return
    hashes, ran = [hash_as_run(cell) for cell in cells], set(history)
    strange = [n for n, digest in enumerate(hashes) if digest not in ran]
    edited = [n for n in strange if _count_of(cells[n]) or cells[n].get("outputs")]
    unrun = sorted(set(strange) - set(edited))
    gone = ran - set(hashes)
    # One that was changed, run and changed back shows code that ran, but not last.
    last_run = dict(enumerate(history, 1))
    edited += [
        n
        for n, cell in enumerate(cells)
        if n not in strange and last_run.get(_count_of(cell)) in gone
    ]
    # By hand, people run a cell, mend it and run it again. `gpunb run` goes through once.
    if edited or (gone and record["case"]):
        text = f"{_named(edited, cells)}: edited, not what ran" if edited else "a cell was removed"
        findings.note("source", text, ok=False)
        return
    findings.note("source", f"{len(cells) - len(unrun)} of {len(cells)} code cells are what ran")
    if unrun:
        findings.note("warning", f"Never ran as it stands: {_named(unrun, cells)}.")
    if gone:
        findings.note(
            "warning", f"{counted(len(gone), 'cell')} ran but changed or went afterwards."
        )
    if raised := [n for n, cell in enumerate(cells) if error_of(cell)]:
        findings.note("warning", f"Ended in an error: {_named(raised, cells)}.")
    counts = list(filter(None, map(_count_of, cells)))
    later = iter(history)
    in_order = all(digest in later for digest in hashes if digest in ran)
    if not in_order or any(a >= b for a, b in itertools.pairwise(counts)):
        findings.note("warning", "The cells ran out of order. Restart the kernel and run them all.")
    elif not gone and len(history) > len(cells) - len(unrun):
        findings.note("warning", "Some cells ran more than once.")


def _count_of(cell: Cell) -> int:
    count = cell.get("execution_count")
    return count if type(count) is int else 0


def _named(places: list[int], cells: list[Cell]) -> str:
    shown = places[:_MOST_CELLS_NAMED]
    names = (f"code cell {n + 1} ({one_line(joined(cells[n]['source']), 30)})" for n in shown)
    return ", ".join(names) + (" and more" if shown != places else "")
