import pytest

import gpunb
from gpunb.device import Device, resolve_device
from gpunb.experiments.retrieval import fitting
from gpunb.experiments.retrieval.benchmark import sizes_that_fit
from gpunb.experiments.retrieval.fitting import Need, fit

GIB = 2**30


@pytest.fixture(autouse=True)
def colab(monkeypatch):
    monkeypatch.setattr(fitting, "free_bytes", lambda device: (15 if device.is_gpu else 11) * GIB)


def test_a_skipped_size_names_the_memory_that_is_short(capsys):
    needs = {1: Need(12 * GIB, 8 * GIB), 2: Need(18 * GIB, GIB), 3: Need(GIB, 18 * GIB)}
    found = fit(needs, Device("gpu", "T4"))
    run = gpunb.start_run("fitting", device="cpu")
    found.report(run)
    assert found.sizes == [1]
    assert run.table("skipped")["n"].tolist() == [2, 3]
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "N = 2 is skipped: it needs 20.0 GiB of GPU memory, and 15.0 GiB is free.",
        "N = 3 is skipped: it needs 20.0 GiB of host memory, and 11.0 GiB is free.",
    ]


def test_on_a_cpu_both_needs_fall_on_the_host():
    with pytest.raises(ValueError, match=r"None of the sizes fits.*host memory"):
        fit({1: Need(6 * GIB, 6 * GIB)}, resolve_device("cpu"))


def test_benchmarks_count_the_smaller_ones_that_are_held_with_them():
    def fitted(sizes):
        return sizes_that_fit(sizes, dim=768, n_queries=10, device="cpu", peers=False).sizes

    assert fitted([900_000]) == [900_000]
    assert fitted([900_000, 800_000]) == [800_000]
