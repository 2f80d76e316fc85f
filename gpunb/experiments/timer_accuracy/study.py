"""Work of known length, and the other timers that `measure` is compared with."""

import importlib.util
import time
import warnings
from collections.abc import Callable

import numpy as np

from gpunb.cuda import probes
from gpunb.device import Device
from gpunb.device.selection import pytorch_has_gpu
from gpunb.timing import Measurement
from gpunb.timing.gpu import GpuTimer, Work

_PROFILED_CALLS = 100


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
    """Say whether Triton is installed, with the PyTorch that it needs to time `device`."""
    return has_pytorch(device) and importlib.util.find_spec("triton") is not None


def other_timers(device: Device) -> dict[str, Callable[[Work], Measurement]]:
    """Give Triton's and CuPy's timers by name, as far as they can run on `device`.

    Each takes a function, times it by its own default method and returns a `Measurement`. Call
    them while the device is current.
    """
    timers: dict[str, Callable[[Work], Measurement]] = {}
    if has_triton(device):
        from triton.testing import do_bench

        timers["Triton do_bench"] = lambda fn: as_measurement(
            np.array(do_bench(fn, return_mode="all")) / 1e3, "cold", device
        )
    if device.is_gpu:
        from cupyx.profiler import benchmark

        timers["CuPy benchmark"] = lambda fn: as_measurement(
            benchmark(fn, n_repeat=1000).gpu_times[0], "warm", device
        )
    return timers


def pytorch_workloads(copy_sizes: list[int], matrix_sizes: list[int]) -> dict[str, Work]:
    """Give PyTorch functions to time on the current GPU, by name.

    There is a copy for each of `copy_sizes`, in MiB, and a float32 product of square matrices for
    each side in `matrix_sizes`.
    """
    import torch

    def copy(mebibytes: int) -> Work:
        source = torch.randn(mebibytes * 2**18, device="cuda")
        target = torch.empty_like(source)
        return lambda: target.copy_(source)

    def product(size: int) -> Work:
        a, b, out = (torch.randn(size, size, device="cuda") for _ in range(3))
        return lambda: torch.mm(a, b, out=out)

    copies = {f"copy {size} MiB": copy(size) for size in copy_sizes}
    return copies | {f"matmul {size}": product(size) for size in matrix_sizes}


def cupti_times(fn: Work, mode: str, device: Device) -> Measurement | None:
    """Time 100 calls of `fn` on `device` with CUPTI, through PyTorch's profiler.

    If `mode` is "cold", the L2 cache is flushed before each call. The result is a `Measurement`,
    or None where the driver allows no profiling.
    """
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
