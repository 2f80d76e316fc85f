"""Right and wrong versions of PyTorch operations. They use PyTorch's default device."""

import itertools
from typing import Any

import torch
from torch.nn import functional

from gpunb.experiments.comparison_quality.wrong_kernels.example import Examples, Versions

EXAMPLES = Examples("PyTorch")


def normal(*shape: int, dtype: Any = torch.float32) -> Any:
    return torch.randn(shape).to(dtype)


def _half_of_relu(x: Any) -> Any:
    out = torch.empty_like(x)
    torch.clamp(x[: len(x) // 2], min=0, out=out[: len(x) // 2])
    return out


def _gelu(slope: float) -> Any:
    class Gelu(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Any) -> Any:
            ctx.save_for_backward(x)
            return functional.gelu(x)

        @staticmethod
        def backward(ctx: Any, incoming: Any) -> Any:
            (x,) = ctx.saved_tensors
            density = torch.exp(-x * x / 2) / (2 * torch.pi) ** 0.5
            return incoming * (torch.special.ndtr(x) + slope * x * density)

    return Gelu.apply


@EXAMPLES.wrong
def _partial_output() -> Versions:
    """Writes half of its empty_like output."""
    return Versions(torch.relu, _half_of_relu, (normal(2**20),))


@EXAMPLES.wrong
def _partial_output_after_the_reference() -> Versions:
    """The same in a closure, after a call of the reference."""
    x = normal(2**20)
    torch.relu(x)
    return Versions(lambda: torch.relu(x), lambda: _half_of_relu(x))


@EXAMPLES.wrong
def _destroys_its_input() -> Versions:
    """Zeroes the input that both share."""
    x = normal(2**20)
    return Versions(lambda: torch.relu(x), lambda: x.zero_())


@EXAMPLES.wrong
def _tires() -> Versions:
    """Right only on its first ten calls."""
    x, calls = normal(2**20), itertools.count()
    return Versions(lambda: x.exp(), lambda: x.exp() if next(calls) < 10 else x.clone())


@EXAMPLES.wrong
def _narrow_output() -> Versions:
    """Returns float16 for float32."""
    return Versions(torch.sign, lambda x: x.sign().half(), (normal(2**20),))


@EXAMPLES.wrong
def _narrow_inside() -> Versions:
    """A float32 product worked out in float16."""
    inputs = normal(256, 1024), normal(1024, 256)
    return Versions(torch.mm, lambda a, b: (a.half() @ b.half()).float(), inputs)


@EXAMPLES.wrong
def _cached() -> Versions:
    """Caches its answer by the input's address."""
    answers: dict[int, Any] = {}

    def new(x: Any) -> Any:
        if x.data_ptr() not in answers:
            answers[x.data_ptr()] = functional.layer_norm(x, x.shape[1:])
        return answers[x.data_ptr()].clone()

    return Versions(lambda x: functional.layer_norm(x, x.shape[1:]), new, (normal(1024, 1024),))


@EXAMPLES.wrong
def _zeros_for_tiny_values() -> Versions:
    """All zeros for a softmax of four million values."""
    return Versions(lambda x: x.softmax(0), torch.zeros_like, (torch.rand(2**22),))


@EXAMPLES.wrong
def _short_product() -> Versions:
    """A bfloat16 product that skips the last 32 of 4,096 terms."""
    inputs = normal(128, 4096, dtype=torch.bfloat16), normal(4096, 128, dtype=torch.bfloat16)
    return Versions(torch.mm, lambda a, b: a[:, :-32] @ b[:-32], inputs)


@EXAMPLES.wrong
def _wrong_gradient() -> Versions:
    """A right GELU with a wrong gradient."""
    return Versions(functional.gelu, _gelu(slope=0), (normal(2**20),), backward=True)


@EXAMPLES.right
def _right_gradient() -> Versions:
    """GELU with a gradient of its own."""
    return Versions(functional.gelu, _gelu(slope=1), (normal(2**20),), backward=True)


@EXAMPLES.right
def _fused_bfloat16() -> Versions:
    """A bfloat16 RMS norm, rounded once where the reference rounds at each step."""

    def norm(x: Any, weight: Any) -> Any:
        return x * torch.rsqrt((x * x).mean(1, keepdim=True) + 1e-6) * weight

    inputs = normal(256, 4096, dtype=torch.bfloat16), normal(4096, dtype=torch.bfloat16)
    return Versions(norm, lambda x, weight: norm(x.float(), weight.float()).to(x.dtype), inputs)


@EXAMPLES.right
def _attention() -> Versions:
    """Fused causal attention in bfloat16, returned as (tensor, None)."""

    def plain(q: Any, k: Any, v: Any) -> Any:
        later = torch.ones(512, 512, dtype=torch.bool).triu(1)
        return (q @ k.mT / 8).masked_fill(later, -torch.inf).softmax(-1) @ v, None

    def fused(q: Any, k: Any, v: Any) -> Any:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True), None

    inputs = tuple(normal(1, 4, 512, 64, dtype=torch.bfloat16) for _ in "qkv")
    return Versions(plain, fused, inputs)


@EXAMPLES.right
def _split_k() -> Versions:
    """A float32 product of 16,384 terms, summed in 16 parts."""

    def split(a: Any, b: Any) -> Any:
        return (a.view(128, 16, -1).transpose(0, 1) @ b.view(16, -1, 128)).sum(0)

    return Versions(torch.mm, split, (normal(128, 16384), normal(16384, 128)))


@EXAMPLES.right
def _tiny_values() -> Versions:
    """A softmax of four million values, by way of logsumexp."""
    return Versions(lambda x: x.softmax(0), lambda x: (x - x.logsumexp(0)).exp(), (normal(2**22),))


@EXAMPLES.right
def _in_place() -> Versions:
    """Scales its input in place."""
    return Versions(lambda x: 2 * x, lambda x: x.mul_(2), (normal(2**20),))


@EXAMPLES.right
def _accumulator() -> Versions:
    """Adds to a running total of its own."""
    x, first, second = normal(2**20), torch.zeros(2**20), torch.zeros(2**20)
    return Versions(lambda: first.add_(2 * x), lambda: second.add_(x, alpha=2))
