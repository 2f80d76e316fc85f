"""The command, with real kernels."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile

import nbformat
import psutil
import pytest

import gpunb
from gpunb import charts

START = "import gpunb, pandas\nrun = gpunb.start_run('mine', device='cpu')"
ADD = "run.add('t', pandas.DataFrame({'x': [1.5]}))"


def command(*arguments, module="gpunb", **options):
    argv = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=300, **options)


def test_info():
    assert json.loads(command("info", "--json").stdout)["packages"]["gpunb"] == gpunb.__version__


def test_a_mistake_runs_nothing_and_shows_no_traceback(runs_folder):
    done = command("run", "retrieval", "-p", "n_querys", "3")
    assert (done.returncode, done.stdout, runs_folder.exists()) == (2, "", False)
    assert done.stderr.endswith("Did you mean 'n_queries'?\n")
    assert "Traceback" not in done.stderr


def test_each_way_that_a_case_can_end(write_notebook, tmp_path):
    endings = {
        "fine": ("print(os.path.expanduser('~/x'), getpass.getuser())", None),
        "raises": ("open(os.path.expanduser('~/absent'))", "FileNotFoundError"),
        "check": ("run.check('sums', False)", "CheckFailed"),
        "forgets": ("run.finish = print", "left no record"),
        "exits": ("raise SystemExit(0)", "SystemExit"),
        "killed": ("os.kill(os.getpid(), 9)", "kernel died"),
        "endless": ("time.sleep(999)", "Timed out"),
    }
    home = tmp_path / "home of someone"
    (tmp_path / "beside.py").touch()
    plan = []
    for name, (code, _) in endings.items():
        cells = [
            "path = ''\nrate = 1.0",
            "import beside, getpass, os, time",
            START,
            ADD,
            code,
            "run.finish()",
        ]
        write_notebook(*cells, name=f"{name}.ipynb")
        values = {"path": f"{home}/data", "rate": 1e-9}
        timeout = 5 if name == "endless" else 120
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
    (notebook,), (record,) = out.glob("fine-*.ipynb"), out.glob("fine-*.json")
    assert gpunb.load_runs(notebook).records == gpunb.load_runs(record).records
    assert "kernel died" in (out / "summary.ipynb").read_text()
    for file in out.iterdir():
        assert str(home) not in file.read_text()
        assert "zq_person" not in file.read_text()
        if file.suffix == ".ipynb":
            nbformat.validate(nbformat.read(file, 4))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stopping_leaves_no_record_and_no_kernel(write_notebook, tmp_path, stop):
    mark = tmp_path / "pid"
    wait = f"import os, time\nos.symlink(str(os.getpid()), {str(mark)!r})\ntime.sleep(99)"
    notebook = write_notebook("a = 1", START, wait, "run.finish()")
    process = subprocess.Popen(
        [sys.executable, "-m", "gpunb", "run", notebook, "--out", tmp_path / "out"]
    )
    while not mark.is_symlink():
        assert process.poll() is None
        time.sleep(0.1)
    kernel = psutil.Process(int(mark.readlink().name))
    process.send_signal(stop)
    assert process.wait(30) == 130
    assert not psutil.wait_procs([kernel], 3)[1] or kernel.status() == psutil.STATUS_ZOMBIE
    runs = gpunb.load_runs(tmp_path / "out")
    assert (len(runs), ["Interrupted" in why for why in runs.problems.values()]) == (0, [True])


def test_finishing_after_an_interrupted_cell_is_not_complete(runs_folder):
    cells = ["size = 1", "size = 2", START, "raise KeyboardInterrupt", "run.finish()"]
    code = "import IPython\nshell = IPython.InteractiveShell.instance()\n"
    code += f"for cell in {cells!r}: shell.run_cell(cell, store_history=True)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    (record,) = gpunb.load_runs(runs_folder).records
    assert (record["status"], record["parameters"]) == ("interrupted", {"size": 2})


def test_plain_papermill_and_pictures_added_afterwards(project, tmp_path):
    pytest.importorskip("vl_convert")
    out = tmp_path / "out.ipynb"
    preset = project / "parameters/retrieval/small.yaml"
    done = command(project / "notebooks/retrieval.ipynb", out, "-f", preset, module="papermill")
    assert done.returncode == 0, done.stderr
    (record,) = gpunb.load_runs(out).records
    assert (record["parameters"]["dim"], record["parameters"]["k"]) == (24, 10)

    notebook = nbformat.read(out, 4)
    shown = [
        o.data
        for c in notebook.cells
        for o in c.get("outputs", ())
        if charts.PNG in o.get("data", ())
    ]
    pictures = [data.pop(charts.PNG) for data in shown]
    nbformat.write(notebook, out)
    assert command("render", out).stdout.endswith(f"{len(pictures)} pictures added\n")
    assert out.read_text().count('"image/png": "iVBOR') == len(pictures) == 2
    assert gpunb.load_runs(out).records == [record]


def test_a_wheel_runs_outside_the_checkout(project, tmp_path):
    pytest.importorskip("hatchling")
    built = command("--wheel", "--no-isolation", "--outdir", tmp_path, project, module="build")
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    installed = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    done = command(
        "run", "retrieval", "-f", "small", "-p", "embeddings", "sample", "--out", "o", **installed
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (record,) = gpunb.load_runs(tmp_path / "o").records
    assert record["subject"][0]["revision"] is None  # It ran the wheel's code, not the checkout's.
    # This one needs the recordings and the reference run.
    done = command("run", "comparison_quality", "-f", "small", "-p", "device", "cpu", **installed)
    assert done.returncode == 0, done.stdout + done.stderr
