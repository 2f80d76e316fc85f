"""Text for values that Python prints with an address, which no other process would share.

A label has a tag in place of its addresses, as in `<function <lambda>> (id 3fa2c1)`. The tag is a
hash of what the value holds. Values that look alike even so are numbered: `(id 3fa2c1-2)`.
"""

import functools
import hashlib
import re
import types
from collections import defaultdict
from typing import Any

# As CPython and NumPy print one, as PyTorch prints a stream's, and as CuPy does.
_ADDRESS = re.compile(
    r" at 0x[0-9a-fA-F]{6,16}\b|\b0x[57f][0-9a-f]{11}\b|(?<=<Stream) \d{6,}(?= \(device)"
)
_TAG = re.compile(r" \(id ([0-9a-f]{6})(-\d+)?\)")
_DEPTH = 4
_MOST_ITEMS = 32

# For each label, the number of each text with addresses that has been given it.
_lookalikes: dict[str, dict[str, int]] = defaultdict(dict)


def label(value: Any) -> str:
    """`str(value)`, but the same in every process, and different for different values."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, set | frozenset) and not all(isinstance(v, int | float) for v in value):
        # A set's order follows addresses and salted hashes.
        items = (repr(item) if isinstance(item, str) else label(item) for item in value)
        text = f"{{{', '.join(sorted(items))}}}"
        return text if type(value) is set else f"{type(value).__name__}({text})"
    text = str(value)
    if isinstance(value, type) and "<locals>" in text:  # Each call of its maker gives another.
        text += f" at {id(value):#08x}"
    stem = _ADDRESS.sub("", text).replace(f"{id(value):#x}", "").replace(str(id(value)), "")
    if stem == text:
        return text
    tag = hashlib.sha256(repr(_contents(value, _DEPTH)).encode()).hexdigest()[:6]
    seen = _lookalikes[stem + tag]
    number = seen.setdefault(text, len(seen) + 1)
    return f"{stem} (id {tag}{f'-{number}' if number > 1 else ''})"


def stem_of(text: str) -> str:
    """Without its tags, and without the addresses that gpunb 0.1.0 stored."""
    return _TAG.sub("", _ADDRESS.sub("", text))


def contents_of(text: str) -> str:
    """Without what depends on the process: its addresses, and the numbers of lookalikes."""
    return _TAG.sub(r" (id \1)", _ADDRESS.sub("", text))


def _contents(value: Any, depth: int) -> Any:
    """What tells the value from others of its name. Nothing is read from a GPU."""
    if value is None or isinstance(value, bool | int | float | complex):
        return value
    if isinstance(value, str | bytes):
        return value[:1000]
    if isinstance(value, types.ModuleType):
        return value.__name__
    if not depth:
        return None
    if isinstance(value, set | frozenset):
        return sorted(repr(_contents(item, depth - 1)) for item in value)
    return [_contents(part, depth - 1) for part in _parts(value)[:_MOST_ITEMS]]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value[:_MOST_ITEMS])
    if isinstance(value, dict):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *_parts(value.keywords)]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, types.CellType):
        try:
            return [value.cell_contents]
        except ValueError:  # Its variable has no value yet.
            return []
    if isinstance(value, types.FunctionType):
        # A named function keeps its label when it is edited. A lambda has only its code.
        code = value.__code__ if value.__name__ == "<lambda>" else value.__qualname__
        defaults = value.__defaults__, value.__kwdefaults__
        return [value.__module__, code, *defaults, *(value.__closure__ or ())]
    slots = [
        slot for slot in vars(type(value)).values() if type(slot) is types.MemberDescriptorType
    ]
    fields = {slot.__name__: getattr(value, slot.__name__, None) for slot in slots}
    return [type(value).__qualname__, *_parts(fields | dict(getattr(value, "__dict__", {})))]
