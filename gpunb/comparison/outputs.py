"""Checks that two functions compute the same thing, before their speeds are compared."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpunb.errors import CheckFailed, InputError


class OutputsDiffer(CheckFailed, ValueError):
    """The two functions being compared disagree."""


def copy_to_host(output: Any, place: str = "output") -> dict[str, np.ndarray]:
    """Every array in `output`. They are copies, because both functions may write to one buffer."""
    if isinstance(output, Mapping | tuple) or (
        isinstance(output, list) and any(hasattr(item, "shape") and item.shape for item in output)
    ):
        items = output.items() if isinstance(output, Mapping) else enumerate(output)
        parts = [copy_to_host(item, f"{place}[{key!r}]") for key, item in items]
        return {name: array for part in parts for name, array in part.items()}
    if hasattr(output, "detach"):  # a PyTorch tensor
        output = output.detach().cpu()
        output = (
            output.float() if output.is_floating_point() and output.element_size() < 4 else output
        )
        output = output.numpy()
    array = np.array(output.get() if hasattr(output, "__cuda_array_interface__") else output)
    if array.dtype.kind not in "fiubc":
        raise InputError(
            f"The {place} is {type(output).__name__}, so there is nothing to check. Return arrays, "
            "or pass a function that gives them, as in check=lambda: y."
        )
    return {place: array}


def require_equal(
    base: Callable[[], Any], new: Callable[[], Any], rtol: float, atol: float
) -> None:
    expected, found = copy_to_host(base()), copy_to_host(new())
    shapes = [{name: array.shape for name, array in side.items()} for side in (expected, found)]
    if shapes[0] != shapes[1]:
        raise OutputsDiffer(f"The outputs have different shapes: {shapes[0]} and {shapes[1]}.")
    for name, wanted in expected.items():
        got = found[name]
        exact = wanted.dtype.kind in "iub" and got.dtype.kind in "iub"
        # Asking what is close, not what is far, makes NaN fail.
        close = np.asarray(got == wanted if exact else np.isclose(got, wanted, rtol, atol))
        if not close.all():
            first = tuple(map(int, np.unravel_index(close.argmin(), close.shape)))
            raise OutputsDiffer(
                f"{close.size - close.sum():,} of {close.size:,} values of the {name} differ; at "
                f"{first}, base gives {wanted[first]} and new {got[first]}. Mend the code, or "
                "raise rtol or atol."
            )
