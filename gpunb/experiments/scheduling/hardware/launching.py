"""Launches probes on the current device, a fixed time apart, and collects their stamps."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunb.cuda import driver
from gpunb.experiments.scheduling.hardware.probes import STAMP, probe
from gpunb.experiments.scheduling.scenario import Kernel
from gpunb.timing.sampling import without_collector

# Long enough for a kernel's first blocks to be placed before the next kernel arrives.
LAUNCH_GAP = 30e-6
_SHARED_WITHOUT_ASKING = 48 * 2**10
_NO_PREFERENCE = -1


@dataclass(frozen=True)
class Launched:
    stamps: np.ndarray  # of every block, kernel by kernel
    functions: list[Any]
    returned: np.ndarray  # when each launch call did, by the host's clock, from the first

    @property
    def sms(self) -> list[int]:
        return self.stamps["sm"].tolist()

    @property
    def at_once(self) -> np.ndarray:
        """For each block, whether it started before any had ended."""
        return self.stamps["start"] < self.stamps["end"].min()


def launch(kernels: Sequence[Kernel], cluster: int = 1) -> Launched:
    import cupy

    counts = [kernel.blocks for kernel in kernels]
    # Not zeroed, since a kernel that did so would move the scheduler's pointers.
    stamps = cupy.empty(sum(counts) * STAMP.itemsize, np.uint8)
    durations = cupy.asarray(np.concatenate([kernel.durations for kernel in kernels]))
    functions = [probe(kernel.registers, kernel.local) for kernel in kernels]
    calls = [
        _call(kernel, function, cluster, stamps[first * STAMP.itemsize :], durations[first:])
        for kernel, function, first in zip(
            kernels, functions, np.cumsum([0, *counts]), strict=False
        )
    ]
    cupy.cuda.runtime.deviceSynchronize()
    try:
        returned = _paced(calls)
    finally:
        cupy.cuda.runtime.deviceSynchronize()
    return Launched(stamps.get().view(STAMP), functions, returned)


def _paced(calls: list[Callable[[], None]]) -> np.ndarray:
    returned, due = [], 0.0
    with without_collector():
        for call in calls:
            while (now := time.perf_counter()) < due:
                pass
            due = now + LAUNCH_GAP
            call()
            returned.append(time.perf_counter())
    return np.array(returned) - returned[0]


@functools.cache
def _stream(ordinal: int, number: int) -> Any:
    """They are made in order and kept, so that neighbours get different hardware channels."""
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


def _call(kernel: Kernel, function: Any, cluster: int, *arrays: Any) -> Callable[[], None]:
    """Through the driver, since CuPy cannot give one launch a priority."""
    import cupy
    from cuda.bindings import driver as cuda

    stream = _stream(cupy.cuda.runtime.getDevice(), kernel.stream)
    priority = cuda.CUlaunchAttribute()
    priority.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PRIORITY
    priority.value.priority = kernel.priority
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = kernel.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes, config.hStream = kernel.shared, stream.ptr
    grouping = cuda.CUlaunchAttribute()
    grouping.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    shape = grouping.value.clusterDim
    shape.x, shape.y, shape.z = cluster, 1, 1
    config.attrs, config.numAttrs = [priority, grouping], 1 + (cluster > 1)
    values = np.array([*(array.data.ptr for array in arrays), 0], np.uint64)
    places = values.ctypes.data + np.arange(len(values), dtype=np.uint64) * values.itemsize
    handle = cuda.CUfunction(function.kernel.ptr)

    def call(kept: object = values) -> None:
        function.max_dynamic_shared_size_bytes = max(kernel.shared, _SHARED_WITHOUT_ASKING)
        function.preferred_shared_memory_carveout = (
            _NO_PREFERENCE if kernel.carveout is None else kernel.carveout
        )
        driver.call("cuLaunchKernelEx", config, handle, places.ctypes.data, 0)

    return call
