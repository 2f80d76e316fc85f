"""The presentation, on each kind of run that the notebook's parameters can give."""

import pandas as pd
import pytest

import gpunb
from gpunb.app.summary.presenter import Presenter
from gpunb.experiments.comparison_quality import present, study

BOTH = ["gpunb", "U test"]


@pytest.fixture(scope="module")
def replay():
    return study.Replay(study.load_recordings("tuning"), "none", "100 samples")


def trials_of(rules, effect, verdicts):
    rows = [{"rule": rule, "verdict": verdicts[rule]} for rule in rules]
    facts = {"effect": effect, "size": effect, "seconds": 0.1, "low": 0.9, "high": 1.1}
    return pd.DataFrame(rows).assign(**facts)


def live(rules=BOTH, dosed=True):
    """A part without trials is stored as an empty table, as the notebook stores it."""
    run = gpunb.start_run("comparison_quality", device="cpu")
    run.add("trials", trials_of(rules, 0.0, {"gpunb": "SAME", "U test": "FAST"}), part="self")
    doses = trials_of(rules, 0.02, dict.fromkeys(BOTH, "SLOW")) if dosed else pd.DataFrame()
    run.add("trials", doses, part="dose")
    return run.finish().record


def replayed(replay, rules=BOTH, size=0.05):
    run = gpunb.start_run("comparison_quality", device="cpu")
    axes = {"runs": 8, "warm_up": "none", "stop": "100 samples", "source": "recorded"}
    axes |= {"device": "H100", "recordings": "tuning"}
    trials = replay.trials(rules, [size], 8, 1)
    run.add("unchanged", study.on_unchanged(trials), **axes)
    run.add("changed", study.on_changed(trials, by=["rule", "size", "change"]), **axes)
    run.add("trade_off", replay.trade_off(rules, size, 8, 1), **axes)
    return run.finish().record


def shown(*records):
    runs = gpunb.Runs(list(records))
    charts = [gpunb.charts.specification(chart) for chart in Presenter(runs).charts()]
    return present.headline(runs), [chart["title"]["text"].split()[0] for chart in charts]


def test_live_trials_lead_even_if_a_replay_came_later(replay):
    headline, charts = shown(live(), replayed(replay))
    assert headline == (
        "Changes of 2% found, and false alarms",
        "100% and 0.0%",
        "U test: 100% and 100.0%",
        "cpu",
    )
    assert charts == ["Live", "Stored"]


def test_a_replay_stands_in_for_live_trials_without_doses(replay):
    assert shown(live(dosed=False)) == (None, [])
    headline, charts = shown(replayed(replay), live(dosed=False))
    assert (headline.figure, headline.source, charts) == ("100% and 0.0%", "recorded", ["Stored"])


def test_our_rule_alone_has_no_peer(replay):
    for record in (live(["gpunb"]), replayed(replay, ["gpunb"])):
        headline, charts = shown(record)
        assert (headline.figure, headline.against, len(charts)) == ("100% and 0.0%", "", 1)


def test_without_our_rule_there_are_charts_and_no_headline(replay):
    assert shown(live(["U test"]), replayed(replay, ["U test"])) == (None, ["Live", "Stored"])
    assert shown(live(), live(["U test"]))[0].against.startswith("U test")


def test_changes_within_the_margin_leave_nothing_to_find(replay):
    record = replayed(replay, size=0.002)
    assert shown(record) == (None, ["Stored"])
    tables = map(gpunb.Runs([record]).table, ("unchanged", "changed"))
    assert present.stored_reading(*tables).count("no change tried") == 2


def test_a_run_of_stored_pairs_alone_is_shown_plainly():
    run = gpunb.start_run("comparison_quality", device="cpu")
    run.add("stored_pairs", pd.DataFrame({"name": ["copy"], "ratio": [1.2]}), source="recorded")
    presenter = Presenter(gpunb.Runs([run.finish().record]))
    assert "false alarms" not in presenter.headline().what
    list(presenter.charts())
    assert presenter.notes == []


def test_an_own_rule_is_charted_but_is_never_the_peer(replay):
    own = study.OwnRule("U test", lambda a, b: "SLOW" if b.mean() > 1.02 * a.mean() else "SAME")
    assert shown(replayed(replay, ["gpunb", own]))[0].against == ""
    runs = gpunb.Runs([replayed(replay, [*BOTH, own])])
    assert present.headline(runs).against.startswith("U test: ")
    (chart,) = present.summary_charts(runs)
    (points,) = gpunb.charts.specification(chart)["datasets"].values()
    assert [point["detection"] for point in points if point["rule"] == own.name] == [1]
