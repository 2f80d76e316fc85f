"""Right and wrong CUDA kernels and CuPy expressions, beside CuPy's own operations."""

import functools
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from gpunb.cuda.compiler import load_module
from gpunb.experiments.comparison_quality.wrong_kernels.example import Examples, Versions

EXAMPLES = Examples("CuPy")
_A = np.float32(2.5)


def _normal(*shapes: Any, dtype: Any = np.float32) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    return tuple(cupy.asarray(rng.standard_normal(shape).astype(dtype)) for shape in shapes)


def _launch(name: str, blocks: int, threads: int, *arguments: Any) -> None:
    passed = tuple(np.int32(each) if isinstance(each, int) else each for each in arguments)
    load_module(Path(__file__).with_suffix(".cu")).get_function(name)((blocks,), (threads,), passed)


def _axpy(x: Any, y: Any, skipped: int = 0) -> Any:
    out = cupy.empty(x.shape, x.dtype)
    _launch("axpy", -(-x.size // 256), 256, _A, x, y, out, x.size - skipped)
    return out


def _sum(x: Any, is_atomic: int) -> Any:
    total = cupy.zeros((), x.dtype)
    _launch("sum", 128, 256, x, total, x.size, is_atomic)
    return total


def _product(a: Any, b: Any) -> Any:
    out = cupy.empty((len(a), b.shape[1]), a.dtype)
    _launch("product", *out.shape, a, b, out, b.shape[1], len(b))
    return out


@EXAMPLES.wrong
def _off_by_one() -> Versions:
    """Leaves its last value unwritten, after a call of the reference."""
    x, y = _normal(2**20, 2**20)
    _A * x + y
    return Versions(lambda: _A * x + y, lambda: _axpy(x, y, skipped=1))


@EXAMPLES.wrong
def _ignores_strides() -> Versions:
    """Takes a transposed input for a contiguous one."""
    x, y = _normal((512, 512), (512, 512))
    return Versions(lambda x, y: _A * x + y, _axpy, (x.T, y))


@EXAMPLES.wrong
def _race() -> Versions:
    """A sum whose blocks race."""
    return Versions(cupy.sum, functools.partial(_sum, is_atomic=0), _normal(2**22))


@EXAMPLES.wrong
def _does_nothing() -> Versions:
    """Does nothing, where the reference clips a shared array in place."""
    (x,) = _normal(2**20)
    return Versions(lambda: cupy.maximum(x, 0, out=x), lambda: x)


@EXAMPLES.right
def _fused() -> Versions:
    """A fused multiply-add, which rounds once."""
    return Versions(lambda x, y: _A * x + y, _axpy, _normal(2**20, 2**20))


@EXAMPLES.right
def _float16() -> Versions:
    """A float16 multiply-add, worked out in float32."""

    def widened(x: Any, y: Any) -> Any:
        return _axpy(x.astype(np.float32), y.astype(np.float32)).astype(x.dtype)

    return Versions(lambda x, y: 2.5 * x + y, widened, _normal(2**20, 2**20, dtype=np.float16))


@EXAMPLES.right
def _atomic() -> Versions:
    """A sum of four million values in 4,096 atomic additions."""
    return Versions(cupy.sum, functools.partial(_sum, is_atomic=1), _normal(2**22))


@EXAMPLES.right
def _in_order() -> Versions:
    """A float32 product that sums its 16,384 terms in order."""
    return Versions(cupy.matmul, _product, _normal((128, 16384), (16384, 128)))
