"""The command, with real kernels."""

import json
import subprocess
import sys

import nbformat
import pytest

import gpunb
from gpunb import charts

START = "import gpunb, pandas\nrun = gpunb.start_run('mine', device='cpu')"


def test_info(command):
    assert json.loads(command("info", "--json").stdout)["packages"]["gpunb"] == gpunb.__version__


def test_a_mistake_runs_nothing_and_shows_no_traceback(command, runs_folder):
    done = command("run", "retrieval", "-p", "n_querys", "3")
    assert (done.returncode, done.stdout, runs_folder.exists()) == (2, "", False)
    assert done.stderr.endswith("Did you mean 'n_queries'?\n")
    assert "Traceback" not in done.stderr


def test_finishing_after_an_interrupted_cell_is_not_complete(runs_folder):
    cells = ["size = 1", "size = 2", START, "raise KeyboardInterrupt", "run.finish()"]
    code = "import IPython\nshell = IPython.InteractiveShell.instance()\n"
    code += f"for cell in {cells!r}: shell.run_cell(cell, store_history=True)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    (record,) = gpunb.load_runs(runs_folder).records
    assert (record["status"], record["parameters"]) == ("interrupted", {"size": 2})


def test_plain_papermill_and_pictures_added_afterwards(command, project, tmp_path):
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


def test_init_overwrites_nothing_and_names_then_mean_the_copies(invoke, project, tmp_path):
    assert invoke("init", "my lab").exit_code == 0
    lab = tmp_path / "my lab"
    for pattern in ("notebooks/*.ipynb", "parameters/**/*.yaml"):
        assert {f.relative_to(lab) for f in lab.glob(pattern)} == {
            f.relative_to(project) for f in project.glob(pattern)
        }
    notebook, preset = lab / "notebooks/retrieval.ipynb", lab / "parameters/retrieval/sample.yaml"
    notebook.write_text(notebook.read_text().replace("seed = 42", "salt = 42"))
    preset.write_text("salt: 7")
    assert invoke("init", lab).output.count("Kept your") == 2
    assert (
        "retrieval-sample: salt=7"
        in invoke("run", lab / "parameters/full.yaml", "--dry-run").output
    )
