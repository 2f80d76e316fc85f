import subprocess
import sys
import tomllib

import gpunb

BENCHMARKS = """
import numpy, pytest
QUICK = {"device": "cpu", "max_time": 0.01}

@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("shape", [(2, 3), (4, 5)])
def test_shapes(gpunb_measure, shape, device):
    assert gpunb_measure(numpy.ones, inputs=(shape,), **QUICK).median > 0

@pytest.mark.parametrize("x", [numpy.ones(2), numpy.ones(3)], ids=["two", "[3]"])
def test_parts(gpunb_measure, x):
    gpunb_measure(x.sum, name="sum", **QUICK)
    gpunb_measure(x.max, name="max", **QUICK)

def test_wrong(gpunb_measure):
    gpunb_measure(int, **QUICK)
    assert False

def test_twice(gpunb_measure):
    gpunb_measure(int, **QUICK)
    gpunb_measure(float, **QUICK)
"""


def run_pytest(folder, source, monkeypatch):
    (folder / "test_it.py").write_text(source)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER_COUNT", raising=False)
    argv = [sys.executable, "-m", "pytest", "-p", "pytest_gpunb", "--assert=plain"]
    return subprocess.run(argv, cwd=folder, capture_output=True, text=True).stdout


def test_passing_tests_are_recorded_by_name_and_parameters(tmp_path, runs_folder, monkeypatch):
    printed = run_pytest(tmp_path, BENCHMARKS, monkeypatch)
    assert "2 failed, 4 passed" in printed
    assert "This test measures twice" in printed
    runs = gpunb.load_runs(runs_folder)
    assert (len(runs), runs.names()) == (1, ["test_it.py::test_shapes", "test_it.py::test_parts"])
    shapes, parts = map(runs.table, runs.names())
    assert shapes["shape"].tolist() == [(2, 3), (4, 5)]
    assert shapes["parameters.device"].tolist() == ["cpu", "cpu"]
    assert (parts["id"] + parts["part"]).tolist() == ["twosum", "twomax", "[3]sum", "[3]max"]


def test_other_tests_meet_nothing_of_gpunb(tmp_path, runs_folder, monkeypatch, project):
    source = """
import sys
def test_it(pytestconfig):
    assert not {"gpunb", "numpy"} & set(sys.modules)
    plugins = pytestconfig.pluginmanager
    assert plugins.get_hookcallers(plugins.get_plugin("pytest_gpunb")) == []
"""
    assert "1 passed" in run_pytest(tmp_path, source, monkeypatch)
    assert not runs_folder.exists()
    declared = tomllib.loads((project / "pyproject.toml").read_text())["project"]["entry-points"]
    assert declared["pytest11"] == {"pytest_gpunb": "pytest_gpunb"}
