"""Runs papermill on one case, and ends the kernel if the process that asked for it dies.

It is started as a script, with its scratch folder as the argument, and imports nothing of gpunb.
"""

import contextlib
import gc
import json
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import psutil

KERNEL = "gpunb-case"
KERNEL_DIED, CELL_RAISED = 138, 139
_EXIT_SECONDS = 10  # for a kernel, until SIGTERM. SIGKILL follows after as long again.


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


def main(scratch: Path) -> None:
    may_begin = threading.Event()
    watcher = threading.Thread(target=_follow_owner, args=[scratch, may_begin], daemon=True)
    watcher.start()
    tempfile.tempdir = str(scratch)  # for the kernel's connection file
    # papermill would import these for remote paths, which can take longer than the case.
    sys.modules.update(dict.fromkeys(("boto3", "gcsfs", "github", "pyarrow")))  # type: ignore[arg-type]
    import papermill
    from nbclient.exceptions import DeadKernelError
    from traitlets.config import Config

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
            on_notebook_start=lambda notebook: may_begin.wait(),
        )
    except papermill.PapermillExecutionError:
        sys.exit(CELL_RAISED)
    except DeadKernelError:
        if os.getppid() != int(sys.argv[2]):  # The watcher killed it, and has yet to tidy up.
            watcher.join()
        sys.exit(KERNEL_DIED)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
