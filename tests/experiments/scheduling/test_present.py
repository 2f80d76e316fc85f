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
TRIAL, INDICES, YOURS = "2 random scenarios", "The order in which the SMs", "Your scenario"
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
    assert "when 100.0% of those start" in text and "puts 50.0% of the blocks" in text
    assert text.count("against 0.0% for round-robin") == 2


ONE_WARP = {"blocks": 1, "threads": 32, "duration": 0.01}


@pytest.mark.parametrize("number", [*study.QUESTIONS, 15])
def test_an_edited_test_gets_an_account_of_its_own_kernels(pretend, number):
    run = gpunb.start_run("scheduling", device="cpu")
    run.add("gpu", H100)
    study.trace_into(run, str(number), [ONE_WARP | {"stream": "s"}] * 2, pretend(H100))
    case = study.cases_in(run)[str(number)]
    found = present.answer(number, case)
    assert found.measured.startswith("K0 starts without waiting; K1 starts at 10.0 ms")
    assert "K1 waits for K0, which comes before it" in found.remarks[0]
    assert (found.verdict, found.predicted) == (present.EDITED, True)
    assert f"Test {number}, " in present.charts_of(number, case)[0].title.text
    headline = PRESENTATION.headline(gpunb.Runs([run.finish().record]))
    assert headline.what == "Tests predicted, 1 of them edited"


def test_longer_blocks_are_an_edit_unless_the_unit_says_so(pretend):
    for unit, is_original in ((0.01, False), (0.02, True)):
        run = gpunb.start_run("scheduling", device="cpu", parameters={"unit": unit})
        run.add("gpu", H100)
        study.trace_into(run, "3", study.QUESTIONS[3].scenario(H100, 0.02), pretend(H100))
        assert study.cases_in(gpunb.Runs([run.finish().record]))["3"].is_original(3) == is_original


def test_another_unit_is_simulated_rather_than_shown_from_the_recording():
    recorded = study.cases_in(gpunb.recording_of("scheduling").runs)
    run = gpunb.start_run("scheduling", device="cpu")
    assert study.simulated_cases(run, recorded, unit=0.02) == {}
    study.simulate_into(run, "3", study.QUESTIONS[3].scenario(H100, 0.02), H100)
    (row,) = present.answers(study.simulated_cases(run, recorded, unit=0.02)).itertuples()
    assert (row.source, row.predicted) == ("simulated", "no trace")
    assert row.answer == study.QUESTIONS[3].published


def test_the_chart_of_shares_counts_every_sm_even_one_without_a_block():
    blocks = simulate([ONE_WARP | {"blocks": n, "stream": 0} for n in (3, 161)], "V100")
    spec = charts.specification(present.share_chart(blocks, sms=80))
    (bars,) = map(pd.DataFrame, spec["datasets"].values())
    sms = (bars["until"] - bars["sm"]).groupby([bars["kernel"], bars["blocks"]]).sum()
    assert sms.to_dict() == {(0, 0): 77, (0, 1): 3, (1, 2): 79, (1, 3): 1}
    assert "K1: 161 blocks, 2 to 3 each" in charts.to_svg(spec)


@pytest.mark.parametrize(
    ("gpu", "words"),
    [
        ("H100", ["order changes", "K1: 8 on other SMs", "K2: same as K0"]),
        ("A100", ["repeats", "K1: same as K0"]),
    ],
)
def test_the_chart_of_the_order_says_whether_it_repeats(gpu, words):
    (chart,) = present.charts_of(7, case_of(7, PRESETS[gpu]))
    drawn = charts.to_svg(charts.specification(chart))
    assert [each for each in words if each not in drawn] == []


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
