"""Scores the decision rule on the held-out recordings, so that it cannot worsen unnoticed."""

import itertools
import time

import numpy as np
import pandas as pd
import pytest
from scipy.stats import trim_mean

from gpunb import compare_samples
from gpunb.comparison.stored import RERUN_NOISE, RERUN_NOISE_SECONDS
from gpunb.device import resolve_device
from gpunb.experiments.comparison_quality import present, rules, study
from gpunb.experiments.comparison_quality.recordings import load_recordings
from gpunb.experiments.comparison_quality.study import Replay


@pytest.fixture(scope="module")
def frozen():
    return load_recordings("held-out")


@pytest.fixture(scope="module")
def replay(frozen):
    return Replay(frozen, "level", "precision")


@pytest.mark.parametrize(
    ("runs", "least_same", "least_found"),
    [(8, 0.7, {0.01: 0.78, 0.02: 0.99, 0.05: 1}), (1, 0, {0.01: 0.06, 0.02: 0.84, 0.05: 1})],
)
def test_one_benchmark_at_a_time(replay, runs, least_same, least_found):
    trials = replay.trials(["gpunb"], list(least_found), runs, draws=25)
    unchanged = study.on_unchanged(trials).iloc[0]
    assert unchanged["false_alarms"] == 0
    assert unchanged["same"] >= least_same
    assert unchanged["coverage"] >= 0.97
    assert not study.on_changed(trials)["reversals"].any()
    for row in study.on_changed(trials.query("change == 'whole'")).itertuples():
        assert (row.detection >= least_found[row.size], row.false_same) == (True, 0), row


def test_a_suite_of_eight(replay):
    suites = replay.suites([0.02, 0.05], runs=8, draws=300)
    assert suites.query("size == 0")["flagged"].item() <= 0.01
    assert suites.query("size == 0.02 and kernel_seconds > 150e-6")["flagged"].tolist() == [1] * 4
    assert suites.query("size == 0.05")["flagged"].tolist() == [1] * 8


def test_processes_in_the_order_recorded(frozen):
    """Random draws hide a slow drift of the machine. Consecutive stretches would not."""
    for start, kernel in itertools.product(range(17), range(8)):
        base, new = np.split(frozen.seconds[start : start + 16, kernel], 2)
        assert compare_samples(base, new).verdict in ("SAME", "AMBIGUOUS")


def test_the_usual_noise_is_that_of_the_tuning_recordings():
    seconds = trim_mean(load_recordings("tuning").seconds, 0.1, axis=2)
    allowed = np.hypot(RERUN_NOISE, RERUN_NOISE_SECONDS / seconds.mean(axis=0))
    assert 0.8 < (np.log(seconds).std(axis=0, ddof=1) / allowed).max() < 1


@pytest.mark.parametrize(("warm_up", "stop"), list(itertools.product(rules.WARM_UPS, rules.STOPS)))
def test_every_combination_can_be_scored(frozen, warm_up, stop):
    table = Replay(frozen, warm_up, stop).trade_off(list(rules.RULES), 0.5, runs=1, draws=1)
    assert (table.groupby("rule")["detection"].max() == 1).tolist() == [True] * 5


def test_mistakes(frozen, replay):
    with pytest.raises(ValueError, match="Did you mean 'level'"):
        Replay(frozen, "levle", "all")
    with pytest.raises(ValueError, match="need 34 processes; there are 32"):
        replay.trials(["gpunb"], [0.01], 17, 1)


def test_each_rate_counts_what_it_names():
    rows = [
        *((0.0, verdict) for verdict in ("SAME", "SAME", "FAST", "AMBIGUOUS")),
        (0.02, "SLOW"),
        (-0.02, "FAST"),
        (-0.02, "SLOW"),
        (0.02, "SAME"),
        (0.01, "AMBIGUOUS"),
        (np.nan, "SLOW"),  # of unknown truth, and so not scored
    ]
    trials = pd.DataFrame(rows, columns=["effect", "verdict"])
    trials = trials.assign(size=trials["effect"].abs(), rule="r", seconds=1, low=0.99, high=1.03)
    unchanged = study.on_unchanged(trials).iloc[0]
    assert unchanged[["false_alarms", "same", "ambiguous", "trials"]].tolist() == [
        0.25,
        0.5,
        0.25,
        4,
    ]
    changed = study.on_changed(trials)
    rates = changed.iloc[0][["detection", "reversals", "false_same", "coverage"]]
    assert rates.tolist() == pytest.approx([0.5, 0.25, 0.25, 0.5])
    assert present.smallest_found(changed).isna().all()
    assert present.smallest_found(changed.assign(detection=[0.8, 0.7]))["r"] == 0.02


def test_every_rule_judges_each_live_trial_in_both_orders():
    pair = study.Pair("nap", "ten times", lambda: time.sleep(1e-3), lambda: time.sleep(1e-2), 9.0)
    trials = study.run_trials([pair], 2, ["gpunb", "1% threshold"], resolve_device("cpu"))
    assert trials["verdict"].tolist() == ["SLOW", "SLOW", "FAST", "FAST"]
    assert trials["effect"].tolist() == pytest.approx([9, 9, -0.9, -0.9])
    assert trials["low"].notna().tolist() == [True, False] * 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda base, new: "slow", "returned 'slow'. It must return"),
        (lambda base, new: np.nan, "returned nan"),
        (lambda base, new: new > 0, r"returned array\("),
        (lambda base, new: 1 / 0, "raised ZeroDivisionError: division by zero"),
        (lambda base: "SAME", "raised TypeError.*\n.*two arrays of seconds"),
        ("SAME", "must be a function, not str"),
    ],
)
def test_a_broken_rule_is_named_with_its_fault(replay, function, message):
    with pytest.raises(ValueError, match=f"The rule 'mine.*{message}"):
        replay.trials([study.OwnRule("mine", function)], [0.01], 1, 1)


def test_mistakes_in_the_lists_of_rules_and_kernels(replay):
    with pytest.raises(ValueError, match="Wrap a function"):
        replay.trials([max], [0.01], 1, 1)
    with pytest.raises(ValueError, match="Two rules are called"):
        replay.trials([study.OwnRule("mine", max), study.OwnRule("mine", min)], [0.01], 1, 1)
    with pytest.raises(ValueError, match="Did you mean 'multiply_add'"):
        study.Kernel("multiply-add", 1)
    with pytest.raises(ValueError, match="values_per_thread must be"):
        study.Kernel("stream", 0)


def test_an_own_rule_is_scored_as_the_same_built_in_one_and_cannot_alter_the_samples(replay):
    def threshold(base, new):
        change = np.median(new) / np.median(base) - 1
        base[:] = 0
        return np.where(abs(change) <= 0.01, "SAME", "SLOW" if change > 0 else "FAST")

    both = [study.OwnRule("1% threshold", threshold), "1% threshold"]
    verdicts = replay.trials(both, [0.01], 1, 2)["verdict"].tolist()
    assert verdicts[::2] == verdicts[1::2] and len(set(verdicts)) == 3
    table = replay.trade_off(both, 0.01, 1, 2).set_index("rule")
    own, built_in = table.loc["1% threshold (yours)"], table.query("threshold == 0.01").iloc[0]
    assert own.drop("threshold").equals(built_in.drop("threshold"))
