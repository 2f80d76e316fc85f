"""Runs one case, through papermill or as a command, in processes of its own."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import psutil

from gpunb.app.running.execution import command, failures, supervisor
from gpunb.app.running.plan.case import Attempt, Case, Place
from gpunb.app.running.resume.tracking import read_listing
from gpunb.app.sharing import shorten_output
from gpunb.errors import InputError
from gpunb.files import CASE_VARIABLE, RUNS_VARIABLE
from gpunb.inputs.notebooks import Notebook

USES = "uses.jsonl"
_TICK_SECONDS = 0.5
_SAVING_SECONDS = 4

Tick = Callable[[], object]  # called twice a second; KeyboardInterrupt from it stops the case
Chore = Callable[[], object]  # done while a kernel starts, and over before its first cell runs


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="gpunb-", ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()


def execute(
    case: Case,
    place: Place,
    scratch: Path,
    tick: Tick,
    env: Mapping[str, str | None] | None = None,
    source_hash: str | None = None,
    meanwhile: Chore = lambda: None,
) -> Attempt:
    """`env` sets or, with None, unsets variables. The notebook is not yet fit to share."""
    started, log = time.monotonic(), scratch / failures.LOG
    variables = {**_environment(case, place, scratch, source_hash), **(env or {})}
    start = Path(__file__).with_name("case_start.py").read_bytes()
    if case.command:
        command.prepare(case, place, scratch, start)
    else:
        _prepare(case, scratch, start)
    with log.open("wb") as log_file:
        process = subprocess.Popen(
            [sys.executable, "-P", supervisor.__file__, scratch, str(os.getpid())],
            cwd=place.current,
            env={name: value for name, value in variables.items() if value is not None},
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,  # Ctrl-C is for this process to handle.
        )
    with process:
        try:
            meanwhile()
            _let_cells_run(process)
            error, interrupted = _watch(process, case.timeout, tick)
            if error:
                _let_papermill_save(process)
        finally:
            running = process.returncode is None
            supervisor.kill_case(scratch, psutil.Process(process.pid) if running else None)
    if case.command:
        notebook = command.executed(case, place, scratch, read_listing(scratch / USES)["run"])
        error = error or failures.command_error(scratch, command.last_lines(notebook))
        return Attempt(notebook, error, time.monotonic() - started, interrupted)
    try:
        notebook, unreadable = _executed(scratch / "output.ipynb"), None
    except InputError as fault:
        notebook, unreadable = case.blank_notebook(), str(fault)
    error = (
        failures.cell_error(scratch)
        or error
        or failures.breakdown(scratch, process.returncode)
        or failures.shown_error(notebook)
        or unreadable
    )
    return Attempt(notebook, error, time.monotonic() - started, interrupted)


def _executed(file: Path) -> Notebook:
    try:
        notebook = json.loads(file.read_bytes())
    except (OSError, ValueError):  # papermill never started, or was killed while saving.
        raise InputError("The executed notebook is missing or cut short.") from None
    shorten_output(notebook)
    return notebook


def _prepare(case: Case, scratch: Path, start: bytes) -> None:
    """A kernel of our own, so that the notebook runs where we say, whatever it asks for."""
    argv = [
        case.variant.python or sys.executable,
        *["-P"] * bool(case.variant.name),  # Before 6.29.3, ignore_cwd alone does nothing.
        *("-m", "ipykernel_launcher"),
        *("-f", "{connection_file}", "--HistoryManager.hist_file=:memory:"),
        # Colab's /etc/ipython asks for a kernel and an extension that only its own Python has.
        "--IPKernelApp.kernel_class=ipykernel.ipkernel.IPythonKernel",
        "--IPKernelApp.reraise_ipython_extension_failures=False",
        f"--IPKernelApp.exec_files={scratch / 'start.py'}",
        f"--IPKernelApp.ignore_cwd={bool(case.variant.name)}",
    ]
    # A copy, since a script's folder is searched for modules while it runs.
    (scratch / "start.py").write_bytes(start)
    # jupyter_client expands ${NAME} in these.
    env = {name: text.replace("$", "$$") for name, text in case.variant.variables().items()}
    spec = {"argv": argv, "env": env, "display_name": "Python 3", "language": "python"}
    documents = {
        f"kernels/{supervisor.KERNEL}/kernel.json": spec,
        "input.ipynb": case.blank_notebook(),
        "parameters.json": case.parameters,
    }
    for name, document in documents.items():
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).write_text(json.dumps(document))


def _environment(
    case: Case, place: Place, scratch: Path, source_hash: str | None
) -> dict[str, str]:
    described = {
        "name": case.name,
        "repeat": case.repeat,
        "variant": case.variant.name or None,
        "source_hash": source_hash,
        "git": case.git,
        "parameters": [*case.values],
        "is_command": bool(case.command),
        "values": case.values if case.command else {},
        "hides_checkout": case.variant.hides_checkout,
        "folders": [str(place.beside), str(place.current)],
        "uses": str(scratch / USES),
    }
    search_path = filter(None, [str(scratch), os.environ.get("JUPYTER_PATH")])
    return os.environ | {
        CASE_VARIABLE: json.dumps(described),
        RUNS_VARIABLE: str(place.results / case.variant.name),
        "JUPYTER_PATH": os.pathsep.join(search_path),
        supervisor.owner_variable(scratch): "1",
    }


def _let_cells_run(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):  # It has failed already, as its status will show.
        os.write(process.stdin.fileno(), b"\n")


def _watch(
    process: subprocess.Popen[bytes], timeout: float | None, tick: Tick
) -> tuple[str | None, bool]:
    """Why it must be stopped, if it must, and whether by an interruption."""
    started = time.monotonic()
    try:
        while timeout is None or time.monotonic() - started < timeout:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_TICK_SECONDS)
                return None, False
            tick()
    except KeyboardInterrupt:
        return "Interrupted.", True
    return f"Timed out after {timeout:g} s.", False


def _let_papermill_save(process: subprocess.Popen[bytes]) -> None:
    """It saves the running cell's output once it finds the kernel dead."""
    with contextlib.suppress(psutil.Error):
        for kernel in psutil.Process(process.pid).children():
            kernel.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_SAVING_SECONDS)
