"""The simulator and the readings, on what an H100 really did."""

import pytest
from gpunb.record.reference import recording_of

import gpunb
from gpunb.experiments.scheduling import Gpu
from gpunb.experiments.scheduling.presets import H100
from gpunb.experiments.scheduling.study import answers, trial
from gpunb.experiments.scheduling.study.stored import MINE, cases_in


@pytest.fixture(scope="module")
def recorded():
    return recording_of("scheduling").runs


def test_the_preset_is_what_was_learned(recorded):
    learned = Gpu.from_frame(recorded.table("gpu"))
    spread = pytest.approx(H100.release_spread, rel=0.1)  # the only field that is an estimate
    assert vars(learned) == vars(H100) | {"name": learned.name, "release_spread": spread}


def test_every_answer_is_predicted_and_agrees_or_is_explained(recorded):
    cases = cases_in(recorded)
    table = answers.answers(cases)
    assert len(table) == 14 and table["predicted"].all()
    differing = table[table["older_cards"] != answers.AGREES]
    assert differing[["test", "older_cards"]].to_numpy().tolist() == [
        [7, answers.EXPLAINED],
        [13, answers.EXPLAINED],
    ]
    for part in ("6", "7", "8", "13"):
        assert cases[part].measured["sm"].equals(cases[part].simulated["sm"])
    assert "2 of 2 kernels" in cases[MINE].agreement()


def test_the_simulator_still_predicts_the_recorded_starts(recorded):
    starts, right = recorded.table("starts").query("scenario < 100"), []
    for _, rows in starts.groupby("scenario"):
        measured = rows[rows["method"] == trial.MEASURED].set_index("kernel")
        simulated = trial.predicted(trial.kernels_in(rows), H100).groupby("kernel")["start"].min()
        close = (simulated - measured["start"]).abs() <= measured["tolerance"]
        right += close[measured["waited"]].tolist()
    assert len(right) > 150 and sum(right) / len(right) > 0.85


def test_a_record_of_version_1_still_opens(project):
    runs = gpunb.load_runs(project / "tests/samples/scheduling-record-v1.json.gz")
    case = cases_in(runs)["13"]
    assert (case.gpu.sms, case.gpu.lone[1][0], len(case.measured)) == (132, 128, 132)
    assert answers.answer(13, case).verdict == answers.EXPLAINED
    assert len(trial.scores(runs.table("starts"))) == 4
