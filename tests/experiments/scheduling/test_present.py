import dataclasses

import pandas as pd
import pytest

import gpunb
from gpunb import charts
from gpunb.experiments.scheduling import present, simulate, study, timeline
from gpunb.experiments.scheduling.gpu_spec import H100, PRESETS
from gpunb.experiments.scheduling.present import PRESENTATION
from gpunb.experiments.scheduling.study.traces import Case

MINE = [{"blocks": 2, "threads": 1, "duration": (0.01, 0.02), "name": "<b>"}]
TRIAL, INDICES, YOURS = "2 random scenarios", "Which block went where", "Your scenario"
STARTS = "Starts of waiting kernels predicted in 2 scenarios"


def case_of(number, believed, real=None):
    kernels = study.QUESTIONS[number].scenario(believed, 0.01)
    registers = pd.DataFrame(kernels)["registers"]
    measured = simulate(kernels, real or believed).join(registers, on="kernel").assign(launched=0.0)
    return Case(kernels, believed, measured, 0.0)


@pytest.mark.parametrize("gpu", PRESETS.values(), ids=PRESETS)
def test_each_preset_agrees_with_the_published_answers_or_says_why_not(gpu):
    table = present.answers({str(number): case_of(number, gpu) for number in study.QUESTIONS})
    differing = table[table["older_cards"] != present.AGREES]
    assert (differing["older_cards"] == present.EXPLAINED).all()
    assert differing["test"].tolist() == {"H100": [7, 13], "RTX2080TI": [9, 13]}.get(gpu.name, [])


def test_a_difference_that_the_simulator_did_not_predict_is_not_explained_away():
    a100 = PRESETS["A100"]
    found = present.answer(13, case_of(13, a100, dataclasses.replace(a100, carveout_per_tpc=False)))
    assert found.verdict == present.UNEXPLAINED
    assert "start of 1 of 2 kernels" in found._repr_markdown_()


def test_the_reading_of_a_trial_gives_each_method_its_own_share():
    kernels = pd.DataFrame({"kernel": [0, 1], "waited": [False, True]})
    kernels = kernels.assign(scenario=4, blocks=2, tolerance=0.1)
    methods = [("measured", 1, 2), ("round-robin", 2, 0), ("simulate", 1, 1)]
    starts = pd.concat(
        kernels.assign(method=method, start=[0, start], same_sm=same)
        for method, start, same in methods
    )
    text = present.trial_reading(starts)
    assert "1 scenario, kept of 5 drawn, 1 of 2 kernels waited" in text
    assert "is 100.0%, against 0.0% for round-robin" in text and "is 50.0%, against 0.0%" in text


def record_of(parts, card):
    """As the notebook makes it. With None for its parts, it is a run that had no GPU."""
    run = gpunb.start_run("scheduling", device="cpu")
    if parts is None:
        run.add("simulated", simulate(MINE, "A100"))
        return run.finish().path
    run.add("gpu", H100)
    for number in set(parts) - {"trial"}:
        study.trace_into(run, str(number), study.QUESTIONS[number].scenario(H100, 0.01), card)
    study.trace_into(run, study.MINE, MINE, card)
    if "trial" in parts:
        run.add("starts", study.run_trial(card, H100, 2, seed=99))
    return run.finish().path


@pytest.mark.parametrize(
    ("runs", "what", "titles", "rows"),
    [
        ([[7, "trial"]], STARTS, [TRIAL, INDICES, YOURS], [1, 4]),
        ([[3, 7]], "Tests predicted", [INDICES, YOURS], [2]),
        ([[]], None, [YOURS], []),
        ([None], "Your scenario, without a trace", [YOURS], []),
        ([["trial"], [3], None], STARTS, [TRIAL, YOURS], [1, 4]),
        ([[3], [], None], None, [YOURS], []),
    ],
    ids=["all", "no trial", "only mine", "no GPU", "mixed", "mixed without a trial"],
)
def test_every_kind_of_run_is_presented(pretend, runs, what, titles, rows):
    card = pretend(H100)
    records = [gpunb.load_runs(record_of(parts, card), lean=True).records[0] for parts in runs]
    assert all(set(gpunb.Runs([each]).names()) & set(PRESENTATION.results) for each in records)
    loaded = gpunb.Runs(records)
    headline = PRESENTATION.headline(loaded)
    assert (headline and headline.what) == what
    for chart, title in zip(PRESENTATION.charts(loaded), titles, strict=True):
        assert title in charts.to_svg(charts.specification(chart))
    assert [len(table) for _, table in PRESENTATION.tables(loaded)] == rows


def bars_of(*kernels):
    (bars,) = charts.specification(timeline(simulate(kernels, "V100")))["datasets"].values()
    return pd.DataFrame(bars)


def test_a_timeline_merges_sms_that_did_the_same():
    bars = bars_of(*[{"blocks": 160, "threads": 1024, "duration": 0.002}] * 2)
    columns = ["kernel", "top", "bottom", "start", "end", "blocks"]
    assert bars[columns].round(6).to_numpy().tolist() == [
        [0, 0, 80, 0, 2, 160],
        [1, 0, 80, 2, 4, 160],
    ]


def test_a_timeline_gives_kernels_that_share_an_sm_a_lane_each():
    bars = bars_of(*({"blocks": blocks, "threads": 32, "duration": 1} for blocks in (80, 1)))
    lanes = bars.sort_values("top")
    assert lanes["kernel"].tolist() == [0, 1] + [0] * 7
    assert (lanes["top"].shift(-1) >= lanes["bottom"] - 1e-9)[:-1].all()
    with pytest.raises(ValueError, match="tables from `trace` or `simulate`"):
        timeline([])
