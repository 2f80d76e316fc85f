"""Compares arrays of NumPy, CuPy or PyTorch where they lie: on the card, or on the host."""

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpunb.cuda.compiler import load_module
from gpunb.cuda.structs import struct_type
from gpunb.device import resolve_device
from gpunb.device.arrays import to_host

_SOURCE = Path(__file__).with_suffix(".cu")
_TYPES = (
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
_NOWHERE = 2**64 - 1
_THREADS = 256
_SAMPLE_SIZE = 2**15
_HOST_CHUNK = 2**18


class Bounds(NamedTuple):
    """An error over atol + rtol × the wanted size is wrong, and so is any between integers."""

    rtol: float = 0.0
    atol: float = 0.0
    slack: float = 0.0  # An error this small adds nothing to the mean.
    typical: float = 1.0  # In the mean, each error is divided by this plus the wanted size.


class Differences(NamedTuple):
    """Places count along the flattened array. NaN on either side is an infinite error."""

    wrong: int
    first: int | None  # the first wrong place
    largest: float
    worst: int | None  # the first place with that error, if it is not 0
    largest_relative: float
    mean: float  # of the finite errors


def is_tensor(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def is_array(value: Any) -> bool:
    """Whether it is a dense array of numbers."""
    if is_tensor(value):
        return str(value.layout) == "torch.strided" and not (
            value.is_quantized or value.is_nested or value.is_meta
        )
    is_cupy = (cupy := sys.modules.get("cupy")) is not None and isinstance(value, cupy.ndarray)
    return (is_cupy or isinstance(value, np.ndarray)) and not value.dtype.hasobject


def type_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.") if is_tensor(array) else array.dtype.name


def address_of(array: Any) -> int:
    if is_tensor(array):
        return int(array.data_ptr())
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def card_of(array: Any) -> int | None:
    """The ordinal of the card that holds it."""
    if is_tensor(array):
        return array.device.index if array.is_cuda else None
    return None if isinstance(array, np.ndarray) else array.device.id


def copy_of(array: Any) -> Any:
    """Beside the original, in row-major order."""
    if is_tensor(array):
        return array.detach().clone(memory_format=sys.modules["torch"].contiguous_format)
    return array.copy(order="C")


def host_values(array: Any) -> np.ndarray:
    """By way of a copy, since a tensor that NumPy has viewed can never be resized again."""
    return to_host(
        array.detach().clone().resolve_conj().resolve_neg() if is_tensor(array) else array
    )


def copy_into(target: Any, source: Any) -> None:
    if is_tensor(target):
        with sys.modules["torch"].inference_mode(target.is_inference()):
            target.detach().copy_(source)
    else:
        target[...] = source


def are_identical(a: Any, b: Any) -> bool:
    """Bit for bit, so a NaN equals itself."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if not _share_a_card(a, b):
        return all(x.tobytes() == y.tobytes() for _, x, y in _in_chunks(a, b))
    word = min(a.element_size() if is_tensor(a) else a.itemsize, 8)
    return not _on_card(_dense(a), _dense(b), Bounds(), as_words_of=word).wrong


def differences(got: Any, wanted: Any, bounds: Bounds) -> Differences:
    """The two must have one shape."""
    if _share_a_card(got, wanted):
        return _on_card(_readable(got), _readable(wanted), bounds)
    return on_host(got, wanted, bounds)


def sizes_sampled(array: Any) -> np.ndarray:
    """The absolute values at up to 32,768 evenly spaced places."""
    size = math.prod(array.shape)
    step = -(-size // _SAMPLE_SIZE) | 1  # An even step could keep to a few columns.
    if not _share_a_card(array, array) or not size:
        return np.abs(host_values(array.reshape(-1)[::step]).astype(complex))
    array, count = _readable(array), -(-size // step)
    with _card_at_rest(array) as cupy:
        sizes = cupy.empty(count, np.float64)
        arguments = (*_typed(array), np.int64(step), np.int32(count), sizes)
        load_module(_SOURCE).get_function("sample")(
            (-(-count // _THREADS),), (_THREADS,), arguments
        )
        return sizes.get()


def on_host(got: Any, wanted: Any, bounds: Bounds) -> Differences:
    wrong, largest, relative, total, first, worst = 0, 0.0, 0.0, 0.0, None, None
    for start, a, b in _in_chunks(got, wanted):
        if not len(places := np.flatnonzero(a != b)):
            continue
        is_exact = a.dtype.kind in "iub" and b.dtype.kind in "iub"
        a, b = (each[places].astype(np.result_type(each, np.float64)) for each in (a, b))
        with np.errstate(all="ignore"):
            sizes, errors = np.abs(b), np.abs(a - b)
            is_finite = np.isfinite(errors)
            errors[~is_finite] = np.inf
            is_wrong = is_exact | ~is_finite | (errors > bounds.atol + bounds.rtol * sizes)
            relative = max(relative, float(np.where(is_finite, errors / sizes, np.inf).max()))
            shares = (errors - bounds.slack) / (sizes + bounds.typical)
        total += float(shares[is_finite & (errors > bounds.slack)].sum())
        wrong += int(is_wrong.sum())
        if first is None and wrong:
            first = start + int(places[is_wrong.argmax()])
        if errors.max() > largest:
            largest, worst = float(errors.max()), start + int(places[errors.argmax()])
    return Differences(wrong, first, largest, worst, relative, total / (math.prod(got.shape) or 1))


def _in_chunks(a: Any, b: Any) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """So that the temporaries stay small."""
    a, b = a.reshape(-1), b.reshape(-1)
    for start in range(0, len(a), _HOST_CHUNK):
        yield (
            start,
            host_values(a[start : start + _HOST_CHUNK]),
            host_values(b[start : start + _HOST_CHUNK]),
        )


def _on_card(got: Any, wanted: Any, bounds: Bounds, as_words_of: int = 0) -> Differences:
    size = got.nbytes // as_words_of if as_words_of else math.prod(got.shape)
    sides = (*_typed(got, as_words_of), *_typed(wanted, as_words_of))
    with _card_at_rest(got) as cupy:
        blocks = min(
            -(-size // _THREADS) or 1, 8 * cupy.cuda.Device().attributes["MultiProcessorCount"]
        )

        def scan(sought: float) -> Any:
            totals = np.zeros(1, struct_type("Totals", _SOURCE))
            totals["first"] = totals["found"] = _NOWHERE
            on_card = cupy.empty(totals.nbytes, np.uint8)
            on_card.set(totals.view(np.uint8))
            arguments = (*sides, np.int64(size), *map(np.float64, (*bounds, sought)), on_card)
            load_module(_SOURCE).get_function("differ")((blocks,), (_THREADS,), arguments)
            return on_card.get().view(totals.dtype)[0].item()

        wrong, first, largest, relative, total, _ = scan(-1)
        worst = scan(largest)[-1] if largest and not as_words_of else None
    return Differences(
        wrong, first if wrong else None, largest, worst, relative, total / (size or 1)
    )


def _share_a_card(a: Any, b: Any) -> bool:
    """PyTorch may have a card that CuPy, which launches the kernel, cannot use."""
    return card_of(a) is not None and card_of(a) == card_of(b) and resolve_device().is_gpu


@contextlib.contextmanager
def _card_at_rest(array: Any) -> Iterator[Any]:
    """Makes its card current, and waits for whichever stream wrote the array. Gives CuPy."""
    import cupy

    with cupy.cuda.Device(card_of(array)) as card:
        card.synchronize()
        yield cupy


def _dense(array: Any) -> Any:
    if is_tensor(array):
        return array.detach().resolve_conj().resolve_neg().contiguous()
    return array if array.flags.c_contiguous else array.copy(order="C")


def _readable(array: Any) -> Any:
    """Dense, and of a type that the kernel knows, which the 8-bit floats are not."""
    if type_name(array) not in _TYPES:
        array = array.float() if is_tensor(array) else array.astype(np.float32)
    return _dense(array)


def _typed(array: Any, as_words_of: int = 0) -> tuple[np.uint64, np.int32]:
    name = f"uint{8 * as_words_of}" if as_words_of else type_name(array)
    return np.uint64(address_of(array)), np.int32(_TYPES.index(name))
