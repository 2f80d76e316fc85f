"""Hashes of source code that change only if what the code measures could change.

Comments, docstrings and layout do not count, and nor do the modules that only display results.
The hashes are the same under every version of Python, so a batch can resume on another machine.
"""

import ast
import functools
import hashlib
import re
import warnings
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

PRESENTATIONS = "gpunb.experiments"  # the group of entry points that declare them
C_SUFFIXES = {".cu", ".cuh", ".c", ".cpp", ".h", ".hpp"}
SOURCE_SUFFIXES = C_SUFFIXES | {".py", ".pyx"}
_OUR_DISPLAY = "app.report app.summary charts comparison.present display drawing"
_INCLUDE = re.compile(rb'(?m)^[ \t]*#[ \t]*include[ \t]*"([^"\n\0]+)"')
# Strings come first, since they may hold what looks like a comment.
_C_PARTS = re.compile(
    rb"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|//(?:\\\n|[^\n])*|/\*.*?\*/""", re.S
)
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def file_hash(file: Path, as_code: bool = True) -> str:
    """Without `as_code`, every byte counts. A file is read once, unless it changes."""
    status = file.stat()
    return _file_hash(file, as_code, status.st_ino, status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=2**16)
def _file_hash(file: Path, as_code: bool, *state: int) -> str:
    if as_code and file.suffix in C_SUFFIXES | {".py"}:
        return (python_hash if file.suffix == ".py" else c_hash)(file.read_bytes())
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


@functools.lru_cache(maxsize=1024)
def python_hash(source: bytes) -> str:
    """Text that is not plain Python, or that uses its own docstrings, counts in full."""
    try:
        with warnings.catch_warnings(action="ignore"):
            outline = source if b"__doc__" in source else repr(_outline(ast.parse(source))).encode()
    except (SyntaxError, ValueError, RecursionError):
        outline = source
    return hashlib.sha256(outline).hexdigest()


def c_hash(source: bytes) -> str:
    if b'R"' not in source:  # A raw string may hold anything.
        source = _C_PARTS.sub(lambda part: part[1] or b" ", source.replace(b"\r\n", b"\n"))
        source = b"\n".join(filter(None, map(bytes.rstrip, source.split(b"\n"))))
    return hashlib.sha256(source).hexdigest()


def measuring_files(files: Iterable[Path]) -> list[Path]:
    """Those that are not part of a module that only displays results."""
    return [file for file in files if not f"{_module_name(file)}.".startswith(_display_modules())]


def included_headers(files: Iterable[Path]) -> list[Path]:
    """The other files that these include in quotes, directly or not."""
    known = dict.fromkeys(file.resolve() for file in files)
    given, pending = len(known), [file for file in known if file.suffix in C_SUFFIXES]
    for file in pending:
        for name in _INCLUDE.findall(file.read_bytes()):
            header = (file.parent / name.decode(errors="replace")).resolve()
            if header not in known and header.is_file():
                known[header] = None
                pending.append(header)
    return list(known)[given:]


def _outline(node: Any) -> Any:
    """A syntax tree as nested lists, without the empty parts in which Python's versions differ."""
    if isinstance(node, list):
        return [_outline(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, _DOCUMENTED) and ast.get_docstring(node, clean=False) is not None:
        del node.body[0]
    elif isinstance(node, ast.JoinedStr):
        node.values = [part for part in node.values if getattr(part, "value", None) != ""]
    fields = ((name, value) for name, value in ast.iter_fields(node) if value not in (None, []))
    return [type(node).__name__, *((name, _outline(value)) for name, value in fields)]


def _module_name(file: Path) -> str:
    parts = [file.stem]
    for folder in file.parents:
        if not (folder / "__init__.py").is_file():
            break
        parts.insert(0, folder.name)
    return ".".join(parts)


@functools.cache
def _display_modules() -> tuple[str, ...]:
    """A presentation that is declared in any other module than `present` may measure too."""
    declared = [entry.module for entry in entry_points(group=PRESENTATIONS)]
    theirs = [f"{module}." for module in declared if module.rpartition(".")[2] == "present"]
    return (*theirs, *(f"gpunb.{name}." for name in _OUR_DISPLAY.split()))
