"""YAML read without guessing: an unquoted value stays text until its wanted type is known.

PyYAML's own guesses make `1e-3` a string, `no` false, `010` eight and `12.10` 12.1.
"""

import math
import re
from typing import Any

import yaml

from gpunb.errors import InputError
from gpunb.inputs.text import PathLike, read_text

MOST_BYTES = 2**20
MOST_VALUES = 100_000
_WORDS = {"true": True, "false": False, ".inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_REAL = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Bare(str):
    """A value that was written without quotes."""

    def guess(self) -> Any:
        """Its meaning in YAML 1.2, for when nothing says what is wanted."""
        if self.lower() in ("", "~", "null"):
            return None
        if _INTEGER.fullmatch(self) and len(self) < 100:
            return int(self)
        if _REAL.fullmatch(self):
            return float(self)
        return _WORDS.get(self.lower(), str(self))


def read_yaml(path: PathLike) -> Any:
    return parse_yaml(read_text(path, MOST_BYTES), str(path))


def parse_yaml(text: str, origin: str) -> Any:
    """Dicts, lists, `str` and `Bare`; None for an empty document."""
    # Tabs and no-break spaces come with pasted text. YAML forbids the one and misreads the other.
    text = text.replace("\xa0", " ")
    tab = re.search(r"(?m)^ *\t[ \t]*\S", text)
    readings, faults = [], []
    for width in (2, 4, 8) if tab else (2,):
        try:
            readings.append(_parse(_without_tabs(text, width), origin))
        except InputError as fault:
            faults.append(fault)
    if not readings:
        raise faults[0]
    if tab and any(reading != readings[0] for reading in readings):
        line = text.count("\n", 0, tab.start()) + 1
        raise InputError(
            f"{origin}, line {line}, is indented with a tab, whose width changes the meaning. "
            "Indent with spaces."
        )
    return readings[0]


def _without_tabs(text: str, width: int) -> str:
    return re.sub(r"(?m)^[ \t]+|[ \t]+$", lambda gap: gap[0].expandtabs(width), text)


def _parse(text: str, origin: str) -> Any:
    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
        return None if root is None else _Builder(origin).build(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{origin}, line {line}, is not valid YAML: {problem}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not valid YAML: {error}") from None
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply, or refers to itself.") from None


class _Builder:
    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._values = 0

    def build(self, node: yaml.Node) -> Any:
        self._values += 1  # Aliases can multiply a few lines into billions of values.
        if self._values > MOST_VALUES:
            raise InputError(f"{self._origin} holds more than {MOST_VALUES:,} values.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item) for item in node.value]
        if getattr(node, "style", None):
            return node.value
        curly = re.fullmatch("[\u201c\u2018\u201e](.*)[\u201d\u2019\u201c]", node.value)
        return curly[1] if curly else Bare(node.value)

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, value = self.build(key_node), self.build(value_node)
            where = f"{self._origin}, line {key_node.start_mark.line + 1}"
            if not isinstance(key, str):
                raise InputError(f"{where}: a key must be a plain name.")
            if key in own:
                raise InputError(f"{where}: {key} is set twice. Keep one.")
            if key == "<<" and isinstance(value, dict):
                inherited |= value
            else:
                own[str(key)] = value
        return inherited | own
