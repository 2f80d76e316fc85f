"""Compiles and launches the eight benchmarks of `kernels.cu`, each in several builds."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpunb.cuda.compiler import compile_for
from gpunb.errors import InputError, suggest, whole_number
from gpunb.experiments.comparison_quality.reference import expected_output
from gpunb.timing.gpu import Work

SOURCE = Path(__file__).with_name("kernels.cu")
FUNCTIONS = ("stream", "gather", "multiply_add", "cosine")
_THREADS, _BLOCKS_PER_SM = 256, 4
# Even the unaltered kernel runs a short chain, so that a longer one takes no new path.
_BASE_CHAIN = 16

BUILDS = {
    "placebo": (),
    "debug": ("--device-debug",),
    "fast-math": ("--use_fast_math",),
    "loads bypass L1": ("--ptxas-options=-dlcm=cg",),
    "generic architecture": (),
}


@dataclass(frozen=True)
class Kernel:
    """One of the `FUNCTIONS` of kernels.cu, and how much work to give it.

    Each thread handles `values_per_thread` values. multiply_add and cosine repeat their operation
    `steps` times on each.
    """

    function: str
    values_per_thread: int
    steps: int = 0

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            hint = suggest(self.function, FUNCTIONS)
            raise InputError(f"No kernel function is called {self.function!r}. {hint}")
        whole_number("values_per_thread", self.values_per_thread, 1)
        whole_number("steps", self.steps, 0)


KERNELS = {
    "stream, short": Kernel("stream", 32),
    "gather, short": Kernel("gather", 32),
    "multiply-add, short": Kernel("multiply_add", 1, 5_000),
    "cosine, short": Kernel("cosine", 1, 500),
    "stream, long": Kernel("stream", 640),
    "gather, long": Kernel("gather", 128),
    "multiply-add, long": Kernel("multiply_add", 1, 80_000),
    "cosine, long": Kernel("cosine", 1, 2_000),
}


class Benchmarks:
    """Launches the kernels on the current device. Every kernel and build shares two buffers."""

    def __init__(self, values: int = 0, kernels: Iterable[Kernel] = ()) -> None:
        """`values` sizes the buffers. By default they fit all of `KERNELS` and `kernels`."""
        import cupy

        self._cupy = cupy
        device = cupy.cuda.Device()
        self._architecture = int(device.compute_capability)
        self._blocks = device.attributes["MultiProcessorCount"] * _BLOCKS_PER_SM
        per_thread = max(kernel.values_per_thread for kernel in (*KERNELS.values(), *kernels))
        most = self._blocks * _THREADS * per_thread
        if most + self._blocks * _THREADS >= 2**31:
            raise InputError(
                f"{per_thread:,} values a thread overflow the kernels' 32-bit index on this card. "
                "Lower values_per_thread."
            )
        self._in = (cupy.arange(values or most, dtype=np.int32) % 1009).astype(np.float32)
        self._in /= np.float32(1009)
        self._out = cupy.zeros_like(self._in)

    def load(self, build: str = "placebo", image: bytes | None = None) -> Any:
        """A module of its own, even if the same code is loaded already."""
        module = self._cupy.cuda.Module()
        module.load(image or compile_build(build, self._architecture))
        return module

    def changes_the_code(self, build: str) -> bool:
        placebo, other = (compile_build(name, self._architecture) for name in ("placebo", build))
        return other != placebo

    def launcher(
        self,
        module: Any,
        kernel: Kernel,
        arithmetic: int = 0,
        shared_traffic: int = 0,
        count: int = 0,
    ) -> Work:
        """A launch of `kernel`, slowed by so many steps of arithmetic and of shared traffic."""
        function = module.get_function(kernel.function)
        count = count or self._blocks * _THREADS * kernel.values_per_thread
        numbers = (count, kernel.steps, _BASE_CHAIN + arithmetic, _BASE_CHAIN + shared_traffic)
        arguments = (self._in, self._out, *map(np.int32, numbers))
        return lambda: function((self._blocks,), (_THREADS,), arguments)

    def matches_reference(self, module: Any, function: str, count: int = 100_004) -> bool:
        """Whether a kernel agrees with NumPy. It takes few steps, so the input still matters."""
        self._out[: count + 1] = np.nan
        self.launcher(module, Kernel(function, 1, steps=5), 3, 3, count)()
        found = self._out[: count + 1].get()
        expected = expected_output(function, self._in[:count].get(), 5)
        # Fast-math's cosine is good to about 5e-7 a step.
        return bool(
            np.allclose(found[:count], expected, rtol=0, atol=1e-5) and np.isnan(found[count])
        )


@functools.cache
def compile_build(build: str, architecture: int) -> bytes:
    if build == "generic architecture":  # The driver finishes compiling it.
        return compile_for(75, SOURCE, ptx=True)
    return compile_for(architecture, SOURCE, flags=BUILDS[build])
