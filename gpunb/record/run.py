"""A run in progress. Nothing is written until it ends, so a killed run leaves no record."""

import datetime
import secrets
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpunb import display, files
from gpunb.comparison import Sweep
from gpunb.device import Device, device_info, resolve_device
from gpunb.device.selection import require_whole_card
from gpunb.errors import CheckFailed, InputError, whole_number
from gpunb.privacy import scrub
from gpunb.record import format, jupyter, provenance, results
from gpunb.record.results import plain


@dataclass(frozen=True, repr=False)
class SavedRun(display.Described):
    """A finished run.

    Attributes:
        path: The JSON file that holds its record.
        record: The record itself, as a dict.
    """

    path: Path
    record: format.Record

    def describe(self) -> tuple[str, dict[str, str]]:
        checks = self.record["checks"]
        return f"Run {self.record['run_id']}: {self.record['status']}", {
            "checks passed": f"{sum(check['ok'] for check in checks)} of {len(checks)}",
            "record": scrub(self.path.name),
        }


class Run(display.Described):
    """A run in progress, which collects results and checks for one record. `start_run` makes it.

    Nothing is written until `finish` is called or a check fails.

    Example:
        >>> run = gpunb.start_run("sorting")
        >>> run.add("time", gpunb.measure(lambda: sorted(range(1000))), n=1000)
        >>> run.finish().path
    """

    def __init__(self, content: format.Record, folder: Path) -> None:
        self._content = content
        self._folder = folder
        self._began = time.perf_counter()
        self._interrupted = False
        self._saved: SavedRun | None = None
        self._parameters_changed = jupyter.watch_parameters()
        self._stop_watching = jupyter.watch_for_interrupts(self._note_interrupt)

    @property
    def run_id(self) -> str:
        """The run's unique name. Ids sort by the time at which their runs began."""
        return str(self._content["run_id"])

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
        if self._parameters_changed():
            warnings.warn(
                "The parameters have changed since start_run, and the record holds the old ones. "
                "Run the cell with start_run again, and those below it.",
                stacklevel=2,
            )
        source = self._content["device"]["kind"]
        parts = result.parts() if isinstance(result, Sweep) else [({}, result)]
        self._content["results"] += [
            results.to_entry(_name(name), part, point | axes, source) for point, part in parts
        ]

    def add_input(self, name: str, data: Any) -> None:
        """Note the checksum of data that the results depend on. The data itself is not stored.

        Args:
            name: What to call it.
            data: A file's path, or a NumPy, CuPy or PyTorch array.

        Example:
            >>> run.add_input("weights", "weights.npy")
        """
        self._require_open()
        self._content["inputs"].append(provenance.describe_input(_name(name), data))

    def add_subject(self, *subject: Any) -> None:
        """Name more code under test, as `start_run(subject=...)` does.

        Args:
            *subject: Modules, functions, CuPy kernels, paths or labels. The source of a function
                or a kernel goes into the record.

        Example:
            >>> run.add_subject(base, new)
        """
        self._require_open()
        self._content["subject"] += scrub(provenance.describe_subject(subject))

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
        self._content["checks"].append(
            plain({"name": _name(name), "ok": verdict, "detail": str(detail)})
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
        return results.table_of([self._content], _name(name))

    def finish(self) -> SavedRun:
        """Write the record to a file, and into the output of the cell that calls this.

        The file goes to data/runs, or to the folder that $GPUNB_RUNS names.

        Returns:
            The saved run, with its `.path` and its `.record`.

        Example:
            >>> gpunb.load_runs(run.finish().path)
        """
        if not self._saved:
            return self._save("interrupted" if self._interrupted else "complete")
        _embed(self._saved)  # Running the cell again has cleared its output.
        return self._saved

    def describe(self) -> tuple[str, dict[str, str]]:
        """The title and the rows that are shown when the run is displayed."""
        device = self._content["device"]
        rows = {"device": f"{device['kind'].upper()}: {device['name']}"}
        if device["problem"]:
            rows["no GPU because"] = device["problem"]["cause"]
        rows |= {name: repr(value) for name, value in self._content["parameters"].items()}
        return f"Run {self.run_id} of {self._content['experiment']}", rows

    def _save(self, status: str) -> SavedRun:
        seconds = time.perf_counter() - self._began
        ending = {"status": status, "seconds": seconds, "cells": jupyter.cells_run()}
        record = format.seal(self._content | ending)
        path = (
            self._folder
            / f"{files.file_stem(record['case'] or record['experiment'])}-{self.run_id}.json"
        )
        saved = SavedRun(path, record)
        try:
            files.write_atomically(path, format.to_text(record).encode())
        finally:  # With a full disk, the notebook is the only copy.
            _embed(saved)
        self._saved = saved
        self._stop_watching()
        return saved

    def _note_interrupt(self) -> None:
        self._interrupted = True

    def _require_open(self) -> None:
        if self._saved:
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
    """Begin a run, whose record will hold its results, checks, parameters and machine.

    Args:
        name: The experiment. Runs of one name are charted and compared together.
        parameters: What the run was asked to do. By default, the notebook's parameters.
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
        "parameters": plain(jupyter.parameters_in_effect() if parameters is None else parameters),
        "device": hardware,
        "software": software,
        "subject": scrub(provenance.describe_subject(subject)),
        "inputs": [],
        "results": [],
        "checks": [],
    }
    return Run(content, files.runs_folder().resolve())


def new_run_id(now: datetime.datetime | None = None) -> str:
    """Ids sort by time."""
    return f"{now or datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(4)}"


def _embed(saved: SavedRun) -> None:
    note = f"The record of run {saved.record['run_id']} is stored in this output."
    jupyter.embed({format.MIME_TYPE: format.to_text(saved.record), "text/plain": note})


def _name(name: Any) -> str:
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"A name must be some text, not {name!r}.")
    return scrub(name)
