import os
from pathlib import Path

import nbformat
import pytest
from hypothesis import HealthCheck, settings

from gpunb.device import resolve_device

settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (problem := resolve_device().problem):
        pytest.skip(f"no usable GPU ({problem.code})")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def project():
    return Path(__file__).parents[1]


@pytest.fixture
def outside_data():
    if not os.environ.get("GPUNB_TEST_DATA"):
        pytest.skip("GPUNB_TEST_DATA does not name a folder of third-party data")
    return Path(os.environ["GPUNB_TEST_DATA"])


@pytest.fixture(autouse=True)
def runs_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUNB_RUNS", str(tmp_path / "runs"))
    return tmp_path / "runs"


@pytest.fixture
def write_notebook(tmp_path):
    """The first cell is tagged as the parameters cell."""

    def write(*sources, name="mine.ipynb"):
        cells = [nbformat.v4.new_code_cell(source) for source in sources]
        cells[0].metadata.tags = ["parameters"]
        nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / name)
        return tmp_path / name

    return write
