import dataclasses

import pandas as pd
import pytest
from gpunb.app.summary.declared import Presenter

import gpunb
from gpunb import charts
from gpunb.experiments.scheduling import simulate, timeline
from gpunb.experiments.scheduling.presets import H100, OLDER, PRESETS
from gpunb.experiments.scheduling.study import answers, questions, trial
from gpunb.experiments.scheduling.study.questions import QUESTIONS
from gpunb.experiments.scheduling.study.random_scenarios import random_scenario
from gpunb.experiments.scheduling.study.stored import MINE, Case, cases_in, trace_into


def case_of(number, believed, real=None):
    kernels = QUESTIONS[number].scenario(believed, 0.01)
    registers = pd.DataFrame(kernels)["registers"]
    measured = simulate(kernels, real or believed).join(registers, on="kernel").assign(launched=0.0)
    return Case(kernels, believed, measured, 0.0)


@pytest.mark.parametrize("gpu", PRESETS.values(), ids=PRESETS)
def test_each_preset_agrees_with_the_published_answers_or_says_why_not(gpu):
    table = answers.answers({str(number): case_of(number, gpu) for number in QUESTIONS})
    differing = table[table["older_cards"] != answers.AGREES]
    assert table["predicted"].all() and (differing["older_cards"] == answers.EXPLAINED).all()
    assert differing["test"].tolist() == {"H100": [7, 13], "RTX2080TI": [9, 13]}.get(gpu.name, [])


def test_a_difference_that_the_simulator_did_not_predict_is_not_explained_away():
    a100 = OLDER[2]
    found = answers.answer(13, case_of(13, a100, dataclasses.replace(a100, carveout_per_tpc=False)))
    assert found.verdict == answers.UNEXPLAINED
    assert "start of 1 of 2 kernels" in found._repr_markdown_()


def test_tests_are_chosen_by_number():
    assert questions.chosen([12, "3"]) == [3, 12] and questions.chosen(7) == [7]
    assert len(questions.chosen(["all"])) == 14 and questions.chosen([]) == []
    with pytest.raises(ValueError, match="no test '15'"):
        questions.chosen([15])


@pytest.mark.parametrize("gpu", PRESETS.values(), ids=PRESETS)
def test_random_scenarios_are_seeded_and_can_be_launched(gpu):
    drawn = [random_scenario(gpu, 99, number) for number in range(12)]
    assert drawn[5] == random_scenario(gpu, 99, 5) != random_scenario(gpu, 98, 5)
    assert all(2 <= simulate(kernels, gpu)["kernel"].nunique() <= 6 for kernels in drawn)


def test_a_trial_keeps_scenarios_that_wait_and_scores_each_method(pretend):
    starts = trial.run_trial(pretend(H100), H100, 6, seed=99)
    measured = starts.query("method == 'measured'").groupby("scenario")
    assert len(measured) == 6 and (measured["waited"].mean() >= 0.5).all()
    scores = trial.scores(starts).set_index("method")
    assert (scores.loc[[trial.OURS, trial.RERUN]] == 1).all(axis=None)
    assert scores.loc["round-robin", "blocks_on_their_sm"] < 0.5
    first_wait = starts.index[starts["waited"] & (starts["method"] == trial.OURS)][0]
    starts.loc[first_wait, "start"] += 1.01 * starts.loc[first_wait, "tolerance"]
    waiting = measured["waited"].sum().sum()
    assert f"is {1 - 1 / waiting:.1%}, against 100.0% for the card's rerun" in trial.reading(starts)


def test_waiting_for_its_own_stream_is_not_waiting_for_room(pretend, monkeypatch):
    filling = {"blocks": 264, "threads": 1024, "duration": 0.005}
    scenario = [filling | {"stream": stream} for stream in (0, 1, 2, 2)]
    monkeypatch.setattr(trial, "random_scenario", lambda *_: scenario)
    starts = trial.run_trial(pretend(H100), H100, 1, seed=0)
    assert starts["waited"].tolist()[:4] == [False, True, True, False]
    assert trial.kernels_in(starts) == scenario


def test_a_run_is_summarised_from_its_record(pretend):
    card, run = pretend(H100), gpunb.start_run("scheduling", device="cpu")
    run.add("gpu", H100)
    mine = [{"blocks": 2, "threads": 1, "duration": (0.01, 0.02), "name": "<b>"}]
    for part, kernels in [("7", QUESTIONS[7].scenario(H100, 0.01)), (MINE, mine * 2), (MINE, mine)]:
        trace_into(run, part, kernels, card)
    run.add("starts", trial.run_trial(card, H100, 2, seed=99))
    runs = gpunb.load_runs(run.finish().path)
    assert len(cases_in(runs)[MINE].measured) == 2
    drawn = list(Presenter(runs).charts())
    titles = ["2 random scenarios", "Which block went where", "Your scenario"]
    for chart, title in zip(drawn, titles, strict=True):
        assert title in charts.to_svg(charts.specification(chart))
    (_, tests), (_, shares) = Presenter(runs).tables(9)
    assert tests["older_cards"].tolist() == [answers.EXPLAINED] and len(shares) == 4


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
