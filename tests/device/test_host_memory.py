import types

import numpy as np
import psutil
import pytest

import gpunb
from gpunb.device import host_memory as module
from gpunb.device.host_memory import host_memory
from gpunb.inputs.arrays import read_arrays

V1_STATISTICS = "inactive_file 1\ntotal_inactive_file 100\nhierarchical_memory_limit {}"


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    memory = types.SimpleNamespace(total=9000, available=8000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)


@pytest.mark.parametrize(
    ("files", "place", "expected"),
    [
        pytest.param({"memory.max": 1000, "memory.current": 300}, {}, (1000, 700), id="container"),
        pytest.param({"memory.max": "max", "memory.current": 300}, {}, (9000, 8000), id="no limit"),
        pytest.param({"memory.max": 99999, "memory.current": 1}, {}, (9000, 8000), id="too high"),
        pytest.param({"memory.max": 1000, "memory.current": 1200}, {}, (1000, 0), id="beyond"),
        pytest.param(
            {
                "memory.max": 1000,
                "memory.current": 900,
                "memory.stat": "file 700\nshmem 200\nactive_file 100\ninactive_file 400",
            },
            {},
            (1000, 600),
            id="cached files give way, and shared memory does not",
        ),
        pytest.param(
            {
                "job/memory.max": 2000,
                "job/memory.current": 1900,
                "job/step/memory.max": 1000,
                "job/step/memory.current": 200,
                "other/memory.max": 1,
            },
            {"path": "/job/step"},
            (1000, 100),
            id="a group above is fuller",
        ),
        pytest.param(
            {
                "memory.limit_in_bytes": 1000,
                "memory.usage_in_bytes": 400,
                "memory.stat": V1_STATISTICS.format(1000),
            },
            {"version": 1, "path": "/docker/abc", "mounted": "/docker/abc"},
            (1000, 700),
            id="version 1",
        ),
        pytest.param(
            {
                "memory.limit_in_bytes": 2**63 - 4096,
                "memory.usage_in_bytes": 400,
                "memory.stat": V1_STATISTICS.format(500),
            },
            {"version": 1, "path": "/pod/abc"},
            (500, 200),
            id="version 1, limited out of sight",
        ),
    ],
)
def test_the_tightest_limit_counts(cgroup, files, place, expected):
    cgroup(files, **place)
    assert host_memory() == expected


def test_without_cgroups_the_machine_is_the_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(module, "PROC", tmp_path)
    assert host_memory() == (9000, 8000)


def test_records_and_readers_heed_the_limit(cgroup, tmp_path):
    np.savez_compressed(tmp_path / "zeros.npz", x=np.zeros(500))
    assert read_arrays(tmp_path / "zeros.npz")["x"].shape == (500,)
    cgroup({"memory.max": 1000, "memory.current": 0})
    assert gpunb.device_info("cpu").host_memory_bytes == 1000
    with pytest.raises(ValueError, match="more than the free memory"):
        read_arrays(tmp_path / "zeros.npz")


def test_nothing_else_asks_the_machine(project):
    asking = [f.name for f in project.glob("gpunb/**/*.py") if "virtual_memory" in f.read_text()]
    assert asking == ["host_memory.py"]
