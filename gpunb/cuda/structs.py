"""A kernel's structs as NumPy types, read from its source so that the two cannot drift apart."""

import functools
import itertools
import re
import struct
from pathlib import Path

import numpy as np

from gpunb.cuda.compiler import source_text
from gpunb.errors import InputError

# Plain `char` is missing because its sign depends on the host.
_SCALARS = {"bool": "?", "float": "f4", "double": "f8", "size_t": "u8", "i64": "i8", "u64": "u8"}
_SCALARS |= {"char signed": "i1", "char unsigned": "u1"}
_SCALARS |= {
    " ".join(sorted(f"{sign} {length} {word}".split())): f"{kind}{size}"
    for sign, kind in (("", "i"), ("signed", "i"), ("unsigned", "u"))
    for length, size in (("short", 2), ("", 4), ("long", 8), ("long long", 8))
    for word in ("", "int")
    if sign or length or word
}
_TYPE_WORDS = {"char", "int", "long", "short", "signed", "unsigned"}
_STRUCT_CODES = {"b1": "?", "f4": "f", "f8": "d", "i1": "b", "i2": "h", "i4": "i", "i8": "q"}
_STRUCT_CODES |= {"u1": "B", "u2": "H", "u4": "I", "u8": "Q"}

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_QUALIFIER = re.compile(r"\b(?:const|volatile|__restrict__)\b")
_DECLARATOR = r"([* ]*)\b([A-Za-z_]\w*) ?((?:\[ ?[1-9]\d* ?\] ?)*)"
_DECLARATION = re.compile(rf"(?P<type>\w[\w ]*?)\b(?P<names>{_DECLARATOR}(?:,{_DECLARATOR})*);")


@functools.cache
def struct_type(name: str, source: Path) -> np.dtype:
    """The NumPy type that has the same fields, offsets and size as a CUDA struct.

    Fields may be numbers, pointers (which become uint64), other structs, and arrays of those with
    literal lengths. Typedefs and `__align__` on a struct are followed. Macros are not expanded.

    Args:
        name: The struct's name.
        source: The file that defines it, or includes in quotes the header that does.

    Raises:
        ValueError: The struct holds anything else, such as a bit field, a method or an `#if`.

    Example:
        >>> job = np.zeros(1, struct_type("Job", Path("kernels.cu")))
    """
    text = _COMMENT_OR_STRING.sub(" ", source_text(source).replace("\\\n", ""))
    try:
        return _read_struct(name, " ".join(_QUALIFIER.sub(" ", text).split()))[0]
    except (InputError, RecursionError) as error:  # A struct or a typedef may name itself.
        raise InputError(f"Cannot read struct {name} of {source.name}: {error}") from None


def struct_packer(name: str, source: Path) -> struct.Struct:
    """Packs the fields of a struct of numbers and pointers, in order. Far faster than NumPy."""
    layout, codes = struct_type(name, source), ""
    for field in layout.names or ():
        if layout[field].str[1:] not in _STRUCT_CODES:
            raise InputError(f"{name}.{field} is an array or a struct. Fill it with struct_type.")
        codes += _STRUCT_CODES[layout[field].str[1:]]
    codes += "x" * (layout.itemsize - struct.calcsize(codes))
    return struct.Struct("".join(f"{len([*run])}{code}" for code, run in itertools.groupby(codes)))


def _read_struct(name: str, text: str) -> tuple[np.dtype, int]:
    """Its type and its alignment, which `__align__` can make larger than NumPy's."""
    if re.search(r"# ?pragma pack\b|\b_Pragma\b", text):
        raise InputError("the source may change how structs are packed. Remove its pragma.")
    heads = list(re.finditer(rf"\bstruct\b[^;{{}}]*\b{re.escape(name)} ?[:{{]", text))
    plain = re.compile(r"struct (?:(?:__align__|alignas) ?\((\d+)\) ?)?\w+ ?\{([^}]*)\}( ?;)?")
    if len(heads) != 1 or not (found := plain.match(text, heads[0].start())):
        raise InputError(f"it needs exactly one definition of the form `struct {name} {{...}};`.")
    fields: dict[str, tuple[np.dtype, int]] = {}
    end, alignment = 0, int(found[1] or 1)
    for declaration in map(str.strip, re.findall(r"[^; ][^;]*;?", found[2])):
        for field, kind, boundary in _read_declaration(declaration, text):
            offset = end + -end % boundary
            fields[field] = kind, offset
            end, alignment = offset + kind.itemsize, max(alignment, boundary)
    if not fields or not found[3]:
        raise InputError(f"{name} must have a field, and end in `}};`.")
    kinds, offsets = zip(*fields.values(), strict=True)
    size = end + -end % alignment
    layout = {"names": [*fields], "formats": kinds, "offsets": offsets, "itemsize": size}
    return np.dtype(layout, align=True), alignment  # type: ignore[call-overload]


def _read_declaration(declaration: str, text: str) -> list[tuple[str, np.dtype, int]]:
    """The name, type and alignment of each field that it declares."""
    match = _DECLARATION.fullmatch(declaration)
    # A pointer's type is not looked up, so words such as `static` are caught here.
    if not match or {*match["type"].split()[:-1]} - _TYPE_WORDS:
        raise InputError(f"`{declaration}` is not a plain field, such as `int a, b[4];`.")
    fields = []
    for stars, field, lengths in re.findall(_DECLARATOR, match["names"]):
        if field in _TYPE_WORDS:
            raise InputError(f"`{declaration}` names no field.")
        kind, alignment = _read_type("size_t" if "*" in stars else match["type"], text)
        shape = tuple(map(int, re.findall(r"\d+", lengths)))
        fields.append((field, np.dtype((kind, shape)), alignment))
    return fields


def _read_type(name: str, text: str) -> tuple[np.dtype, int]:
    """The type and alignment of a number, a typedef or a struct."""
    aliases = re.findall(rf"\btypedef ([^;]*?) ?\b{name} ?;|\busing {name} ?= ?([^;]*?) ?;", text)
    meanings = {"".join(alias) for alias in aliases}
    if len(meanings) == 1 and re.fullmatch(r"[\w ]+", meaning := min(meanings)):
        return _read_type(meaning, text)
    if not meanings and (code := _SCALARS.get(" ".join(sorted(name.split())))):
        return np.dtype(code), np.dtype(code).itemsize
    if not meanings and re.search(rf"\bstruct\b[^;{{}}]*\b{name} ?[:{{]", text):
        return _read_struct(name, text)
    raise InputError(
        f"the type `{name}` is unknown or ambiguous. Use a number such as `int` or `signed char`, "
        "a pointer, or a struct of those."
    )
