"""A device's free memory: how much there is, an estimate set beside it, and getting more."""

import gc
import math
import sys
from dataclasses import dataclass

import psutil

from gpunb.device.selection import Device
from gpunb.display import Described, byte_size


@dataclass(frozen=True, repr=False)
class MemoryEstimate(Described):
    """Bytes."""

    device: str
    parts: dict[str, int]
    available: int

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def describe(self) -> tuple[str, dict[str, str]]:
        title = (
            f"About {byte_size(self.total)} of {byte_size(self.available)} free on {self.device}"
        )
        return title, {name: byte_size(size) for name, size in self.parts.items()}


def free_bytes(device: Device) -> int:
    with device.use():
        return free_gpu_bytes() if device.is_gpu else psutil.virtual_memory().available


def free_gpu_bytes() -> int:
    """On the current card, within any limit set on CuPy's pool."""
    import cupy

    pool = cupy.get_default_memory_pool()
    free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
    return int(min(free, (pool.get_limit() or math.inf) - pool.used_bytes()))


def release_memory(device: Device) -> None:
    """Each library's cache would otherwise keep what it has freed from the other."""
    gc.collect()
    if device.is_gpu:
        device.xp.get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
