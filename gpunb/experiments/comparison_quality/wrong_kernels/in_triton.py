"""Right and wrong Triton kernels, beside PyTorch's operations."""

# Triton reads a kernel's annotations itself, and knows only its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from gpunb.experiments.comparison_quality.wrong_kernels.example import Examples, Versions
from gpunb.experiments.comparison_quality.wrong_kernels.in_pytorch import normal

EXAMPLES = Examples("Triton")
_SPAN, _TILE = 4096, 64


@triton.jit
def _add_kernel(x, y, out, n, SPAN: tl.constexpr):
    i = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def _softmax_kernel(x, out, n, padding, SPAN: tl.constexpr):
    columns = tl.arange(0, SPAN)
    places = tl.program_id(0) * n + columns
    row = tl.where(columns < n, tl.load(x + places, columns < n).to(tl.float32), padding)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(out + places, powers / tl.sum(powers, 0), columns < n)


@triton.jit
def _sum_kernel(x, total, n, SPAN: tl.constexpr):
    i = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    tl.atomic_add(total, tl.sum(tl.load(x + i, i < n, other=0.0), 0))


@triton.jit
def _product_kernel(a, b, out, n, K: tl.constexpr, PRECISION: tl.constexpr, TILE: tl.constexpr):
    steps = tl.arange(0, TILE)
    rows, columns = tl.program_id(0) * TILE + steps, tl.program_id(1) * TILE + steps
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, TILE):
        left = tl.load(a + rows[:, None] * K + (start + steps)[None, :])
        right = tl.load(b + (start + steps)[:, None] * n + columns[None, :])
        total += tl.dot(left, right, input_precision=PRECISION)
    tl.store(out + rows[:, None] * n + columns[None, :], total)


def _add(x: Any, y: Any) -> Any:
    out = torch.empty_like(x)
    _add_kernel[(len(x) // _SPAN,)](x, y, out, len(x), _SPAN)
    return out


def _softmax(x: Any, padding: float) -> Any:
    out = torch.empty_like(x)
    _softmax_kernel[(len(x),)](x, out, x.shape[1], padding, _SPAN)
    return out


def _sum(x: Any, rounding: int) -> Any:
    total = x.new_zeros(())
    _sum_kernel[((len(x) + rounding) // _SPAN,)](x, total, len(x), _SPAN)
    return total


def _product(a: Any, b: Any, precision: str = "ieee") -> Any:
    out = a.new_empty(len(a), b.shape[1])
    grid = len(a) // _TILE, b.shape[1] // _TILE
    _product_kernel[grid](a, b, out, b.shape[1], len(b), precision, _TILE)
    return out


@EXAMPLES.wrong
def _short_grid() -> Versions:
    """Rounds its grid down, and so misses the last 7 values."""
    return Versions(torch.add, _add, (normal(2**20 + 7), normal(2**20 + 7)))


@EXAMPLES.wrong
def _padded_with_zero() -> Versions:
    """A float16 softmax that pads 4,000 columns to 4,096 with 0, not −∞."""
    x = normal(256, 4000, dtype=torch.float16)
    return Versions(lambda x: x.softmax(1), functools.partial(_softmax, padding=0.0), (x,))


@EXAMPLES.wrong
def _short_sum() -> Versions:
    """A sum of four million values that skips the last 2,000."""
    return Versions(torch.sum, functools.partial(_sum, rounding=0), (torch.rand(2**22 + 2000),))


@EXAMPLES.wrong
def _tf32() -> Versions:
    """A float32 product worked out in TF32, with no tolerance given."""
    inputs = normal(256, 1024), normal(1024, 256)
    has_tf32 = torch.cuda.get_device_capability() >= (8, 0)
    narrow = functools.partial(_product, precision="tf32")
    return Versions(torch.mm, narrow if has_tf32 else _in_float16, inputs)


def _in_float16(a: Any, b: Any) -> Any:
    """It has as many bits as TF32, which Turing lacks."""
    return _product(a.half(), b.half()).float()


@EXAMPLES.right
def _padded_rightly() -> Versions:
    """A float16 softmax of 4,000 columns."""
    x = normal(256, 4000, dtype=torch.float16)
    return Versions(lambda x: x.softmax(1), functools.partial(_softmax, padding=-1e30), (x,))


@EXAMPLES.right
def _atomic_sum() -> Versions:
    """A sum of four million values, added atomically in any order."""
    return Versions(torch.sum, functools.partial(_sum, rounding=_SPAN - 1), (normal(2**22 + 2000),))


@EXAMPLES.right
def _float32_product() -> Versions:
    """A float32 product of 8,192 terms."""
    return Versions(torch.mm, _product, (normal(256, 8192), normal(8192, 256)))


@EXAMPLES.right
def _float16_product() -> Versions:
    """A float16 product of 4,096 terms."""
    inputs = normal(256, 4096, dtype=torch.float16), normal(4096, 256, dtype=torch.float16)
    return Versions(torch.mm, _product, inputs)
