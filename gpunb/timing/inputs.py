"""`inputs=` and `backward=`: a function with its own copies of its arguments."""

import dataclasses
import functools
import inspect
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from copy import copy as shallow_copy
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpunb.cuda.differences import are_identical, copy_into, is_array, is_tensor
from gpunb.errors import InputError, require_finished, require_functions

Work = Callable[[], Any]
WEIGHTS = "gradient of the weights"


class NoGradient(InputError):
    """A function's output cannot be differentiated."""


@dataclasses.dataclass(frozen=True, eq=False)
class Copy:
    """One array among the inputs. `original` is the user's, and is never written to."""

    name: str
    argument: Any  # what the function is given
    memory: Any  # the same values, in a form that can be assigned to
    original: Any  # in the form of `memory`

    def has_changed(self) -> bool:
        """An array that was resized, as an `out=` may be, cannot be put back, and stays."""
        is_alike = self.memory.shape == self.original.shape
        return is_alike and not are_identical(self.memory, self.original)

    def restore(self) -> None:
        copy_into(self.memory, self.original)


class Call:
    """`fn(*inputs)` as a function of no arguments. With `backward`, it takes the gradients too."""

    def __init__(self, name: str, fn: Any, inputs: Sequence[Any] | None, backward: bool) -> None:
        _require_arguments(name, fn, inputs)
        self.name, self.fn, self._backward = name, fn, backward
        self._copies: dict[int, Copy] = {}
        self._arguments = [
            self._copied(f"inputs[{n}]", each) for n, each in enumerate(inputs or ())
        ]
        self.copies = list(self._copies.values())
        self.leaves: list[Any] = []  # every tensor that gets a gradient, such as a module's weights
        self._weights: list[Any] = []
        if backward:
            self._track_gradients()

    def with_function(self, name: str, fn: Any) -> "Call":
        """Another function on these very copies."""
        _require_arguments(name, fn, self._arguments)
        other = shallow_copy(self)
        other.name, other.fn, other.leaves = name, fn, []
        return other

    @property
    def work(self) -> Work:
        """What is timed. It adds as little as possible to a call of the function itself."""
        if self._backward:
            return self.with_gradients
        return functools.partial(self.fn, *self._arguments) if self._arguments else self.fn

    def with_gradients(self) -> tuple[Any, Sequence[Any]]:
        """The result, and a gradient or None for each of `leaves`."""
        torch = sys.modules["torch"]
        with torch.enable_grad():
            result = self.fn(*self._arguments)
        outputs = [part for _, part in parts_of(result) if is_tensor(part) and part.requires_grad]
        if not outputs:
            raise NoGradient(
                f"backward=True, but nothing that {self.name} returns has a gradient. Return "
                "PyTorch tensors, and wrap a kernel of your own in a torch.autograd.Function."
            )
        if not self.leaves:
            self.leaves, self._weights = _leaves_of(outputs), list(map(_weights_for, outputs))
        return result, torch.autograd.grad(outputs, self.leaves, self._weights, allow_unused=True)

    def named(self, gradients: Sequence[Any]) -> dict[str, Any]:
        """The gradients of all the inputs that track one, and of the other leaves, by name."""
        torch = sys.modules["torch"]
        found = dict(zip(map(id, self.leaves), gradients, strict=True))
        leaves = {
            f"{WEIGHTS} of shape {tuple(leaf.shape)} (id {id(leaf)})": leaf for leaf in self.leaves
        }
        inputs = {f"gradient of {copy.name}": copy.argument for copy in self.copies}
        given = set(map(id, inputs.values()))
        return {
            name: torch.zeros_like(leaf) if found.get(id(leaf)) is None else found[id(leaf)]
            for name, leaf in (inputs | leaves).items()
            if getattr(leaf, "requires_grad", False) and (name in inputs or id(leaf) not in given)
        }

    def _copied(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            items = [self._copied(f"{name}[{n}]", item) for n, item in enumerate(value)]
            return getattr(type(value), "_make", type(value))(items)
        if isinstance(value, MutableMapping | list):
            container = shallow_copy(value)
            for key, item in enumerate(value) if isinstance(value, list) else value.items():
                container[key] = self._copied(f"{name}[{key!r}]", item)
            return container
        if _is_record(value):
            record = shallow_copy(value)
            for key, item in _fields_of(value).items():
                object.__setattr__(record, key, self._copied(f"{name}.{key}", item))
            return record
        if not is_array(value):
            return value
        if id(value) not in self._copies:  # An array that is passed twice stays one array.
            self._copies[id(value)] = _copy_with_strides(name, value)
        return self._copies[id(value)].argument

    def _track_gradients(self) -> None:
        if "torch" not in sys.modules:
            raise InputError("backward=True takes gradients with PyTorch, which is not imported.")
        tensors = [copy.argument for copy in self.copies if is_tensor(copy.argument)]
        if not any(tensor.requires_grad for tensor in tensors):
            for tensor in tensors:
                tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())


def restoring(calls: Sequence[Call], setup: Work | None) -> Work | None:
    """A setup that also restores whichever inputs the calls change, found by calling each once."""
    changed: set[Copy] = set()
    for call in (call for call in calls if call.copies):
        for copy in changed:
            copy.restore()
        if setup:
            require_finished("setup", setup())
        require_finished(call.name, call.work())
        changed |= {copy for copy in call.copies if copy.has_changed()}
    if not changed:
        return setup

    def restore() -> Any:
        for copy in changed:
            copy.restore()
        return setup() if setup else None

    return restore


def parts_of(result: Any, place: str = "output") -> Iterator[tuple[str, Any]]:
    """What a result holds, through its tuples, lists and dicts, each with its place."""
    if _is_record(result) and not isinstance(result, Mapping):
        result = _fields_of(result)
    is_numbers = isinstance(result, list) and all(isinstance(x, numbers.Number) for x in result)
    if isinstance(result, Mapping | tuple | list) and not is_numbers:
        for key, item in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from parts_of(item, f"{place}[{key!r}]")
    elif isinstance(result, np.ma.MaskedArray):
        yield from [(place, result.filled(0)), (f"mask of the {place}", np.ma.getmaskarray(result))]
    else:
        yield place, result


def _is_record(value: Any) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_instance or isinstance(value, SimpleNamespace)


def _fields_of(record: Any) -> dict[str, Any]:
    if isinstance(record, SimpleNamespace):
        return vars(record)
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _require_arguments(name: str, fn: Any, inputs: Sequence[Any] | None) -> None:
    if inputs is not None and not isinstance(inputs, tuple | list):
        raise InputError(f"inputs must be a tuple, such as (x,), not {type(inputs).__name__}.")
    if not inputs or not callable(fn):
        return require_functions(**{name: fn})
    try:
        inspect.signature(fn, follow_wrapped=False).bind(*inputs)
    except ValueError:  # Some compiled functions have no signature.
        pass
    except TypeError as error:
        raise InputError(f"{name} cannot take these {len(inputs)} inputs: {error}.") from None


def _copy_with_strides(name: str, array: Any) -> Copy:
    """A transposed or sliced array stays so, since that can decide a kernel's speed and answer."""
    strides = array.stride() if is_tensor(array) else array.strides
    last = sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True))
    if is_tensor(array):
        array_span = array.detach().resolve_conj().resolve_neg()
        span = array_span.as_strided((last + 1 if array.numel() else 0,), (1,))
        memory = span.clone()
        argument = memory.as_strided(array.shape, strides).detach()
        if array.is_leaf and array.grad is not None:  # An optimiser's step reads it.
            argument.grad = array.grad.clone()
        return Copy(name, argument.requires_grad_(array.requires_grad), memory, span)
    is_plain = type(array).__name__ == "ndarray" and array.size
    if not is_plain or array.flags.c_contiguous or array.flags.f_contiguous or min(strides) < 0:
        argument = array.copy(order="K")
    else:
        xp = np if isinstance(array, np.ndarray) else sys.modules["cupy"]
        span = xp.empty(last // array.itemsize + 2, array.dtype)
        argument = xp.lib.stride_tricks.as_strided(span, array.shape, strides)
        argument[...] = array
    return Copy(name, argument, argument, array)


def _leaves_of(outputs: list[Any]) -> list[Any]:
    leaves = {id(output): output for output in outputs if output.is_leaf}
    pending = [output.grad_fn for output in outputs if output.grad_fn]
    seen = set(pending)
    for node in pending:
        if hasattr(node, "variable"):
            leaves[id(node.variable)] = node.variable
        fresh = {parent for parent, _ in node.next_functions if parent} - seen
        pending += fresh
        seen |= fresh
    return list(leaves.values())


def _weights_for(output: Any) -> Any:
    """The gradient that flows in. Ones would hide a backward pass that ignores it."""
    torch = sys.modules["torch"]
    if not output.ndim:
        return torch.full_like(output, 0.75)
    generator = torch.Generator(output.device).manual_seed(0)
    kind = torch.complex64 if output.is_complex() else torch.float32
    noise = torch.randn(output.shape, generator=generator, device=output.device, dtype=kind)
    return noise.to(output.dtype)
