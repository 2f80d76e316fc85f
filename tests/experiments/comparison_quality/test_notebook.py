"""The notebook's visible definitions: that they are the package's, and that edits count."""

import contextlib
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import gpunb
from gpunb.experiments.comparison_quality import gpu, present, study

OWN = "middle halves (yours)"


@pytest.fixture
def cells(project):
    notebook = json.loads((project / "notebooks/comparison_quality.ipynb").read_text())
    return {c["id"]: "".join(c["source"]) for c in notebook["cells"] if c["cell_type"] == "code"}


class Launches:
    """Stands in for the GPU's benchmarks. A launch returns the time that it would have taken."""

    def __init__(self, kernels):
        pass

    def load(self, build="placebo"):
        return build

    def changes_the_code(self, build):
        return True

    def matches_reference(self, module, function):
        return True

    def launcher(self, module, kernel, arithmetic=0, shared_traffic=0):
        own = 1e-6 * kernel.values_per_thread + 1e-8 * kernel.steps
        return lambda: own + 3e-9 * arithmetic + 2e-8 * shared_traffic


def compared(base, new, device):
    noise = np.linspace(0.999, 1.001, 20)
    return gpunb.compare_samples([base() * noise] * 4, [new() * noise] * 4)


@pytest.fixture
def execute(cells, monkeypatch):
    """Runs cells in this process, as if on a GPU, and gives their variables."""
    monkeypatch.setattr(study, "Benchmarks", Launches)
    monkeypatch.setattr(study, "measure", lambda fn, **_: SimpleNamespace(median=fn()))
    monkeypatch.setattr(study, "compare", compared)
    monkeypatch.setattr(study, "host_timed_change", lambda *_: study.Estimate(0, 1e-5, 7, 0))
    monkeypatch.setattr(gpunb.charts, "show", gpunb.charts.specification)
    variables = {}
    exec(cells["parameters"] + "\ndevice = 'cpu'\n" + cells["start"], variables)
    variables |= {"live": True, "card": SimpleNamespace(use=contextlib.nullcontext)}

    def run(*ids, **changes):
        variables.update(changes)
        for cell in ids:
            exec(cells[cell], variables)
        return SimpleNamespace(**variables)

    return run


def test_the_visible_kernels_and_doses_are_the_packages(execute):
    def facts(pairs):
        return [(p.kernel, p.change, p.base(), p.new(), p.effect) for p in pairs]

    seen = execute("kernels", "dosed")
    assert list(seen.kernels.items()) == list(gpu.KERNELS.items())
    bench = study.KernelPairs(None)
    pairs = facts(seen.dosed(bench))
    assert pairs == facts(bench.dosed(seen.sizes)) and len(pairs) == 48
    assert [new / base - 1 for *_, base, new, _ in pairs] == pytest.approx([p[-1] for p in pairs])


def test_live_trials_follow_the_kernels_and_score_the_own_rule(execute):
    kernels = {"tiny": study.Kernel("cosine", 2, steps=100)}
    seen = execute("rule", "dosed", "live", "live-chart", "self", "dose", "builds", kernels=kernels)
    assert set(seen.trials["kernel"]) == {"tiny"}
    assert seen.run.table("kernels")[["kernel", "steps"]].values.tolist() == [["tiny", 100]]
    own = seen.trials[seen.trials["rule"] == OWN]
    assert own["verdict"].tolist() == ["SAME"] * 2 + ["SLOW"] * 6
    reading = present.live_reading(seen.trials)
    assert f"{OWN} raised **0 false alarms in 2**" in reading and "nan" not in reading


def test_a_recording_of_the_example_rule_never_passes_for_the_readers(execute, monkeypatch):
    run = execute("rule", "kernels", "dosed", "live").run
    assert OWN in set(run.table("trials")["rule"])
    monkeypatch.setattr(gpunb, "recording_of", lambda _: SimpleNamespace(runs=run, banner=""))
    seen = execute("live-chart", live=False)
    assert list(pd.unique(seen.trials["rule"])) == seen.rules
    assert "did not score your own rules" in seen.notice
    assert execute("live-chart", "self", "dose", "builds", rules=[]).trials.empty


def test_the_record_follows_an_edited_rule(cells, live_kernel, runs_folder):
    small = "\ndevice, rules, sizes, runs_a_side, draws = 'cpu', ['gpunb'], [0.05], [8], 1"
    live_kernel.run(cells["parameters"] + small + "\nwarm_up, stop = 'none', '100 samples'")
    for cell in ("start", "rule", "replay"):
        live_kernel.run(cells[cell], cell)

    live_kernel.run(cells["rule"].replace('return "SAME"', "return None"), "rule")
    assert "returned None. It must" in live_kernel.run(cells["replay"], "replay", may_fail=True)
    live_kernel.run(cells["rule"], "rule")
    live_kernel.run(cells["replay"], "replay")

    live_kernel.run(cells["rule"].replace('return "SAME"', 'return "SLOW"'), "rule")
    assert "middle_halves has changed" in live_kernel.run(cells["finish"], may_fail=True)
    live_kernel.run(cells["replay"], "replay")
    live_kernel.run(cells["finish"])
    runs = gpunb.load_runs(runs_folder)
    alarms = runs.table("unchanged")[["rule", "false_alarms"]]
    assert alarms.values.tolist() == [["gpunb", 0], [OWN, 1]]
    assert '"SAME"' not in runs.records[0]["subject"][-1]["source"]
