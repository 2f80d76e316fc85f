"""Behaviour of `measure`. Its accuracy is the business of notebooks/timer_accuracy.ipynb."""

import itertools
import time

import numpy as np
import pytest

from gpunb.cuda import probes
from gpunb.device import device_info
from gpunb.timing import float32_rate, measure, read_bandwidth
from gpunb.timing.gpu import GpuTimer

gpu = pytest.mark.gpu
EVENT_MODES = pytest.mark.parametrize("mode", ["cold", "batch"])
ALL_MODES = pytest.mark.parametrize("mode", ["cold", "batch", "wall"])
# Long enough that no launch cost could pass for it.
SPIN = 1e-3


def said(result, words):
    return any(words in warning for warning in result.warnings)


def spin():
    probes.spin(SPIN)


@ALL_MODES
def test_a_sleep_is_reported_in_full(device, mode):
    result = measure(lambda: time.sleep(0.002), mode=mode, device=device, max_time=0.2)
    assert result.samples.min() >= 0.002
    assert result.source == (device if mode == "wall" else "cpu")
    assert said(result, "launched nothing") == (device == "gpu" and mode != "wall")


@ALL_MODES
def test_setup_precedes_every_call_and_is_not_timed(device, mode):
    log = []

    def setup():
        log.append("setup")
        time.sleep(0.01)

    def work():
        log.append("work")
        if device == "gpu":
            probes.empty()

    result = measure(work, mode=mode, setup=setup, device=device, max_time=0.1, memory=True)
    assert log == ["setup", "work"] * (len(log) // 2)
    assert 0 < result.samples.min() < 0.01


def test_no_budget_still_gives_a_sample(device):
    result = measure(lambda: time.sleep(0.001), device=device, max_time=0)
    assert len(result.samples) == 1
    assert said(result, "Only 1 sample")


def test_batches_on_the_cpu_count_each_call():
    calls = itertools.count()
    result = measure(lambda: next(calls), mode="batch", device="cpu", max_time=0.1)
    assert result.calls_per_sample > 1
    assert next(calls) > result.calls_per_sample * len(result.samples)


def test_rates_come_from_the_stated_work():
    result = measure(lambda: sum(range(99)), device="cpu", bytes_moved=8, flops=2, max_time=0.05)
    assert result.bytes_per_second == 8 / result.median
    assert result.flops_per_second == 2 / result.median
    assert "B/s" in repr(result)
    assert "CPU" in result._repr_html_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fn": 3}, "lambda"),
        ({"fn": lambda: (x for x in "ab")}, "returns a generator"),
        ({"mode": "cld"}, "Did you mean 'cold'"),
        ({"setup": "x"}, "setup must be a function"),
        ({"max_time": float("inf")}, "max_time"),
        ({"throttle_threshold": -1}, "throttle_threshold"),
        ({"flops": "many"}, "flops"),
        ({"device": "cuda"}, '"gpu:1"'),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        measure(**{"fn": print, **options})


@gpu
@ALL_MODES
def test_a_spin_is_timed(mode):
    result = measure(spin, mode=mode)
    assert (result.mode, result.source) == (mode, "gpu")
    assert result.median > 0.99 * SPIN
    assert (result.overhead > 0) == (mode != "wall")
    assert len(result.sm_clocks) == len(result.samples)


@gpu
@EVENT_MODES
def test_an_empty_kernel_takes_more_than_no_time(mode):
    result = measure(probes.empty, mode=mode)
    assert result.samples.min() > 0
    assert said(result, "empty kernel")


@gpu
@EVENT_MODES
def test_a_function_that_synchronises(mode):
    import cupy

    result = measure(lambda: (spin(), cupy.cuda.Device().synchronize()), mode=mode)
    assert (result.mode, result.source) == ("wall", "gpu")
    assert result.median > SPIN
    assert said(result, "waits for the GPU")


@gpu
def test_a_function_that_synchronises_once():
    import cupy

    calls = itertools.count()
    result = measure(lambda: (spin(), next(calls) == 20 and cupy.cuda.Device().synchronize()))
    assert result.mode == "cold"
    assert said(result, "dropped")


@gpu
def test_a_function_that_compiles_on_every_call():
    import cupy

    def compile_and_launch():
        source = f'extern "C" __global__ void fresh() {{}} // {time.time_ns()}'
        cupy.RawKernel(source, "fresh")((1,), (1,), ())

    result = measure(compile_and_launch, max_time=0.2)
    assert said(result, "wall clock") or said(result, "keeps the host")


@gpu
@EVENT_MODES
@pytest.mark.parametrize(("nap", "warning"), [(0.01, "also keeps the host"), (0.3, "wall clock")])
def test_a_function_that_sleeps_and_launches(mode, nap, warning):
    assert said(measure(lambda: (time.sleep(nap), spin()), mode=mode, max_time=0.2), warning)


@gpu
@ALL_MODES
@pytest.mark.parametrize("non_blocking", [False, True])
def test_work_on_another_stream_is_timed(mode, non_blocking):
    import cupy

    other = cupy.cuda.Stream(non_blocking=non_blocking)

    def on_both_streams():
        probes.empty()
        with other:
            spin()

    assert measure(on_both_streams, mode=mode).median > 0.99 * SPIN


@gpu
def test_an_old_driver_is_honest_about_other_streams(monkeypatch):
    from cuda.bindings import driver

    refused = (driver.CUresult.CUDA_ERROR_NOT_SUPPORTED,)
    monkeypatch.setattr(driver, "cuCtxRecordEvent", lambda *_: refused)
    result = measure(spin)
    assert result.median > 0.99 * SPIN
    assert said(result, "Only the current stream")
    assert said(measure(lambda: None), "follows no other")


@gpu
@EVENT_MODES
def test_a_call_that_would_fill_the_launch_queue(mode):
    result = measure(lambda: [probes.empty() for _ in range(3000)], mode=mode, max_time=0.2)
    assert result.source == "gpu"
    assert result.warnings


@gpu
def test_an_error_releases_the_gpu():
    timer = GpuTimer()
    with pytest.raises(ZeroDivisionError):
        timer.intervals([lambda: 1 / 0], limit=5)
    assert not timer._blocker.gave_up


@gpu
def test_an_impossible_throttle_threshold_keeps_the_samples():
    result = measure(spin, throttle_threshold=2)
    assert len(result.samples) >= 10
    assert said(result, "were kept")


@gpu
def test_peak_memory_of_cupy():
    import cupy

    x = cupy.ones(2**20, np.float32)
    assert measure(lambda: (x + 1) * 2, memory=True).peak_memory_bytes == 2 * x.nbytes


@gpu
def test_pytorch_on_a_side_stream():
    torch = pytest.importorskip("torch")
    x, side = torch.ones(2**26, device="cuda"), torch.cuda.Stream()

    def double():
        with torch.cuda.stream(side):
            return x * 2

    result = measure(double, memory=True, bytes_moved=2 * x.nbytes)
    assert (result.mode, result.source, result.peak_memory_bytes) == ("cold", "gpu", x.nbytes)
    # Work that went untimed would seem to beat the memory.
    assert result.bytes_per_second < 2 * read_bandwidth().bytes_per_second


@gpu
def test_float32_rate_does_not_pass_what_the_cores_can_do():
    card = device_info().to_dict()
    most = card["sm_count"] * 128 * 2 * card["sm_clock_max_hz"]
    assert 0 < float32_rate().flops_per_second < most


@gpu
def test_triton():
    torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")

    @triton.jit
    def increment(values):
        triton.language.store(values, triton.language.load(values) + 1)

    globals()["triton"] = triton  # Triton looks names up in the module, not in the closure.
    count = torch.zeros(1, device="cuda")
    result = measure(lambda: increment[(1,)](count), setup=count.zero_)
    assert (result.mode, result.source, count.item()) == ("cold", "gpu", 1)
