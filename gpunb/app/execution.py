"""Runs one case through papermill, in processes of its own."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from gpunb.app.plan import Case
from gpunb.errors import InputError
from gpunb.files import RUNS_VARIABLE
from gpunb.inputs.notebooks import Notebook, outputs, read_notebook
from gpunb.record.kernel import CASE_VARIABLE

_KERNEL = "gpunb-case"
_TICK_SECONDS = 0.5


@dataclass(frozen=True)
class Execution:
    notebook: Notebook  # as far as it got; not yet fit to share
    error: str | None
    interrupted: bool = False


def execute(case: Case, runs: Path, tick: Callable[[], object]) -> Execution:
    """The notebook's records go to `runs`. `tick` is called twice a second meanwhile."""
    with tempfile.TemporaryDirectory(prefix="gpunb-") as temporary:
        scratch = Path(temporary)
        log, output = scratch / "log", scratch / "output.ipynb"
        with log.open("wb") as log_file:
            process = psutil.Popen(
                _prepare(case, scratch, output),
                env=_environment(case, runs, scratch),
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,  # Ctrl-C is for this process to handle.
            )
        error, interrupted = None, False
        try:
            if not _wait(process, case.timeout, tick):
                error = f"Timed out after {case.timeout:g} s."
        except KeyboardInterrupt:
            error, interrupted = "Interrupted.", True
        finally:
            _kill_tree(process)
        try:
            notebook = read_notebook(output)
        except InputError:  # papermill never started, or was killed while saving.
            notebook = read_notebook(case.declared.notebook)
            for cell in notebook["cells"]:
                if "outputs" in cell:
                    cell.update(outputs=[], execution_count=None)
        error = error or _cell_error(notebook)
        if not error and process.returncode:
            last_lines = log.read_text(errors="replace").strip().splitlines()[-1:]
            died = "DeadKernelError" in "".join(last_lines) or process.returncode == 138
            error = "The kernel died, perhaps out of memory." if died else " ".join(last_lines)
            error = error or f"papermill ended with status {process.returncode}."
        return Execution(notebook, error, interrupted)


def _prepare(case: Case, scratch: Path, output: Path) -> list[str]:
    """Writes what papermill needs into `scratch`, and returns its command."""
    # A kernel of our own, so that the notebook runs in this environment whatever it asks for.
    launch = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = scratch / "kernels" / _KERNEL / "kernel.json"
    spec.parent.mkdir(parents=True)
    # As in Jupyter, a notebook can import the modules beside it.
    beside = f"__import__('sys').path.append({str(case.declared.notebook.resolve().parent)!r})"
    (scratch / "start.py").write_text(beside, encoding="utf-8")
    argv = [
        *launch,
        "--HistoryManager.hist_file=:memory:",
        f"--IPKernelApp.exec_files={scratch / 'start.py'}",
    ]
    spec.write_text(json.dumps({"argv": argv, "display_name": "Python 3", "language": "python"}))
    # A copy, since papermill takes braces in a path for placeholders.
    source = scratch / "input.ipynb"
    source.write_text(json.dumps(read_notebook(case.declared.notebook)))
    values = scratch / "parameters.yaml"
    values.write_text(yaml.safe_dump(case.parameters, sort_keys=False))
    options = ["-f", str(values), "-k", _KERNEL, "-l", "python", "--no-progress-bar"]
    return [sys.executable, "-m", "papermill", str(source), str(output), *options]


def _environment(case: Case, runs: Path, scratch: Path) -> dict[str, str]:
    described = {"name": case.name, "repeat": case.repeat, "parameters": [*case.declared.defaults]}
    search_path = filter(None, [str(scratch), os.environ.get("JUPYTER_PATH")])
    return os.environ | {
        CASE_VARIABLE: json.dumps(described),
        RUNS_VARIABLE: str(runs.resolve()),
        "JUPYTER_PATH": os.pathsep.join(search_path),
    }


def _wait(process: psutil.Popen, timeout: float | None, tick: Callable[[], object]) -> bool:
    started = time.monotonic()
    while timeout is None or time.monotonic() - started < timeout:
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(_TICK_SECONDS)
            return True
        tick()
    return False


def _kill_tree(process: psutil.Popen) -> None:
    """The kernel is in a session of its own, so no signal to a group would reach it."""
    members = []
    with contextlib.suppress(psutil.NoSuchProcess):
        members = [process, *process.children(recursive=True)]
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def _cell_error(notebook: Notebook) -> str | None:
    """papermill's status misses some, such as `sys.exit(0)`."""
    for cell in notebook["cells"]:
        if "raises-exception" not in cell.get("metadata", {}).get("tags", ()):
            for output in outputs({"cells": [cell]}):
                if output.get("output_type") == "error":
                    return f"{output.get('ename')}: {output.get('evalue')}"
    return None
