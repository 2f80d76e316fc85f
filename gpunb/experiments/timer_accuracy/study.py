"""Work of known length, and the other timers that `measure` is compared with."""

import time
import warnings
from collections.abc import Callable, Mapping

import numpy as np

from gpunb.cuda import probes
from gpunb.device import Device
from gpunb.device.peers import can_import, pytorch_has_gpu, skipping
from gpunb.timing import Measurement
from gpunb.timing.gpu import GpuTimer, Work

_PROFILED_CALLS = 100
_TRIAL_SECONDS = 1e-5

Timer = Callable[[Work], Measurement]


def spinner(seconds: float, device: Device) -> Work:
    """Give a function that keeps `device` busy for `seconds`, by the device's own clock."""

    def spin_on_host() -> None:
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            pass

    return (lambda: probes.spin(seconds)) if device.is_gpu else spin_on_host


def has_pytorch(device: Device) -> bool:
    """Say whether `device` is a GPU, and PyTorch is installed and can use one."""
    return device.is_gpu and pytorch_has_gpu()


def has_triton(device: Device) -> bool:
    """Say whether Triton loads, with the PyTorch that it needs to time `device`."""
    return has_pytorch(device) and can_import("Triton", "triton")


def working_timers(timers: Mapping[str, Timer], device: Device) -> dict[str, Timer]:
    """Give those of `timers` that can time a short spin on `device`. The others get a note."""
    working = {}
    for name, timer in timers.items():
        with device.use(), skipping(name):
            timer(spinner(_TRIAL_SECONDS, device))
            working[name] = timer
    return working


def other_timers(device: Device) -> dict[str, Timer]:
    """Give Triton's and CuPy's timers by name, as far as they can run on `device`.

    Each takes a function, times it by its own default method and returns a `Measurement`. Call
    them while the device is current.
    """

    def triton_do_bench(fn: Work) -> Measurement:
        from triton.testing import do_bench

        return as_measurement(np.array(do_bench(fn, return_mode="all")) / 1e3, "cold", device)

    def cupy_benchmark(fn: Work) -> Measurement:
        from cupyx.profiler import benchmark

        return as_measurement(benchmark(fn, n_repeat=1000).gpu_times[0], "warm", device)

    timers = {"Triton do_bench": triton_do_bench} if has_triton(device) else {}
    timers |= {"CuPy benchmark": cupy_benchmark} if device.is_gpu else {}
    return working_timers(timers, device)


def pytorch_workloads(copy_sizes: list[int], matrix_sizes: list[int]) -> dict[str, Work]:
    """Give PyTorch functions to time on the current GPU, by name.

    There is a copy for each of `copy_sizes`, in MiB, and a float32 product of square matrices for
    each side in `matrix_sizes`. One that PyTorch cannot run is left out, with a note.
    """
    import torch

    def copy(mebibytes: int) -> Work:
        source = torch.randn(mebibytes * 2**18, device="cuda")
        target = torch.empty_like(source)
        return lambda: target.copy_(source)

    def product(size: int) -> Work:
        a, b, out = (torch.randn(size, size, device="cuda") for _ in range(3))
        return lambda: torch.mm(a, b, out=out)

    wanted: list[tuple[str, Callable[[int], Work], int]]
    wanted = [(f"copy {size} MiB", copy, size) for size in copy_sizes]
    wanted += [(f"matmul {size}", product, size) for size in matrix_sizes]
    workloads = {}
    for name, make, size in wanted:
        with skipping(f"PyTorch's {name}"):
            fn = make(size)
            fn()
            workloads[name] = fn
    return workloads


def cupti_times(fn: Work, mode: str, device: Device) -> Measurement | None:
    """Time 100 calls of `fn` on `device` with CUPTI, through PyTorch's profiler.

    If `mode` is "cold", the L2 cache is flushed before each call. The result is a `Measurement`,
    or None where the driver allows no profiling, or the profiler fails.
    """
    with skipping("CUPTI"):
        return _profile(fn, mode, device)
    return None


def _profile(fn: Work, mode: str, device: Device) -> Measurement | None:
    from torch.autograd import DeviceType
    from torch.profiler import ProfilerActivity, profile

    timer = GpuTimer()
    flush = timer.flush_l2 if mode == "cold" else lambda: None
    fn()
    timer.synchronize()
    with (
        warnings.catch_warnings(action="ignore"),
        profile(activities=[ProfilerActivity.CUDA]) as trace,
    ):
        for _ in range(_PROFILED_CALLS):
            flush()
            fn()
        timer.synchronize()
    events = [
        e for e in trace.events() if e.device_type == DeviceType.CUDA and e.name != "read_all"
    ]
    if not events or len(events) % _PROFILED_CALLS:
        return None
    spans = sorted((event.time_range.start, event.time_range.end) for event in events)
    by_call = np.diff(spans).reshape(_PROFILED_CALLS, -1).sum(axis=1)
    return as_measurement(by_call / 1e6, mode, device)


def as_measurement(seconds: np.ndarray, mode: str, device: Device) -> Measurement:
    """Give another timer's samples, in `seconds`, as a `Measurement` that was taken on `device`.

    `mode` says how it ran the calls: "cold" if it flushed the cache before each, or else "warm".
    """
    return Measurement(np.round(seconds, 9), mode, device.kind, device.name)
