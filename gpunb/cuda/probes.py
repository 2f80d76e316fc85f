"""Launchers for `probes.cu`. Each works on CuPy's current device and stream."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from gpunb.cuda.compiler import load_module
from gpunb.cuda.driver import mapped_zeros
from gpunb.errors import real_number

LONGEST_SPIN = 10.0
_ONE = (1,)


@functools.cache
def _kernel(name: str) -> Any:
    return load_module(Path(__file__).with_suffix(".cu")).get_function(name)


def empty() -> None:
    """Launch a kernel that does nothing."""
    _kernel("empty")(_ONE, _ONE, ())


def spin(seconds: float) -> None:
    """Launch one thread that watches the GPU's own clock for `seconds`."""
    duration = real_number("seconds", seconds, 0, LONGEST_SPIN)
    _kernel("spin")(_ONE, _ONE, (np.uint64(round(duration * 1e9)),))


def scrambled_words(count: int, first: int = 0) -> Any:
    """A buffer on the card that is not zeros, which a card can move faster than real data."""
    import cupy

    words = cupy.arange(first, first + count, dtype=np.uint32)
    words *= np.uint32(2654435761)
    return words


class Blocker:
    """Holds a stream while the host queues work behind it, but never past a time limit."""

    def __init__(self) -> None:
        self._flags = mapped_zeros(2, np.int32)
        self._address = np.uint64(self._flags.ctypes.data)

    def hold(self, limit: float) -> None:
        self._flags[:] = 0
        _kernel("hold")(_ONE, _ONE, (self._address, np.uint64(limit * 1e9)))

    def release(self) -> None:
        self._flags[0] = 1

    @property
    def gave_up(self) -> bool:
        return bool(self._flags[1])


class Reader:
    """A buffer and a kernel that reads all of it: an L2 flush, or a test of read bandwidth."""

    def __init__(self, size: int) -> None:
        import cupy

        self.words = scrambled_words(size // 16 * 4)
        self.checksum = cupy.zeros(1, np.uint32)
        attributes = cupy.cuda.Device().attributes
        resident = attributes["MultiProcessorCount"] * attributes["MaxThreadsPerMultiProcessor"]
        self._grid = (2 * resident // 512,)

    def __call__(self) -> None:
        arguments = (self.words, np.uint64(self.words.size // 4), self.checksum)
        _kernel("read_all")(self._grid, (512,), arguments)
