import contextlib
import json
import subprocess
import sys
import time

import psutil
import pytest
from click.testing import CliRunner

from gpunb.app.cli import main
from gpunb.app.running import batch
from gpunb.app.running.plan.case import Outcome

RECORDING = """
import gpunb, pandas
run = gpunb.start_run('mine', device='cpu')
run.add('t', pandas.DataFrame({'x': [1.5]}))
"""


@pytest.fixture
def invoke(monkeypatch, tmp_path):
    """The command in this process, from the test's folder, without the slow summary."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(batch, "_summarise", lambda folder, *_: Outcome(folder, None))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda *arguments: CliRunner().invoke(
        main, list(map(str, arguments)), catch_exceptions=False
    )


@pytest.fixture
def launch():
    """Starts a Python module in the background, for the length of the test."""
    processes = []

    def start(module, *arguments, **options):
        argv = [sys.executable, "-m", module, *map(str, arguments)]
        processes.append(subprocess.Popen(argv, text=True, **options))
        return processes[-1]

    yield start
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children() if process.poll() is None else ():
                child.kill()  # such as a nanny's worker
        with process:  # waits, and closes its pipes
            process.kill()


@pytest.fixture
def write_case(write_notebook):
    """A notebook that starts a run, runs `code`, and finishes the run."""
    return lambda parameters, code="", **name: write_notebook(
        parameters, RECORDING, code, "run.finish()", **name
    )


@pytest.fixture
def write_plan(tmp_path):
    """Of one entry, for mine.ipynb."""

    def write(variants=None, **entry):
        plan = {"cases": [{"notebook": "mine.ipynb", **entry}], "variants": variants}
        (tmp_path / "plan.yaml").write_text(json.dumps(plan))
        return tmp_path / "plan.yaml"

    return write


@pytest.fixture
def wait_until():
    def wait(condition, seconds=90):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.05)

    return wait


class Trap:
    """Code that hangs the first kernel to run it, as badly as a kernel can hang."""

    def __init__(self, mark, wait):
        self._mark, self._wait = mark, wait
        self.code = (
            "import ctypes, os, subprocess\n"
            f"mark = {str(mark.parent)!r} + '/' + {mark.name!r}\n"
            "if not os.path.lexists(mark):\n"
            "    daemon = subprocess.getoutput('setsid sleep 200 >/dev/null 2>&1 & echo $!')\n"
            "    os.symlink(f'{os.getpid()} {daemon}', mark)\n"
            "    ctypes.PyDLL(None).sleep(200)  # with the interpreter's lock held\n"
        )

    def wait_for_kernel(self):
        self._wait(self._mark.is_symlink)
        self._processes = [psutil.Process(int(pid)) for pid in self._mark.readlink().name.split()]
        return self._processes[0]

    def wait_until_empty(self):
        def is_gone(process):
            try:
                return process.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        self._wait(lambda: all(map(is_gone, self._processes)), 30)


@pytest.fixture
def trap(tmp_path, wait_until):
    return Trap(tmp_path / "trapped", wait_until)
