"""An index's stream, and launches on it that convert no arguments."""

import math
import weakref
from typing import Any

import cupy
import numpy as np
from cupy_backends.cuda.api.driver import ctxGetCurrent, ctxSetCurrent, launchKernel

from gpunb.cuda.compiler import load_module
from gpunb.device import Device
from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.layout import THREADS

# About 400 µs of watching for a stamp. A longer wait is the driver's, without the GIL.
_POLLS = range(12_000)
MOST_STAMPS = 2**30
_LEAST_SIFTED_DIM = 256
_SIFTED_MULTIPLE_OF_L2 = 2


class Arguments:
    """The buffers that hold a kernel's arguments."""

    def __init__(self, *buffers: bytearray | memoryview) -> None:
        self.buffers = buffers
        self._addresses = np.array([address_of(buffer) for buffer in buffers], np.uint64)
        self.address: int = self._addresses.ctypes.data


class Launcher:
    """Make it with its device current. After that, any thread may use it."""

    def __init__(self, device: Device, width: int) -> None:
        self.memory = bytearray(layout.STORE_PART.size + layout.SEARCH_PART.size)
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._device, self._quads = device, width // 4
        self._context = ctxGetCurrent()

    def kernels(self, source: str, *names: str) -> list[Any]:
        module = load_module(layout.KERNELS / source, QUADS=self._quads)
        with self._device.use():
            return [module.get_function(name).kernel for name in names]

    def launch(self, kernel: Any, blocks: int, threads: int, arguments: Arguments) -> None:
        callers_context = ctxGetCurrent()
        if callers_context == self._context:
            launchKernel(
                kernel.ptr, blocks, 1, 1, threads, 1, 1, 0, self.stream.ptr, arguments.address, 0
            )
            return
        ctxSetCurrent(self._context)  # Another card is current, or this is a new thread.
        try:
            self.launch(kernel, blocks, threads, arguments)
        finally:
            ctxSetCurrent(callers_context)

    def wait_for(self, stamp: int, words: memoryview) -> None:
        """Until a kernel has written it to the first of these words of host memory."""
        for _ in _POLLS:
            if words[0] == stamp:
                return
        self.finish()

    def finish(self) -> None:
        with self._device.use():
            self.stream.synchronize()

    def finish_before_freeing(self, owner: object) -> None:
        """Else CuPy could hand the owner's arrays on while a kernel still writes to them."""
        weakref.finalize(owner, self.finish).atexit = False


def address_of(buffer: bytearray | memoryview) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)


def zero_bytes(count: int) -> Any:
    return cupy.zeros(count, np.uint8)


def l2_bytes(device: Device) -> int:
    return int(cupy.cuda.Device(device.ordinal).attributes["L2CacheSize"])


def least_sifted_rows(dim: int, device: Device) -> float:
    """From which the bytes that the five-bit copy saves are worth a second launch."""
    if dim < _LEAST_SIFTED_DIM or not layout.code_width_of(dim):
        return math.inf
    return _SIFTED_MULTIPLE_OF_L2 * l2_bytes(device) / layout.code_width_of(dim)


def shortlist_bytes(device: Device) -> int:
    return most_blocks(device) * THREADS * layout.ITEM_BYTES


def most_blocks(device: Device) -> int:
    """The merge needs two ranks of every block's shortlist in one pass."""
    return int(
        min(cupy.cuda.Device(device.ordinal).attributes["MultiProcessorCount"], THREADS // 2)
    )
