"""Reading records back from files, notebooks and folders."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from gpunb import display
from gpunb.errors import InputError, suggest
from gpunb.inputs import notebooks
from gpunb.inputs.text import PathLike, as_path, parse_json, read_json
from gpunb.privacy import scrub
from gpunb.record import format, results

_SUFFIXES = (".ipynb", ".json", ".json.gz")


class NoRecord(InputError):
    """A notebook is whole, but holds no record."""


class CaseFailed(NoRecord):
    """A notebook holds no record because its case failed."""


@dataclass(frozen=True, repr=False)
class Runs(display.Described):
    records: list[format.Record]  # oldest first
    problems: dict[str, str] = field(default_factory=dict)  # file → why it gave no record

    def __len__(self) -> int:
        return len(self.records)

    def table(
        self, name: str, *, experiment: str | None = None, include_failed: bool = False
    ) -> pd.DataFrame:
        """The results called `name` of every complete run, with their run, device and source."""
        records = [record for record in self.records if experiment in (None, record["experiment"])]
        if experiment and not records:
            known = (record["experiment"] for record in self.records)
            raise InputError(f"No run is of {experiment!r}. {suggest(experiment, known)}")
        usable = [record for record in records if include_failed or record["status"] == "complete"]
        if records and not usable:
            raise InputError(
                "None of these runs is complete. Pass include_failed=True to read them."
            )
        return results.table_of(usable, name)

    def names(self) -> list[str]:
        """The names that `table` takes."""
        return list(dict.fromkeys(e["name"] for record in self.records for e in record["results"]))

    def overview(self) -> pd.DataFrame:
        """One row for each run."""
        rows = [
            (
                *(record[key] for key in ("run_id", "experiment", "case", "repeat", "status")),
                f"{record['device']['kind']}: {record['device']['name']}",
                f"{sum(check['ok'] for check in record['checks'])} of {len(record['checks'])}",
                round(record["seconds"], 1),
            )
            for record in self.records
        ]
        columns = ["run_id", "experiment", "case", "repeat", "status", "device", "checks passed"]
        return pd.DataFrame(rows, columns=[*columns, "seconds"])

    def checks(self) -> pd.DataFrame:
        """One row for each check of each run."""
        rows = [
            (record["run_id"], record["experiment"], check["name"], check["ok"], check["detail"])
            for record in self.records
            for check in record["checks"]
        ]
        return pd.DataFrame(rows, columns=["run_id", "experiment", "check", "ok", "detail"])

    def describe(self) -> tuple[str, dict[str, str]]:
        complete = sum(record["status"] == "complete" for record in self.records)
        tables = {"tables": ", ".join(self.names())} if self.records else {}
        return f"{len(self)} runs, {complete} of them complete", tables | self.problems


def load_runs(*paths: PathLike | list[PathLike]) -> Runs:
    """Load notebooks, records and folders of them. A run found twice counts once.

    A bad file raises if it was named; in a folder it is listed in `.problems`, and the rest load.
    """
    found: list[format.Record] = []
    problems: dict[str, str] = {}
    listed = (path if isinstance(path, list | tuple) else [path] for path in paths)
    for path in map(as_path, itertools.chain.from_iterable(listed)):
        if not path.is_dir():
            found += read_records(path)
            continue
        for file in files_in(path):
            try:
                found += read_records(file, foreign_is_fine=True)
            except InputError as error:
                problems.update([problem_with(file, path, error)])
    distinct = {record["run_id"]: record for record in found}
    return Runs([distinct[run_id] for run_id in sorted(distinct)], problems)


def problem_with(file: Path, folder: Path, error: InputError) -> tuple[str, str]:
    """The file's name within the folder, and what is wrong with it, both fit to share."""
    return scrub(str(file.relative_to(folder))), scrub(str(error).replace(str(file), "This file"))


def read_records(file: Path, foreign_is_fine: bool = False) -> list[format.Record]:
    return records_in(read_json(file, notebooks.MOST_BYTES), file, foreign_is_fine)


def records_in(document: Any, file: Path, foreign_is_fine: bool = False) -> list[format.Record]:
    """`document` is the file's JSON."""
    if file.suffix.lower() != ".ipynb":
        if foreign_is_fine and not format.is_record(document):
            return []
        return [format.checked(document, str(file))]
    notebook = notebooks.checked_notebook(document, file)
    records = embedded_records(notebook, str(file))
    marks = notebook["metadata"].get("gpunb")
    marks = marks if isinstance(marks, dict) else {}
    if records or marks.get("role") == "summary":
        return records
    if marks.get("error"):
        raise CaseFailed(f"{file} is a case that did not finish: {marks['error']}")
    raise NoRecord(
        f"{file} holds no record: it never reached run.finish(), or its outputs were cleared. "
        "Run it again, or load its .json record."
    )


def embedded_records(notebook: notebooks.Notebook, origin: str) -> list[format.Record]:
    texts = [output.get("data", {}).get(format.MIME_TYPE) for output in notebooks.outputs(notebook)]
    where = f"The record in {origin}"
    return [format.checked(parse_json(notebooks.joined(t), where), where) for t in texts if t]


def files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        # Hidden ones are Jupyter's checkpoints, and files still being written.
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(_SUFFIXES) and not name.startswith("."):
                yield Path(parent, name)
