"""What the driver says of a card, without a launch."""

import bisect
import functools
import math
from typing import Any

from gpunb.cuda import driver
from gpunb.device import Device
from gpunb.experiments.scheduling.gpus import WARP, Gpu
from gpunb.experiments.scheduling.hardware.probes import probe


def attribute(card: Device, name: str) -> int:
    from cuda.bindings.driver import CUdevice_attribute

    key = getattr(CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return driver.call("cuDeviceGetAttribute", key, driver.call("cuDeviceGet", card.ordinal))


@functools.cache
def limits_of(card: Device) -> Gpu:
    """It must be the current device. The order and the grouping of its SMs are left as guesses."""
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
    """With which `blocks` fit on an SM, when they ask for a carve-out of `percent`."""

    def too_large(shared: int) -> bool:
        query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        return driver.call(query, function.kernel.ptr, WARP, shared) < blocks

    function.max_dynamic_shared_size_bytes = most
    function.preferred_shared_memory_carveout = percent
    return bisect.bisect(range(most + 1), False, key=too_large) - 1 + reserve
