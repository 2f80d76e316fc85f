import _thread
import gc
import itertools
import math
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpunb
from gpunb.cuda import driver, probes
from gpunb.device import resolve_device
from gpunb.experiments.interference import Colocation, colocate, profile
from gpunb.experiments.interference.colocation import Round, mean_ratio
from gpunb.experiments.interference.gpu import streams
from gpunb.experiments.interference.gpu.streams import (
    Calls,
    Timeline,
    calls_in_company,
    shared_lanes,
    split_lanes,
    torch_modes,
)
from gpunb.experiments.interference.gpu.stress import Launcher, Sizes, Stress
from gpunb.experiments.interference.study.runner import sms_of


def timeline(*marks):
    return Timeline(np.array(marks, float), np.zeros(len(marks) - 1, bool))


def calls(seconds, count=200, ran_dry=0.0):
    return Calls(np.full(count, seconds), ran_dry, 2)


def colocation(*rounds):
    return Colocation(list(rounds), "Card", None, (2**20, 2**21), 2**22)


def test_only_calls_with_company_throughout_count():
    early, late = calls_in_company([timeline(0, 1, 2, 3, 5, 7, 8), timeline(1.5, 3, 6, 9, 10)])
    assert (early.seconds.tolist(), early.rejected) == ([2, 2, 1], 3)
    assert (late.seconds.tolist(), late.rejected) == ([3], 3)


def test_a_rare_stall_spoils_calls_in_both_lanes_but_a_host_bound_lane_keeps_its_own():
    stalling, steady = timeline(*range(10), *range(15, 25)), timeline(*range(0, 25, 2))
    stalling.ran_dry[9] = True
    own, other = calls_in_company([stalling, steady])
    assert (own.mean, len(own.seconds), len(other.seconds)) == (1, 16, 7)
    stalling.ran_dry[:] = True
    own, other = calls_in_company([stalling, steady])
    assert (own.ran_dry, len(own.seconds), len(other.seconds)) == (1, 17, 11)


def test_lanes_that_never_overlap_have_no_calls():
    a, b = calls_in_company([timeline(0, 1, 2), timeline(3, 4, 5)])
    assert math.isnan(a.mean) and math.isnan(b.mean)


@given(st.lists(st.lists(st.floats(1e-3, 1), min_size=2, max_size=20), min_size=2, max_size=2))
def test_every_call_is_counted_or_rejected_and_fits_in_the_other_lane(gaps):
    lines = [timeline(*np.cumsum(each)) for each in gaps]
    for own, line, other in zip(calls_in_company(lines), lines, lines[::-1], strict=True):
        assert len(own.seconds) + own.rejected == len(line.marks) - 1
        assert own.seconds.sum() <= other.marks[-1] - other.marks[0] + 1e-9


def test_intervals_cover_the_truth_as_often_as_they_claim():
    draws = 2 * np.exp(np.random.default_rng(0).normal(0, 0.05, (2000, 6)))
    covered = [low <= 2 <= high for _, low, high in map(mean_ratio, draws)]
    assert 0.935 < np.mean(covered) < 0.965  # three standard errors


def test_slowdowns_are_of_means_and_are_given_for_each_order():
    alone = [calls(1e-3), calls(4e-3)]
    bursts = Calls(np.array([1e-3] * 180 + [11e-3] * 20), 0, 2)
    a_first, b_first = (
        Round("a", alone, [bursts, calls(8e-3)]),
        Round("b", alone, [calls(8e-3)] * 2),
    )
    result = colocation(a_first, b_first, b_first, a_first)
    a = result.to_frame().iloc[0]
    assert result.slowdowns == pytest.approx((4, 2))
    assert (a["when_first"], a["when_second"], a["p99_seconds"]) == pytest.approx((2, 8, 11e-3))
    assert result.intervals[0][0] < 4 < result.intervals[0][1]
    assert (result.gain, result.joint_memory_bytes) == (pytest.approx(0.75), 7 * 2**20)
    (warning,) = result.warnings
    assert "fn_a depends on which starts first" in warning
    assert all(words in repr(result) for words in ("loses", "unverified", "one process"))


def test_a_starved_job_has_no_slowdown_and_a_warning():
    result = colocation(*[Round("a", [calls(1e-3)] * 2, [calls(1e-3), calls(1, count=0)])] * 2)
    assert result.slowdowns[0] == 1 and math.isnan(result.slowdowns[1])
    assert "fn_b finished no call" in result._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((3, print), {}, "fn_a must be a function"),
        ((print, lambda x: x), {}, "fn_b must take no arguments"),
        ((print, print), {"sms": "spilt"}, "Did you mean 'split'"),
        ((print, print), {"max_time": -1}, "max_time"),
        ((print, print), {"device": "cpu"}, "colocate needs a GPU"),
    ],
)
def test_bad_arguments_are_named(arguments, options, cause):
    with pytest.raises(ValueError, match=cause):
        colocate(*arguments, **options)


@pytest.mark.parametrize("sms", ["shared", "split"])
def test_each_job_keeps_its_place_in_both_orders_and_in_a_record(pretend, sms):
    result = colocate(
        pretend.work(2e-3), pretend.work(6e-3), sms=sms, max_time=0, device=pretend.card
    )
    assert sorted(each.first for each in result.rounds) == list("aaabbb")
    for each in result.rounds:
        assert [spell.seconds.min() for spell in each.together] == pytest.approx([2e-3, 6e-3])
    run = gpunb.start_run("pair", device="cpu")
    run.add("pair", result, source="simulated")
    table = gpunb.load_runs(run.finish().path).table("pair")
    assert table["slowdown"].tolist() == list(result.slowdowns)
    assert table["sms"].tolist() == [4 * (sms == "split")] * 2
    assert table["confined"].notna().all() == (sms == "split")


def test_a_function_that_the_gpu_outruns_gets_a_warning(pretend):
    result = colocate(pretend.work(2e-3), lambda: time.sleep(1e-3), max_time=0, device=pretend.card)
    assert any("Python's launch rate limits fn_b" in text for text in result.warnings)


@pytest.mark.parametrize("call", [1, 6, 40])
def test_an_error_in_one_function_stops_both_and_frees_the_lanes(pretend, call):
    counts, work = (itertools.count(1), itertools.count()), pretend.work(1e-3)

    def failing():
        work()
        return 1 / (next(counts[0]) - call)

    with pytest.raises(ZeroDivisionError):
        colocate(lambda: (work(), next(counts[1])), failing, device=pretend.card)
    made = next(counts[1])
    for lane in shared_lanes(pretend.card):
        assert lane.stream.done
        lane.submit(list).result(timeout=10)
    assert next(counts[1]) == made + 1


def test_an_interrupt_tells_the_kernels_to_stop_and_waits_for_them(pretend):
    count, work = itertools.count(), pretend.work(1e-3)

    def interrupting():
        work()
        if next(count) == 30:
            _thread.interrupt_main()

    with pytest.raises(KeyboardInterrupt):
        colocate(interrupting, work, max_time=30, device=pretend.card)
    assert pretend.stopping[-1] and not any(pretend.stopping[:2])
    assert all(lane.stream.done for lane in shared_lanes(pretend.card))
    assert gc.get_freeze_count() == 0


def test_an_interrupt_reaches_a_kernel_that_is_being_waited_for(pretend):
    launcher = Launcher(Stress("sleep", 1, 32), Sizes.of(pretend.card))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, _thread.interrupt_main).start()
        launcher.calibrate(shared_lanes(pretend.card)[0].stream, 1.5)
    assert pretend.stopping[-1]


def test_a_split_asks_for_less_until_two_groups_fit(monkeypatch):
    pytest.importorskip("cuda.bindings.driver")

    def call(function, *arguments):
        if function == "cuDeviceGetDevResource":
            return 132
        size = -(-arguments[3] // 8) * 8
        return [size] * 2, min(2, arguments[1] // size), None

    monkeypatch.setattr(driver, "call", call)
    assert [streams._two_groups(0, sms) for sms in (66, 8, 3)] == [[64] * 2, [8] * 2, [8] * 2]


def test_a_split_that_leaves_no_sms_does_not_blame_the_driver(monkeypatch):
    pytest.importorskip("cuda.bindings.driver")

    def sms(count):
        return SimpleNamespace(sm=SimpleNamespace(smCount=count))

    def call(function, *arguments):
        if function == "cuDeviceGetDevResource":
            return sms(132)
        size = min(132, -(-arguments[3] // 8) * 8)
        return [sms(size)], 1, sms(132 - size)

    monkeypatch.setattr(driver, "call", call)
    assert streams._two_groups(0, 124, takes_rest=True) == [sms(128), sms(4)]
    with pytest.raises(ValueError, match="130 for the first job would leave none"):
        streams._two_groups(0, 130, takes_rest=True)


def test_autocast_is_read_as_a_pytorch_before_2_4_offers_it():
    old = SimpleNamespace(
        get_autocast_gpu_dtype=lambda: "bfloat16",
        is_autocast_enabled=lambda: True,  # It takes no device.
        autocast=lambda device_type, dtype, enabled: (device_type, dtype, enabled),
        inference_mode=bool,
        is_inference_mode_enabled=lambda: False,
        set_grad_enabled=bool,
        is_grad_enabled=lambda: True,
    )
    assert [mode() for mode in torch_modes(old)] == [False, True, ("cuda", "bfloat16", True)]


def test_pytorchs_modes_follow_a_function_into_its_thread():
    torch = pytest.importorskip("torch")

    def modes_in_a_thread():
        modes, seen = torch_modes(torch), []

        def look():
            with modes[0](), modes[1](), modes[2]():
                seen.extend([torch.is_grad_enabled(), torch.is_inference_mode_enabled()])

        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        return seen

    assert modes_in_a_thread() == [True, False]
    with torch.no_grad():
        assert modes_in_a_thread() == [False, False]
    with torch.inference_mode():
        assert modes_in_a_thread() == [False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("sms", ["shared", "split"])
def test_lone_spinning_threads_do_not_slow_each_other(sms):
    result = colocate(lambda: probes.spin(3e-4), lambda: probes.spin(5e-4), sms=sms, max_time=0.5)
    assert result.slowdowns == pytest.approx((1, 1), abs=0.1)  # true by construction
    assert result.to_frame()["p50_seconds"].tolist() == pytest.approx([3e-4, 5e-4], rel=0.1)


@pytest.mark.gpu
def test_split_lanes_use_disjoint_sms():
    card = resolve_device("gpu")
    sizes, used = Sizes.of(card), []
    for lane in split_lanes(card, sizes.sms // 2):
        launcher = Launcher(Stress("sleep", 4 * sizes.sms, 256), sizes)
        launcher.calibrate(lane.stream, 1e-3)
        used.append(sms_of(launcher.stamps()))
        assert len(used[-1]) == lane.sms
    assert not used[0] & used[1]


@pytest.mark.gpu
def test_pytorch_and_cupy_launch_into_their_lanes_and_their_memory_adds_up():
    torch = pytest.importorskip("torch")
    import cupy

    tensor, array, seen = torch.ones(2**26, device="cuda"), cupy.ones(2**25, "f4"), set()

    def double():
        seen.add((torch.cuda.current_stream().cuda_stream, cupy.cuda.get_current_stream().ptr))
        return tensor * 2

    result = colocate(double, lambda: array * 2, max_time=0.2)
    assert seen == {(shared_lanes(resolve_device("gpu"))[0].stream.ptr,) * 2}
    assert result.working_bytes == (2**28, 2**27)
    assert result.joint_memory_bytes >= 2 * (2**28 + 2**27)


@pytest.mark.gpu
def test_empty_kernels_are_limited_by_python():
    assert "Python's launch rate" in colocate(probes.empty, probes.empty, max_time=0.1).warnings[0]


@pytest.mark.gpu
def test_an_interrupted_profile_leaves_the_gpu_free():
    lanes, count = shared_lanes(resolve_device("gpu")), itertools.count()

    def interrupting():
        probes.spin(1e-3)
        if not lanes[1].stream.done and next(count) == 100:
            _thread.interrupt_main()

    with pytest.raises(KeyboardInterrupt):
        profile(interrupting)
    assert all(lane.stream.done for lane in lanes)
