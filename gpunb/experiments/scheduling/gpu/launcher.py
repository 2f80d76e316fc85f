"""Compiles and launches probes, and asks the driver for a card's limits.

A probe (`probe.cu`) is a kernel whose blocks only occupy their SM for a set time. Everything here
works on the current device.
"""

import bisect
import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpunb.cuda import driver
from gpunb.cuda.compiler import load_module
from gpunb.cuda.structs import struct_type
from gpunb.device import Device
from gpunb.experiments.scheduling.gpu_spec import WARP, Gpu
from gpunb.experiments.scheduling.scenario import Kernel, read_scenario
from gpunb.timing.sampling import without_collector

SOURCE = Path(__file__).with_name("probe.cu")
STAMP = struct_type("Stamp", SOURCE)
# The compiler takes no register cap below the first. With no live values, a probe needs the second.
_LOWEST_CAP, _BARE = 24, 16
# The registers that a probe needs besides its live values, which depends on the compiler. With the
# right count, the probe reaches its cap and spills nothing.
OWN_REGISTERS = (4, 5, 6, 7, 8)
# Long enough for a kernel's first blocks to be placed before the next kernel arrives.
LAUNCH_GAP = 30e-6
# Long enough for every block that fits to start before one ends.
BRIEF = 1e-4
_SHARED_WITHOUT_ASKING = 48 * 2**10
_NO_PREFERENCE = -1


def build_of(registers: int, local: int, own: int) -> tuple[list[str], dict[str, int]]:
    """The compiler's flags and defines."""
    cap = max(registers, _LOWEST_CAP)
    live = cap - own if registers > _BARE else 0
    return [f"--maxrregcount={cap}"], {"LIVE_VALUES": live, "LOCAL_WORDS": -(-local // 4)}


def probe(registers: int, local: int = 0) -> Any:
    """Load a probe. Its `num_regs` and `local_size_bytes` say what the compiler really gave it."""

    def load(local: int, own: int) -> Any:
        flags, defines = build_of(registers, local, own)
        return load_module(SOURCE, *flags, **defines).get_function("probe")

    unspilled = (own for own in OWN_REGISTERS if not load(0, own).local_size_bytes)
    return load(local, next(unspilled, OWN_REGISTERS[-1]))


@dataclass(frozen=True)
class Launched:
    """What a launch of probes recorded."""

    stamps: np.ndarray  # of every block, kernel by kernel
    functions: list[Any]
    returned: np.ndarray  # the host's seconds at which each launch call returned, from the first

    @property
    def sms(self) -> list[int]:
        return self.stamps["sm"].tolist()

    @property
    def at_once(self) -> np.ndarray:
        """For each block, whether it started before any had ended."""
        return self.stamps["start"] < self.stamps["end"].min()


def launch(kernels: Sequence[Kernel], cluster: int = 1) -> Launched:
    """Run a probe for each kernel, `LAUNCH_GAP` apart, in clusters of `cluster` blocks."""
    import cupy

    counts = [kernel.blocks for kernel in kernels]
    # Not zeroed, since a kernel that did so would change the scheduler's state.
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
    """Streams are made in order and kept, so that consecutive ones get different channels."""
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


def _call(kernel: Kernel, function: Any, cluster: int, *arrays: Any) -> Callable[[], None]:
    """Prepare a launch through the driver, since CuPy cannot give one launch a priority."""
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


def attribute(card: Device, name: str) -> int:
    from cuda.bindings.driver import CUdevice_attribute

    key = getattr(CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return driver.call("cuDeviceGetAttribute", key, driver.call("cuDeviceGet", card.ordinal))


@functools.cache
def limits_of(card: Device) -> Gpu:
    """What the driver says of the card. The order and grouping of its SMs are placeholders."""
    card.synchronize()  # This makes the primary context current.
    reserve = attribute(card, "RESERVED_SHARED_MEMORY_PER_BLOCK")
    most = attribute(card, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    largest = functools.partial(_largest_footprint, probe(1), most, reserve)
    return Gpu(
        card.name,
        tuple(range(attribute(card, "MULTIPROCESSOR_COUNT"))),
        attribute(card, "MAX_BLOCKS_PER_MULTIPROCESSOR"),
        attribute(card, "MAX_THREADS_PER_MULTIPROCESSOR") // WARP,
        tuple(sorted({2 * largest(2, percent) for percent in range(101)})),
        reserve,
        math.gcd(*(largest(blocks, 100) for blocks in range(3, 16))),
        attribute(card, "MAX_REGISTERS_PER_MULTIPROCESSOR"),
        driver.call("cuCtxGetStreamPriorityRange")[1],
    )


def _largest_footprint(function: Any, most: int, reserve: int, blocks: int, percent: int) -> int:
    """The most shared memory for each of `blocks` on one SM, under a carve-out of `percent`."""

    def too_large(shared: int) -> bool:
        query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        return driver.call(query, function.kernel.ptr, WARP, shared) < blocks

    function.max_dynamic_shared_size_bytes = most
    function.preferred_shared_memory_carveout = percent
    return bisect.bisect(range(most + 1), False, key=too_large) - 1 + reserve


def launch_briefly(card: Device, *kernels: dict[str, Any], cluster: int = 1) -> Launched:
    defaults = {"threads": 32, "registers": 1, "duration": BRIEF}
    return launch(read_scenario([defaults | each for each in kernels], limits_of(card)), cluster)


def rewind_scheduler(card: Device) -> None:
    """Put the scheduler in the state from which the simulator starts.

    Hopper remembers which SMs are next. After this, SM 0's GPC has had the last turn, and the
    lone SMs are about to be served in ascending order.
    """
    kernel = {"blocks": _blocks_to_reach_sm_0(card)}
    first, second = (launch_briefly(card, kernel).sms for _ in range(2))
    if first > second:
        launch_briefly(card, kernel)


@functools.cache
def _blocks_to_reach_sm_0(card: Device) -> int:
    counts = range(1, limits_of(card).sms + 1)
    return next((n for n in counts if 0 in launch_briefly(card, {"blocks": n}).sms), 1)
