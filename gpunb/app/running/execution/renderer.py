"""Adds the charts' pictures to a batch's notebooks once they are cleaned and saved.

One process draws for the whole batch, since the renderer takes a second to start. It is not the
batch's own, which a huge chart could hang or crash.
"""

import contextlib
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from gpunb import charts
from gpunb.app.running.progress import Progress
from gpunb.app.sharing import add_pictures, bare_charts
from gpunb.display import one_line
from gpunb.errors import InputError
from gpunb.inputs.notebooks import read_notebook

MOST_SECONDS = 120  # for one notebook
_TICK_SECONDS = 0.5
_FINISHING_SECONDS = 5
_LONGEST_FAULT = 500


class Renderer:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._process: subprocess.Popen[bytes] | None = None
        self._backlog: list[Path] = []

    def put_off(self, path: Path) -> None:
        """Until `catch_up`, so that the next case can start up meanwhile."""
        self._backlog.append(path)

    def catch_up(self) -> None:
        while self._backlog:
            self.draw(self._backlog.pop(0))

    def draw(self, path: Path) -> None:
        """Says why pictures are missing, if any are. The notebook stays whole regardless."""
        if _lacks_pictures(path) and (fault := self._order(path)):
            self._progress.say(one_line(fault, _LONGEST_FAULT))

    def _order(self, path: Path) -> str | None:
        try:
            if not self._process or self._process.poll() is not None:
                self._start()
            self._line.send((path.absolute(), MOST_SECONDS))
            while not self._line.poll(_TICK_SECONDS):
                self._progress.tick()
            return self._line.recv()
        except (EOFError, OSError):
            is_late = self.close() == -signal.SIGALRM
            fault = f"took over {MOST_SECONDS} s" if is_late else "was cut short"
            return f"{path}: drawing its charts {fault}. `gpunb render` tries again."

    def close(self) -> int | None:
        """Lets it finish the notebook in hand, if that is quick. Returns its exit status."""
        process, self._process = self._process, None
        if not process:
            return None
        self._line.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_FINISHING_SECONDS)
        finally:
            process.kill()
        return process.wait()

    def _start(self) -> None:
        self._line, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # this very gpunb
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the batch to handle.
            )


def _lacks_pictures(path: Path) -> bool:
    try:
        return charts.can_draw() and bool(bare_charts(read_notebook(path)))
    except InputError:  # It could not be saved, which has been reported.
        return False


def _serve(line: Connection) -> None:
    """Until the batch closes the line, or dies."""
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            path, seconds = line.recv()
            signal.alarm(seconds)  # The renderer keeps the GIL, so a thread could not end it.
            fault = _fault_in_drawing(path)
            signal.alarm(0)
            line.send(fault)


def _fault_in_drawing(path: Path) -> str | None:
    try:
        add_pictures(path)
    except InputError as error:
        return str(error)
    except OSError as error:
        return f"{path}: its pictures could not be saved: {error.strerror}."
    return None


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
