"""Timers with steps, on a simulated card."""

import numpy as np
import pytest

import gpunb
from gpunb.timing.resolution import COARSEST_STEP, FINEST_STEP, Calibration, timer_step


def read(times, step, rng):
    return np.floor(times / step + rng.random(len(times))) * step


@pytest.mark.parametrize("step", [FINEST_STEP, 256e-9, COARSEST_STEP])
def test_the_step_is_found(step):
    rng = np.random.default_rng(0)
    assert timer_step(read(rng.normal(8.5e-6, 1e-7, 300), step, rng) - 3.1e-6) == step


def test_outliers_are_not_steps():
    rng = np.random.default_rng(0)
    times = np.r_[rng.normal(5e-6, 3e-8, 290), rng.uniform(6e-6, 2e-5, 10)]
    assert timer_step(read(times, FINEST_STEP, rng)) == FINEST_STEP


@pytest.mark.parametrize("steps", [5.0, 5.02, 5.3, 5.5])
@pytest.mark.parametrize("count", [1, 10, 300])
def test_the_interval_sees_between_steps(steps, count):
    rng, truth = np.random.default_rng(count), steps * COARSEST_STEP
    draws = (read(np.full(count, truth), COARSEST_STEP, rng) for _ in range(200))
    intervals = map(Calibration(COARSEST_STEP).interval, draws)
    assert np.mean([low <= truth <= high for low, high in intervals]) >= 0.93


def test_slow_calls_do_not_move_a_coarse_median():
    rng = np.random.default_rng(0)
    times = np.r_[np.full(980, 5.4e-6), np.full(20, 1e-3)]
    median = Calibration(COARSEST_STEP).median(read(times, COARSEST_STEP, rng))
    assert median == pytest.approx(5.4e-6, rel=0.02)


def test_an_h100s_samples_on_a_coarse_timer(simulation):
    figures = simulation["score"](20, max_time=0.5)
    assert figures["step found"] == 1
    assert figures["median error"] < 0.03
    assert figures["coverage"] >= 0.9
    assert figures["coverage of their ratio"] >= 0.9
    assert figures["false alarms"] <= 0.01


def test_a_kernel_shorter_than_a_step(simulation):
    with simulation["SimulatedCard"](0, empty=[3.6e-6]).installed() as card:
        result = gpunb.measure(lambda: card.launch(3e-7), device=card.device, max_time=0.2)
    assert result.interval[0] <= 3e-7 <= result.interval[1]
    assert "steps of 1.02 µs" in result.warnings[0]


def test_precision_is_that_of_the_time_reported(card):
    times = card.rng.normal(4e-6, 1e-6, 5000)
    result = gpunb.measure(card.replay(times), device=card.device, precision=0.015)
    assert (result.stopped_by, result.timer_step) == ("precision", FINEST_STEP)
    assert np.ptp(result.interval) / 2 <= 0.015 * result.median


def test_no_precision_is_claimed_beyond_the_timer(card):
    times = card.rng.normal(0.8e-6, 9e-8, 600)
    result = gpunb.measure(card.replay(times), device=card.device)
    assert (result.stopped_by, result.warnings) == ("timer step", [])
    assert np.ptp(result.interval) == pytest.approx(FINEST_STEP)


def test_the_hosts_clock_has_no_step():
    assert gpunb.measure(int, device="cpu", max_time=0).timer_step is None
