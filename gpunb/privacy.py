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
_START = r"(?:(?<![\w.-])|(?<=[\[;]\dm)|(?<=[\[;]\d\dm)|(?<=[\[;]\d\d\dm))"
_END = r"(?![\w-])"

Rules = list[tuple[re.Pattern[str], str]]


def scrub(value: Any) -> Any:
    """A copy of nested lists and dicts with every string cleaned. Keys stay as they are."""
    if isinstance(value, str):
        return _apply(_path_rules() + _name_rules(), value)
    if isinstance(value, dict):
        return {key: scrub(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrub(item) for item in value]
    return value


def scrub_paths(text: str) -> str:
    """Cleans paths alone. For code, where a word that equals a name may be a variable."""
    return _apply(_path_rules(), text)


def _apply(rules: Rules, text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


@functools.cache
def _path_rules() -> Rules:
    rules = []
    with contextlib.suppress(RuntimeError):
        for home in sorted({str(Path.home()), str(Path.home().resolve())}, key=len, reverse=True):
            if len(home) > 1:
                rules.append((re.compile(_START + re.escape(home) + _END), "~"))
    if _is_telling(user := _user_name()):
        rules.append((re.compile(rf"(?<=[/\\]){re.escape(user)}(?=[/\\])"), "<user>"))
    return rules


@functools.cache
def _name_rules() -> Rules:
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>", _user_name(): "<user>"}
    return [
        (re.compile(rf"(?:(?<=-)|{_START}){re.escape(name)}(?!\w)"), replacement)
        for name, replacement in names.items()
        if _is_telling(name)
    ]


def _is_telling(name: str) -> bool:
    return len(name) > 2 and name.casefold() not in _COMMON_NAMES


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return ""
