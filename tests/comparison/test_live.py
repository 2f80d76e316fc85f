import itertools
import time

import numpy as np
import pytest

import gpunb
from gpunb.comparison.live import Blocks
from gpunb.cuda import probes


def simulate(seed, ratio=1.0, noise=0.01, drift=0.0, seconds=2.0):
    """Two functions of about a millisecond, on a made-up machine with occasional stalls."""
    rng, now = np.random.default_rng(seed), [0.0]

    def sampler(scale):
        def take():
            stall = 3 if rng.random() < 0.02 else 1
            duration = 1e-3 * scale * stall * (1 + drift * now[0]) * rng.lognormal(0, noise)
            now[0] += duration
            return duration

        return take

    blocks = Blocks(sampler(1), sampler(ratio), 1e-9, seed=seed)
    estimate, alpha = blocks.until_decided(0.005, 0.01, seconds, lambda: now[0])
    return estimate.verdict(0.005, alpha), estimate.interval(alpha), len(blocks)


def test_looking_many_times_keeps_the_promised_error_rate():
    """A true change of exactly the margin is the hardest case for a false SLOW."""
    outcomes = [simulate(seed, 1.005, drift=1, seconds=0.6) for seed in range(300)]
    assert sum(not low <= 1.005 <= high for _, (low, high), _ in outcomes) <= 7


@pytest.mark.parametrize(("ratio", "verdict"), [(1, "SAME"), (1.01, "SLOW"), (0.99, "FAST")])
def test_verdicts_under_drift_and_stalls(ratio, verdict):
    assert {simulate(seed, ratio, drift=0.5)[0] for seed in range(30)} == {verdict}


def test_it_stops_as_soon_as_it_can_and_no_later_than_it_must():
    assert simulate(0, 1.5)[::2] == ("SLOW", 16)
    assert simulate(0, noise=0)[::2] == ("SAME", 16)
    assert simulate(0, noise=0.5, seconds=0)[::2] == ("AMBIGUOUS", 3)


@pytest.mark.parametrize(("ratio", "wrong"), [(1, {"FAST", "SLOW"}), (1.015, {"FAST", "SAME"})])
def test_a_timer_with_coarse_steps(ratio, wrong):
    """Ten steps of the timer: most samples of both sides read exactly the same."""
    for seed in range(40):
        rng = np.random.default_rng(seed)

        def sampler(steps, rng=rng):
            return lambda: np.floor(steps + rng.random()) * 1.024e-6

        blocks = Blocks(sampler(10), sampler(10 * ratio), 32e-9, 1.024e-6, seed)
        estimate, alpha = blocks.until_decided(0.005, 0.01, 60)
        assert estimate.verdict(0.005, alpha) not in wrong


def napper(seconds):
    return lambda: time.sleep(seconds)


@pytest.mark.parametrize("mode", ["cold", "batch", "wall"])
def test_functions_of_the_host(device, mode):
    result = gpunb.compare(napper(0.01), napper(0.001), mode=mode, device=device)
    assert result.verdict == "FAST"
    assert result.interval[0] <= result.ratio <= result.interval[1] < 1
    assert result.base.samples.min() >= 0.01


def test_setup_precedes_every_call(device):
    log = []
    options = {
        "setup": lambda: log.append(0),
        "device": device,
        "max_time": 0.05,
        "check": lambda: 1,
    }
    gpunb.compare(lambda: log.append(1), lambda: log.append(2), mode="batch", **options)
    assert (set(log[::2]), set(log[1::2])) == ({0}, {1, 2})


@pytest.mark.parametrize(
    ("base", "new", "message"),
    [
        ([1.0, np.nan], [1.0, np.nan], r"1 of 2 values .* at \(1,\)"),
        ([1.0], [1.001], "base gives 1.0 and new 1.001"),
        ([10**9], [10**9 + 1], "differ"),
        (np.ones(3), np.ones((3, 1)), "shapes"),
        ({"a": (1, 2)}, {"a": (1, 3)}, r"output\['a'\]\[1\]"),
        (None, None, "nothing to check"),
    ],
)
def test_outputs_must_agree(base, new, message):
    with pytest.raises(ValueError, match=message):
        gpunb.compare(lambda: base, lambda: new, check=True, device="cpu")


def test_outputs_in_one_buffer_are_copied(device):
    y = gpunb.device.resolve_device(device).xp.zeros(3)
    options = {"check": lambda: y, "device": device, "max_time": 0.05}
    with pytest.raises(gpunb.CheckFailed, match="2 of 3"):
        gpunb.compare(lambda: y.fill(1), lambda: y[:1].fill(1), **options)
    close = gpunb.compare(lambda: y.fill(1), lambda: y.fill(1 + 1e-7), **options)
    assert "Clear the buffer" in close.warnings[-1]
    with pytest.raises(gpunb.CheckFailed):
        gpunb.compare(lambda: y.fill(1), lambda: y.fill(2), **options)


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda: False, "not a bool"),
        (np.ones(3), "a function"),
        (lambda a, b: a == b, "no arguments"),
    ],
)
def test_a_check_that_gives_no_outputs(check, message):
    with pytest.raises(ValueError, match=message):
        gpunb.compare(int, int, check=check, device="cpu")


def test_rare_slow_calls_are_pointed_out():
    calls = itertools.count()
    result = gpunb.compare(
        napper(1e-3), lambda: time.sleep(1e-3 if next(calls) % 15 else 0.05), device="cpu"
    )
    assert "mean time changed by +" in result.warnings[0]


@pytest.mark.gpu
def test_functions_that_leave_the_card_idle():
    assert "host times" in gpunb.compare(int, int, max_time=0.05).warnings[-1]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["cold", "batch", "wall"])
def test_spins(mode):
    result = gpunb.compare(lambda: probes.spin(2e-4), lambda: probes.spin(4e-4), mode=mode)
    assert (result.verdict, result.new.mode, result.new.source) == ("SLOW", mode, "gpu")


@pytest.mark.gpu
def test_wall_time_can_object():
    result = gpunb.compare(lambda: probes.spin(2e-4), lambda: (time.sleep(2e-3), probes.spin(1e-4)))
    assert result.verdict == "FAST"
    assert "Wall time says the opposite" in " ".join(result.warnings)


@pytest.mark.gpu
@pytest.mark.parametrize("start", [0, 150])
def test_one_side_that_synchronises_puts_both_on_the_wall_clock(start):
    import cupy

    calls = itertools.count()

    def waits():
        probes.spin(1e-5)
        if next(calls) >= start:
            cupy.cuda.Device().synchronize()

    result = gpunb.compare(lambda: probes.spin(1e-5), waits, margin=0, max_time=0.3)
    assert (result.base.mode, result.new.mode) == ("wall", "wall")
    assert "wall clock" in result.warnings[-1]
