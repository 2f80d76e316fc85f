"""Steps and creep in simulated histories, whose truth is known."""

import copy
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpunb
from gpunb import InputError, Measurement, find_steps
from gpunb.comparison.history import segments
from gpunb.comparison.history.revisions import Revisions


def simulated(count=40, steps=None, *, creep=0.0, processes=3, noise=0.003, seed=0):
    """Seconds by revision, process and sample. `steps` maps a place to a ratio."""
    times = 1e-4 * np.linspace(1, 1 + creep, count)
    for place, ratio in (steps or {}).items():
        times[place:] *= ratio
    errors = np.random.default_rng(seed).normal(0, noise, (count, processes, 1))
    return times[:, None, None] * np.exp(errors)


def places(steps):
    return [step.index for step in steps]


@settings(max_examples=30)
@given(
    st.integers(2, 148), st.sampled_from([0.5, 0.9, 1.1, 30]), st.integers(1, 4), st.floats(-3, 6)
)
def test_a_clear_step_is_found_anywhere_in_any_unit(place, ratio, processes, power):
    history = simulated(150, {place: ratio}, processes=processes, seed=place) * 10**power
    steps = find_steps(history)
    assert places(steps) == [place] and not steps.creep
    assert steps[0].ratio == pytest.approx(ratio, rel=0.01)
    (undone,) = find_steps(history[::-1])
    assert (undone.index, undone.ratio) == (150 - place, pytest.approx(1 / ratio, rel=0.01))


@settings(max_examples=30)
@given(st.sets(st.integers(2, 37), max_size=25))
def test_the_range_is_the_gap_around_the_step(gaps):
    history = [None if n in gaps else runs for n, runs in enumerate(simulated(40, {20: 1.1}))]
    (step,) = find_steps(history)
    assert step.earliest == max(set(range(20)) - gaps) + 1
    assert step.index == step.latest == min(set(range(20, 40)) - gaps)


@given(
    st.lists(
        st.lists(st.lists(st.floats(1e-9, 1e3), min_size=1, max_size=2), max_size=3), max_size=30
    )
)
@pytest.mark.filterwarnings("error")
def test_any_history_gives_a_consistent_result(history):
    history = [*history, [[1.0]]]
    steps = find_steps(history)
    assert places(steps) == sorted(set(places(steps)))
    for step in steps:
        assert history[step.index] and 0 < step.earliest <= step.index <= step.latest
        assert step.interval[0] <= step.ratio <= step.interval[1]
    assert len(steps.to_frame()) == len(steps) + len(steps.creep)


def test_false_alarms_and_intervals_keep_their_promise():
    noisy = {"noise": 0.03, "processes": 2}
    unchanged = (
        find_steps(simulated(seed=n, **noisy), margin=0, confidence=0.9) for n in range(150)
    )
    assert sum(bool(steps or steps.creep) for steps in unchanged) <= 15
    changed = [
        find_steps(simulated(40, {20: 1.2}, seed=n, **noisy), confidence=0.9) for n in range(150)
    ]
    held = [low <= 1.2 <= high for steps in changed for low, high in [steps[0].interval]]
    assert 0.8 < np.mean(held) < 0.98


def test_the_segments_are_the_best_that_exhaustive_search_finds():
    rng = np.random.default_rng(0)
    for _ in range(5):
        levels, variances = rng.normal(0, 2, 7), rng.uniform(0.5, 2, 7)

        def cost(cuts, levels=levels, variances=variances):
            parts = zip(np.split(levels, cuts), np.split(1 / variances, cuts), strict=True)
            return 3 * len(cuts) + sum(w @ (y - np.average(y, weights=w)) ** 2 for y, w in parts)

        every = (cuts for n in range(7) for cuts in itertools.combinations(range(1, 7), n))
        found = segments._best_segments(Revisions(np.arange(7), levels, variances, None, 9), 3)
        assert tuple(segment.first for segment in found[1:]) == min(every, key=cost)


@pytest.mark.parametrize(
    ("count", "truth"),
    [
        (2, {1: 1.2}),
        (40, {39: 1.2}),
        (40, {20: 1.03, 25: 1.03}),
        (40, {20: 1.1, 21: 1.1}),
        (8, {2: 0.8, 4: 1.3, 6: 0.5}),  # So many steps must not pass for noise.
        (700, {5: 1.05, 650: 0.97}),
    ],
)
def test_hard_places(count, truth):
    found = {step.index: step.ratio for step in find_steps(simulated(count, truth))}
    assert found == pytest.approx(truth, rel=0.01)


def test_creep_blames_no_commit_and_hides_no_step():
    steps = find_steps(simulated(60, creep=0.05))
    (creep,) = steps.creep
    assert not steps and creep.verdict == "SLOW" and creep.interval[0] < 1.05 < creep.interval[1]
    assert "No step, but creep, in 60 revisions" in repr(steps)
    assert places(find_steps(simulated(60, {30: 0.9}, creep=0.05))) == [30]


def test_changes_within_the_margin_count_only_once_they_add_up():
    assert find_steps(simulated(40, {20: 1.004}, noise=0)).to_frame().empty
    steps = find_steps(simulated(40, dict.fromkeys([10, 20, 30], 1.004), noise=0))
    assert not steps and steps.creep[0].ratio == pytest.approx(1.012, abs=0.001)


def test_disturbed_runs_are_no_steps():
    history = simulated()
    history[10, 0] *= 1.5
    history[[20, 39]] *= 1.3
    steps = find_steps(history)
    last, spike = steps.warnings
    assert not steps and "very end, at revision 39" in last and "revision 20 (+" in spike
    assert steps.levels["seconds"][10] == pytest.approx(1e-4, rel=0.01)


@pytest.mark.parametrize(
    ("history", "warning"),
    [
        (simulated(1), "Only one revision"),
        (simulated(3, processes=1), "it is assumed"),
        (simulated(4, {2: 1.2}), "in alternation"),
        (simulated(10, noise=0.2), "could go unseen"),
    ],
)
def test_a_weak_history_says_so(history, warning):
    assert warning in " ".join(find_steps(history).warnings)


@pytest.mark.parametrize(
    ("value", "change"),
    [
        (lambda n: "570" if n < 20 else "580", ("570", "580")),
        (lambda n: None if n == 19 else "570" if n < 20 else "580", ("570", "580")),
        (lambda n: 1.98e9 if n < 20 else 1.8e9, (1.98e9, 1.8e9)),
        (lambda n: 1.98e9 if n < 20 else 1.979e9, None),
        (lambda n: "570" if n < 18 else "580", None),
        (lambda n: None if n < 20 else "580", None),
        (lambda n: "ab"[n % 2], None),
        (str, None),
    ],
)
def test_a_step_is_put_down_only_to_what_changed_with_it(value, change):
    conditions = [{"it": value(n)} for n in range(40)]
    (step,) = find_steps(simulated(40, {20: 1.1}), conditions=conditions)
    assert step.conditions.get("it") == change


def test_measurements_bring_their_own_conditions():
    history = [
        [Measurement(run, "cold", "gpu", "H100", sm_clocks=np.array([clock])) for run in runs]
        for runs, clock in zip(simulated(20, {10: 1.1}), [1.98e9] * 10 + [1.8e9] * 10, strict=True)
    ]
    assert find_steps(history).to_frame()["conditions"][0] == "clock (1980 MHz to 1800 MHz)"


def test_the_result_can_be_drawn_copied_and_recorded():
    labels = [f'<i>"{n}' for n in range(60)]
    steps = find_steps(simulated(60, {30: 0.9}, creep=0.05), labels=labels)
    layers = steps.chart().layer
    assert layers[0].data["value"][0] == pytest.approx(100, rel=0.01)
    assert layers[-1].data["text"][0].endswith('% at <i>"30') and "<i>" not in steps._repr_html_()
    assert gpunb.charts.specification(find_steps(simulated(1)).chart(unit="loss"))
    assert repr(copy.deepcopy(steps)) == repr(steps)
    run = gpunb.start_run("history", parameters={}, device="cpu")
    run.add("steps", steps)
    assert run.table("steps")["kind"].tolist() == ["step", "creep", "creep"]


@pytest.mark.parametrize(
    ("history", "options", "message"),
    [
        ({"a": [[1.0]]}, {}, "list of revisions"),
        ([[], None], {}, "no measured revision"),
        ([1.0, 2.0], {}, r"history\[0\] must be a list"),
        ([np.ones(3)], {}, r"history\[0\]\[0\] must be a 1-D array"),
        ([[[1.0]], [np.ones(2), np.array([1, np.nan])]], {}, r"history\[1\]\[1\]"),
        ([[np.zeros(2)]], {}, r"history\[0\]\[0\]"),
        ([[[1.0]]], {"labels": ["a", "b"]}, "each of the 1 revisions"),
        ([[[1.0]]], {"conditions": ["580"]}, "must be a dict"),
        ([[[1.0]]], {"conditions": [{"packages": {}}]}, "a key of its own"),
        ([[[1.0]]], {"suite_size": 0}, "suite_size"),
    ],
)
def test_bad_input_is_named(history, options, message):
    with pytest.raises(InputError, match=message):
        find_steps(history, **options)
