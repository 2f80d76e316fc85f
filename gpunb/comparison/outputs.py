"""Checks that two functions compute the same thing, before and after their speeds are compared."""

import contextlib
import functools
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpunb.comparison.leftovers import copies_of_shared_arrays, poisoned, spare_copy
from gpunb.comparison.tolerance import ATOL, RTOL, Tolerance, scales_of
from gpunb.cuda.differences import (
    address_of,
    copy_into,
    copy_of,
    host_values,
    is_array,
    is_tensor,
    sizes_sampled,
    type_name,
)
from gpunb.device import Device, resolve_device
from gpunb.device.arrays import to_host
from gpunb.display import counted
from gpunb.errors import CheckFailed, InputError, require_finished, require_functions
from gpunb.timing.inputs import WEIGHTS, Call, Copy, NoGradient, Work, parts_of

# Bytes for memory that is never written. Two are needed, since either could be the right answer.
_NANS, _ZEROS = 255, 0
_NOTHING_TO_CHECK = (
    "The {} is {}, so there is nothing to check. Return arrays, or pass a function that gives "
    "them, as in check=lambda: y."
)

Outputs = dict[str, Any]  # a call's arrays, by their places; None stays None


class OutputsDiffer(CheckFailed, ValueError):
    """The two functions being compared disagree."""


def difference(
    base: Callable[..., Any],
    new: Callable[..., Any],
    *,
    rtol: float = RTOL,
    atol: float = ATOL,
    inputs: Sequence[Any] | None = None,
    backward: bool = False,
) -> str:
    """Call two functions a few times each, and say how their outputs differ.

    This is the check that `compare(..., check=True)` makes before it times them.

    Args:
        base: The reference. It returns arrays or tensors, alone or in tuples, lists and dicts.
        new: The function that should return the same.
        rtol: The relative tolerance, as for `compare`.
        atol: The absolute tolerance. With neither, they follow the reference's type and magnitude.
        inputs: The arguments of both functions. Each gets its own copies of the arrays.
        backward: Whether to compare PyTorch's gradients too.

    Returns:
        An empty string if they agree. Otherwise a few sentences on how much they differ, and where.

    Raises:
        InputError: If a function returns something other than numbers.

    Example:
        >>> difference(np.square, lambda x: x * x, inputs=(np.arange(3.0),))
        ''
    """
    calls = Call("base", base, inputs, backward), Call("new", new, inputs, backward)
    uses_card = any(name in sys.modules for name in ("cupy", "torch"))
    device = resolve_device("auto" if uses_card else "cpu")
    try:
        Check(calls, None, device, True, Tolerance(rtol, atol)).before_timing()
    except OutputsDiffer as fault:
        return str(fault)
    return ""


class Check:
    """Its methods raise `OutputsDiffer`. Lesser doubts gather in `warnings`."""

    def __init__(
        self,
        calls: tuple[Call, Call],
        setup: Work | None,
        device: Device,
        fetch: bool | Work,
        tolerance: Tolerance,
    ) -> None:
        """`fetch` is True, or gives the outputs after each call."""
        if fetch is not True:
            require_functions(check=fetch)
        self._base, self._new = calls
        self._setup, self._device, self._fetch, self._tolerance = setup, device, fetch, tolerance
        self.warnings: list[str] = []
        self._shared = copies_of_shared_arrays(self._base.fn, self._new.fn, device)
        self._changed: dict[Call, set[str]] = {call: set() for call in calls}  # arrays' names
        self._returned: dict[Call, set[int]] = {}  # the addresses of each one's last outputs
        self._written: set[str] = set()  # the inputs that count as outputs
        self._varied: set[str] = set()  # those that get other values
        self._uses_result = True
        self._first: Outputs = {}  # the base's
        self._base_moves = False

    def before_timing(self) -> None:
        with self._restoring():
            if self._base.copies:
                self._find_written_inputs()
            # New goes first, so that it cannot pass on what base left in a buffer.
            got, alive = self._first_outputs(self._new, _NANS)
            self._first, _ = self._first_outputs(self._base, None)
            if all(part is None for part in self._first.values()):
                raise InputError(_NOTHING_TO_CHECK.format("output", "NoneType"))
            if fault := self._fault(got, self._first):
                raise OutputsDiffer(fault + self._about_changes())
            del got, alive
            self._require_the_same_writes()
            self._warn_of_weak_spots()
            self._check_again("On its second call", _NANS)
            self._check_on_other_values()

    def after_timing(self) -> None:
        with self._restoring():
            for byte in (_NANS, _ZEROS):
                self._check_again("It was right at first, but not after the timing", byte)

    def _find_written_inputs(self) -> None:
        """Those that base changes, unless it returns them: new may then return another array."""
        silent, in_place = [], []
        for call in (self._new, self._base):
            outputs, _ = self._first_outputs(call, None)
            written = [copy for copy in call.copies if copy.has_changed()]
            self._changed[call] |= {copy.name for copy in written}
            silent.append(outputs.get("output", ...) is None)
            in_place.append(self._returned[call] <= {address_of(c.argument) for c in written})
        # One may return nothing, where the other returns just the inputs that it wrote to.
        self._uses_result = not (any(silent) and all(in_place))
        returned = self._returned[self._base] if self._uses_result else ()
        self._written = {
            copy.name
            for copy in self._base.copies
            if copy.name in self._changed[self._base] and address_of(copy.argument) not in returned
        }

    def _require_the_same_writes(self) -> None:
        """An update can be so small beside its array that skipping it is within the tolerance."""
        for copy in self._new.copies:
            counts = (
                copy.name in self._written or address_of(copy.argument) in self._returned[self._new]
            )
            if counts and copy.name in self._changed[self._base] - self._changed[self._new]:
                raise OutputsDiffer(f"Base updates {copy.name}, and new leaves it as it was.")

    def _first_outputs(self, call: Call, byte: int | None) -> tuple[Outputs, Any]:
        """Also finds which of the arrays that both functions reach this one changes."""
        result = self._call(call, byte)
        outputs = self._kept(result)
        if changed := {copy: copy_of(copy.memory) for copy in self._shared if copy.has_changed()}:
            self._call(call)
            for copy, then in changed.items():
                if copy.has_changed():
                    self._changed[call].add(copy.name)
                else:  # It is filled once, as a cache is, and must stay filled.
                    copy_into(copy.original, then)
        return outputs, result

    def _check_again(self, when: str, byte: int) -> None:
        got, wanted = self._kept(self._call(self._new, byte)), self._call(self._base)
        self._base_moves = self._base_moves or bool(self._fault(wanted, self._first))
        self._judge(when, got, wanted)

    def _check_on_other_values(self) -> None:
        """They are written into the same arrays, so an answer cached by address fails too."""
        self._varied = {copy.name for copy in self._base.copies if _may_vary(copy)}
        if not self._varied:
            return
        why = "gives the same output for"
        for values in (_squeezed, _rotated):
            try:
                with warnings.catch_warnings(action="ignore"):
                    wanted = self._kept(self._call(self._base, values=values))
            except Exception as error:  # The user's reference may refuse them in any way.
                why = f"raises {type(error).__name__} on"
                continue
            if self._fault(wanted, wanted):
                why = "gives NaN for"
            elif self._fault(wanted, self._first):
                return self._judge_other_values(values, wanted)
        self._warn(f"Base {why} other values of the inputs, so only the given ones were checked.")

    def _judge_other_values(self, values: Any, wanted: Outputs) -> None:
        got, when = self._call(self._new, _NANS, values), "It is right on the inputs as given"
        if not (fault := self._fault(got, wanted)):
            return
        if not self._fault(got, self._first):
            return self._judge(f"{when}, but gives that same answer for other values", got, wanted)
        _restore(self._base.copies)
        varied = (copy.argument for copy in self._base.copies if copy.name in self._varied)
        has_ties = any(part is not None and "int" in type_name(part) for part in wanted.values())
        if values is _squeezed and not has_ties and not any(map(_looks_constrained, varied)):
            remedy = "If it rightly relies on an array's values, close over that array"
            return self._judge(f"{when}, but not on other values. {remedy}", got, wanted)
        self._warn(
            f"{when}, but not on other values, which may be ones that it need not handle. {fault}"
        )

    def _judge(self, when: str, got: Outputs, wanted: Outputs) -> None:
        if (fault := self._fault(got, wanted)) and not self._base_moves:
            raise OutputsDiffer(f"{when}. {fault}")
        if fault:
            self._warn(
                "The outputs agreed on the first call, but not later. Base's own output changes "
                "from call to call, so this may be no fault. To check it, reset the state in setup."
            )

    def _call(self, call: Call, byte: int | None = None, values: Any = None) -> Outputs:
        """From the original inputs, or from what `values` makes of each."""
        _restore(call.copies + self._shared)
        for copy in (copy for copy in call.copies if values and copy.name in self._varied):
            copy_into(copy.memory, values(copy.original))
        if self._setup:
            require_finished("setup", self._setup())
        self._device.synchronize()
        like = [part for part in self._first.values() if part is not None]
        try:
            with contextlib.nullcontext() if byte is None else poisoned(self._device, like, byte):
                result = call.work()
        except NoGradient as error:
            raise OutputsDiffer(str(error)) if call is self._new else error from None
        require_finished(call.name, result)
        self._device.synchronize()
        result, gradients = (result[0], call.named(result[1])) if call.leaves else (result, {})
        if callable(self._fetch) and isinstance(result := self._fetch(), bool | np.bool_):
            raise InputError("check must give the outputs, as in check=lambda: y, not a bool.")
        parts = dict(parts_of(result)) if self._uses_result else {}
        self._returned[call] = {address_of(part) for part in parts.values() if is_array(part)}
        parts |= {copy.name: copy.argument for copy in call.copies if copy.name in self._written}
        return {place: self._as_array(place, part) for place, part in (parts | gradients).items()}

    def _as_array(self, place: str, part: Any) -> Any:
        if is_tensor(part) and not type(part).__module__.startswith("torch"):
            self._warn(
                f"The {place} is a {type(part).__name__}, a subclass of Tensor. If it does its "
                "work only when it is read, that work is not timed."
            )
        if isinstance(part, str) and place != "output":
            return np.frombuffer(part.encode(), np.uint8)
        if part is None or (is_array(part) and not isinstance(part, np.ndarray)):
            return part
        array = to_host(part)
        if array.dtype.kind not in "fiubc" and array.dtype.name != "bfloat16":
            raise InputError(_NOTHING_TO_CHECK.format(place, type(part).__name__))
        with np.errstate(over="ignore"):  # `.item()` hides that a value was a float32.
            return array.astype(np.float32) if _was_single(part) else array

    def _kept(self, outputs: Outputs) -> Outputs:
        """Copies, because the next call may write to the same buffers."""
        return {
            place: None if part is None else spare_copy(part, self._device)
            for place, part in outputs.items()
        }

    def _fault(self, got: Outputs, wanted: Outputs) -> str:
        lone = [place for place in got.keys() ^ wanted.keys() if place.startswith(WEIGHTS)]
        if lone and all(place in wanted for place in lone):
            return f"Base works out the {min(lone)}, and new does not."
        if lone:
            self._warn(
                f"The gradients of {counted(len(lone), 'weight')} that only one function uses "
                "were not compared. To compare them, pass the weights in inputs."
            )
        shapes = [
            {k: v if v is None else tuple(v.shape) for k, v in side.items() if k not in lone}
            for side in (wanted, got)
        ]
        if shapes[0] != shapes[1]:
            return f"The outputs have different shapes: {shapes[0]} and {shapes[1]}."
        places = [place for place, shape in shapes[0].items() if shape is not None]
        gradients = [place for place in places if place.startswith("gradient")]
        kin = functools.cache(lambda: max(scales_of(wanted[place])[1] for place in gradients))
        for place in places:
            scale = kin if place in gradients else float
            if fault := self._tolerance.fault(place, got[place], wanted[place], scale):
                is_input = place in self._written
                return (
                    fault + " If base uses that input as scratch space, close over it." * is_input
                )
        return ""

    def _about_changes(self) -> str:
        names = sorted(self._changed[self._new] - self._changed[self._base])
        return f" New changes {', '.join(names)}, which base does not." if names else ""

    def _warn_of_weak_spots(self) -> None:
        changed = self._changed[self._new] | self._changed[self._base]
        self._shared = [copy for copy in self._shared if copy.name in changed]
        if not self._setup and any(self._returned[self._new] & self._returned[self._base]):
            self._warn(
                "Both write to one buffer, so values that one leaves unwritten may have passed the "
                "check. Clear the buffer in setup."
            )
        elif not self._setup and self._changed[self._new] != self._changed[self._base]:
            names = ", ".join(sorted(self._changed[self._new] ^ self._changed[self._base]))
            remedy = " Pass it in inputs, so that it is restored before each timed call."
            self._warn(f"Only one of the functions changes {names}.{remedy * bool(self._shared)}")
        for place, part in self._first.items():
            if part is not None and self._tolerance.admits_zeros(part):
                self._warn(f"The {place} is so small that zeros would pass. Give a lower atol.")

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        with self._device.use():
            try:
                yield
            finally:  # A function that is wrong, or raises, must not spoil the user's arrays.
                _restore(self._base.copies + self._new.copies + self._shared)

    def _warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)


def _restore(copies: list[Copy]) -> None:
    for copy in copies:
        if copy.has_changed():
            copy.restore()


def _was_single(value: Any) -> bool:
    return type(value) is float and float(np.float32(value)) == value


def _may_vary(copy: Copy) -> bool:
    """Floats may, unless they are a mask of zeros and ones."""
    if not re.fullmatch(r"b?float(16|32|64)|complex\d+", type_name(copy.original)):
        return False
    return set(np.unique(sizes_sampled(copy.original))) != {0, 1}


def _looks_constrained(x: Any) -> bool:
    """Whether it holds labels, probabilities or unit vectors, going by its first row and column."""
    rows = (
        [x[(0,) * (x.ndim - 1)], x[(slice(None), *[0] * (x.ndim - 1))]]
        if x.ndim and 0 not in x.shape
        else []
    )
    for row in (host_values(row).astype(complex) for row in rows):
        is_whole = (row == row.round()).all() and (row != row[0]).any()
        if is_whole or np.isclose([row.sum(), np.linalg.norm(row)], 1, atol=0.01).any():
            return True
    return False


def _squeezed(x: Any) -> Any:
    """Other values that keep signs, zeros, order and symmetry, on which a kernel may rely."""
    return x * (0.75 - 0.25 / (1 + abs(x)))


def _rotated(x: Any) -> Any:
    """For a function that sees only the order of the values."""
    if is_tensor(x):
        return x.roll(1)
    return (np if isinstance(x, np.ndarray) else sys.modules["cupy"]).roll(x, 1)
