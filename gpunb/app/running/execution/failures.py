"""Why a case failed, in words. Each function gives None if it finds nothing wrong."""

import json
import re
import signal
from pathlib import Path

from gpunb.app.running.execution import supervisor
from gpunb.errors import InputError
from gpunb.inputs.notebooks import Notebook, code_of, error_of
from gpunb.record.loading import Reader

LOG = "log"  # in the scratch folder: what papermill and the kernel wrote outside any cell
_EXCEPTION = re.compile(r"(?m)^[\w.]*(Error|Exception|Exit)(:|$)")
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
_STARTS_RUN = re.compile(r"(?m)^[^#\n]*start_run\(")


def cell_error(scratch: Path) -> str | None:
    """The one that stopped the notebook."""
    file = scratch / supervisor.CELL_ERROR
    return file.read_text("utf-8").rstrip(": ") if file.exists() else None


def shown_error(notebook: Notebook) -> str | None:
    """One that a cell displayed, although the notebook went on."""
    cells = (
        c for c in notebook["cells"] if "raises-exception" not in c["metadata"].get("tags", ())
    )
    return next(filter(None, map(error_of, cells)), None)


def breakdown(scratch: Path, status: int) -> str | None:
    """Of the kernel or of papermill, whose exit `status` that is."""
    if status < 0:
        return f"papermill was killed by signal {-status}."
    if status:
        return f"papermill ended with status {status}. {_last_error(scratch)}".strip()
    if not (file := scratch / supervisor.BREAKDOWN).exists():
        return None
    facts = json.loads(file.read_text())
    kernel = facts["kernel_status"]
    if facts["kind"] == "DeadKernelError":
        return f"The kernel died: {_ending(kernel)}"
    if facts["kind"] == "CellTimeoutError":  # papermill has no limit on a cell itself.
        return (
            f"A cell's output was still arriving {supervisor.PATIENCE_SECONDS} s after the cell "
            "had ended. Print or display less."
        )
    if not facts["has_begun"] and "Kernel died" in facts["message"]:
        cause = _last_error(scratch) if kernel and kernel > 0 else ""
        return f"The kernel could not start: {cause or _ending(kernel)}"
    return f"papermill failed. {facts['kind']}: {facts['message']}"


def command_error(scratch: Path, last_lines: list[str]) -> str | None:
    """By its exit status. Its last line mostly says why, as a traceback's and pytest's do."""
    if not (file := scratch / supervisor.STATUS).exists():
        return f"The command could not be run to its end. {_last_error(scratch)}".strip()
    if (status := int(file.read_text())) < 0:
        return f"The command died: {_ending(status)}"
    if not status:
        return None
    ending = "".join(f" Its last line: {line.strip('= ')}" for line in last_lines[-1:])
    return f"The command exited with status {status}.{ending}"


def record_error(notebook: Notebook, script: str | None = None) -> str | None:
    """Of a case that ran to its end. A command has a `script`, which may be empty."""
    try:
        records = Reader().in_notebook(notebook, "the notebook")
    except InputError as error:
        return str(error)
    for record in records:
        if wrong := [check["name"] for check in record["checks"] if not check["ok"]]:
            return f"A check failed: {wrong[0]}."
        if record["status"] != "complete":
            return f"The run was saved as {record['status']}."
    if not records and _STARTS_RUN.search(script or ""):
        return "The script left no record. End it with run.finish()."
    if not records and script is None and any(map(_STARTS_RUN.search, code_of(notebook))):
        return (
            "The notebook left no record. End it with run.finish(), in a cell whose output is "
            "neither captured nor cleared."
        )
    return None


def _ending(status: int | None) -> str:
    if status is None:
        return "it ran out of memory, or compiled code crashed."
    if status >= 0:
        return f"its code made it exit, with status {status}."
    if status == -signal.SIGKILL:
        return "it was killed, as happens when the machine runs out of memory."
    named = f"signal {-status} ({signal.strsignal(-status)})"
    return f"compiled code crashed, with {named}." if -status in _CRASHES else f"it got {named}."


def _last_error(scratch: Path) -> str:
    """Of a process that an error has ended. Whatever comes earlier in the log, it survived."""
    text = (scratch / LOG).read_text(errors="replace").strip()
    starts = [match.start() for match in _EXCEPTION.finditer(text)]
    return text[starts[-1] :] if starts else text.rpartition("\n")[2]
