"""Keeps what one call leaves in memory from helping another through the check.

An allocator hands out old answers with its blocks, and a closure can change an array that the
other side reads.
"""

import contextlib
import functools
import itertools
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gpunb.cuda.differences import address_of, card_of, copy_of, is_array, is_tensor
from gpunb.device import Device
from gpunb.device.memory import free_bytes
from gpunb.timing.inputs import Copy

_MOST_HOST_BYTES = 2**28
_LARGE_BYTES = 2**26
_SHARE_FOR_COPIES = 0.25  # of the card's free memory
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages())
_MOST_OBJECTS, _MOST_ITEMS = 10_000, 1000


@contextlib.contextmanager
def poisoned(device: Device, outputs: Iterable[Any], byte: int) -> Iterator[None]:
    """Within this, memory that is allocated but not written holds `byte`. 255 makes NaNs.

    On the host that is only likely, and only for blocks of the sizes of `outputs`.
    """
    for output in outputs:
        if card_of(output) is None:
            _poison_host_blocks(output, byte)
    if not device.is_gpu:
        yield
        return
    cuda = device.xp.cuda
    device.synchronize()
    for address, size in _free_pytorch_blocks(device.ordinal):
        cuda.runtime.memset(address, byte, size)
    device.synchronize()

    class Poisoner(cuda.MemoryHook):  # type: ignore[name-defined]
        name = "gpunb poisoner"

        def malloc_postprocess(self, mem_ptr: int, mem_size: int, **_: int) -> None:
            stream = cuda.get_current_stream()
            if mem_ptr and not stream.is_capturing():
                cuda.runtime.memsetAsync(mem_ptr, byte, mem_size, stream.ptr)
                stream.synchronize()  # The block may be written from another stream.

    with Poisoner():
        yield


def _poison_host_blocks(like: Any, byte: int) -> None:
    """The blocks that were freed last are the first to be handed out again."""
    count = min(max(_MOST_HOST_BYTES // (like.nbytes or 1), 1), 8)
    full = functools.partial(np.full, dtype=np.uint8)
    if is_tensor(like):
        full = functools.partial(like.new_full, dtype=sys.modules["torch"].uint8)
    blocks = [full((like.nbytes,), byte) for _ in range(count)]
    blocks.clear()


def _free_pytorch_blocks(ordinal: int) -> Iterator[tuple[int, int]]:
    """Its allocator has no hook, but keeps the blocks of an earlier call for the next."""
    torch = sys.modules.get("torch")
    if not (
        torch and torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native"
    ):
        return
    for segment in torch.cuda.memory_snapshot():
        belongs_to_graph = any(segment.get("segment_pool_id", ()))
        address = segment["address"]
        for block in segment["blocks"] if segment["device"] == ordinal else ():
            if block["state"] == "inactive" and not belongs_to_graph:
                yield address, block["size"]
            address += block["size"]


def spare_copy(array: Any, device: Device) -> Any:
    """On the host if the card is nearly full, so that checking does not crowd out the work."""
    is_large = card_of(array) is not None and array.nbytes > _LARGE_BYTES
    if is_large and array.nbytes > _SHARE_FOR_COPIES * free_bytes(device):
        return array.detach().cpu() if is_tensor(array) else array.get()
    return copy_of(array)


def copies_of_shared_arrays(base: Any, new: Any, device: Device) -> list[Copy]:
    """Of the arrays that both functions reach without arguments, as many as memory allows."""
    theirs = {address_of(array) for _, array in _arrays_in_reach(base)}
    shared = [pair for pair in _arrays_in_reach(new) if address_of(pair[1]) in theirs]
    room = {False: _MOST_HOST_BYTES * 4.0, True: _SHARE_FOR_COPIES * free_bytes(device)}
    copies = []
    for name, array in sorted(shared, key=lambda pair: pair[1].nbytes):
        room[is_on_card := card_of(array) is not None] -= array.nbytes
        is_broadcast = 0 in (array.stride() if is_tensor(array) else array.strides)
        if room[is_on_card] >= 0 and address_of(array) and not is_broadcast:
            copies.append(Copy(name, array, array, copy_of(array)))
    return copies


def _arrays_in_reach(fn: Any) -> Iterator[tuple[str, Any]]:
    """The arrays that a function's code names, with those names.

    It follows variables, containers, named attributes and the user's other functions.
    """
    names, seen = set[str](), set[int]()
    pending = [("an array", fn)]
    for name, value in pending:
        if id(value) in seen or len(seen) > _MOST_OBJECTS:
            continue
        seen.add(id(value))
        if is_array(value):
            yield name, value
        else:
            pending += _held_by(name, value, names)


def _held_by(name: str, value: Any, names: set[str]) -> list[tuple[str, Any]]:
    """`names` gathers those that the functions met so far mention."""
    if isinstance(value, types.FunctionType):
        if value.__code__.co_filename.startswith(_LIBRARIES):
            return []
        names.update(own := _names_in(value.__code__))
        held = [(key, value.__globals__[key]) for key in own if key in value.__globals__]
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is not bound yet.
                held.append((key, cell.cell_contents))
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return held + [(name, each) for each in defaults]
    if isinstance(value, functools.partial):
        return [(name, each) for each in (value.func, *value.args, *value.keywords.values())]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [(name, getattr(value, "__func__", None)), (name, value.__self__)]
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{name}[{key!r}]", item) for key, item in itertools.islice(items, _MOST_ITEMS)]
    if isinstance(value, types.ModuleType | type):
        return []
    attributes = getattr(value, "__dict__", {})
    return [(f"{name}.{key}", attributes[key]) for key in names if key in attributes]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)
