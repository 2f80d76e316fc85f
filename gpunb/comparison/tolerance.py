"""How close an output must be to the reference's, and what to say when it is not."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpunb.cuda.differences import (
    Bounds,
    Differences,
    differences,
    host_values,
    sizes_sampled,
    type_name,
)
from gpunb.errors import real_number


class _Unset(float):
    """The value that applies if only the other tolerance is given."""


RTOL, ATOL = _Unset(1e-5), _Unset(1e-8)


class _Allowance(NamedTuple):
    relative: float  # of each value
    absolute: float  # of the array's scale, for values in which large terms cancel
    mean: float  # over the array, which catches a small error that every value shares


def _roundings(epsilon: float) -> _Allowance:
    """A narrow type is summed in float32, so its error comes from a few roundings."""
    return _Allowance(4 * epsilon, 4 * epsilon, 1.5 * epsilon)


# Enough for sums of tens of thousands of terms in any order, but not for TF32 or float16 inside.
_SINGLE = _Allowance(3e-5, 6e-5, 3e-5)
_DOUBLE = _Allowance(RTOL, 1e-10, RTOL)
_NARROW = {"float16": _roundings(2**-10), "bfloat16": _roundings(2**-7)}
_EIGHT_BITS = _Allowance(2**-2, 2**-4, 2**-5)
_FLOAT16_STEP = 2**-24  # between its smallest values
_RARE, _STRAY = 1000, 3  # One value in so many may have so many times the error.
_MOST_SPREAD = 32


@dataclass(frozen=True)
class Tolerance:
    """With neither given, it follows the reference's type and magnitude."""

    rtol: float | None = RTOL
    atol: float | None = ATOL

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                real_number(name, value, 0)

    @property
    def is_explicit(self) -> bool:
        return any(not isinstance(value, _Unset | None) for value in vars(self).values())

    def fault(self, name: str, got: Any, wanted: Any, kin: Callable[[], float] = float) -> str:
        """Nothing if `got` is close enough. Otherwise a few sentences on how it is not.

        `kin` gives the scale of the arrays that were worked out with it. Beside that, a gradient
        that ought to be zero is only rounding noise.
        """
        if self.is_explicit:
            rtol = RTOL if self.rtol is None else self.rtol
            bounds, most_mean = Bounds(rtol, ATOL if self.atol is None else self.atol), math.inf
        elif _bits(got) < min(32, _bits(wanted)) and _bits(wanted) < math.inf:
            return (
                f"The {name} is {type_name(got)}, where base gives {type_name(wanted)}. Return "
                "that type, or say how much precision may be lost, with rtol and atol."
            )
        else:
            allowed, (typical, scale) = _allowance(got, wanted), scales_of(wanted)
            least = _FLOAT16_STEP if type_name(wanted) == "float16" else ATOL
            atol = max(least, allowed.absolute * scale)
            bounds = Bounds(allowed.relative, atol, least, max(typical, least))
            most_mean = allowed.mean
        found = differences(got, wanted, bounds)
        if not found.wrong and found.mean <= most_mean:
            return ""
        if not self.is_explicit:
            # Among thousands of values, a few always stray further.
            is_rare = found.mean <= most_mean and found.wrong * _RARE <= math.prod(got.shape)
            wider = Bounds(_STRAY * bounds.rtol, _STRAY * bounds.atol)
            if is_rare and not differences(got, wanted, wider).wrong:
                return ""
            noise = allowed.absolute * kin()
            if 4 * scale < noise and found.largest <= noise:
                return ""
        return _described(name, got, wanted, found, bounds, most_mean)

    def admits_zeros(self, wanted: Any) -> bool:
        """Whether the reference is so small, or `atol` so large, that all zeros would pass."""
        atol = self.atol if self.is_explicit and self.atol is not None else ATOL
        if _bits(wanted) == math.inf or not 0 < _finite_sizes(wanted).max(initial=0) <= atol:
            return False
        return not differences(wanted * 0, wanted, Bounds(0, atol)).wrong


def scales_of(array: Any) -> tuple[float, float]:
    """The size of an ordinary value, and that of the terms from which the values were summed.

    Both lean on the lower quartile, so that a mask's -1e30 or one huge value loosens little.
    """
    if not len(sizes := _finite_sizes(array)):
        return 0.0, 0.0
    quartile, largest = float(np.quantile(sizes, 0.25, method="lower")), float(sizes.max())
    root_mean_square = largest * math.sqrt(np.mean((sizes / largest) ** 2))
    return 2 * quartile, min(max(root_mean_square, largest / 4), _MOST_SPREAD * quartile)


def _finite_sizes(array: Any) -> np.ndarray:
    sizes = sizes_sampled(array)
    return sizes[np.isfinite(sizes) & (sizes > 0)]


def _bits(array: Any) -> float:
    """Of a float. Integers lose nothing by being narrow."""
    name = type_name(array)
    return int(found[1]) if (found := re.search(r"(?:float|complex)(\d+)", name)) else math.inf


def _allowance(got: Any, wanted: Any) -> _Allowance:
    if type_name(wanted).startswith("float8"):
        return _EIGHT_BITS
    has_single = {type_name(got), type_name(wanted)} & {"float32", "complex64"}
    return _NARROW.get(type_name(wanted), _SINGLE if has_single else _DOUBLE)


def _described(
    name: str, got: Any, wanted: Any, found: Differences, bounds: Bounds, most_mean: float
) -> str:
    def at(place: int) -> str:
        index = tuple(map(int, np.unravel_index(place, tuple(got.shape))))
        base, new = (host_values(each.reshape(-1)[place : place + 1])[0] for each in (wanted, got))
        return f"at {index}, base gives {base!s} and new {new!s}"

    size = math.prod(got.shape)
    how = f"{found.wrong:,} of {size:,} values of the {name} differ; {at(found.first or 0)}."
    if not found.wrong:
        how = (
            f"The {size:,} values of the {name} differ by {found.mean:.3g} of their size on "
            f"average, and rounding explains only {most_mean:.3g}."
        )
    elsewhere = f" ({at(found.worst)})" if found.worst not in (None, found.first) else ""
    sizes = (
        f"The largest absolute error is {found.largest:.3g}{elsewhere}, and the largest relative "
        f"error {found.largest_relative:.3g}."
    )
    if _bits(got) == _bits(wanted) == math.inf:
        return f"{how} {sizes} Integers must be equal."
    if math.isinf(found.largest):
        return f"{how} {sizes} NaN never passes, and it may be memory that was never written."
    remedy = "Mend the code, or pass rtol and atol if it means to lose precision, as TF32 does."
    return (
        f"{how} {sizes} The check allowed rtol={bounds.rtol:.2g}, atol={bounds.atol:.2g}. {remedy}"
    )
