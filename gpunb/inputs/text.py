"""Finding a user's file, and reading it as text or JSON however it was saved."""

import gzip
import io
import json
import os
import warnings
import zlib
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np

from gpunb.display import byte_size
from gpunb.errors import InputError, suggest

PathLike = str | os.PathLike[str]

MOST_DEPTH = 100

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_NARROW = ["utf_8", "cp1252"]
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]  # Only their text has zero bytes.


def as_path(path: PathLike) -> Path:
    try:
        return Path(path).expanduser()
    except TypeError:
        raise InputError(f"A path must be text or a Path, not {type(path).__name__}.") from None
    except RuntimeError:
        raise InputError(f"{path} starts with ~ but names no home folder.") from None


def existing_file(path: PathLike) -> Path:
    file = as_path(path)
    if file.is_dir():
        raise InputError(f"{file} is a folder. Name a file in it.")
    if not file.is_file():
        hint = suggest(file.name, (other.name for other in file.parent.glob("*")), list_all=False)
        if not file.is_absolute():
            hint = f"{hint} The path is taken from the current folder, {Path.cwd()}.".lstrip()
        raise InputError(f"There is no file {file}. {hint or 'Check the path.'}")
    return file


def read_text(path: PathLike, limit: int, encoding: str | None = None) -> str:
    """The text of a plain or gzipped file of at most `limit` bytes, with Unix line ends."""
    file = existing_file(path)
    too_large = InputError(f"{file} is over the limit of {byte_size(limit)} for its kind.")
    if file.stat().st_size > limit:
        raise too_large
    try:
        if file.suffix.lower() == ".gz":
            with gzip.open(file) as unpacked:
                content = unpacked.read(limit + 1)
        else:
            content = file.read_bytes()
        if len(content) > limit:
            raise too_large
        text = content.decode(encoding) if encoding else _decode(content, file.name)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{file} cannot be read: {error}. Save or copy it again.") from None
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{file} cannot be read with encoding={encoding!r}: {error}.") from None
    if text is None or "\0" in text:
        raise InputError(f"{file} is not a text file in a known encoding. Save it as UTF-8 text.")
    return io.IncrementalNewlineDecoder(None, True).decode(text, True).strip("\ufeff\x1a")


def read_json(path: PathLike, limit: int) -> Any:
    return parse_json(read_text(path, limit), str(path))


def parse_json(text: str, origin: str) -> Any:
    if _is_too_deep(text):
        raise InputError(f"{origin} is nested too deeply: the limit is {MOST_DEPTH} levels.")
    try:
        return json.loads(text)
    except ValueError as error:
        if text[:200].lstrip().startswith("<"):
            raise InputError(f"{origin} is a web page. Download the raw file instead.") from None
        raise InputError(f"{origin} is cut short or damaged ({error}). Copy it again.") from None


def _is_too_deep(text: str) -> bool:
    """Found without parsing, since how deep the parser gets depends on the Python version."""
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    brackets = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    depth = 0
    for start in range(0, len(brackets), 2**20):
        part = brackets[start : start + 2**20]
        steps = np.isin(part, list(b"[{")).astype(int) - np.isin(part, list(b"]}"))
        if depth + steps.cumsum().max() > MOST_DEPTH:
            return True
        depth += steps.sum()
    return False


def _decode(content: bytes, name: str) -> str | None:
    # Tables and JSON look like noise to the library, so no threshold may rule their text out.
    matches = charset_normalizer.from_bytes(
        content,
        cp_isolation=_WIDE if b"\0" in content else _NARROW,
        threshold=np.inf,
        preemptive_behaviour=False,
    )
    # Valid UTF-8 is no accident, and the wrong byte order leaves no digits or line ends.
    match = max(
        matches,
        key=lambda each: (each.encoding != "cp1252", sum(map(str.isascii, str(each)[:400]))),
        default=None,
    )
    if match and match.encoding == "cp1252":  # Nothing in a file names its code page.
        start = int(np.argmax(np.frombuffer(content, np.uint8) > 127))
        warnings.warn(
            f"{name} is not UTF-8, and was read as Windows-1252. If "
            f"{str(match)[max(0, start - 8) : start + 12]!r} looks wrong, save it as UTF-8.",
            stacklevel=2,
        )
    return str(match) if match else None
