"""A run in progress. Nothing is written until it ends, so a killed run leaves no record."""

import datetime
import secrets
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpunb import display, files, git
from gpunb.comparison import Sweep
from gpunb.device import Device, device_info, resolve_device
from gpunb.device.selection import require_whole_card
from gpunb.errors import CellsOutdated, CheckFailed, InputError, whole_number
from gpunb.privacy import scrub, scrub_code
from gpunb.record import format, jupyter, provenance, results
from gpunb.record.cells import Cell, Cells, Item
from gpunb.record.values import plain

_PARTS = ("inputs", "results", "checks")


@dataclass(frozen=True, repr=False)
class SavedRun(display.Described):
    """A finished run.

    Attributes:
        path: The JSON file that holds its record.
        record: The record itself, as a dict.
        notes: The cells that need attention, by what is amiss with them.
    """

    path: Path
    record: format.Record
    notes: dict[str, str] = field(default_factory=dict)

    def describe(self) -> tuple[str, dict[str, str]]:
        checks = self.record["checks"]
        return f"Run {self.record['run_id']}: {self.record['status']}", {
            "checks passed": f"{sum(check['ok'] for check in checks)} of {len(checks)}",
            "record": scrub(self.path.name),
            **self.notes,
        }


class Run(display.Described):
    """A run in progress, which collects results and checks for one record. `start_run` makes it.

    Nothing is written until `finish` is called or a check fails. In a notebook, running a cell
    again replaces what that cell added. You can also go on after `finish`, into a new record.

    Example:
        >>> run = gpunb.start_run("sorting")
        >>> run.add("time", gpunb.measure(lambda: sorted(range(1000))), n=1000)
        >>> run.finish().path
    """

    def __init__(self, content: format.Record, folder: Path) -> None:
        self._header = content
        self._folder = folder
        self._began = time.perf_counter()
        self._cells = Cells(self._after_cell)
        self._saved: SavedRun | None = None
        self._saved_state: object = None
        self._saved_by: Cell | None = None
        self._parameters = self._first_parameters = _parameters_as_text()

    @property
    def run_id(self) -> str:
        """The run's unique name. Ids sort by the time at which their runs began."""
        return str(self._header["run_id"])

    def add(self, name: str, result: Any, /, **axes: Any) -> None:
        """Append a result to one of the run's tables.

        Args:
            name: The table, which is made on first use.
            result: A DataFrame, or what `measure`, `compare`, `sweep` or another gpunb call gave.
            **axes: What was varied, such as `n=1000`. Each becomes a column. A DataFrame is taken
                to come from the run's device, unless a `source` axis or column says "gpu", "cpu",
                "simulated", "recorded" or "published".

        Example:
            >>> run.add("time", gpunb.measure(lambda: x * 2), n=x.size)
            >>> run.add("paper", pandas.DataFrame({"seconds": [0.2]}), source="published")
        """
        self._require_open()
        if self._parameters != self._first_parameters:
            warnings.warn(
                "The parameters have changed since start_run, and the record holds the old ones. "
                "Run the cell with start_run again, and those below it.",
                stacklevel=2,
            )
        source = self._header["device"]["kind"]
        parts = result.parts() if isinstance(result, Sweep) else [({}, result)]
        entries = [results.to_entry(_name(name), part, at | axes, source) for at, part in parts]
        for entry in entries:
            self._add(Item("results", entry))

    def add_input(self, name: str, data: Any) -> None:
        """Note the checksum of data that the results depend on. The data itself is not stored.

        Args:
            name: What to call it.
            data: A file's path, or a NumPy, CuPy or PyTorch array.

        Example:
            >>> run.add_input("weights", "weights.npy")
        """
        self._require_open()
        self._add(Item("inputs", provenance.describe_input(_name(name), data)))

    def add_subject(self, *subject: Any) -> None:
        """Name more code under test, as `start_run(subject=...)` does.

        Args:
            *subject: Modules, functions, CuPy kernels, paths or labels. The source of a function
                or a kernel goes into the record.

        Example:
            >>> run.add_subject(base, new)
        """
        self._require_open()
        for part in provenance.parts_of(subject):
            described = _described(part)
            self._add(Item("subject", described, part, _variable_holding(part)))

    def check(self, name: str, ok: Any, *, detail: str = "") -> None:
        """Note whether a result was right. Check before you time.

        Args:
            name: What is claimed, in words.
            ok: True or False. Anything else is refused, since a NaN would count as true.
            detail: More to say about it, such as the largest error.

        Raises:
            CheckFailed: If `ok` is false. The record is first saved as failed.

        Example:
            >>> run.check("matches NumPy", numpy.allclose(result, expected))
        """
        self._require_open()
        verdict = ok.item() if getattr(ok, "shape", None) == () else ok
        # A NaN error, a message or a non-empty list would all count as true.
        if not isinstance(verdict, bool | np.bool_):
            raise InputError(
                f"The check {name!r} needs True or False, not {type(ok).__name__}. "
                "Compare the value, and reduce an array with .all()."
            )
        self._add(
            Item("checks", plain({"name": _name(name), "ok": verdict, "detail": str(detail)}))
        )
        if not verdict:
            saved = self._save("failed")
            raise CheckFailed(f"Check failed: {name}. {detail} The record is {saved.path.name}.")

    def table(self, name: str) -> pd.DataFrame:
        """Read back the results so far.

        Args:
            name: A table that was given to `add`.

        Returns:
            A DataFrame, as `Runs.table` will give it from the stored record.

        Example:
            >>> run.table("time")[["n", "median"]]
        """
        return results.table_of([self._content()], _name(name))

    def finish(self) -> SavedRun:
        """Write the record to a file, and into the output of the cell that calls this.

        The file goes to data/runs, or to the folder that $GPUNB_RUNS names.

        Returns:
            The saved run, with its `.path` and its `.record`.

        Raises:
            InputError: If some results are from earlier parameters, from an earlier version of
                the subject, or from a cell that ended in an error. It names the cells to run again.

        Example:
            >>> gpunb.load_runs(run.finish().path)
        """
        if self._cells.may_be_edited:
            self._refuse_if_outdated()
        interrupted = [cell for cell in self._cells.all if cell.was_interrupted]
        is_right = all(item.content["ok"] for item in self._cells.items("checks"))
        status = "failed" if not is_right else "interrupted" if interrupted else "complete"
        notes = {
            "interrupted, so run again": interrupted,
            "not in this record, since they ran before start_run": self._cells.from_earlier_run,
        }
        is_same = self._saved_state == self._state()
        if self._saved and is_same and (interrupted or status == self._saved.record["status"]):
            _embed(self._saved)  # Running the cell again has cleared its output.
            return self._saved
        return self._save(status, {why: _listed(cells) for why, cells in notes.items() if cells})

    def describe(self) -> tuple[str, dict[str, str]]:
        """The title and the rows that are shown when the run is displayed."""
        device = self._header["device"]
        rows = {"device": f"{device['kind'].upper()}: {device['name']}"}
        if device["problem"]:
            rows["no GPU because"] = device["problem"]["cause"]
        rows |= {name: repr(value) for name, value in self._header["parameters"].items()}
        return f"Run {self.run_id} of {self._header['experiment']}", rows

    def _add(self, item: Item) -> None:
        cell = self._cells.add(item)
        if item.part in ("results", "checks"):
            cell.parameters, cell.versions = self._parameters, self._versions()
            cell.awaits_subject = not cell.versions
        elif item.part == "subject":  # It may be declared after it was measured.
            name = item.content["name"]
            for other in self._cells.all:
                if other.awaits_subject and name not in dict(other.versions):
                    other.versions.add((name, item.content["source_hash"]))

    def _subject(self) -> list[dict[str, Any]]:
        """A function that a cell has defined again counts in its new form.

        If the new one was declared as well, the notebook means to have both.
        """
        items, found = self._cells.items("subject"), []
        variables = jupyter.shell().user_ns if self._cells.may_be_edited else {}
        for item in items:
            now = variables.get(item.variable, item.origin)
            is_redefined = callable(now) and all(now is not other.origin for other in items)
            found.append(_described(now) if is_redefined else item.content)
        return found

    def _versions(self) -> set[tuple[str, str | None]]:
        return {(part["name"], part["source_hash"]) for part in self._subject()}

    def _state(self) -> object:
        """Equal for as long as there is nothing new to save."""
        return [self._cells.items(part) for part in _PARTS], self._versions()

    def _content(self) -> format.Record:
        parts = {part: [item.content for item in self._cells.items(part)] for part in _PARTS}
        return self._header | parts | {"subject": self._subject()}

    def _after_cell(self, cell: Cell) -> None:
        is_later = cell is not self._cells.first and not jupyter.current_case()
        if is_later and jupyter.sets_parameters(cell.source, set(self._parameters)):
            self._parameters = _parameters_as_text()
            # Without the heading, it may be a later cell of a notebook that runs straight down.
            self._cells.has_gone_back |= cell.source.startswith(jupyter.PARAMETERS_HEADING)

    def _refuse_if_outdated(self) -> None:
        cells, subject = self._cells.all, self._versions()
        measured = [cell for cell in cells if cell.holds("results", "checks")]
        causes: dict[str, list[Cell]] = {}
        if changed := _differences(self._first_parameters, self._parameters):
            causes[f"{changed} changed after the run began"] = [cells[0], *measured]
        for cell in measured:
            if not changed and (was := _differences(cell.parameters, self._parameters)):
                causes.setdefault(f"{was} had another value when some cells ran", []).append(cell)
            for name, _ in sorted(cell.versions - subject, key=str):
                causes.setdefault(f"{name} has changed since it was measured", []).append(cell)
        for cell in cells:
            for item in filter(_differs_on_disk, cell.items.get("subject", ())):
                name = item.content["name"]
                causes[f"{name} has changed on disk, and must be loaded again"] = [cell, *measured]
            if cell.was_cut_short and not cell.was_interrupted and (cell.keys or cell.had_items):
                causes.setdefault("a cell ended in an error", []).append(cell)
        if causes:
            named = [cell for cell in cells if any(cell in each for each in causes.values())]
            listing = _listed(named, "\n  ")
            ending = "\nRun the cells between them too." if cells[0] in named[:-1] else ""
            raise CellsOutdated(
                f"The run was not saved: {'; '.join(causes)}. Run these cells again, and then "
                f"this one:\n  {listing}{ending}"
            )

    def _save(self, status: str, notes: dict[str, str] | None = None) -> SavedRun:
        if self._saved:  # That record stays as it is.
            earlier = [*self._header.get("continues", ()), self.run_id]
            self._header |= {"run_id": new_run_id(), "continues": earlier}
        seconds = time.perf_counter() - self._began
        ending = {"status": status, "seconds": seconds, "cells": jupyter.cells_run()}
        record = format.seal(self._content() | ending)
        stem = files.file_stem(record["case"] or record["experiment"])
        saved = SavedRun(self._folder / f"{stem}-{self.run_id}.json", record, notes or {})
        jupyter.note_use("run", self.run_id)
        jupyter.note_modules()
        try:
            files.write_atomically(saved.path, format.to_text(record).encode())
        except OSError as fault:
            raise format.RecordNotWritten(fault.errno, fault.strerror, str(saved.path)) from fault
        finally:  # With a full disk, the notebook is the only copy.
            _embed(saved)
        self._saved, self._saved_state, self._saved_by = saved, self._state(), self._cells.running
        self._cells.has_gone_back = True
        return saved

    def _require_open(self) -> None:
        """In a notebook, another cell may go on from a finished run."""
        if self._saved and (self._saved_by is self._cells.running or not self._cells.may_go_on):
            raise InputError(f"Run {self.run_id} has ended. Call start_run for a new one.")


def start_run(
    name: str,
    *,
    parameters: Mapping[str, Any] | None = None,
    subject: Any = None,
    protocol: int = 1,
    device: str | Device = "auto",
    whole_card: bool = False,
) -> Run:
    """Begin a run, whose record will hold its results, checks, parameters, machine and commit.

    Args:
        name: The experiment. Runs of one name are charted and compared together.
        parameters: What the run was asked to do. By default, the notebook's parameters. For a
            script under `gpunb run`, those of its plan, or else its arguments.
        subject: The code under test: a module, function, CuPy kernel, path or label, or a list of
            them. The record holds a hash of each, with its git revision or its source.
        protocol: Raise this whenever the notebook measures something else, so that runs from
            before and after are never pooled.
        device: The device to describe: "auto", "cpu", "gpu", "gpu:1" or "gpu:<UUID>".
        whole_card: Refuse a MIG slice, which is a hardware partition of a card.

    Returns:
        A `Run`. Add results to it, and end with its `finish`.

    Example:
        >>> run = gpunb.start_run("saxpy", parameters={"n": 1000}, subject=saxpy)
    """
    if not isinstance(parameters, Mapping | None):
        raise InputError(f"parameters must be a dict, not {type(parameters).__name__}.")
    now = datetime.datetime.now(datetime.UTC)
    case = jupyter.current_case()
    chosen = resolve_device(device)
    if whole_card:
        require_whole_card(chosen, _name(name))
    hardware = device_info(chosen).to_dict()
    software = {key: hardware.pop(key) for key in ("system", "python", "packages")}
    content = {
        "run_id": new_run_id(now),
        "experiment": _name(name),
        "protocol": whole_number("protocol", protocol, 0),
        "started": now.isoformat(timespec="seconds"),
        "case": scrub(case.get("name")),
        "repeat": case.get("repeat", 0),
        "variant": scrub(case.get("variant")),
        "case_source": case.get("source_hash"),
        "git": case.get("git") or git.working_tree(),
        "parameters": plain(jupyter.parameters_in_effect() if parameters is None else parameters),
        "device": hardware,
        "software": software,
    }
    run = Run(content, files.runs_folder().resolve())
    run.add_subject(subject)
    return run


def new_run_id(now: datetime.datetime | None = None) -> str:
    """Ids sort by time, within a second too."""
    now = now or datetime.datetime.now(datetime.UTC)
    return f"{now:%Y%m%dT%H%M%S}-{now.microsecond // 16:04x}{secrets.token_hex(2)}"


def _embed(saved: SavedRun) -> None:
    note = f"The record of run {saved.record['run_id']} is stored in this output."
    jupyter.embed({format.MIME_TYPE: format.to_text(saved.record), "text/plain": note})


def _name(name: Any) -> str:
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"A name must be some text, not {name!r}.")
    return scrub(name)


def _described(subject: Any) -> dict[str, Any]:
    described = provenance.describe_part(subject)
    return {k: scrub_code(v) if k == "source" else scrub(v) for k, v in described.items()}


def _parameters_as_text() -> dict[str, str]:
    return {name: repr(value) for name, value in jupyter.parameters_in_effect().items()}


def _differences(then: dict[str, str], now: dict[str, str]) -> str:
    names = [name for name in then | now if then.get(name) != now.get(name)]
    return f"the parameter{'s' * (len(names) > 1)} {', '.join(names)}" if names else ""


def _variable_holding(subject: Any) -> str | None:
    """The notebook's name for a function or a kernel, under which an edit will define it again."""
    variables = jupyter.shell().user_ns if jupyter.shell() and callable(subject) else {}
    names = [name for name, value in variables.items() if value is subject and name[0] != "_"]
    return next(iter(names), None)


def _differs_on_disk(item: Item) -> bool:
    if callable(item.origin) or not item.content["source_hash"]:
        return False
    try:
        now = provenance.describe_part(item.origin, with_revision=False)
    except InputError:  # It is gone, or the current folder is another.
        return False
    return now["source_hash"] not in (None, item.content["source_hash"])


def _listed(cells: list[Cell], between: str = "; ") -> str:
    return between.join(map(str, cells))
