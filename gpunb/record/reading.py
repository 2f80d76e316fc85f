"""Reading records from files and notebooks, as data only."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpunb.errors import InputError
from gpunb.inputs import notebooks
from gpunb.inputs.notebooks import MOST_BYTES, Notebook
from gpunb.inputs.text import parse_json, read_text
from gpunb.privacy import scrub
from gpunb.record import format, tables

_SUFFIXES = (".ipynb", ".json", ".json.gz")
RETRIED = ".retried"  # where `gpunb run --resume` puts the failures that it has mended


class NoRecord(InputError):
    """A notebook is whole, but holds no finished work."""


class CaseFailed(NoRecord):
    """`gpunb run` marked a notebook as failed."""

    has_records = False


class Reader:
    """Collects records. One that is both in a notebook and in a file is parsed once."""

    def __init__(self, lean: bool = False) -> None:
        self._lean = lean
        self._by_text: dict[bytes, format.Record] = {}

    def records(self) -> list[format.Record]:
        """Oldest first."""
        distinct = {record["run_id"]: record for record in self._by_text.values()}
        return [distinct[run_id] for run_id in sorted(distinct)]

    def read(self, file: Path, foreign_is_fine: bool = False) -> Any:
        """Returns the file's JSON if it is of some other kind, and that is fine."""
        if is_notebook(file):
            self.read_notebook(notebooks.read_notebook(file), file)
            return None
        document = self._read_text(read_text(file, MOST_BYTES), str(file), foreign_is_fine)
        return None if format.is_record(document) else document

    def in_cell(self, cell: dict[str, Any], origin: object) -> list[format.Record]:
        """`origin` names the notebook."""
        where = f"The record in {origin}"
        texts = [out.get("data", {}).get(format.MIME_TYPE) for out in cell.get("outputs", ())]
        try:
            return [self._read_text(notebooks.joined(text), where) for text in texts if text]
        except TypeError:
            raise InputError(f"{where} is not text: it was edited or damaged.") from None

    def in_notebook(self, notebook: Notebook, origin: object) -> list[format.Record]:
        return [record for cell in notebook["cells"] for record in self.in_cell(cell, origin)]

    def read_notebook(self, notebook: Notebook, file: Path) -> None:
        records, marks = self.in_notebook(notebook, file), marks_of(notebook)
        if marks.get("role") == "summary":
            return
        if marks.get("error"):
            failure = CaseFailed(f"{file} is a case that did not finish: {marks['error']}")
            failure.has_records = bool(records)
            raise failure
        if records:
            return
        if not any(notebooks.outputs(notebook)):
            cause = "it has no outputs, so they were stripped or it never ran"
        else:
            cause = "it never reached run.finish(), or that cell's output was cleared"
        raise NoRecord(f"{file} holds no record: {cause}. Run it again, or load its .json record.")

    def _read_text(self, text: str, origin: str, foreign_is_fine: bool = False) -> Any:
        digest = hashlib.sha256(text.encode(errors="replace")).digest()
        if digest not in self._by_text:
            if foreign_is_fine and _is_json_lines(text):
                return None
            document = parse_json(text, origin)
            if foreign_is_fine and not format.is_record(document):
                return document
            record = format.checked(document, origin, text)
            try:
                if self._lean:
                    tables.shrink(record)
            except (TypeError, ValueError) as fault:
                raise InputError(f"{origin} is malformed: {str(fault)[:200]}") from None
            self._by_text[digest] = record
        return self._by_text[digest]


def _is_json_lines(text: str) -> bool:
    """Logs are often kept so, under a name that ends in .json."""
    return text[:1] == "{" and "}\n{" in text[:100_000] and format.FORMAT not in text[:100]


def is_notebook(file: Path) -> bool:
    return file.name.lower().removesuffix(".gz").endswith(".ipynb")


def marks_of(notebook: Notebook) -> dict[str, Any]:
    """What gpunb keeps in a notebook's metadata."""
    marks = notebook["metadata"].get("gpunb")
    return marks if isinstance(marks, dict) else {}


def problem_with(file: Path, folder: Path, error: InputError) -> tuple[str, str]:
    """The file's name within the folder, and what is wrong with it, both fit to share."""
    why = str(error).replace(f"in {file}", "in this file").replace(str(file), "This file")
    name = file.relative_to(folder) if file.is_relative_to(folder) else file
    return scrub(str(name)), scrub(why)


def files_in(place: Path) -> Iterator[Path]:
    """The notebooks and records in a folder. Anything else stands for itself."""
    if not place.is_dir():
        yield place
    for parent, folders, names in os.walk(place):
        # Hidden ones are Jupyter's checkpoints, retried cases, and files still being written.
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        # A copy of the folder that was brought up to date has those in both places.
        retried = {file.name for file in Path(parent, RETRIED).glob("*")}
        for name in sorted(set(names) - retried):
            if name.lower().endswith(_SUFFIXES) and not name.startswith("."):
                yield Path(parent, name)
