"""The notebook's visible lists of kernels, and what becomes of an edit to one."""

import contextlib
import json
from types import SimpleNamespace

import pandas as pd
import pytest

import gpunb
from gpunb.errors import CheckFailed
from gpunb.experiments.scheduling import study
from gpunb.experiments.scheduling.gpu_spec import PRESETS
from gpunb.experiments.scheduling.scenario import same_launches


@pytest.fixture(scope="module")
def cells(project):
    notebook = json.loads((project / "notebooks/scheduling.ipynb").read_text())
    code = (cell for cell in notebook["cells"] if cell["cell_type"] == "code")
    return {cell["id"]: "".join(cell["source"]) for cell in code}


@pytest.mark.parametrize("gpu", PRESETS.values(), ids=PRESETS)
def test_the_visible_kernels_are_those_of_the_original_questions(cells, gpu):
    visible = {}
    names = {"gpu": gpu, "unit": 0.003, "run_test": visible.__setitem__}
    exec(cells["kernel"], names)
    for number, question in study.QUESTIONS.items():
        exec(cells[f"test-{number}"], names)
        assert same_launches(visible[number], question.scenario(gpu, 0.003), gpu), number


@pytest.mark.parametrize("has_ids", [True, False], ids=["with ids", "without ids"])
def test_without_a_gpu_an_edit_is_simulated_until_it_is_undone(
    cells, live_kernel, runs_folder, has_ids
):
    live_kernel.has_ids = has_ids
    live_kernel.run(cells["parameters"] + '\ndevice = "cpu"\nrandom_scenarios = 0')
    for name in ("start", "card", "kernel", "run-test"):
        live_kernel.run(cells[name], name)

    def run_on(source):
        shown = live_kernel.run(source, "test-3") + live_kernel.run(cells["reading"], "reading")
        live_kernel.run(cells["finish"], "finish")
        stored = gpunb.Runs(gpunb.load_runs(runs_folder).records[-1:]).table("simulated_tests")
        return shown, [json.loads(launch)["blocks"] for launch in stored["launch"]]

    original = run_on(cells["test-3"])
    assert "Recorded on" in original[0] and "K1 waits although" in original[0]
    assert original[1] == [265, 1]
    shown, blocks = run_on(cells["test-3"].replace("full + 1", "8"))
    assert "Edited test. Simulated, not measured" in shown and "Every kernel starts" in shown
    assert "recorded" not in shown.lower() and blocks == [8, 1]
    shown, blocks = run_on(cells["test-3"])
    assert "Recorded on" in shown and "Simulated, not" not in shown and blocks == [265, 1]


@pytest.mark.parametrize(("stretched", "passes"), [(0, True), (5, True), (20, False)])
def test_the_check_of_a_probe_outlasts_a_displays_turns(cells, stretched, passes):
    overruns = iter([2e-3] * stretched + [1e-6])

    def trace(kernels, device):
        ends = pd.Series(kernels[0]["duration"]) + next(overruns)
        return pd.DataFrame({"start": 0, "end": ends, "registers": 41})

    names = {"live": True, "card": None, "scheduling": SimpleNamespace(trace=trace)}
    names["run"] = gpunb.start_run("scheduling", parameters={}, device="cpu")
    with contextlib.nullcontext() if passes else pytest.raises(CheckFailed, match="A display"):
        exec(cells["probe"], names)
    assert names["on_time"] == passes
