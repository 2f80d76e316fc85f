"""Weka's ARFF, dense and sparse, and the two ways of saying which attributes are labels."""

import re
from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from scipy import sparse

from gpunb.errors import InputError
from gpunb.experiments.boosting.matrices import dense
from gpunb.inputs.names import repeated_names
from gpunb.inputs.tables import Table
from gpunb.inputs.text import PathLike, read_text

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
_BETWEEN_COMMAS = re.compile(rf"(?:\d+\s+)?(?:{_QUOTED})|[^,\s][^,]*")
_BETWEEN_BLANKS = re.compile(rf"{_QUOTED}|[^,\s]+")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_BEFORE_COMMENT = re.compile(rf"""(?:{_QUOTED}|[^%])*""")
_MOST_XML_BYTES = 2**26


@dataclass
class _Attribute:
    name: str
    codes: dict[str, float] | None  # the number that stands for each text; None if it is numeric
    is_open: bool = False  # a string or a date: any text may follow
    is_number: bool = False  # Each code is the number that its text spells.

    @property
    def unwritten(self) -> float:
        """What a sparse row means by leaving it out."""
        return np.nan if self.is_open else next(iter((self.codes or {}).values()), 0.0)

    def number(self, cell: str) -> float:
        if cell == "?":
            return np.nan
        text = _unquoted(cell)
        if self.codes is None:
            return float(text)
        if self.is_open:
            return self.codes.setdefault(text, len(self.codes))
        if text not in self.codes and self.is_number and float(text) in self.codes.values():
            return float(text)
        return self.codes[text]


@dataclass
class _ArffTable(Table):
    """Its values lie in one matrix, since a sparse file may have very many attributes."""

    attributes: list[_Attribute] = field(default_factory=list)
    matrix: Any = None  # dense or CSC
    may_hold_boxes = False

    def __post_init__(self) -> None:
        self.names = [attribute.name for attribute in self.attributes]
        self._places = {name: place for place, name in enumerate(self.names)}
        self.declared = {
            a.name: list(a.codes) for a in self.attributes if a.codes and not a.is_open
        }

    def column(self, name: str) -> pd.Series:
        place = self._places[name]
        values = pd.Series(dense(self.matrix[:, [place]], np)[:, 0], self.cells.index)
        codes = self.attributes[place].codes
        return values.map({code: text for text, code in codes.items()}) if codes else values

    def texts(self, name: str) -> pd.Series:
        return self.column(name).fillna("?") if name in self.declared else super().texts(name)

    def gaps(self, name: str) -> np.ndarray:
        return np.array(self.column(name).isna())

    def holds_numbers(self, name: str) -> bool:
        return self.attributes[self._places[name]].is_number

    def numbers(self, names: list[str]) -> Any:
        for name in (name for name in names if not self.holds_numbers(name)):
            self.refuse(name, ~self.gaps(name), "declared as a number")
        return self.matrix[:, [self._places[name] for name in names]]


def read_arff(text: str, file: Path) -> tuple[Table, list[str]]:
    """Also gives the labels, if the relation's name has MEKA's "-C n"."""
    lines = enumerate(text.split("\n"), 1)
    content = ((number, line) for number, raw in lines if (line := _without_comment(raw)))
    attributes, label_count = [], 0
    for number, line in content:
        if line.lower().startswith("@data"):
            break
        if line.lower().startswith("@relation"):
            label_count = int(found[1]) if (found := re.search(r"[\s:]-C\s+(-?\d+)", line)) else 0
        else:
            attributes.append(_attribute(line, f"{file}, line {number},"))
    names = [attribute.name for attribute in attributes]
    if repeated := repeated_names(names):
        raise InputError(f"{file} has two attributes named {repeated[0]!r}. Rename one.")

    filled = {place: a.unwritten for place, a in enumerate(attributes) if a.unwritten != 0}
    places, values, starts, numbers = array("i"), array("d"), [0], []
    for number, line in content:
        row = filled | _row(line, attributes, f"{file}, line {number},")
        places.extend(row)
        values.extend(row.values())
        starts.append(len(places))
        numbers.append(number)
    if not numbers or not names:
        raise InputError(f"{file} has no rows. ARFF needs @attribute lines, @data, and then rows.")
    matrix = sparse.csr_array((values, places, starts), shape=(len(numbers), len(names)))
    is_dense = 2 * len(values) > len(numbers) * len(names)
    cells = matrix.toarray() if is_dense else matrix.tocsc()
    labels = names[label_count:] if label_count < 0 else names[:label_count]
    rows = pd.DataFrame(index=numbers)
    return _ArffTable(rows, file, [], "line", False, attributes=attributes, matrix=cells), labels


def read_label_list(path: PathLike) -> list[str]:
    """Mulan's XML. Labels may be nested."""
    text = read_text(path, _MOST_XML_BYTES)
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not well-formed XML ({error}). Copy it again.") from None
    labels = [node.get("name") for node in root.iter() if node.tag.rpartition("}")[2] == "label"]
    if not labels or None in labels:
        raise InputError(f'{path} is no label list. Each label needs <label name="..."/>.')
    return list(map(str, labels))


def label_list_beside(file: Path) -> Path | None:
    """yeast.xml serves yeast.arff, yeast-train.arff and yeast_test.arff.gz."""
    stem = re.sub(r"\.arff(\.gz)?$", "", file.name.lower())
    stems = stem, re.sub(r"[-_. ](train|test|valid|tra|tst)\w*$", "", stem)
    beside = {other.name.lower(): other for other in file.parent.iterdir()}
    return next((beside[f"{each}.xml"] for each in stems if f"{each}.xml" in beside), None)


def _attribute(line: str, place: str) -> _Attribute:
    if not (match := _ATTRIBUTE.fullmatch(line)):
        raise InputError(f"{place} holds {line[:40]!r}, where @attribute or @data should be.")
    name, kind = _unquoted(match[1]), match[2]
    if kind.startswith("{") and kind.endswith("}"):
        cells = _cells(kind[1:-1], _BETWEEN_COMMAS if "," in kind else _BETWEEN_BLANKS)
        texts = list(dict.fromkeys(map(_unquoted, cells)))
        is_number = all(map(_is_number, texts)) and len(set(map(float, texts))) == len(texts)
        values = map(float, texts if is_number else range(len(texts)))
        return _Attribute(name, dict(zip(texts, values, strict=True)), is_number=is_number)
    if kind.lower().startswith(("numeric", "real", "integer")):
        return _Attribute(name, None, is_number=True)
    if kind.lower().startswith(("string", "date")):
        return _Attribute(name, {}, is_open=True)
    raise InputError(
        f"{place} gives {name!r} the type {kind[:40]!r}. Use numeric, string, date or {{a,b}}, "
        "and quote a name that has spaces."
    )


def _row(line: str, attributes: list[_Attribute], place: str) -> dict[int, float]:
    if line.endswith("}") and re.search(r"[,\s]\s*\{[\d.\s]*\}$", line):
        raise InputError(f"{place} ends in a row's weight. Remove it, and pass sample_weight.")
    if line.startswith("{"):
        pairs = [cell.split(None, 1) for cell in _cells(line[1:-1], _BETWEEN_COMMAS) if cell]
        if not line.endswith("}") or not all(len(p) == 2 and p[0].isdecimal() for p in pairs):
            raise InputError(f"{place} is cut short, or no sparse row such as {{0 1.5, 7 1}}.")
        cells = {int(index): cell for index, cell in pairs}
        if len(cells) < len(pairs) or max(cells, default=0) >= len(attributes):
            raise InputError(f"{place} repeats an index, or has one past {len(attributes) - 1}.")
    else:
        cells = dict(enumerate(_cells(line.removesuffix(","), _BETWEEN_COMMAS)))
        if len(cells) < len(attributes):  # Blanks part values too, unless a value needs them.
            cells = dict(enumerate(_BETWEEN_BLANKS.findall(line)))
        if len(cells) != len(attributes):
            raise InputError(f"{place} has {len(cells)} values for {len(attributes)} attributes.")
    row = {}
    for index, cell in cells.items():
        try:
            row[index] = attributes[index].number(cell)
        except (KeyError, ValueError):
            raise InputError(
                f"{place} gives {attributes[index].name!r} the value {cell[:40]!r}, which its "
                "type does not allow. Write ? for a missing value."
            ) from None
    return row


def _cells(text: str, form: re.Pattern[str]) -> list[str]:
    is_plain = form is _BETWEEN_COMMAS and "'" not in text and '"' not in text
    return [cell.strip() for cell in (text.split(",") if is_plain else form.findall(text))]


def _without_comment(line: str) -> str:
    kept = _BEFORE_COMMENT.match(line) if "%" in line else None
    return (kept[0] if kept else line).strip()


def _unquoted(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return re.sub(r"\\(u[\da-fA-F]{4}|.)", _unescaped, text[1:-1]) if is_quoted else text


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1][1:], 16)) if escape[1][1:] else _ESCAPES.get(escape[1], escape[1])


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)", text))
