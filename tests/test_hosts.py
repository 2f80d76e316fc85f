"""Real installs into new environments, outside the checkout. `make hosts` runs the long ones."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace
from unittest import mock

import nbformat
import pytest
import yaml

import gpunb

COLAB = "numpy==2.1.3 pandas==2.2.3 altair==5.5.0 ipykernel==6.17.1 ipython==7.34.0"
COLAB += " cupy-cuda12x==14.0.1"
PAPERSPACE = "numpy==1.26.3 pandas==2.1.4 ipykernel==6.29.0 cupy-cuda12x==12.2.0"
PAPERSPACE += " scipy==1.11.2 scikit-learn==1.3.0"
STRAYS = (
    "data/runs/mine.json",
    "data/cache/large.npz",
    "notebooks/.ipynb_checkpoints/retrieval-checkpoint.ipynb",
    "notebooks/data/runs/mine.json",
    "notebooks/results/executed.ipynb",
    "data/recordings/notes.txt",
)
COMMIT = "git add -A && git -c user.name=test -c user.email=test@localhost commit -qm change"
PRETEND_COLAB = """
import sys, types
sys.modules['google.colab'] = types.SimpleNamespace(files=types.SimpleNamespace(download=print))
"""


def call(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def clone(project, tmp_path_factory):
    """A repository of this working tree, in which someone has since been at work."""
    clone = tmp_path_factory.mktemp("clone")
    for name in ("gpunb", "notebooks", "parameters", "data/reference", "data/recordings"):
        shutil.copytree(project / name, clone / name)
    for name in ("pyproject.toml", "pytest_gpunb.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(project / name, clone)
    call("sh", "-c", f"git init -q && {COMMIT}", cwd=clone)
    for name in STRAYS:
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        (clone / name).write_text("{}")
    return clone


@pytest.fixture(scope="module")
def wheel(clone):
    pytest.importorskip("hatchling")
    call(sys.executable, "-m", "build", "--no-isolation", cwd=clone)  # by way of an sdist
    return next(clone.glob("dist/*.whl"))


def test_the_wheel_holds_what_it_should(wheel, project):
    names = zipfile.ZipFile(wheel).namelist()
    patterns = ("notebooks/*.ipynb", "parameters/**/*.yaml", "data/recordings/*.npz")
    wanted = {str(file.relative_to(project)) for each in patterns for file in project.glob(each)}
    bundled = {name.removeprefix("gpunb/bundled/") for name in names if "/bundled/" in name}
    for notebook in project.glob("notebooks/*.ipynb"):
        recordings = project.glob(f"data/re*/**/{notebook.stem}.json.gz")
        wanted |= {str(file.relative_to(project)) for file in recordings}
    assert bundled == wanted
    assert "data/reference/h200/comparison_quality.json.gz" in bundled
    assert "data/reference/h100/scheduling.json.gz" in bundled
    assert "data/recordings/interference.json.gz" in bundled
    assert any(name.endswith("licenses/LICENSE") for name in names)
    tops = {name.partition("/")[0].partition("-")[0] for name in names}
    assert tops == {"gpunb", "pytest_gpunb.py"}
    assert "gpunb/experiments/retrieval/gpu/search.cu" in names


@pytest.mark.parametrize("source", ["", "gpunb-of-someone-else"])
def test_the_set_up_cell_never_installs_by_name(project, tmp_path, source):
    cell = nbformat.read(project / "notebooks/summary.ipynb", 4).cells[1].source
    (tmp_path / "gpunb").mkdir()  # A clone in the current folder is no installation.
    run = {"env": {"GPUNB_SOURCE": source}, "cwd": tmp_path, "capture_output": True}
    assert b"Set gpunb_source" in subprocess.run([sys.executable, "-S", "-c", cell], **run).stderr
    done = subprocess.run([sys.executable, "-c", cell], **run | {"cwd": project})
    assert (done.returncode, done.stdout + done.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("packages", "pins"),
    [
        (COLAB, "numpy==2.1.3 pandas==2.2.3 cuda-bindings==12.*"),
        (PAPERSPACE, "numpy==1.26.3 pandas==2.2.* cuda-bindings==12.* pyarrow<26"),
        ("", ""),
    ],
    ids=["Colab", "Paperspace", "a bare host"],
)
def test_the_set_up_cell_keeps_what_the_host_can_keep(project, monkeypatch, packages, pins):
    cell = nbformat.read(project / "notebooks/summary.ipynb", 4).cells[1].source
    pairs = (each.split("==") for each in packages.split())
    installed = [SimpleNamespace(name=name, version=version) for name, version in pairs]
    monkeypatch.setenv("GPUNB_SOURCE", str(project))
    with (
        mock.patch("importlib.metadata.distributions", return_value=installed),
        mock.patch("subprocess.run", return_value=SimpleNamespace(returncode=0)) as pip,
        mock.patch("importlib.util.find_spec", return_value=None),
    ):
        exec(cell, {})
    assert pip.call_args.args[0][5:] == pins.split()


@pytest.mark.parametrize(
    ("host", "notebooks"),
    [
        pytest.param("Colab, from a wheel", "your_code", marks=pytest.mark.install),
        pytest.param("Colab, from a wheel", "*", marks=pytest.mark.hosts),
        pytest.param("Paperspace, from git", "*", marks=pytest.mark.hosts),
    ],
)
def test_notebooks_on_a_host_without_gpunb(host, notebooks, wheel, clone, project, tmp_path):
    version, packages, source = (
        ("3.13", COLAB, wheel) if "Colab" in host else ("3.11", PAPERSPACE, clone.as_uri())
    )
    python = shutil.which(f"python{version}")
    if not python or subprocess.run([python, "-V"], capture_output=True).returncode:
        if "Colab" not in host:
            pytest.skip(f"no python{version} on PATH")
        python = sys.executable
    call(python, "-m", "venv", tmp_path / "host")
    programs = tmp_path / "host/bin"
    call(programs / "pip", "install", "--no-compile", *packages.split())
    kept = set(packages.split())
    if "Paperspace" in host:
        page = (project / "docs/renting.md").read_text()
        call(programs / "pip", *shlex.split(re.search(r"%pip (install .*)", page)[1]))
        kept = {"numpy==1.26.3", "pandas==2.2.3", "ipykernel==6.29.0", "cupy-cuda12x==13.6.0"}

    # As in a browser: the host's own kernel, in a folder that holds nothing else.
    kernel = tmp_path / "kernels/host/kernel.json"
    kernel.parent.mkdir(parents=True)
    argv = [f"{programs}/python", "-m", "ipykernel", "-f", "{connection_file}", "-c", PRETEND_COLAB]
    kernel.write_text(json.dumps({"argv": argv, "display_name": "host", "language": "python"}))
    env = os.environ | {"GPUNB_SOURCE": str(source), "JUPYTER_PATH": str(tmp_path)}
    env["PIP_COMPILE"] = "0"  # Most of what is installed is never imported.
    del env["GPUNB_RUNS"]
    (tmp_path / "content").mkdir()
    there = {"cwd": tmp_path / "content", "env": env}
    opened = project / "notebooks/your_code.ipynb", tmp_path / "opened.ipynb"
    call(sys.executable, "-m", "papermill", *opened, "-k", "host", "-p", "max_time", 0.1, **there)
    outputs = nbformat.read(opened[1], 4).cells[-1].outputs
    offered = "".join(output.get("text", "") for output in outputs).split()
    assert [name.rpartition(".")[2] for name in offered] == ["json", "html"]
    assert gpunb.load_runs(offered[0]).records == gpunb.load_runs(opened[1]).records
    assert kept <= set(call(programs / "pip", "freeze").split())

    call(programs / "gpunb", "init", "lab", **there)
    cases = [
        {"notebook": preset.parent.name, "preset": "small"}
        for preset in project.glob(f"parameters/{notebooks}/small.yaml")
    ]
    if notebooks == "*":
        sample = {"embeddings": "sample"}
        cases.append({"notebook": "retrieval", "preset": "small", "parameters": sample})
    (tmp_path / "content/lab/parameters/all.yaml").write_text(json.dumps({"cases": cases}))
    call(programs / "gpunb", "run", "lab/parameters/all.yaml", "--out", "out", **there)
    assert "warning" not in call(programs / "gpunb", "verify", "out", opened[1], **there)
    for suffix in ("html", "md", "csv", "parquet"):
        call(programs / "gpunb", "report", "out", "--out", f"report.{suffix}", **there)
    assert "could not be drawn" not in (tmp_path / "content/report.html").read_text()


@pytest.mark.hosts
def test_the_job_that_gates_a_pull_request(wheel, project, repository, tmp_path):
    (workflow,) = re.findall(r"```yaml\n(.*?)```", (project / "docs/gate.md").read_text(), re.S)
    script = yaml.safe_load(workflow)["jobs"]["gate"]["steps"][-1]["run"]
    files = {
        "pyproject.toml": '[project]\nname = "library"\nversion = "1"',
        "tests/perf/test_it.py": "import library\ndef test_it(gpunb_measure):\n"
        "    gpunb_measure(library.work, device='cpu', max_time=0.2)",
    }
    for seconds in (0.001, 0.05):
        library = f"import time\ndef work(): time.sleep({seconds})"
        repository.commit(files | {"src/library/__init__.py": library})
    page = tmp_path / "summary.md"
    env = os.environ | {"BASE": "HEAD~", "GPUNB": str(wheel), "GITHUB_STEP_SUMMARY": str(page)}
    call("sh", "-ec", script, env=env, status=1)
    assert re.search(r"test_it \|.*\| SLOW \|", page.read_text())
