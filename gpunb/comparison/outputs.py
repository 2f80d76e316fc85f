"""Checks that two functions compute the same thing, before their speeds are compared."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gpunb.device import Device
from gpunb.device.arrays import to_host
from gpunb.errors import CheckFailed, InputError, real_number, require_functions
from gpunb.timing.gpu import Work

RTOL, ATOL = 1e-5, 1e-8


class OutputsDiffer(CheckFailed, ValueError):
    """The two functions being compared disagree."""


class Outputs:
    """Copies of the arrays in a result, because the next call may write to the same buffer."""

    def __init__(self, result: Any) -> None:
        # Kept alive, or an allocator would hand their memory, answer and all, to the next call.
        self._originals = dict(_parts(result, "output"))
        self._copies = {name: _on_host(part, name) for name, part in self._originals.items()}

    def shares_memory(self, other: "Outputs") -> bool:
        mine, theirs = (set(map(_address, side._originals.values())) for side in (self, other))
        return any(mine & theirs)

    def difference_from(self, base: "Outputs", rtol: float, atol: float) -> str:
        rtol, atol = real_number("rtol", rtol, 0), real_number("atol", atol, 0)
        shapes = [{name: a.shape for name, a in side._copies.items()} for side in (base, self)]
        if shapes[0] != shapes[1]:
            return f"The outputs have different shapes: {shapes[0]} and {shapes[1]}."
        for name, wanted in base._copies.items():
            got = self._copies[name]
            exact = wanted.dtype.kind in "iub" and got.dtype.kind in "iub"
            # Asking what is close, not what is far, makes NaN fail.
            close = np.asarray(got == wanted if exact else np.isclose(got, wanted, rtol, atol))
            if not close.all():
                first = tuple(map(int, np.unravel_index(close.argmin(), close.shape)))
                return (
                    f"{close.size - close.sum():,} of {close.size:,} values of the {name} differ; "
                    f"at {first}, base gives {wanted[first]} and new {got[first]}. Mend the code, "
                    "or raise rtol or atol."
                )
        return ""


def difference(
    base: Callable[[], Any], new: Callable[[], Any], *, rtol: float = RTOL, atol: float = ATOL
) -> str:
    """Call two functions once each, and say how their outputs differ.

    This is the check that `compare(..., check=True)` makes, without the timing.

    Args:
        base: A function of no arguments. It returns arrays or tensors, alone or in tuples, lists
            and dicts.
        new: The function that should return the same.
        rtol: The relative tolerance. NaN never passes, and integers must be equal.
        atol: The absolute tolerance.

    Returns:
        An empty string if they agree. Otherwise a sentence that says where they first differ.

    Raises:
        InputError: If a function returns something other than numbers.

    Example:
        >>> difference(lambda: np.ones(3), lambda: np.ones(3) + 1e-9)
        ''
    """
    # New goes first, so that it cannot pass on what base left in a buffer.
    return Outputs(new()).difference_from(Outputs(base()), rtol, atol)


def check_outputs(
    functions: tuple[Work, Work],
    setup: Work | None,
    device: Device,
    check: bool | Callable[[], Any],
    tolerances: tuple[float, float],
) -> list[str]:
    """Raises `OutputsDiffer` if the base's and the new outputs do. Returns any warnings."""
    if check is False or check is None:
        return []
    if check is not True:
        require_functions(check=check)

    def outputs(fn: Work) -> Outputs:
        if setup:
            setup()
        result = fn()
        device.synchronize()
        if callable(check):
            result = check()
            if isinstance(result, bool | np.bool_):
                raise InputError("check must give the outputs, as in check=lambda: y, not a bool.")
        return Outputs(result)

    # New goes first, so that it cannot pass on what base left in a buffer.
    new, base = outputs(functions[1]), outputs(functions[0])
    if fault := new.difference_from(base, *tolerances):
        raise OutputsDiffer(fault)
    if setup or not new.shares_memory(base):
        return []
    return [
        "Both write to one buffer, so values that one leaves unwritten may have passed the check. "
        "Clear the buffer in setup."
    ]


def _parts(result: Any, place: str) -> Iterator[tuple[str, Any]]:
    holds_arrays = isinstance(result, list) and any(getattr(item, "shape", ()) for item in result)
    if holds_arrays or isinstance(result, Mapping | tuple):
        for key, item in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from _parts(item, f"{place}[{key!r}]")
    else:
        yield place, result


def _on_host(part: Any, place: str) -> np.ndarray:
    array = to_host(part).copy()
    if array.dtype.kind not in "fiubc":
        raise InputError(
            f"The {place} is {type(part).__name__}, so there is nothing to check. Return arrays, "
            "or pass a function that gives them, as in check=lambda: y."
        )
    return array


def _address(part: Any) -> int:
    """0 for what has none."""
    if hasattr(part, "data_ptr"):
        return int(part.data_ptr())
    if hasattr(part, "__cuda_array_interface__"):
        return int(part.data.ptr)
    return part.ctypes.data if isinstance(part, np.ndarray) else 0
