"""Removes the host name, the user name and the home path from text that will be shared."""

import contextlib
import functools
import getpass
import re
import socket
from pathlib import Path
from typing import Any

# These identify nobody, and as words they turn up in ordinary text.
_COMMON_NAMES = frozenset(
    {"admin", "auto", "cpu", "cuda", "data", "gpu", "jovyan", "localhost", "main", "nvidia"}
    | {"paperspace", "python", "root", "runner", "test", "ubuntu", "user"}
)
# Tracebacks are coloured, so a name can follow the "m" that ends an escape code.
_START = r"(?:(?<![\w.])|(?<=[\[;]\dm)|(?<=[\[;]\d\dm)|(?<=[\[;]\d\d\dm))"


def scrub(value: Any, *, words: bool = False) -> Any:
    """A copy of nested lists and dicts with paths and addresses cleaned in every string.

    `words` also cleans a name that stands alone. That suits messages, but not data or code,
    where a user called max must keep their "max".
    """
    if isinstance(value, str):
        if not value.isascii():  # A file's name can hold bytes that no writer of text accepts.
            value = value.encode(errors="backslashreplace").decode()
        for pattern, replacement in _rules(words):
            value = pattern.sub(replacement, value)
        return value
    if isinstance(value, dict):
        return {scrub(key): scrub(item, words=words) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrub(item, words=words) for item in value]
    return value


def restore(path: str) -> str:
    """A scrubbed path as it would be for this user on this machine, but for its `~`."""
    return path.replace("<user>", _user_name()).replace("<host>", socket.gethostname())


@functools.cache
def _rules(words: bool) -> list[tuple[re.Pattern[str], str]]:
    rules = []
    with contextlib.suppress(RuntimeError):
        for home in sorted({str(Path.home()), str(Path.home().resolve())}, key=len, reverse=True):
            if len(home) > 1:
                rules.append((rf"{_START}{re.escape(home)}(?![\w-])", "~"))
    host = socket.gethostname()
    for name in filter(_is_telling, (host, host.partition(".")[0])):
        before = _START if words or not name.isalpha() else "(?:(?<=@)|(?<=//))"
        rules.append((rf"{before}{re.escape(name)}(?!\w)", "<host>"))
    if _is_telling(user := _user_name()):
        after = r"(?!\w)" if words or not user.isalpha() else "(?=@)"
        rules.append((rf"{_START}{re.escape(user)}{after}", "<user>"))
        rules.append((rf"(?<=[/\\-]){re.escape(user)}(?=[/\\])", "<user>"))
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


def _is_telling(name: str) -> bool:
    return len(name) > 2 and name.casefold() not in _COMMON_NAMES


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return ""
