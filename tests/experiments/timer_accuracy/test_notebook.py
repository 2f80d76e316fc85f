"""The notebook's visible timers: that they are the package's, and that an added one counts."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import gpunb
from gpunb.experiments.timer_accuracy import study


@pytest.fixture
def cells(project):
    notebook = json.loads((project / "notebooks/timer_accuracy.ipynb").read_text())
    return {c["id"]: "".join(c["source"]) for c in notebook["cells"] if c["cell_type"] == "code"}


def test_the_visible_timers_are_the_packages(cells, monkeypatch):
    calls = []

    def noting(result):
        return lambda *arguments, **options: calls.append((arguments, options)) or result

    benchmark = noting(SimpleNamespace(gpu_times=np.array([[3e-6, 4e-6]])))
    monkeypatch.setitem(sys.modules, "cupyx.profiler", SimpleNamespace(benchmark=benchmark))
    monkeypatch.setitem(sys.modules, "triton.testing", SimpleNamespace(do_bench=noting([1, 2])))
    monkeypatch.setattr(study, "has_triton", lambda device: True)
    card = SimpleNamespace(is_gpu=True, kind="gpu", name="Card")
    variables = {"np": np, "study": study, "card": card, "peers": True}
    exec(cells["timers"], variables)

    def readings(timers):
        taken = {name: timer(print) for name, timer in timers.items()}
        return [(name, each.mode, each.samples.tolist()) for name, each in taken.items()]

    assert readings(variables["other_timers"]) == readings(study.other_timers(card))
    assert calls[:2] == calls[2:] and len(calls) == 4


def test_the_record_follows_an_added_timer(cells, live_kernel, runs_folder):
    live_kernel.run(cells["parameters"] + "\ndevice, durations, max_time = 'cpu', [1e-5], 0.02")
    for cell in ("start", "timers", "spins"):
        live_kernel.run(cells[cell], cell)
    mine = "other_timers = {'mine': lambda fn: study.as_measurement([3e-5], 'warm', card)}"
    live_kernel.run(cells["timers"].replace("other_timers = {}", mine), "timers")
    for cell in ("spins", "finish"):
        live_kernel.run(cells[cell], cell)
    spins = gpunb.load_runs(runs_folder).table("spins")
    assert len(spins) == 3
    assert spins.query("timer == 'mine'")["median"].tolist() == [3e-5]
