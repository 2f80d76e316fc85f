"""Where a text table's cells, header and numbers are. What the file does not show is asked for."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpunb.errors import InputError
from gpunb.inputs.numbers import MISSING, NUMBER

_DELIMITERS = "\t;|, "
_SPELLED = {"tab": "\t", "\\t": "\t", "space": " "}
_SAMPLE_ROWS = 60
_MOST_UNITS = 4  # A row with more cells than this, all different, holds names.
_VALUE = re.compile(rf"{NUMBER}|[\[({{].*[\])}}]", re.S)
_LONG_LIST = re.compile(r'"[\[({][^"]{100000,}"')  # The csv module refuses such a cell.
_DATA_ONLY = re.compile(r"\w\|\w|^\d{4}-\d\d-\d\d")  # in no column's name
_USUAL_NAME = re.compile(r"(.*_)?(id|index|name|text|class|labels?|tags|target)", re.IGNORECASE)

Row = list[str]


@dataclass(frozen=True)
class TextFormat:
    """What the user says of a text table. What is None is found from the file."""

    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        header = {"yes": True, "no": False}.get(str(self.header), self.header)
        delimiter = _SPELLED.get(str(self.delimiter), self.delimiter)
        if not isinstance(header, bool | None):
            raise InputError(f"header must be True, False or None, not {header!r}.")
        if delimiter and not re.fullmatch(r"[\t -!#-/:-@\[-`{-~]", str(delimiter)):
            raise InputError(f'delimiter must be one mark, "tab" or "space", not {delimiter!r}.')
        if self.decimal not in (None, "", ".", ","):
            raise InputError(f'decimal must be "." or ",", not {self.decimal!r}.')
        vars(self).update(header=header, delimiter=delimiter, encoding=str(self.encoding or ""))


@dataclass(frozen=True)
class Layout:
    delimiter: str
    width: int
    names: Row | None  # None without a header
    top_line: int  # the header, or else the first row, counted from 1
    first_line: int  # of the rows
    sample: pd.DataFrame  # the first few, as text
    notes: list[str]  # what was left out


def find_layout(text: str, origin: str, told: TextFormat, may_have_units: bool) -> Layout:
    samples = {mark: _sample(text, mark) for mark in told.delimiter or _DELIMITERS}
    delimiter = _delimiter(samples, origin)
    lines, rows = list(samples[delimiter]), list(samples[delimiter].values())
    body = rows[len(rows) // 2 :]
    width = _usual_width(body + rows)[0]
    counts = Counter(at for row in body for at, cell in enumerate(row[:width]) if _is_value(cell))
    numeric = sorted(at for at, count in counts.items() if count >= len(body) / 2)
    if not numeric and len(rows) < 2:
        raise InputError(f"{origin} holds no table of numbers. Save one row for each item.")
    top, has_header = _top_row(rows, width, numeric, told.header, origin)
    names = rows[top] if has_header else None
    if names and names[0].startswith("#"):  # as numpy.savetxt writes a header
        rest = [names[0].lstrip("# ") or "#"] * (names[0] != "#" or len(names) == width)
        names = rest + names[1:]
    if names and len(names) < width:  # R leaves its row names unnamed.
        names = ["", *names] if any(row[-1] for row in rows[top + 1 :]) else [*names, ""]
    notes = [f"Left out as a title: what stands above line {lines[top][0]}."] * (top > 0)
    first = top + has_header
    while may_have_units and names and _are_words(row := [*rows, []][first], numeric):
        if len(set(row)) == len(row) > _MOST_UNITS:
            raise InputError(f"{origin} has two rows that could be its header. Remove one.")
        notes.append(f"Left out as a row of units: line {lines[first][0]}.")
        first += 1
    first_line = lines[first - 1][1] + 1 if has_header else lines[top][0]
    padded = [(row + [""] * width)[:width] for row in rows[first:]]
    sample = pd.DataFrame(padded, columns=range(width), dtype=object)
    return Layout(delimiter, width, names, lines[top][0], first_line, sample, notes)


def _sample(text: str, delimiter: str) -> dict[tuple[int, int], Row]:
    """The first rows that hold anything, by their first and last lines."""
    lines = (_LONG_LIST.sub('"[0]"', line[0]) for line in re.finditer(r".+\n?|\n", text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, last = {}, 0
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                is_padded = delimiter == " " and not cells[-1]
                rows[last + 1, reader.line_num] = cells[:-1] if is_padded else cells
            if len(rows) == _SAMPLE_ROWS:
                break
            last = reader.line_num
    except csv.Error:  # The wrong delimiter can make one cell of the whole file.
        return {}
    return rows


def _delimiter(samples: dict[str, dict[tuple[int, int], Row]], origin: str) -> str:
    """The right one gives rows of one width, and leaves the most digits in clean numbers."""
    shapes = {mark: _usual_width(list(rows.values())) for mark, rows in samples.items()}
    regular = {mark: count * (width > 1) for mark, (width, count) in shapes.items()}
    scores = {}
    for mark, lines in samples.items():
        if regular[mark] >= max(regular.values()) * (1 if mark == " " else 0.6):
            body = [row for row in list(lines.values())[len(lines) // 2 :] if len(row) > 1]
            digits = re.sub(r"\D", "", "".join(c for row in body for c in row if _is_value(c)))
            scores[mark] = len(digits), mark != " ", regular[mark]
    best, *tied = (mark for mark in scores if scores[mark] == max(scores.values()))
    if tied and regular[best] > 1 and best != "\t":
        raise InputError(f"{origin} could be split at {best!r} or {tied[0]!r}. Set delimiter.")
    return best


def _top_row(
    rows: list[Row], width: int, numeric: list[int], told: bool | None, origin: str
) -> tuple[int, bool]:
    """Where the table begins below any title, and whether that row is its header."""

    def count(row: Row, test: Callable[[str], bool] = _is_word, start: int = 0) -> int:
        return sum(test(row[at]) for at in numeric if start <= at < len(row))

    def is_full(row: Row) -> bool:
        least = max(0.7 * (width - 1), 1 if row[-1] else 2)
        return abs(len(row) - width) <= 1 and sum(map(bool, row)) >= least

    def may_be_header(row: Row) -> bool:
        """One cell may be lacking, above R's row names or a delimiter that ends each row."""
        body = rows[len(rows) // 2 :]
        names = {each[0] for each in body if not re.search(r"\d[.,]\d", each[0])}
        may_lack = len(names) == len(body) or not any(each[-1] for each in body)
        return is_full(row) and (len(row) >= width or may_lack)

    def is_title(row: Row) -> bool:
        is_prose = any(map(_is_word, row)) and (count(row) or not count(row, _is_value))
        is_shape = width > 2 and row[0].isdecimal() and row[1:] == [str(width - 1)]  # word2vec's
        return is_shape or bool(is_prose and not (is_full(row) and len(row) == width))

    def is_data(row: Row) -> bool:
        return len(row) >= width and not count(row) and 2 * count(row, _is_value) > len(numeric)

    def is_header(at: int) -> bool | None:
        padding = [""] * (width - len(rows[at]))
        return _is_header(padding + rows[at], rows[at + 1 :], numeric)

    top = next((at for at, row in enumerate(rows) if not is_title(row)), 0)
    if told is False:
        return top, False
    known = next((at for at, row in enumerate(rows) if is_data(row)), len(rows) // 2)
    worded = [at for at in range(known) if may_be_header(rows[at]) and count(rows[at])]
    worded.sort(key=lambda at: (-count(rows[at], start=1), len(rows[at]) != width))
    short = [top - 1] if top and may_be_header(rows[top - 1]) and len(rows[top - 1]) < width else []
    for at in dict.fromkeys([*worded[:1], top, *short]):
        if (verdict := is_header(at)) or (told and at not in short):
            return at, True
        if verdict is None:
            raise InputError(
                f"Is {', '.join(rows[at])[:60]!r} the header of {origin}, or its first row? "
                "Set header to True or False."
            )
    return top, False


def _is_header(row: Row, below: list[Row], numeric: list[int]) -> bool | None:
    """None if it could be either."""
    below = [[*each, ""] for each in below if each != row and len(each) >= len(row) - 1]
    words = {at: cell for at, cell in enumerate(row) if _is_word(cell)}
    again = sum(any(each[at] == word for each in below) for at, word in words.items())
    if 2 * again > len(words) or any(map(_DATA_ONLY.search, row)):
        return False
    has_name = not words.keys().isdisjoint(numeric)
    if not any(_is_value(row[at]) for at in numeric):
        return has_name or (bool(words) and (not numeric or (numeric == [0] and not row[0])))
    # Columns may be named by numbers: their positions, years or wavelengths.
    labels = list(filter(_is_value, row))
    steps = np.diff(values := _numbers(labels))
    is_whole, is_ordered = all(map(str.isdecimal, labels)), (steps > 0).all() or (steps < 0).all()
    is_named = has_name or any(map(_USUAL_NAME.fullmatch, words.values()))
    if not (has_name or (is_whole and (is_ordered or is_named))):
        return bool(is_named and is_ordered and len(labels) > 2)
    places = range(0, len(row), len(row) // 200 + 1)
    unlike = np.mean([_is_unlike(row[at], [each[at] for each in below]) for at in places])
    if is_whole and (steps == 1).all() and (values[0] <= 1 or values[0] > 1800):
        if is_named or len(labels) > 7:
            return True
        if len(labels) > 1:  # Among small whole numbers, such a row may come by chance.
            is_small = all(len(cell) < 2 for each in below for cell in each if _is_value(cell))
            is_likely = len(labels) > 2 or unlike > 0
            return bool(unlike > 0.5 or (values[0] != 1 and is_likely and not is_small)) or None
    if is_named:
        return bool(unlike > 0.5 or (is_ordered and len(labels) > 2)) or None
    return False if unlike <= 0.5 else (bool(words) and len(below) > 10) or None


def _is_unlike(cell: str, column: list[str]) -> bool:
    """Whether it is of another kind than all its column, new among few values, or far from all."""
    kinds = [(_is_word(c), _is_value(c), c.lstrip("-").isdecimal()) for c in (cell, *column)]
    if kinds[0] not in kinds[1:] or (cell not in column and 4 * len(set(column)) <= len(column)):
        return True
    value, *values = _numbers([cell, *filter(_is_value, column)])
    reach = np.ptp(values) * (0.5 + 12 / len(values)) if len(values) > 1 else np.inf
    return bool(values and (value < min(values) - reach or value > max(values) + reach))


def _numbers(cells: list[str]) -> np.ndarray:
    """Roughly: any mark is taken as decimal, and what is then no number is NaN."""
    return np.asarray(pd.to_numeric([cell.replace(",", ".") for cell in cells], errors="coerce"))


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """And how many rows have it."""
    return next(iter(Counter(map(len, rows)).most_common(1)), (0, 0))


def _are_words(row: Row, places: list[int]) -> bool:
    return 2 * sum(_is_word(row[at]) for at in places if at < len(row)) > len(places)


def _is_value(cell: str) -> bool:
    """A number, or a list."""
    return bool(_VALUE.fullmatch(cell))


def _is_word(cell: str) -> bool:
    return not _is_value(cell) and cell.lower() not in MISSING
