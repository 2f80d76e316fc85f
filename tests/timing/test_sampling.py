"""Warm-up, stopping and throttling, on a made-up machine with a made-up clock."""

import itertools
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunb.timing import sampling
from gpunb.timing.resolution import median_interval
from gpunb.timing.sampling import ClockLog


class Machine:
    def __init__(self, duration_at):
        self.now = 0.0
        self._duration_at = duration_at

    def take(self):
        seconds = self._duration_at(self.now)
        self.now += seconds
        return seconds

    def clock(self):
        return self.now


def test_warm_up_outlasts_a_ramp():
    machine = Machine(lambda now: 1e-3 * max(1, 3 - 10 * now))
    _, levelled = sampling.warm_up(machine.take, 10, machine.clock)
    assert levelled
    assert 0.2 < machine.now < 2


def test_warm_up_gives_up_on_endless_drift():
    machine = Machine(lambda now: 1e-3 * (1 + 10 * now))
    assert not sampling.warm_up(machine.take, 1, machine.clock)[1]
    assert machine.now < 1.1


@pytest.mark.parametrize(
    ("mean", "noise", "ending"),
    [(1e-3, 0.01, "precision"), (1e-3, 0.5, "time budget"), (1e-6, 0.5, "sample limit")],
)
def test_what_ends_sampling(mean, noise, ending):
    rng = np.random.default_rng(0)
    machine = Machine(lambda _: mean * rng.lognormal(0, noise))
    assert sampling.collect(machine.take, 0.005, 1, machine.clock)[1] == ending


@pytest.mark.parametrize("count", [10, 30, 200])
def test_the_interval_covers_the_median(count):
    draws = np.random.default_rng(count).exponential(size=(1000, count))
    covered = [low <= np.log(2) <= high for low, high in map(median_interval, draws)]
    assert 0.94 <= np.mean(covered) < 1


@given(st.lists(st.floats(1e-9, 1e3), min_size=1, max_size=50))
def test_the_interval_holds_the_sample_median(samples):
    low, high = median_interval(samples)
    assert low <= np.median(samples) <= high


@pytest.mark.parametrize(
    ("clocks", "set_aside", "warning"),
    [
        ([2e9] * 20, 0, None),
        ([None] * 20, 0, None),
        ([1e9] * 5 + [2e9] * 15, 5, "5 of 20 samples ran below 75%"),
        ([0.6e9] * 20, 0, None),
        ([0.9e9] * 99 + [1.6e9], 0, None),
        ([0.5e9] * 5 + [0.9e9] * 15, 5, "of this run's SM clock of 900 MHz"),
        ([2e9] * 5 + [1e9] * 15, 0, "(power cap) and were kept"),
        ([2e9] * 10 + [1e9] * 90, 0, "the same power limit"),
    ],
)
def test_throttled_samples(clocks, set_aside, warning):
    monitor = types.SimpleNamespace(
        sm_clock=iter(clocks).__next__,
        max_sm_clock=lambda: 2e9,
        throttle_reasons=lambda: ["power cap"],
    )
    log = ClockLog(itertools.count().__next__, monitor)
    assert [log() for _ in clocks] == list(range(len(clocks)))
    mask, warnings = log.throttled(0.75)
    assert mask.sum() == set_aside
    assert warning in warnings[0] if warning else not warnings


def test_a_card_that_is_too_hot_throughout():
    monitor = types.SimpleNamespace(
        sm_clock=lambda: 1e9,
        max_sm_clock=lambda: 2e9,
        throttle_reasons=lambda: ["hardware thermal"],
    )
    log = ClockLog(float, monitor)
    log()
    mask, (warning,) = log.throttled(0.75)
    assert not mask.any()
    assert "Let the card cool" in warning
