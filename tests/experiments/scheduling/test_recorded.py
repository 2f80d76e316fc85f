"""The simulator as it is today, against traces that an H100 really made."""

import json

import pytest

import gpunb
from gpunb.experiments.scheduling import Gpu, present
from gpunb.experiments.scheduling.gpu_spec import H100
from gpunb.experiments.scheduling.study import MINE, cases_in, random_scenarios


@pytest.fixture(scope="module")
def recorded():
    return gpunb.recording_of("scheduling").runs


def test_the_preset_describes_the_card_that_was_recorded(recorded):
    learned = Gpu.from_frame(recorded.table("gpu"))
    spread = pytest.approx(H100.release_spread, rel=0.1)  # the only field that is an estimate
    assert vars(learned) == vars(H100) | {"name": learned.name, "release_spread": spread}


def test_the_simulator_predicts_every_answer_and_every_kernels_start(recorded):
    cases = cases_in(recorded)
    table = present.answers(cases)
    assert MINE in cases and len(table) == 14 and table["predicted"].all()
    assert present.UNEXPLAINED not in set(table["older_cards"])
    for part, case in cases.items():
        measured, simulated = (blocks.groupby("kernel")["start"].min() for blocks in case.tables)
        shortest = (case.measured["end"] - case.measured["start"]).min()
        assert (measured - simulated).abs().max() <= 0.1 * shortest, part
    for part in ("6", "7", "8", "13"):
        assert cases[part].measured["sm"].equals(cases[part].simulated["sm"])


def test_the_simulator_still_predicts_the_recorded_starts(recorded):
    starts, right = recorded.table("starts").query("scenario < 100"), []
    for _, rows in starts.groupby("scenario"):
        measured = rows[rows["method"] == random_scenarios.MEASURED].set_index("kernel")
        kernels = list(map(json.loads, measured["launch"]))
        simulated = random_scenarios.predicted(kernels, H100).groupby("kernel")["start"].min()
        close = (simulated - measured["start"]).abs() <= measured["tolerance"]
        right += close[measured["waited"]].tolist()
    assert len(right) > 150 and sum(right) / len(right) > 0.85


def test_a_record_of_version_1_still_opens(project):
    runs = gpunb.load_runs(project / "tests/samples/scheduling-record-v1.json.gz")
    case = cases_in(runs)["13"]
    assert (case.gpu.sms, case.gpu.lone[1][0], len(case.measured)) == (132, 128, 132)
    assert present.answer(13, case).verdict == present.EXPLAINED
    assert len(random_scenarios.scores(runs.table("starts"))) == 4
