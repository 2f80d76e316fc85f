"""That histories hold the changes that they claim, and that the scores tell right from wrong."""

import importlib.util
import sys

import numpy as np
import pytest

from gpunb import InputError
from gpunb.experiments.comparison_quality import present
from gpunb.experiments.comparison_quality.histories import Finding, Histories, Scenario, detectors
from gpunb.experiments.comparison_quality.recordings import Recordings, load_recordings

STEP = Scenario("long", steps={0: 0.03})


@pytest.fixture(scope="module")
def exact():
    """Histories of two kernels without noise."""
    seconds = np.ones((4, 2, 10)) * np.array([1e-5, 2e-4])[:, None]
    return Histories(Recordings(seconds, seconds * np.nan, ["a", "b"], {}), "none", "all", 30)


def test_a_drawn_history_has_the_changes_that_it_states(exact):
    scenario = Scenario("long", steps={0: 0.03, 5: -0.1}, driver=0, processes=[0, 1, 3])
    for seed in range(20):
        (history,) = exact.draw(scenario, seed).values()
        times = {place: runs[0][0] for place, runs in enumerate(history.samples) if runs}
        changes = zip(list(times)[1:], np.diff(np.log(list(times.values()))), strict=True)
        assert history.steps == pytest.approx({at: np.expm1(by) for at, by in changes if by})
        assert times[0] == 2e-4 and history.driver_step == min(history.steps)


def told(shift=0, ratio=1.03, blames_code=True):
    return lambda history: [Finding(at + shift, ratio, blames_code) for at in history.steps]


@pytest.mark.parametrize(
    ("scenario", "detector", "rates"),
    [
        (STEP, told(), [1, 0]),
        (STEP, told(shift=-1), [1, 0]),
        (STEP, told(shift=-2), [0, 1]),
        (STEP, told(ratio=0.97), [0, 1]),
        (STEP, told(blames_code=False), [0, 0]),
        (Scenario(steps={0: 0.03}, driver=0), told(), [1, 1]),
        (Scenario(steps={0: 0.03}, driver=0), told(blames_code=False), [1, 0]),
        (Scenario(creep=0.05), lambda _: [Finding(9, 1.02)], [1, 1]),
        (Scenario(creep=0.05), lambda _: [Finding(None, 1.05, False)], [1, 0]),
        (Scenario(), lambda h: [Finding(None, 1.1)] if h.samples[0][0][0] > 1e-4 else [], [-1, 1]),
    ],
)
def test_scores_of_detectors_whose_answers_are_known(exact, scenario, detector, rates):
    scores = exact.scores({"it": scenario}, {"told": detector}, 3)
    assert scores[["detection", "false_alarms"]].fillna(-1).values.tolist() == [rates]


def test_find_steps_on_the_tuning_recordings():
    histories = Histories(load_recordings("tuning"), "none", "100 samples", 60)
    scenarios = {"same": Scenario(), "*step*": STEP}
    scores = histories.scores(scenarios, {"gpunb": detectors([])["gpunb"]}, 10)
    table = present.histories_table(scores)
    assert table.values.tolist() == [["same", 10, "– / 0.0%"], ["*step*", 40, "100.0% / 0.0%"]]
    reading = present.histories_reading(scores)
    assert "**100.0%** of 40 histories" in reading and "*step*" not in reading


@pytest.mark.parametrize(("peer", "name"), [("asv", "asv at 1%"), ("ruptures", "ruptures")])
def test_a_peer_names_the_first_changed_revision(exact, peer, name):
    pytest.importorskip(peer)
    (history,) = exact.draw(STEP).values()
    (finding,) = detectors([0.01])[name](history)
    assert {finding.index: finding.ratio - 1} == pytest.approx(history.steps)


def test_a_missing_peer_is_skipped_with_a_note(monkeypatch):
    notes = []
    for peer in ("asv", "ruptures"):
        monkeypatch.delitem(sys.modules, peer, raising=False)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    monkeypatch.setitem(detectors.__globals__, "note_skipped", lambda _, why: notes.append(why))
    assert list(detectors([0.05])) == ["gpunb"] and "pip install asv" in notes[0]


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        (Scenario("lnog"), "Did you mean 'long'"),
        (Scenario(steps={29: 0.1}), "fit in 30 revisions"),
        (Scenario(steps={0: -1}), "A step's size"),
        (Scenario(steps=0.03), r"such as \{0: 0.03\}"),
        (Scenario(processes=0), "some processes"),
    ],
)
def test_a_bad_scenario_is_named(exact, scenario, message):
    with pytest.raises(InputError, match=message):
        exact.draw(scenario)
