"""Runs one case, by papermill or as a command, and ends it if the process that asked for it dies.

It is started as a script, with its scratch folder as the argument, and imports nothing of gpunb.
"""

import contextlib
import gc
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import psutil

KERNEL = "gpunb-case"
# Files in the scratch folder: the error that stopped a cell, and why papermill could not go on.
CELL_ERROR, BREAKDOWN = "cell-error", "breakdown.json"
# And for a command: its words and variables, what it printed, and its exit status.
COMMAND, PRINTED, STATUS = "command.json", "printed", "status"
_EXIT_SECONDS = 10  # for a kernel, until SIGTERM. SIGKILL follows after as long again.
# For a kernel to start, and for a cell's output to arrive after it has ended. papermill allows 60 s
# and 4 s, which a busy machine exceeds.
PATIENCE_SECONDS = 600


def owner_variable(scratch: Path) -> str:
    """Every process of a case inherits this, so even an orphan or a daemon can be found."""
    return "GPUNB_OWNER_" + scratch.name.rpartition("-")[2]


def kill_case(scratch: Path, root: psutil.Process | None = None) -> None:
    """Kills every process of the case but this one."""
    for _ in range(10):  # One may start another meanwhile.
        members = {process for process in psutil.process_iter() if _is_member(process, scratch)}
        for parent in [*members, *filter(None, [root])]:
            with contextlib.suppress(psutil.Error):
                members.update([parent, *parent.children(recursive=True)])
        members.discard(psutil.Process())
        for member in members:
            with contextlib.suppress(psutil.Error):
                member.kill()
        if not members:
            return
        root = None
        psutil.wait_procs(members, timeout=0.05)


def _is_member(process: psutil.Process, scratch: Path) -> bool:
    try:
        return owner_variable(scratch) in process.environ()
    except (psutil.Error, OSError):
        return False


def _follow_owner(scratch: Path, may_begin: threading.Event) -> None:
    """It writes a byte when the cells may run. Its death, even by SIGKILL, closes the pipe."""
    while os.read(0, 1):
        may_begin.set()
    kill_case(scratch)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def _kernel_manager(kernels: list[subprocess.Popen[bytes]]) -> type:
    """One that lists its kernel's process in `kernels`, and loses none of its messages."""
    import zmq.asyncio
    from jupyter_client.manager import AsyncKernelManager

    class Manager(AsyncKernelManager):
        def client(self, **options: Any) -> Any:
            kernels.extend(filter(None, [getattr(self.provisioner, "process", None)]))
            # ZeroMQ drops output once a thousand messages wait, and the record may be among them.
            context = zmq.asyncio.Context()
            context.setsockopt(zmq.RCVHWM, 0)
            return super().client(**options, context=context)

    return Manager


def main(scratch: Path) -> None:
    may_begin = threading.Event()
    watcher = threading.Thread(target=_follow_owner, args=[scratch, may_begin], daemon=True)
    watcher.start()
    try:
        (_run_command if (scratch / COMMAND).exists() else _run_notebook)(scratch, may_begin)
    finally:
        if os.getppid() != int(sys.argv[2]):  # The watcher killed the case, and must tidy up.
            watcher.join()


def _run_command(scratch: Path, may_begin: threading.Event) -> None:
    command = json.loads((scratch / COMMAND).read_text())
    may_begin.wait()
    with (scratch / PRINTED).open("wb") as printed:
        status = subprocess.call(
            command["argv"],
            env=os.environ | command["env"],
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=printed,
        )
    (scratch / STATUS).write_text(str(status))


def _run_notebook(scratch: Path, may_begin: threading.Event) -> None:
    has_begun = threading.Event()
    tempfile.tempdir = str(scratch)  # for the kernel's connection file
    # papermill would import these for remote paths, which can take longer than the case.
    sys.modules.update(dict.fromkeys(("boto3", "gcsfs", "github", "pyarrow")))  # type: ignore[arg-type]
    import papermill
    from traitlets.config import Config

    def begin(notebook: Any) -> None:
        may_begin.wait()
        has_begun.set()

    def note_error(cell: Any, cell_index: int, execute_reply: Any = None) -> None:
        """Only the kernel's reply has every error. A mistyped magic leaves none in the cell."""
        if "raises-exception" not in cell.metadata.get("tags", ()):
            error = execute_reply["content"] if execute_reply else {}  # nbclient 0.6.0 gives none.
            text = f"{error.get('ename', 'A cell failed')}: {error.get('evalue', '')}"
            (scratch / CELL_ERROR).write_bytes(text.encode(errors="backslashreplace"))

    kernels: list[subprocess.Popen[bytes]] = []
    manager = _kernel_manager(kernels)
    logging.disable()  # The log is for the kernel's last words, which papermill's would follow.
    gc.freeze()  # Otherwise leaving takes a tenth of a second, to dismantle the libraries.
    try:
        papermill.execute_notebook(
            scratch / "input.ipynb",
            scratch / "output.ipynb",
            json.loads((scratch / "parameters.json").read_text()),
            kernel_name=KERNEL,
            language="python",
            progress_bar=False,
            config=Config(KernelManager={"shutdown_wait_time": 2 * _EXIT_SECONDS}),
            kernel_manager_class=manager,
            start_timeout=PATIENCE_SECONDS,
            iopub_timeout=PATIENCE_SECONDS,
            on_notebook_start=begin,
            on_cell_error=note_error,
        )
    except papermill.PapermillExecutionError:
        pass  # The error is in CELL_ERROR or in the notebook, unless a cell's tag expects it.
    except Exception as error:
        facts = {
            "kind": type(error).__name__,
            "message": str(error),
            "has_begun": has_begun.is_set(),
            "kernel_status": kernels[0].poll() if kernels else None,
        }
        (scratch / BREAKDOWN).write_text(json.dumps(facts))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
