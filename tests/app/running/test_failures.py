"""Each way that a batch can go wrong, brought about for real."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import nbformat
import pytest

import gpunb
from gpunb.app import sharing


def test_each_way_that_a_case_can_end(command, write_case, tmp_path):
    endings = {
        "fine": ("print(os.path.expanduser('~/x'), getpass.getuser())", None),
        "raises": ("open(os.path.expanduser('~/absent'))", "FileNotFoundError"),
        "check": ("run.check('sums', False)", "CheckFailed"),
        "forgets": ("run.finish = print", "left no record"),
        "exits": ("raise SystemExit(0)", "SystemExit"),
        "killed": ("os.kill(os.getpid(), 9)", "kernel died"),
        "endless": ("print('got', 'here', flush=True); time.sleep(999)", "Timed out"),
    }
    home = tmp_path / "home of someone"
    (tmp_path / "beside.py").touch()
    plan = []
    for name, (code, _) in endings.items():
        code = f"import beside, getpass, os, time\n{code}"
        write_case("path = ''\nrate = 1.0", code, name=f"{name}.ipynb")
        values = {"path": f"{home}/data", "rate": 1e-9}
        timeout = 8 if name == "endless" else 120
        plan.append({"notebook": f"{name}.ipynb", "parameters": values, "timeout": timeout})
    (tmp_path / "plan.yaml").write_text(json.dumps({"cases": plan}))
    out = tmp_path / "résultats {1}"
    identity = os.environ | {"HOME": str(home), "LOGNAME": "zq_person"}
    done = command("run", tmp_path / "plan.yaml", "--out", out, env=identity)

    assert done.returncode == 1
    assert done.stdout.endswith(f"Summary: {out / 'summary.ipynb'}\n")
    for line, (_, error) in zip(
        (s for s in done.stdout.splitlines() if s[0] == "["), endings.values(), strict=True
    ):
        assert (error or ": ok") in line
    runs = gpunb.load_runs(out)
    assert runs.overview().set_index("case")["status"].to_dict() == {
        "fine": "complete",
        "check": "failed",
    }
    assert runs.records[0]["parameters"] == {"path": "~/data", "rate": 1e-9}
    assert len(runs.problems) == 6
    assert "got here" in next(out.glob("endless-*.ipynb")).read_text()
    (notebook,), (record,) = out.glob("fine-*.ipynb"), out.glob("fine-*.json")
    assert gpunb.load_runs(notebook).records == gpunb.load_runs(record).records
    summary = (out / "summary.ipynb").read_text()
    assert all(error in summary for _, error in endings.values() if error)
    assert command("verify", notebook).returncode == 0  # although its source was cleaned
    standing = command("run", tmp_path / "plan.yaml", "--out", out, "--resume", "--dry-run").stdout
    assert [line.endswith("finished") for line in standing.splitlines()] == [True] + [False] * 7
    for file in out.iterdir():
        assert str(home) not in file.read_text()
        assert "zq_person" not in file.read_text()
        if file.suffix == ".ipynb":
            nbformat.validate(nbformat.read(file, 4))


@pytest.mark.parametrize(
    "stop",
    [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.thorough), signal.SIGKILL],
)
def test_a_stopped_batch_leaves_no_kernel_and_resumes(
    invoke, launch, trap, wait_until, write_case, write_plan, tmp_path, stop
):
    write_case("n = 0", "if n == 2:\n" + textwrap.indent(trap.code, "    "))
    arguments = "run", write_plan(matrix={"n": [1, 2, 3]}), "--out", "out"
    (tmp_path / "tmp").mkdir()
    process = launch("gpunb", *arguments, env=os.environ | {"TMPDIR": str(tmp_path / "tmp")})
    trap.wait_for_kernel()
    process.send_signal(stop)
    assert process.wait(30) == (-stop if stop == signal.SIGKILL else 130)
    trap.wait_until_empty()
    wait_until(lambda: not list((tmp_path / "tmp").glob("gpunb-*")), 10)
    (first,) = gpunb.load_runs("out").records

    assert invoke(*arguments, "--resume").exit_code == 0
    runs = gpunb.load_runs("out")
    assert ([r["parameters"]["n"] for r in runs.records], runs.problems) == ([1, 2, 3], {})
    assert runs.records[0] == first


@pytest.mark.thorough
def test_the_death_of_papermill_fails_one_case(launch, trap, write_case, write_plan, tmp_path):
    write_case("n = 0", trap.code)
    process = launch("gpunb", "run", write_plan(repeats=2), "--out", tmp_path / "out")
    trap.wait_for_kernel().parent().kill()
    trap.wait_until_empty()
    assert process.wait(90) == 1
    runs = gpunb.load_runs(tmp_path / "out")
    (problem,) = runs.problems.values()
    assert (len(runs), problem.endswith("killed by signal 9.")) == (1, True)


@pytest.mark.thorough
def test_a_full_disk(write_case, write_plan, invoke, tmp_path):
    """Case 2 is too large for the disk, case 3 fits, and case 4 fills it to the last byte."""
    if subprocess.run("unshare -rm true", shell=True).returncode:
        pytest.skip("this system cannot mount a small disk")
    code = """
if n == 2:
    run.add('large', pandas.DataFrame({'x': range(100_000)}))
if n == 4:
    __import__('os').system('cat /dev/zero > disk/.filler')
"""
    write_case("n = 0", code)
    plan = write_plan(matrix={"n": [1, 2, 3, 4, 5]})
    script = """
        mkdir disk tmp && mount -t tmpfs -o size=256k none disk
        TMPDIR=$PWD/tmp "$0" -m gpunb run plan.yaml --out disk; echo "status $?"
        rm disk/.filler; cp -r disk out
    """
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, sys.executable], capture_output=True, text=True
    )
    assert done.stdout.endswith("status 1\n")
    assert "Stopped. mine-n=4 ran. Its notebook could not be saved: No space" in done.stderr
    assert not list((tmp_path / "out").glob(".*"))
    runs = gpunb.load_runs("out")
    assert [record["parameters"]["n"] for record in runs.records] == [1, 3]
    assert ["No space left" in why for why in runs.problems.values()] == [True]
    assert len(gpunb.load_runs("tmp/gpunb-rescued").table("large")) == 100_000
    assert invoke("run", plan, "--out", "out", "--resume", "--dry-run").output.endswith(
        "3 cases would run.\n"
    )


@pytest.mark.thorough
def test_two_batches_share_a_folder(command, launch, write_case, write_plan, tmp_path):
    write_case("n = 0")
    arguments = "run", write_plan(matrix={"n": [1, 2]}), "--out", tmp_path / "out"
    (tmp_path / "out").mkdir()
    own = write_case("n = 0", name="out/summary.ipynb")
    source = own.read_text()
    assert [process.wait(120) for process in [launch("gpunb", *arguments) for _ in "ab"]] == [0, 0]
    assert own.rename(tmp_path / "own").read_text() == source
    assert "8 of 8 files passed" in command("verify", tmp_path / "out").stdout
    assert "4 runs, 4 of them complete" in (tmp_path / "out/summary-of-runs.ipynb").read_text()


def test_a_kernel_that_cannot_start_says_why(invoke, write_case, write_plan, tmp_path):
    write_case("n = 0")
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/zmq.py").write_text("raise ImportError('libzmq is missing')")
    plan = write_plan({"odd": {"env": {"PYTHONPATH": str(tmp_path / "broken")}}})
    assert "libzmq is missing" in invoke("run", plan, "--out", "out").output


def test_an_executed_notebook_runs_again_with_its_own_values(invoke, write_case, tmp_path):
    write_case("n = 1\nfolder = ''", "import os; assert os.path.isdir(folder)")
    invoke("run", "mine.ipynb", "-p", "n", 50, "-p", "folder", f"{Path.home()}/.", "--out", "first")
    (executed,) = (tmp_path / "first").glob("*.ipynb")
    assert invoke("run", executed, "-p", "n", 2, "--out", "second").exit_code == 0
    assert gpunb.load_runs("second").records[0]["parameters"] == {"n": 2, "folder": "~/."}
    assert invoke("verify", "second").exit_code == 0


def test_a_cell_that_is_expected_to_raise(invoke, write_case):
    file = write_case("n = 0", "1 / 0")
    notebook = nbformat.read(file, 4)
    notebook.cells[-2].metadata["tags"] = ["raises-exception"]
    nbformat.write(notebook, file)
    assert invoke("run", file, "--out", "out").exit_code == 0
    assert gpunb.load_runs("out").problems == {}


def test_an_error_that_leaves_no_output_is_named(invoke, write_notebook):
    file = write_notebook("n = 0", "1 / 0", "%gpu_timeit n")
    notebook = nbformat.read(file, 4)
    notebook.cells[1].metadata["tags"] = ["raises-exception"]
    nbformat.write(notebook, file)
    done = invoke("run", file, "--out", "out")
    assert done.exit_code == 1
    assert "FAILED. UsageError: Line magic function `%gpu_timeit` not found." in done.output


def test_a_case_that_fails_after_its_run_has_finished(invoke, write_case):
    """The record never reaches the notebook, so only its file tells of it."""
    crash = "import IPython.display, os\nIPython.display.display = lambda *_, **__: os._exit(3)"
    write_case("n = 0", crash)
    assert "exit, with status 3" in invoke("run", "mine.ipynb", "--out", "out").output
    (record,) = Path("out").glob("*.json")
    assert json.loads(record.read_text())["status"] == "complete"
    for place in ("out", record):
        assert gpunb.load_runs(place).overview()["status"].tolist() == ["failed"]
        assert "No complete run" in invoke("report", place, "--out", "table.csv").output
    assert invoke("verify", record).exit_code == 1


def test_a_record_that_only_its_notebook_could_keep_is_still_good(invoke, write_case):
    write_case("n = 1", "run._folder = run._folder / '../mine.ipynb'  # which is no folder")
    assert "RecordNotWritten" in invoke("run", "mine.ipynb", "--out", "out").output
    assert gpunb.load_runs("out").table("t")["x"].tolist() == [1.5]


def test_output_that_arrives_long_after_its_cell_has_ended(invoke, write_notebook):
    """As on a busy machine. papermill by itself gives up after 4 s."""
    late = """
kernel = get_ipython().kernel
publish = kernel._publish_status
def late(status, *rest, **options):
    kernel._publish_status = publish
    kernel.iopub_thread.schedule(lambda: __import__('time').sleep(5))
    publish(status, *rest, **options)
kernel._publish_status = late
"""
    assert invoke("run", write_notebook(late), "--out", "out").exit_code == 0


def test_a_notebook_too_large_to_load_loses_the_middle_of_its_printing(monkeypatch):
    monkeypatch.setattr(sharing, "MOST_BYTES", 10**6)
    printed = {"output_type": "stream", "name": "stdout", "text": ["first\n", "x" * 10**6, "last"]}
    shown = {"output_type": "display_data", "data": {"text/plain": "the record"}}
    notebook = {"cells": [{"outputs": [printed, shown]}]}
    sharing.shorten_output(notebook)
    stream, kept = notebook["cells"][0]["outputs"]
    assert re.fullmatch(r"first\nx+\n\[800,010 characters are left out.*\nx+last", stream["text"])
    assert kept == shown
    shown["data"]["text/plain"] *= 200_000
    with pytest.raises(ValueError, match=r"2\.1 MiB of output"):
        sharing.shorten_output(notebook)


def test_a_folder_that_cannot_be_written_is_refused_first(invoke, write_notebook, tmp_path):
    (tmp_path / "out").mkdir(mode=0o555)
    out = "out" if os.geteuid() else "/proc"  # Root may write to any ordinary folder.
    done = invoke("run", write_notebook("open('ran', 'w')"), "--out", out)
    assert (done.exit_code, Path("ran").exists()) == (2, False)
    assert f"Results cannot be written to {out}" in done.output


COLAB_CONFIGURATION = """
c.IPKernelApp.capture_fd_output = False
c.IPKernelApp.kernel_class = "google.colab._kernel.Kernel"
c.InteractiveShellApp.extensions = ["google.colab"]
c.InteractiveShellApp.reraise_ipython_extension_failures = True
c.InteractiveShellApp.matplotlib = "inline"
"""


def test_a_batch_under_colabs_configuration_whose_reader_has_gone(write_notebook, tmp_path):
    (tmp_path / "profile_default").mkdir()
    (tmp_path / "profile_default/ipython_config.py").write_text(COLAB_CONFIGURATION)
    reader, writer = os.pipe()
    os.close(reader)  # as `| head` does
    argv = [sys.executable, "-m", "gpunb", "run", write_notebook("print(6 * 7)"), "--out", "out"]
    env = os.environ | {"IPYTHONDIR": str(tmp_path)}
    status = subprocess.call(argv, stdout=writer, stderr=writer, cwd=tmp_path, env=env, timeout=300)
    os.close(writer)
    case, summary = sorted((tmp_path / "out").iterdir())
    assert (status, summary.name) == (0, "summary.ipynb")
    assert [output.text for output in nbformat.read(case, 4).cells[0].outputs] == ["42\n"]
