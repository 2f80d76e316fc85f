"""Removes the host name, the user name and the home path from text that will be shared."""

import ast
import contextlib
import functools
import getpass
import re
import socket
from pathlib import Path
from typing import Any, NamedTuple

from gpunb.inputs.notebooks import parse_cell

# These identify nobody, and as words they turn up in ordinary text.
_COMMON_NAMES = frozenset(
    {"admin", "auto", "cpu", "cuda", "data", "gpu", "jovyan", "localhost", "main", "nvidia"}
    | {"paperspace", "python", "root", "runner", "test", "ubuntu", "user"}
)
# Tracebacks are coloured, so a name can follow the "m" that ends an escape code.
_START = r"(?:(?<![\w.])|(?<=[\[;]\dm)|(?<=[\[;]\d\dm)|(?<=[\[;]\d\d\dm))"
_ABSOLUTE_PATH = re.compile(r"""(?:(?<![\w/)\]}])/|\b[A-Z]:\\)[^"'\n]*""")


class _Rule(NamedTuple):
    name: str
    pattern: re.Pattern[str]
    replacement: str
    stands_alone: bool = False  # Otherwise it is part of a path or an address.
    needs_path: bool = False  # It holds only within an absolute path.

    def spans(self, text: str) -> list[tuple[int, int]]:
        if self.name not in text:
            return []
        if not self.needs_path:
            return [match.span() for match in self.pattern.finditer(text)]
        paths = (path.span() for path in _ABSOLUTE_PATH.finditer(text))
        return [match.span() for path in paths for match in self.pattern.finditer(text, *path)]

    def apply(self, text: str, spans: list[tuple[int, int]]) -> str:
        starts, ends = [0, *(end for _, end in spans)], [*(start for start, _ in spans), len(text)]
        return self.replacement.join(text[a:b] for a, b in zip(starts, ends, strict=True))


def scrub(value: Any, *, words: bool = False, sparing: str = "") -> Any:
    """A copy of nested lists and dicts with paths and addresses cleaned in every string.

    `words` also cleans a one-word name that stands alone, unless it is a word of `sparing` too.
    That suits messages, but not data: a user called max must keep their "max", and a host called
    h100 its "h100".
    """
    if isinstance(value, str):
        value = _encodable(value)
        for rule in _rules(words):
            if (spans := rule.spans(value)) and not (rule.stands_alone and rule.spans(sparing)):
                value = rule.apply(value, spans)
        return value
    if isinstance(value, dict):
        return {scrub(k): scrub(item, words=words, sparing=sparing) for k, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrub(item, words=words, sparing=sparing) for item in value]
    return value


def scrub_code(source: str) -> str:
    """Source with its comments cleaned, and the paths and addresses in its strings.

    What only looks like one stays, as in `total /root` or `x@h100`.
    """
    source = _encodable(source)
    for rule in _rules(False):
        if spans := rule.spans(source):
            outline = functools.partial(_outline, with_strings=rule.stands_alone)
            meaning = outline(source)
            if meaning is not None or not rule.stands_alone:
                harmless = [s for s in spans if meaning in (None, outline(rule.apply(source, [s])))]
                source = rule.apply(source, harmless)
    return source


def restore(path: str) -> str:
    """A scrubbed path as it would be for this user on this machine, but for its `~`."""
    return path.replace("<user>", _user_name()).replace("<host>", socket.gethostname())


def _encodable(text: str) -> str:
    """A file's name can hold bytes that no writer of text accepts."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _outline(source: str, with_strings: bool) -> str | None:
    """What a cell means, apart from its comments. None if it is not Python."""
    try:
        tree = parse_cell(source)
    except SyntaxError:
        return None
    for node in () if with_strings else ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
            node.value = ""
    return ast.dump(tree)


@functools.cache
def _rules(words: bool) -> list[_Rule]:
    rules = []

    def add(name: str, before: str, after: str, replacement: str, **kind: bool) -> None:
        rules.append(_Rule(name, re.compile(before + re.escape(name) + after), replacement, **kind))

    with contextlib.suppress(RuntimeError):
        for home in sorted({str(Path.home()), str(Path.home().resolve())}, key=len, reverse=True):
            if len(home) > 1:
                add(home, rf"(?<![)\]]){_START}", r"(?![\w-])", "~")
    host, user = socket.gethostname(), _user_name()
    for name in filter(_is_telling, dict.fromkeys((host, host.partition(".")[0]))):
        add(name, _START if "." in name else r"(?:(?<=\w@)|(?<=://))", r"(?!\w)", "<host>")
        if not name.isalpha():
            add(name, "(?<=/)", "(?=/)", "<host>", needs_path=True)
        if words or not name.isidentifier():
            add(name, _START, r"(?!\w)", "<host>", stands_alone=True)
    if _is_telling(user):
        add(user, _START, "(?=@)", "<user>")
        add(user, r"(?<=[/\\-])", r"(?=[/\\])", "<user>", needs_path=not words)
        if not user.isalpha():
            add(user, r"(?<=[/\\-])", r"(?![\w.-])", "<user>", needs_path=True)
        if words or not user.isidentifier():
            add(user, _START, r"(?!\w)", "<user>", stands_alone=True)
    return rules


def _is_telling(name: str) -> bool:
    return len(name) > 2 and name.casefold() not in _COMMON_NAMES


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return ""
