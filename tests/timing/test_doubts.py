"""Times that are true but misleading: first on a simulated card, and then on a real one."""

import concurrent.futures
import itertools
import threading
import time
import types

import numpy as np
import pytest

from gpunb import InputError, compare, device_info, measure
from gpunb.cuda import probes
from gpunb.device.limits import Limits
from gpunb.timing.doubts import may_reach_power_limit, occasional_work

gpu = pytest.mark.gpu


def said(result, words):
    return any(words in warning for warning in result.warnings)


def every(period, rare, usual):
    calls = itertools.count()
    return lambda: usual() if next(calls) % period else rare()


@pytest.mark.parametrize("mode", ["cold", "batch", "wall"])
@pytest.mark.parametrize("seconds", [1e-6, 1e-5, 1e-3])
def test_ordinary_kernels_get_no_warning(card, mode, seconds):
    def kernel(scale):
        return lambda: card.launch(scale * seconds, host_seconds=15e-6)

    options = {"device": card.device, "mode": mode}
    assert measure(kernel(1), **options).warnings == []
    result = compare(kernel(1), kernel(2), **options)
    assert (result.warnings, result.new.mode) == ([], mode)
    assert (result.loop_ratio is None) == (mode == "wall" or seconds == 1e-3)


def test_a_host_that_sets_the_pace(card):
    def eager():
        for _ in range(130):
            card.launch(10e-6, host_seconds=47e-6)

    result = compare(eager, lambda: card.launch(1e-3), device=card.device)
    assert 1 / result.ratio == pytest.approx(1.3, rel=0.01)
    assert 1 / result.loop_ratio == pytest.approx(6.1, rel=0.01)
    assert said(result, "sets the pace for base_fn: in a loop, a caller sees 6.1")
    assert "a caller sees" in result.summary()["reason"]
    assert "in a loop" in result.describe()[0]


def test_a_full_queue_is_named(card):
    def many():
        for _ in range(1500):
            card.launch(1e-6)

    options = {"device": card.device, "max_time": 0.1}
    assert said(measure(many, **options), "because it makes more launches")
    result = compare(lambda: card.launch(1e-5), many, **options)
    assert said(result, "because new_fn makes more launches")
    assert not said(result, "waits")


def test_a_side_that_launches_nothing_is_named(card):
    result = compare(lambda: card.launch(1e-5), int, device=card.device, max_time=0.01)
    assert said(result, "because new_fn launched nothing")


@pytest.mark.parametrize("mode", ["cold", "wall"])
@pytest.mark.parametrize("own", [0, 3e-6])
def test_launches_after_the_call_has_returned(card, mode, own):
    pending = []

    def hand_over():
        pending[:] = [174e-6]
        if own:
            card.launch(own)

    card.on_sleep = lambda: pending and card.launch(pending.pop())
    options = {"device": card.device, "mode": mode, "max_time": 0.02}
    assert said(measure(hand_over, **options), "Another thread launched 174 µs")
    assert said(compare(lambda: card.launch(1e-5), hand_over, **options), "after new_fn had")


def test_a_future_that_is_not_done():
    options = {"device": "cpu", "max_time": 0.01}
    assert said(measure(concurrent.futures.Future, **options), "Another thread")
    assert said(compare(int, concurrent.futures.Future, **options), "when new_fn returned")


@pytest.mark.parametrize("period", [3, 50])
@pytest.mark.parametrize("own", [0, 3e-6])
def test_work_done_now_and_then(card, period, own):
    def work():
        return every(period, lambda: card.launch(5e-4), lambda: own and card.launch(own))

    result = measure(work(), device=card.device)
    assert result.source == "gpu"
    assert said(result, "only now and then")
    assert said(compare(work(), work(), device=card.device, max_time=0.2), "only now and then")


def test_the_hosts_stalls_are_not_occasional_work():
    samples = np.full(3000, 1e-6)
    samples[[5, 700, 701, 1900, 2500]] = 4e-3
    assert not occasional_work([], samples, 0, "fn")
    samples[::100] = 4e-3
    assert occasional_work([], samples, 0, "fn")


@pytest.mark.parametrize("is_capped", [False, True])
def test_a_burst_that_the_power_limit_ends(card, is_capped):
    def heavy():
        is_slowed = is_capped and card.now - started > 0.4
        card.reasons = ["power cap"] if is_slowed else []
        card.launch(1.2e-3 if is_slowed else 1e-3)

    card.watts, started = 690, card.now
    assert said(measure(heavy, device=card.device), "took 20% longer") == is_capped
    assert card.now < 1.1
    started = card.now
    assert said(compare(heavy, heavy, device=card.device), "short burst") == is_capped


@pytest.mark.parametrize(
    ("watts", "duty", "is_looped"),
    [(740, 0.82, True), (556, 0.52, True), (528, 0.64, False), (400, 0.3, False), (None, 1, False)],
)
def test_only_work_near_the_power_limit_is_looped(watts, duty, is_looped):
    monitor = types.SimpleNamespace(power=lambda: watts, power_limit=lambda: 700)
    assert may_reach_power_limit(monitor, duty) == is_looped


def test_rates_above_the_limit():
    limits, size = Limits(3.35e12, 2e15, 50 * 2**20), 64 * 2**20
    assert limits.bandwidth_note(size, size / 3e12, True) == []
    assert "writes are still in" in limits.bandwidth_note(size, size / 3.74e12, True)[0]
    assert "data stays in" in limits.bandwidth_note(size, size / 5e12, False)[0]
    assert "does all its work" in limits.bandwidth_note(2**30, 1e-5, True)[0]
    assert limits.arithmetic_note(1e15, 1) == []
    assert "flops counts work" in limits.arithmetic_note(3e15, 1)[0]
    assert Limits(None, None, 0).bandwidth_note(size, 1e-9, True) == []


def generator():
    yield


async def coroutine():
    pass


async def asynchronous_generator():
    yield


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    "lazy", [generator, coroutine, asynchronous_generator, lambda: map(print, "ab")]
)
def test_what_would_never_run_is_refused(lazy, wrapped):
    never = (lambda: lazy()) if wrapped else lazy
    for name, attempt in {
        "fn": lambda: measure(never, device="cpu"),
        "setup": lambda: measure(int, setup=never, device="cpu"),
        "new_fn": lambda: compare(int, never, device="cpu"),
    }.items():
        with pytest.raises(InputError, match=f"^{name} returns .* a call does not run"):
            attempt()


@gpu
def test_the_cards_step_is_recorded():
    assert 32e-9 <= measure(lambda: probes.spin(1e-5)).timer_step <= 1.024e-6


@gpu
def test_eager_launches_against_their_graph():
    torch = pytest.importorskip("torch")
    x, graph = torch.ones(2**22, device="cuda"), torch.cuda.CUDAGraph()

    def step():
        for _ in range(100):
            x[:1000].mul_(1)

    step()
    with torch.cuda.graph(graph):
        step()
    result = compare(step, graph.replay)
    assert "sets the pace for base_fn" in result.reason
    assert result.loop_ratio > 0


@gpu
@pytest.mark.parametrize(
    ("ending", "cause"), [("launch", "more launches"), ("wait", "waits for"), ("copy", "waits for")]
)
def test_the_true_cause_of_a_fallback(ending, cause):
    import cupy

    endings = {
        "launch": lambda: [probes.empty() for _ in range(2500)],
        "wait": cupy.cuda.Device().synchronize,
        "copy": cupy.ones(1000).get,
    }

    def work():
        for _ in range(500):
            probes.empty()
        endings[ending]()

    assert said(measure(work, max_time=0.1), cause)
    assert said(compare(lambda: probes.spin(1e-5), work, max_time=0.1), cause)


@gpu
@pytest.mark.parametrize("mode", ["cold", "batch", "wall"])
def test_work_on_another_thread(mode):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        is_free = threading.Semaphore()

        def later():
            time.sleep(1e-3)
            probes.spin(174e-6)
            is_free.release()

        def hand_over():
            probes.spin(3e-6)
            if is_free.acquire(blocking=False):
                pool.submit(later)

        assert said(measure(hand_over, mode=mode, max_time=0.2), "Another thread launched")


@gpu
@pytest.mark.parametrize("usual", [int, lambda: probes.spin(3e-6)])
def test_a_real_kernel_now_and_then(usual):
    assert said(measure(every(20, lambda: probes.spin(5e-4), usual)), "only now and then")


@gpu
@pytest.mark.parametrize("mode", ["cold", "batch"])
@pytest.mark.parametrize("claimed", [2, 200])
def test_no_rate_passes_the_peak_unexplained(mode, claimed):
    import cupy

    x = cupy.ones(2**23, np.float32)
    result = measure(lambda: x * 2, mode=mode, bytes_moved=claimed * x.nbytes, flops=1e15)
    is_above = result.bytes_per_second > device_info().peak_bytes_per_second
    assert said(result, "above the memory's peak") == is_above
    assert said(result, "above the card's peak")


@gpu
def test_the_memory_of_a_pytorch_graph():
    torch = pytest.importorskip("torch")
    x, graph = torch.ones(2**24, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ((x + 1) * 2).sum()
    result = measure(graph.replay, memory=True, max_time=0.1)
    assert 2 * x.nbytes <= result.peak_memory_bytes < 4 * x.nbytes
    assert said(result, "pool of a CUDA graph")
    assert measure(x.zero_, memory=True, max_time=0.1).peak_memory_bytes == 0


@gpu
def test_the_memory_of_a_cupy_graph():
    import cupy

    from gpunb.cuda.driver import capture_graph

    probes.empty()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        graph = capture_graph(stream, lambda: probes.spin(1e-5))
    for fn in (graph.launch, lambda: graph.launch()):
        assert said(measure(fn, memory=True, max_time=0.1), "CuPy graph")
