"""A kernel's structs as NumPy types, read from its source so that the two cannot drift apart."""

import functools
import re
import struct
from pathlib import Path

import numpy as np

from gpunb.cuda.compiler import source_text
from gpunb.errors import InputError

# These letters mean the same to NumPy and to the struct module.
_SCALARS = {"short": "h", "int": "i", "unsigned": "I", "i64": "q", "u64": "Q"}
_SCALARS |= {"float": "f", "double": "d"}
_FIELD = re.compile(
    r"(?:const |volatile )*(\w+|unsigned \w+(?=\*))(\*?) (?!int;)(\w+)(?:\[([1-9]\d*)\])?;"
)


@functools.cache
def struct_type(name: str, source: Path) -> np.dtype:
    """The NumPy type with the fields, offsets and size of a struct in `source` or its headers.

    Each line must declare one number, pointer (which becomes a uint64), other struct, or array
    of those. Anything else raises, since a skipped field would shift all that follow it.
    """
    definition = rf"^struct (?:__align__\((\d+)\) )?{name} \{{\n(.*?)^\}};"
    text = re.sub(r" *//.*", "", source_text(source))
    if len(found := re.findall(definition, text, re.M | re.S)) != 1:
        raise InputError(f"{source.name} needs exactly one definition `struct {name} {{...}};`.")
    ((alignment, body),), fields = found, []
    for line in filter(None, map(str.strip, body.splitlines())):
        kind, pointer, field, count = m.groups() if (m := _FIELD.fullmatch(line)) else [""] * 4
        if not (pointer or kind in _SCALARS or (kind and f"\nstruct {kind} {{" in text)):
            raise InputError(
                f"Cannot read `{line}` in struct {name} of {source.name}. Give each field a line, "
                f"and as its type a pointer, a plain struct or one of {', '.join(_SCALARS)}."
            )
        item = "Q" if pointer else _SCALARS.get(kind) or struct_type(kind, source)
        fields.append((field, item, (int(count),) if count else ()))
    layout = np.dtype(fields, align=True)
    if layout.itemsize % int(alignment or 1):
        raise InputError(
            f"Struct {name} must fill its alignment of {alignment}. Add a spare field."
        )
    return layout


def struct_packer(name: str, source: Path) -> struct.Struct:
    """Packs the fields of a struct of numbers and pointers, in order. Far faster than NumPy."""
    layout = struct_type(name, source)
    codes = "".join(layout[field].char for field in layout.names or ())
    if "V" in codes:
        raise InputError(f"Struct {name} holds an array or a struct. Fill it with struct_type.")
    return struct.Struct(codes + "x" * (layout.itemsize - struct.calcsize(codes)))
