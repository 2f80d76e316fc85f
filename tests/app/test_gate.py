import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

PYTEST = "python", "-m", "pytest", "-p", "pytest_gpunb", "--assert=plain", "tests/perf"
SLEEPING = {
    "src/library/__init__.py": "import time\ndef work(): time.sleep(0.001)",
    "tests/perf/test_work.py": """
import library
def test_work(gpunb_measure):
    gpunb_measure(library.work, device="cpu", max_time=0.05)
""",
}
# Each step of the loop needs the last, so the time follows their number.
KERNEL = '''
import cupy
_kernel = cupy.RawKernel("""
extern "C" __global__ void iterate(float* x, int steps) {
    float value = x[threadIdx.x];
    for (int step = 0; step < steps; ++step) value = fmaf(value, 0.5f, 1.0f);
    x[threadIdx.x] = value;
}""", "iterate")
def iterate(x, steps):
    _kernel((1,), (len(x),), (x, cupy.int32(steps * SHARE)))
SHARE = 1.0
'''
KERNEL_BENCHMARKS = """
import cupy, library, pytest
@pytest.mark.parametrize("steps", range(100_000, 200_000, 10_000))
def test_iterate(gpunb_measure, steps):
    x = cupy.zeros(32, cupy.float32)
    gpunb_measure(lambda: library.iterate(x, steps), device="gpu")
    assert (x == 2).all()
"""
# It records without Python, which is quick. Each run takes the next of its side's results.
REPLAY = 'n=$(ls "$GPUNB_RUNS" | grep -c ipynb); cp -r "$0/$GPUNB_SIDE/$n" "$GPUNB_RUNS"'


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER_COUNT", raising=False)


@pytest.fixture
def gate(invoke, repository):
    """Runs it, and checks that it leaves nothing behind."""

    def run(*arguments):
        before = contents(repository.path)
        done = invoke("gate", *arguments)
        assert contents(repository.path) == before
        assert list((repository.path.parent / "tmp").glob("gpunb-*")) == []
        return done

    return run


@pytest.fixture
def replay(tmp_path, write_nvbench):
    """A command whose runs take the given seconds on each side."""

    def prepare(**sides):
        for side, times in sides.items():
            for number, seconds in enumerate(times):
                (folder := tmp_path / "replay" / side / str(number)).mkdir(parents=True)
                samples = np.random.default_rng(number).normal(seconds, seconds / 1e4, 20)
                write_nvbench(folder / "run.json", {"*a*": samples})
        return "--", "sh", "-c", REPLAY, tmp_path / "replay"

    return prepare


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def test_an_unchanged_tree_passes_and_a_large_slowdown_fails(gate, repository, monkeypatch):
    repository.commit(SLEEPING)
    # As an editable install does, this leads both sides to the working tree.
    monkeypatch.setenv("PYTHONPATH", str(repository.path / "src"), prepend=os.pathsep)
    done = gate("main", "--repeats", 2, "--budget", 0, "--", *PYTEST)
    assert done.exit_code == 0, done.output

    repository.write({"src/library/__init__.py": "import time\ndef work(): time.sleep(0.1)"})
    done = gate("main", "--budget", 0, "--json", "--", *PYTEST)
    (row,) = json.loads(done.stdout)
    assert (done.exit_code, row["verdict"]) == (1, "SLOW")
    assert row["name"] == "tests/perf/test_work.py::test_work"


@pytest.mark.gpu
def test_a_kernel_that_is_three_percent_slower_fails(gate, repository):
    repository.commit({"src/library.py": KERNEL, "tests/perf/test_it.py": KERNEL_BENCHMARKS})
    done = gate("main", "--", *PYTEST)
    assert done.exit_code == 0, done.output

    repository.write({"src/library.py": KERNEL.replace("SHARE = 1.0", "SHARE = 1.03")})
    done = gate("main", "--json", "--", *PYTEST)
    rows = json.loads(done.stdout)
    assert min(row["base_seconds"] for row in rows) > 150e-6
    assert (done.exit_code, [row["verdict"] for row in rows]) == (1, ["SLOW"] * 10)


def test_repeats_are_added_until_the_verdict_is_clear(gate, repository, replay, tmp_path):
    repository.commit({})
    command = replay(base=[1, 1.01] * 6, new=[1.1, 1.11] * 6)
    done = gate("main", "--repeats", 2, "--json", "--out", tmp_path / "kept", *command)
    (row,) = json.loads(done.stdout)
    assert (done.exit_code, row["verdict"], row["new_runs"]) == (1, "SLOW", 4)
    order = sorted(tmp_path.glob("kept/*/*.ipynb"), key=lambda file: file.name[-30:])
    assert "".join(file.parent.name[0] for file in order) == "bnnbbnnb"
    assert "an earlier gate" in gate("main", "--out", tmp_path / "kept", *command).output


def test_what_the_budget_leaves_open_is_undecided(gate, repository, replay):
    repository.commit({})
    arguments = "--repeats", 2, "--budget", 0, *replay(base=[1, 1.01], new=[1.01, 1])
    done = gate("main", "--markdown", *arguments)
    assert (done.exit_code, done.stdout.startswith("| benchmark |")) == (0, True)
    assert "- Undecided: copy" in done.stdout
    assert "A slowdown of up to 10.4% may be hiding" in done.stdout
    assert "*a*" not in done.stdout
    assert gate("main", "--fail-on", "ambiguous", *arguments).exit_code == 1


def test_a_side_that_imports_the_working_tree_is_refused(gate, repository):
    script = f"""
import gpunb, sys
sys.path.insert(0, {str(repository.path / "src")!r})
sys.dont_write_bytecode = True
import library
gpunb.start_run("mine", device="cpu").finish()
"""
    repository.commit(SLEEPING | {"bench.py": script})
    # Without the hook on PYTHONPATH, only the run itself can tell.
    done = gate("main", "--", "env", "PYTHONPATH=", "python", "bench.py")
    assert done.exit_code == 2
    assert f"The base side loaded {repository.path}/src/library/__init__.py" in done.output


def test_a_program_in_the_working_tree_is_refused(gate, repository, monkeypatch):
    repository.commit({"build/bench": "#!/bin/sh"})
    Path("build/bench").chmod(0o755)
    monkeypatch.setenv("PATH", str(repository.path / "build"), prepend=os.pathsep)
    assert "not from its own copy" in gate("main", "--", "bench").output


def test_each_side_has_its_own_files_and_set_up(gate, repository, tmp_path):
    inner = type(repository)(tmp_path / "inner")
    inner.commit({"part": "old"})
    repository.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", inner.path, "sub")
    repository.commit({"deep/kept": "old", "deep/gone": "", ".gitignore": "*.bin"})
    repository.write({"deep/kept": "new", "deep/added": "", "sub/part": "new"})
    repository.write({"deep/data.bin": "", "deep/junk.bin": "", "deep/env/pyvenv.cfg": ""})
    os.chdir("deep")
    Path("gone").unlink()
    setup = f"echo $GPUNB_SIDE $(cat kept) $(cat ../sub/part) * >> {tmp_path}/log; touch built"
    done = gate("HEAD", "--setup", setup, "--share", "data.bin", "--", "cat", "built")
    assert (done.exit_code, "recorded nothing on the base side" in done.output) == (2, True)
    assert (tmp_path / "log").read_text().splitlines() == [
        "base old old data.bin gone kept",
        "new new new added data.bin kept",
    ]


def test_a_failure_shows_its_output_and_says_whose_it_is(gate, repository, monkeypatch):
    repository.commit({"a": "1"})
    repository.write({"a": "2"})
    monkeypatch.setenv("GIT_INDEX_FILE", str(repository.path / ".git/index"))  # as in a hook
    done = gate("main", "--setup", "git add a; echo the cause; grep 1 a", "--", "true")
    assert (done.exit_code, done.stdout) == (1, "")
    assert "| the cause\nThe set-up failed on the new side" in done.output


def test_a_killed_gate_leaves_nothing(repository, launch, wait_until, trap, tmp_path):
    repository.commit({"hang.py": trap.code})
    before = contents(repository.path)
    words = "gate", "main", "--", sys.executable, "hang.py"
    process = launch("gpunb", *words, stderr=subprocess.DEVNULL)
    trap.wait_for_kernel()
    process.kill()
    trap.wait_until_empty()
    wait_until(lambda: not list((tmp_path / "tmp").iterdir()))
    assert contents(repository.path) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mian -- true", "names no commit"),
        ("main", "Give a command after"),
        ("main --repeats 1 -- true", "at least 2"),
        ("main --fail-on slower -- true", "Did you mean 'slow'"),
        ("main --share .. -- true", "inside"),
    ],
)
def test_bad_input(gate, repository, arguments, message):
    repository.commit({})
    done = gate(*arguments.split())
    assert (done.exit_code, message in done.output) == (2, True)
