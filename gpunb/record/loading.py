"""Reading runs from records and notebooks, as data only: `load_runs` and the bundled runs."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from gpunb import display
from gpunb.display import markdown_text
from gpunb.errors import InputError, suggest
from gpunb.explanation import Explanation
from gpunb.files import bundled
from gpunb.inputs import notebooks
from gpunb.inputs.notebooks import MOST_BYTES, Notebook
from gpunb.inputs.text import PathLike, as_path, parse_json, read_text
from gpunb.privacy import scrub
from gpunb.record import format, results

_SUFFIXES = (".ipynb", ".json", ".json.gz")
RETRIED = ".retried"  # where `gpunb run --resume` puts the failures that it has mended
FAILED = ".failed.ipynb"  # how it ends the name of a failed case's notebook


@dataclass(frozen=True, repr=False)
class Runs(display.Described):
    """Stored runs, as `load_runs` gives them. `len` counts them.

    Attributes:
        records: Each run's record as a dict, oldest first.
        problems: What is wrong with each file that gave no usable record, by its name.

    Example:
        >>> runs = gpunb.load_runs("data/runs")
        >>> runs.table(runs.names()[0])
    """

    records: list[format.Record]  # oldest first
    problems: dict[str, str] = field(default_factory=dict)  # file → what is wrong

    def __len__(self) -> int:
        return len(self.records)

    def table(
        self, name: str, *, experiment: str | None = None, include_failed: bool = False
    ) -> pd.DataFrame:
        """Gather one table from every run.

        Args:
            name: The name that was given to `Run.add`.
            experiment: Read the runs of this experiment only.
            include_failed: Read failed and interrupted runs too.

        Returns:
            A DataFrame with `run_id`, `experiment`, `device`, `source`, any `variant`, the axes
            and the results. A measurement is one row, with its samples and their statistics in
            seconds. A comparison is one row too, with its verdict and both sides' samples. Runs
            that were made in a git repository have their commit in `git_revision`. If they span
            commits and some had uncommitted changes, `git_modified` marks those.

        Example:
            >>> runs.table("time", experiment="saxpy").groupby("n")["median"].median()
        """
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

    def explanations(self, name: str) -> list[Explanation]:
        """Read back whole what `explain` gave. `table` gives only its kernels.

        Args:
            name: The name that was given to `Run.add`.

        Returns:
            The explanations of that name in the complete runs, oldest first.

        Example:
            >>> base, new = runs.explanations("why")
            >>> new.changes_from(base)
        """
        complete = (record for record in self.records if record["status"] == "complete")
        entries = [e for record in complete for e in record["results"] if "explanation" in e]
        if name not in (names := [entry["name"] for entry in entries]):
            raise InputError(f"No explanation is named {name!r}. {suggest(name, names)}")
        return [results.explanation_in(entry) for entry in entries if entry["name"] == name]

    def names(self) -> list[str]:
        """List the tables that the runs hold.

        Returns:
            The names that `table` takes.

        Example:
            >>> tables = {name: runs.table(name) for name in runs.names()}
        """
        return list(dict.fromkeys(e["name"] for record in self.records for e in record["results"]))

    def overview(self) -> pd.DataFrame:
        """List the runs.

        Returns:
            A DataFrame with each run's id, experiment, case, status, device, checks and seconds.

        Example:
            >>> runs.overview().query("status != 'complete'")
        """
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
        """Show what keeps the runs from being repeats of each other.

        Returns:
            A DataFrame of text, indexed by run id. It has each parameter that differs, and a
            "commit", "code hash" or "input hash" if the runs differ in those as well.

        Example:
            >>> runs.table("time").join(runs.settings(), on="run_id")
        """
        rows = [{k: str(v) for k, v in record["parameters"].items()} for record in self.records]
        values = pd.DataFrame(rows, index=[record["run_id"] for record in self.records]).fillna("")
        values = values.loc[:, values.nunique() > 1]
        code = list(map(code_version, self.records))
        inputs = [_short_hash([part["sha256"] for part in r["inputs"]]) for r in self.records]
        commits = [(record.get("git") or {}).get("revision", "")[:10] for record in self.records]
        # A commit is the better name for a version of the code, but a commit alone is no change.
        names = [("commit", commits)] if len(set(code)) > 1 and "commit" not in values else []
        for label, hashes in (*names, ("code hash", code), ("input hash", inputs)):
            wider = values.assign(**{label: hashes})
            if len(wider.drop_duplicates()) > len(values.assign(**{label: ""}).drop_duplicates()):
                values = wider
        return values

    def checks(self) -> pd.DataFrame:
        """List the checks that the runs made.

        Returns:
            A DataFrame with the columns `run_id`, `experiment`, `check`, `ok` and `detail`.

        Example:
            >>> runs.checks().query("not ok")
        """
        rows = [
            (record["run_id"], record["experiment"], check["name"], check["ok"], check["detail"])
            for record in self.records
            for check in record["checks"]
        ]
        return pd.DataFrame(rows, columns=["run_id", "experiment", "check", "ok", "detail"])

    def describe(self) -> tuple[str, dict[str, str]]:
        """The title and the rows that are shown when the runs are displayed."""
        complete = sum(record["status"] == "complete" for record in self.records)
        names = {"tables": ", ".join(self.names())} if self.records else {}
        title = f"{display.counted(len(self), 'run')}, {complete:,} of them complete"
        return title, names | self.problems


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
        self._failed: set[str] = set()  # the runs of cases that failed, perhaps after `finish`
        self._searched: set[Path] = set()  # the folders whose failed cases are known

    def records(self) -> list[format.Record]:
        """Oldest first. A run counts as failed if its case did, whatever its record says."""
        distinct = {record["run_id"]: record for record in self._by_text.values()}
        for run_id in self._failed & distinct.keys():
            if distinct[run_id]["status"] == "complete":
                distinct[run_id] = distinct[run_id] | {"status": "failed"}
        return [distinct[run_id] for run_id in sorted(distinct)]

    def read(self, file: Path, foreign_is_fine: bool = False) -> Any:
        """Returns the file's JSON if it is of some other kind, and that is fine."""
        if is_notebook(file):
            self.read_notebook(notebooks.read_notebook(file), file)
            return None
        document = self._read_text(read_text(file, MOST_BYTES), str(file), foreign_is_fine)
        if not format.is_record(document):
            return document
        if document["case"] and file.parent not in self._searched:
            self._searched.add(file.parent)
            for failure in file.parent.glob(f"*{FAILED}"):
                with contextlib.suppress(InputError):
                    self._note_failure(marks_of(notebooks.read_notebook(failure)))
        return None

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
            self._note_failure(marks, records)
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

    def _note_failure(self, marks: dict[str, Any], records: Iterable[format.Record] = ()) -> None:
        error = str(marks.get("error") or "")
        if error and not error.startswith(format.RecordNotWritten.__name__):
            self._failed.update(record["run_id"] for record in records)
            with contextlib.suppress(KeyError, TypeError):  # The marks may have been edited.
                self._failed.update(marks["case"]["runs"])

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
                    results.shrink(record)
            except (TypeError, ValueError) as fault:
                raise InputError(f"{origin} is malformed: {str(fault)[:200]}") from None
            self._by_text[digest] = record
        return self._by_text[digest]


@dataclass(frozen=True)
class Recording:
    runs: Runs  # none, if gpunb has no such run
    banner: str  # in Markdown


def load_runs(*paths: PathLike | list[PathLike], lean: bool = False) -> Runs:
    """Load stored runs. Nothing in them is executed, and a run that is found twice counts once.

    Args:
        *paths: Executed notebooks, `.json` or `.json.gz` records, folders, or lists of those.
        lean: Hold samples as arrays, in a quarter of the memory. `.records` are then no longer
            plain JSON.

    Returns:
        The `Runs`. A bad file or a failed case in a folder is listed in their `.problems`.
        A run whose case failed after `finish` has the status "failed".

    Raises:
        InputError: If a file that you named is missing, damaged or of a newer format.

    Example:
        >>> gpunb.load_runs("data/runs", "from-a-colleague.ipynb").overview()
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


def recording_of(experiment: str) -> Recording:
    """Load the run that gpunb bundles for an experiment which needs a GPU.

    Args:
        experiment: Its name, such as "scheduling".

    Returns:
        An object with the `.runs`, whose source is "recorded", and a `.banner` in Markdown that
        tells the reader so. If there is no such run, the runs are empty and the banner says that.

    Example:
        >>> gpunb.recording_of("scheduling").runs.names()
    """
    folders = bundled("data/recordings"), *sorted(bundled("data/reference").glob("*"))
    paths = (folder / f"{experiment}.json.gz" for folder in folders)
    if not (path := next(filter(Path.exists, paths), None)):
        return Recording(Runs([]), "> **This needs a GPU,** and gpunb holds no recorded run of it.")
    (record,) = load_runs(path).records
    origin = f"{record['device']['name']} on {record['started'][:10]}, run {record['run_id']}"
    entries = [
        entry | {"axes": entry["axes"] | {"source": "recorded"}} for entry in record["results"]
    ]
    banner = f"> **Recorded on {markdown_text(origin)}.** These were not measured here."
    return Recording(Runs([record | {"results": entries}]), banner)


def without_replaced(runs: Runs) -> Runs:
    """Leaves out what a notebook saved before its user went on, since the later record has it.

    A complete run of another version of the code stays, as it shows the change.
    """
    later = {run_id: record for record in runs.records for run_id in record.get("continues", ())}

    def stays(record: format.Record) -> bool:
        successor = later.get(record["run_id"])
        is_complete = record["status"] == "complete"
        return not successor or (is_complete and code_version(record) != code_version(successor))

    return Runs(list(filter(stays, runs.records)), runs.problems)


def code_version(record: format.Record) -> str:
    """A short hash of the code under test, and of what else `gpunb run` found the case to run."""
    parts = [record.get("case_source"), *((p["name"], p["source_hash"]) for p in record["subject"])]
    if parts == [None] and record.get("git"):  # Nothing else tells versions apart.
        parts = [record["git"]["revision"]]
    return _short_hash(parts)


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
