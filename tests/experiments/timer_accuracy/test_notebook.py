"""The notebook's visible timers: that they are the package's, and that an added one counts."""

import contextlib
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import gpunb
from gpunb.experiments.timer_accuracy import study

CARD = SimpleNamespace(is_gpu=True, kind="gpu", name="Card", use=contextlib.nullcontext)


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
    variables = {"np": np, "study": study, "card": CARD, "peers": True}
    exec(cells["timers"], variables)
    packaged = study.other_timers(CARD)
    calls.clear()  # Each was tried once.

    def readings(timers):
        taken = {name: timer(print) for name, timer in timers.items()}
        return [(name, each.mode, each.samples.tolist()) for name, each in taken.items()]

    assert readings(variables["other_timers"]) == readings(packaged)
    assert calls[:2] == calls[2:] and len(calls) == 4


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("assert return_mode in ['min', 'max', 'mean', 'median']", "assert return_mode in"),
        ("raise RuntimeError('Failed to find C compiler')", "C compiler"),
    ],
)
def test_a_triton_that_cannot_time_is_skipped(cells, stand_in, monkeypatch, capsys, body, cause):
    stand_in("old_triton", f"def do_bench(fn, return_mode):\n    {body}")
    times = SimpleNamespace(gpu_times=np.ones((1, 3)))
    profiler = SimpleNamespace(benchmark=lambda fn, n_repeat: times)
    monkeypatch.setitem(sys.modules, "triton.testing", __import__("old_triton"))
    monkeypatch.setitem(sys.modules, "cupyx.profiler", profiler)
    monkeypatch.setattr(study, "has_triton", lambda device: True)
    variables = {"np": np, "study": study, "card": CARD, "peers": True}
    exec(cells["timers"], variables)
    assert list(variables["other_timers"]) == list(study.other_timers(CARD)) == ["CuPy benchmark"]
    note = capsys.readouterr().out.splitlines()[0]
    assert note.startswith("Triton do_bench is skipped") and cause in note


def test_a_pytorch_without_kernels_for_the_card_is_skipped(stand_in, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch.autograd", None)  # A real one may be loaded.
    stand_in("torch", "def randn(*shape, device): raise RuntimeError('no kernel image')")
    assert study.pytorch_workloads([16], [1024]) == {}
    assert study.cupti_times(print, "cold", CARD) is None
    notes = [note.partition(" is skipped")[0] for note in capsys.readouterr().out.splitlines()]
    assert notes == ["PyTorch's copy 16 MiB", "PyTorch's matmul 1024", "CUPTI"]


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
