"""`load_runs`: many runs, and their tables."""

import hashlib
import itertools
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from gpunb import display
from gpunb.errors import InputError, suggest
from gpunb.inputs.text import PathLike, as_path
from gpunb.record import format, tables
from gpunb.record.reading import CaseFailed, Reader, files_in, problem_with


@dataclass(frozen=True, repr=False)
class Runs(display.Described):
    records: list[format.Record]  # oldest first
    problems: dict[str, str] = field(default_factory=dict)  # file → what is wrong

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
        return tables.table_of(usable, name)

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
        table = pd.DataFrame(rows, columns=[*columns, "seconds"])
        if any(variants := [record.get("variant") for record in self.records]):
            table.insert(3, "variant", variants)
        return table

    def settings(self) -> pd.DataFrame:
        """What keeps the runs from being repeats, as text, by run id.

        That is each parameter that differs, and the code and inputs where they differ further.
        """
        rows = [{k: str(v) for k, v in record["parameters"].items()} for record in self.records]
        values = pd.DataFrame(rows, index=[record["run_id"] for record in self.records]).fillna("")
        values = values.loc[:, values.nunique() > 1]
        code = [
            [r.get("case_source"), *((p["name"], p["source_hash"]) for p in r["subject"])]
            for r in self.records
        ]
        inputs = [[part["sha256"] for part in record["inputs"]] for record in self.records]
        for label, parts in (("code hash", code), ("input hash", inputs)):
            hashes = [hashlib.sha256(repr(part).encode()).hexdigest()[:8] for part in parts]
            wider = values.assign(**{label: hashes})
            if len(wider.drop_duplicates()) > len(values.assign(**{label: ""}).drop_duplicates()):
                values = wider
        return values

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
        names = {"tables": ", ".join(self.names())} if self.records else {}
        title = f"{display.counted(len(self), 'run')}, {complete:,} of them complete"
        return title, names | self.problems


def load_runs(*paths: PathLike | list[PathLike], lean: bool = False) -> Runs:
    """Load notebooks, records and folders of them. A run found twice counts once.

    A bad file raises if it was named; in a folder it is listed in `.problems`, and the rest load.
    lean: hold samples as arrays, for many runs. `.records` are then no longer plain JSON.
    """
    reader, problems = Reader(lean), dict[str, str]()
    listed = (path if isinstance(path, list | tuple) else [path] for path in paths)
    places = list(map(as_path, itertools.chain.from_iterable(listed)))
    for place in places:
        in_folder = place.is_dir()
        for file in files_in(place):
            try:
                reader.read(file, foreign_is_fine=in_folder)
            except InputError as error:
                if not in_folder and not (isinstance(error, CaseFailed) and error.has_records):
                    raise
                root = place if in_folder and len(places) == 1 else Path()
                problems.update([problem_with(file, root, error)])
    return Runs(reader.records(), problems)
