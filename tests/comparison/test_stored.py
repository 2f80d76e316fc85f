import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from gpunb import Measurement, compare_samples
from gpunb.comparison.stored import suite_alphas
from gpunb.comparison.verdict import Estimate

TIMES = st.floats(1e-12, 1e4)
SIDES = st.lists(st.lists(TIMES, min_size=1, max_size=12), min_size=1, max_size=4)
MIRROR = {"FAST": "SLOW", "SLOW": "FAST"}
TICK = 1.024e-6


def processes(rng, count, seconds=1e-4, between=0.01):
    return [seconds * rng.lognormal(rng.normal(0, between), 0.002, 50) for _ in range(count)]


@given(SIDES, SIDES)
def test_swapping_the_sides_mirrors_the_verdict(base, new):
    forward, backward = compare_samples(base, new), compare_samples(new, base)
    assert backward.verdict == MIRROR.get(forward.verdict, forward.verdict)
    assert forward.ratio * backward.ratio == pytest.approx(1)
    assert forward.interval[0] <= forward.ratio <= forward.interval[1]
    assert "nan" not in forward.reason


@given(SIDES)
def test_nothing_differs_from_itself(runs):
    assert compare_samples(runs, runs).verdict in ("SAME", "AMBIGUOUS")


def test_the_interval_is_welchs_over_processes():
    rng = np.random.default_rng(0)
    sides = processes(rng, 5, 1.0), processes(rng, 9, 1.1, 0.03)
    base, new = (np.log([stats.trim_mean(run, 0.1) for run in side]) for side in sides)
    expected = stats.ttest_ind(new, base, equal_var=False).confidence_interval(0.99)
    assert compare_samples(*sides).interval == pytest.approx(np.exp(expected))


@pytest.mark.parametrize("runs", [(2, 2), (8, 8), (1, 8)])
def test_noise_between_processes_is_not_taken_for_a_change(runs):
    rng = np.random.default_rng(1)
    verdicts = [compare_samples(*(processes(rng, n) for n in runs)).verdict for _ in range(300)]
    assert sum(verdict in MIRROR for verdict in verdicts) <= 3


def test_the_runs_asked_for_do_settle_it():
    rng = np.random.default_rng(2)
    settled = []
    for _ in range(60):
        first = compare_samples(processes(rng, 4), processes(rng, 4, 1.02e-4))
        if first.verdict == "AMBIGUOUS":
            asked = int(first.reason.split("About ")[1].split()[0].replace(",", ""))
            assert asked > 4
            again = compare_samples(processes(rng, asked), processes(rng, asked, 1.02e-4))
            settled.append(again.verdict == "SLOW")
    assert len(settled) > 20
    assert np.mean(settled) > 0.5


@pytest.mark.parametrize(
    ("base", "new", "verdict"),
    [
        (1e-3, 1e-3, "SAME"),
        (1e-3, 1e-3 + 1e-10, "SAME"),
        (1e-3, 1.1e-3, "SLOW"),
        (1e-9, 1.5e-9, "AMBIGUOUS"),  # 50%, but half a nanosecond
        (1.024e-6, 1.056e-6, "AMBIGUOUS"),  # one tick
    ],
)
def test_samples_that_never_vary(base, new, verdict):
    assert compare_samples([[base] * 20] * 8, [[new] * 20] * 8).verdict == verdict


def test_one_sample_and_one_run_say_what_they_lack():
    lone = compare_samples([[1.0]], [[2.0]])
    assert (lone.verdict, lone.ratio) == ("AMBIGUOUS", 2)
    assert "single sample" in lone.reason
    rng = np.random.default_rng(3)
    sides = processes(rng, 1, between=0), processes(rng, 1, 1.02e-4, 0)
    assert compare_samples(*sides).verdict == "AMBIGUOUS"
    assert "One run cannot show" in compare_samples(*sides).reason
    assert compare_samples(*sides, noise=0.001).verdict == "SLOW"


@pytest.mark.parametrize(
    ("slower", "clock", "verdict"),
    [(1.05, 1, "SLOW"), (1.05, 0.95, "AMBIGUOUS"), (1, 1.05, "AMBIGUOUS"), (1.1, 0.95, "SLOW")],
)
def test_a_verdict_must_hold_in_cycles_too(slower, clock, verdict):
    base = Measurement(np.linspace(1e-3, 1.001e-3, 30), "cold", "gpu", "card")
    base = dataclasses.replace(base, sm_clocks=np.full(30, 1.8e9))
    new = dataclasses.replace(base, samples=base.samples * slower, sm_clocks=base.sm_clocks * clock)
    result = compare_samples([base] * 3, [new] * 3)
    assert (result.verdict, result.ratio) == (verdict, pytest.approx(slower))
    assert ("SM clock" in result.reason) == (verdict == "AMBIGUOUS")


def test_rare_slow_calls_are_pointed_out():
    steady = np.linspace(1, 1.001, 110)
    result = compare_samples([steady] * 8, [np.where(np.arange(110) % 11, steady, 12)] * 8)
    assert result.verdict == "SAME"
    assert "the mean time changed by +100%" in result.reason


def test_processes_that_agree_by_luck_prove_nothing():
    assert compare_samples([[1, 2, 3]] * 2, [[1, 2.1, 3]] * 2).verdict == "AMBIGUOUS"


def test_one_run_never_asks_for_just_two():
    samples = np.linspace(1, 1.001, 30)
    assert "About 4 runs" in compare_samples([samples], [samples * 1.04]).reason


def test_a_suite_is_judged_in_holms_steps():
    strong, middling, null = (Estimate(z / 100, 0.01, 1e9, 0) for z in (9, 2.3, 0))
    assert suite_alphas([null, strong, middling], 0, 1, 0.05) == [0.05, 0.05 / 3, 0.025]
    assert suite_alphas([null, null, middling], 0, 1, 0.05) == [0.05 / 3] * 3
    assert suite_alphas([strong], 0, 0.01, 0.05) == [0.01]


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        ([[1.0, np.nan]], {}, r"Sample 1 of new_runs\[0\] is nan"),
        ([[1.0], [np.inf]], {}, r"new_runs\[1\] is inf"),
        ([[0.0]], {}, "above zero"),
        ([], {}, "at least one process"),
        ([[]], {}, "at least one"),
        (np.ones(5), {}, r"write \[samples\]"),
        ([["fast"]], {}, "array of seconds"),
        ([[1.0]], {"confidence": 99}, "confidence"),
        ([[1.0]], {"margin": -1}, "margin"),
    ],
)
def test_mistakes(runs, options, message):
    with pytest.raises(ValueError, match=message):
        compare_samples([[1.0, 1.1]], runs, **options)


def on_card(samples, **fields):
    clocks = np.full(len(samples), 1.8e9)
    return Measurement(np.asarray(samples), "cold", "gpu", "card", sm_clocks=clocks, **fields)


def in_ticks(rng, seconds, count=50):
    return np.floor(rng.normal(seconds, 50e-9, count) / TICK + rng.random(count)) * TICK


@pytest.mark.parametrize("spell", [slice(0, 60), slice(200, 400), slice(560, 600)])
def test_a_spell_in_one_run_may_have_filled_the_other(spell):
    base, new = np.random.default_rng(4).normal(0.02, 2e-4, (2, 600))
    assert compare_samples([on_card(base)], [on_card(new * 1.05)]).verdict == "SLOW"
    base[spell] *= 1.05
    result = compare_samples([on_card(base)], [on_card(new * 1.05)])
    assert (result.verdict, "unsteady" in result.reason) == ("AMBIGUOUS", True)
    assert compare_samples([on_card(base)], [on_card(new * 1.15)]).verdict == "SLOW"
    assert compare_samples([on_card(base)], [on_card(new * 1.05)], noise=0).verdict == "SLOW"


def test_a_brief_burst_and_plain_noise_hide_no_slowdown():
    base, new = np.random.default_rng(5).normal(0.02, 1e-3, (2, 1600))
    base[730:790] *= 3
    assert compare_samples([on_card(base)], [on_card(new * 1.05)]).verdict == "SLOW"


def test_a_slow_tail_may_be_heavier_in_a_rerun():
    rng = np.random.default_rng(6)
    base, new = (rng.normal(0.02, 2e-5, 1500) + 2e-3 * (rng.random(1500) < p) for p in (0.15, 0.4))
    assert compare_samples([on_card(base)], [on_card(new)]).verdict == "AMBIGUOUS"


@pytest.mark.parametrize("factor", [0.7, 1.3, 10])
def test_one_process_that_is_far_off_is_left_out(factor):
    rng = np.random.default_rng(7)
    base, new = processes(rng, 8), processes(rng, 8, 1.05e-4)
    result = compare_samples([*base[:7], base[7] * factor], new)
    assert (result.verdict, result.interval) == ("SLOW", compare_samples(base[:7], new).interval)
    assert "One base run was left out" in result.warnings[0]


def test_processes_that_often_stray_all_count():
    rng = np.random.default_rng(8)
    base, new = processes(rng, 8, between=0.001), processes(rng, 8, between=0.001)
    result = compare_samples([base[0] * 1.1, *base[1:]], [*(r * 1.1 for r in new[:5]), *new[5:]])
    assert (result.verdict, result.warnings) == ("AMBIGUOUS", [])


def test_a_coarse_timer_neither_raises_alarms_nor_bends_the_ratio():
    rng = np.random.default_rng(9)
    alarms = covered = 0
    for seconds in rng.uniform(4e-6, 6e-6, 200):
        base, same, slow = ([on_card(in_ticks(rng, seconds * by))] for by in (1, 1, 1.05))
        alarms += compare_samples(base, same).verdict in MIRROR
        low, high = compare_samples(base, slow).interval
        covered += low <= 1.05 <= high
    assert (alarms <= 2, covered >= 190) == (True, True)
    # Trimming would read both as five ticks.
    base, new = ([in_ticks(rng, ticks * TICK, 2000) for _ in range(8)] for ticks in (4.92, 5.08))
    assert compare_samples(base, new).ratio == pytest.approx(5.08 / 4.92, rel=0.003)


def test_an_overhead_that_differs_by_a_tick_is_no_change():
    rng = np.random.default_rng(10)
    base, new = (on_card(in_ticks(rng, 8.6e-6) - n * TICK, overhead=n * TICK) for n in (3, 2))
    assert compare_samples([base], [new]).verdict == "AMBIGUOUS"


def test_a_recorded_step_counts_where_the_samples_show_none():
    base, new = on_card([5 * TICK] * 20), on_card([6 * TICK] * 20)
    assert compare_samples([base] * 3, [new] * 3).verdict == "SLOW"
    vars(base)["timer_step"] = TICK
    assert compare_samples([base] * 3, [new] * 3).verdict == "AMBIGUOUS"


@pytest.mark.parametrize(("runs", "count"), [(8, 100), (1, 100), (8, 1)])
@pytest.mark.parametrize("seconds", [2e-12, 3e-10, 4e-8])
def test_times_per_item_are_finer_than_any_timer(runs, count, seconds):
    rng = np.random.default_rng(11)
    base, new = (rng.normal(time, time / 500, (runs, count)) for time in (seconds, 1.4 * seconds))
    assert compare_samples(base, new).verdict == "SLOW"


def test_holms_steps_agree_with_the_verdicts():
    rng = np.random.default_rng(12)
    suite = [Estimate(c, 0.01, 9, 0.002, k) for c, k in rng.normal(0, (0.07, 0.005), (200, 2))]
    alphas = suite_alphas(suite, 0.005, 1, 0.05)
    is_open = [e.verdict(0.005, a) not in MIRROR for e, a in zip(suite, alphas, strict=True)]
    assert len(set(alphas)) > 2
    assert set(np.array(alphas)[is_open]) == {0.05 / sum(is_open)}


def test_a_comparison_warns_when_it_is_used_as_a_truth_value():
    result = compare_samples([[1.0, 1.0, 1.0]], [[2.0, 2.0, 2.0]])
    with pytest.warns(UserWarning, match=r"always true.*here SLOW") as caught:
        assert result
    assert caught[0].filename == __file__
