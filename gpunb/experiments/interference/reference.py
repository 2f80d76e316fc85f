"""The NumPy twin of `gpu/stress.cu`: what each kernel must leave in its target array."""

from collections.abc import Callable

import numpy as np

STEPS = 2048
LOADS = 256
_TENSOR_DEPTH = 8


def expected_target(
    kernel: str, blocks: int, threads: int, source: np.ndarray, rounds: int
) -> np.ndarray:
    """The target after `rounds` rounds on a grid of that shape, as 32-bit words like `source`."""
    if kernel.startswith("copy"):
        return source
    if kernel == "sleep":
        return np.zeros(blocks * threads, np.uint32)
    if kernel == "reread":
        return np.tile(_reread(source, threads, rounds * LOADS), blocks)
    indices = np.arange(blocks * threads, dtype=np.uint32)
    seeds = (source[:4, None] + indices) % 64
    if kernel == "tensor":
        sums = seeds[:, None] + np.arange(4)[:, None] + _TENSOR_DEPTH * STEPS * rounds
        return sums.astype(np.float32).view(np.uint32).sum((0, 1), np.uint32)
    operation, _, count = kernel.rpartition("_")
    kind, step = _steps(source)[operation]
    chains = (1 + seeds[: int(count)]).astype(kind)
    for _ in range(rounds * STEPS):
        chains = step(chains)
    return chains.view(np.uint32)[:, :: chains.itemsize // 4].sum(0, np.uint32)


def _steps(source: np.ndarray) -> dict[str, tuple[type, Callable[[np.ndarray], np.ndarray]]]:
    single, double = np.float32(1 + 2**-23), 1 + (int(source[0]) % 2 + 1) * 2**-52
    return {
        "multiply_fp32": (np.float32, lambda x: x * single),
        # x × 2⁻²³ + x is the same number, and is also rounded once.
        "fma_fp32": (np.float32, lambda x: x * single),
        "multiply_fp64": (np.float64, lambda x: x * double),
        "multiply_int32": (np.uint32, lambda x: x * x + x),
    }


def _reread(source: np.ndarray, threads: int, loads: int) -> np.ndarray:
    quads = source.reshape(-1, 4).sum(1, np.uint32)
    places = (np.arange(threads)[:, None] + threads * np.arange(loads)) % len(quads)
    return quads[places].sum(1, np.uint32)
