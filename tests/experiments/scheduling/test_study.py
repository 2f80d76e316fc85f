import dataclasses
import json

import pandas as pd
import pytest

import gpunb
from gpunb.experiments.scheduling import simulate, study
from gpunb.experiments.scheduling.gpu_spec import H100, PRESETS
from gpunb.experiments.scheduling.study import random_scenarios
from gpunb.experiments.scheduling.study.random_scenarios import (
    MEASURED,
    OURS,
    RERUN,
    random_scenario,
    scores,
)


def test_tests_are_chosen_by_number():
    assert study.chosen([12, "3"]) == [3, 12] and study.chosen(7) == [7]
    assert len(study.chosen(["all"])) == 14 and study.chosen([]) == []
    with pytest.raises(ValueError, match="no test '15'"):
        study.chosen([15])


@pytest.mark.parametrize("gpu", PRESETS.values(), ids=PRESETS)
def test_random_scenarios_are_seeded_and_can_be_launched(gpu):
    drawn = [random_scenario(gpu, 99, number) for number in range(12)]
    assert drawn[5] == random_scenario(gpu, 99, 5) != random_scenario(gpu, 98, 5)
    assert all(2 <= simulate(kernels, gpu)["kernel"].nunique() <= 6 for kernels in drawn)


def test_a_trial_keeps_scenarios_that_wait_and_gives_each_method_its_own_rows(pretend):
    starts = study.run_trial(pretend(H100), H100, 6, seed=99)
    measured = starts[starts["method"] == MEASURED].groupby("scenario")
    assert len(measured) == 6 and (measured["waited"].mean() >= 0.5).all()
    placed = scores(starts).set_index("method")["blocks_on_their_sm"]
    assert placed["round-robin"] < 0.5 < placed[OURS]
    sources = starts.groupby("method")["source"].first()
    assert set(sources.index[sources == "gpu"]) == {MEASURED, RERUN}


def test_a_trial_exposes_a_wrong_description_of_the_card(pretend):
    believed = dataclasses.replace(H100, most_kernels=1)
    shares = scores(study.run_trial(pretend(H100), believed, 3, seed=99)).set_index("method")
    assert (shares.loc[RERUN] == 1).all() and shares.loc[OURS, "waiting_starts"] < 0.5


def test_scores_count_starts_within_the_tolerance_and_blocks_on_the_same_sm():
    kernels = pd.DataFrame(
        {"kernel": range(4), "blocks": [1, 1, 2, 4], "waited": [False, True, True, True]}
    ).assign(scenario=0, tolerance=0.1)
    measured = kernels.assign(method=MEASURED, start=[0, 1, 2, 3], same_sm=kernels["blocks"])
    ours = kernels.assign(method=OURS, start=[0, 1.099, 2.101, 2.899], same_sm=[1, 0, 2, 2])
    assert scores(pd.concat([measured, ours])).to_dict("records") == [
        {
            "method": OURS,
            "waiting_starts": 1 / 3,
            "all_starts": 2 / 4,
            "blocks_on_their_sm": 5 / 8,
            "kernels_placed_exactly": 2 / 4,
        }
    ]


def test_waiting_for_its_own_stream_is_not_waiting_for_room(pretend, monkeypatch):
    filling = {"blocks": 264, "threads": 1024, "duration": 0.005}
    scenario = [filling | {"stream": stream} for stream in (0, 1, 2, 2)]
    monkeypatch.setattr(random_scenarios, "random_scenario", lambda *_: scenario)
    starts = study.run_trial(pretend(H100), H100, 1, seed=0)
    assert starts["waited"].tolist()[:4] == [False, True, True, False]
    assert list(map(json.loads, starts["launch"][:4])) == scenario


def test_a_part_that_was_traced_twice_gives_its_last_trace(pretend):
    card, run = pretend(H100), gpunb.start_run("scheduling", device="cpu")
    run.add("gpu", H100)
    mine = [{"blocks": 2, "threads": 1, "duration": (0.01, 0.02), "name": "<b>"}]
    for kernels in (mine * 2, mine):
        study.trace_into(run, study.MINE, kernels, card)
    case = study.cases_in(gpunb.load_runs(run.finish().path))[study.MINE]
    assert (len(case.kernels), case.measured["end"].tolist()) == (1, [0.01, 0.02])
