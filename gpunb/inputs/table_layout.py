"""Finds a text table's delimiter, header and decimal mark, and refuses rows that are not data."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from gpunb.errors import InputError

_DELIMITERS = "\t;|, "
_SAMPLE_ROWS = 60
_MOST_UNITS = 4  # A row with more cells than this, all different, holds names.
_NUMBER = re.compile(
    r"[-+\u2212]?(\d[\d.,'\u2019\s]*|[.,]\d+)([eE][-+\u2212]?\d+)?|\[.*\]|[-+]?[iI]nf", re.S
)
# A mark is decimal if it cannot be grouping thousands.
_DECIMAL = r"[-+\u2212]?((\d[\d{other}'\s]*)?{mark}(\d{{1,2}}|\d{{4,}}|\d+[eE].*)|0?{mark}\d+)"
_DECIMAL_COMMA = re.compile(_DECIMAL.format(mark=",", other="."))
_DECIMAL_POINT = re.compile(_DECIMAL.format(mark=r"\.", other=","))

_DATA_ONLY = re.compile(r"\w\|\w|^\d{4}-\d\d-\d\d")  # in no column's name
MISSING = frozenset(["", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none"])

Row = list[str]

Faults = Iterator[tuple[int, str]]  # lines, and what is wrong with each


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str] | None  # None without a header
    width: int
    first_line: int  # of the data, counted from 1
    decimal: str | None  # None if no number shows which


def find_layout(text: str, origin: str, *, keep_every_row: bool = False) -> Layout:
    """Rows of words right below the header, such as units, are passed over.

    keep_every_row: they are data instead, as they may be where columns hold text and gaps.
    """
    candidates = {delimiter: _sample(text, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(_plausible(candidates), key=lambda mark: _fitness(mark, candidates[mark]))
    lines = candidates[delimiter]
    rows = list(lines.values())
    body = rows[len(rows) // 2 :]
    counts = Counter(place for row in body for place, cell in enumerate(row) if _is_number(cell))
    numeric = [place for place, count in counts.items() if count >= len(body) / 2]

    def mostly(test: Callable[[str], bool], row: Row) -> bool:
        cells = [row[place] for place in numeric if place < len(row)]
        return sum(map(test, cells)) > len(numeric) / 2

    def is_data(row: Row) -> bool:
        return mostly(_is_number, row) or (len(row) > 1 and all(map(_is_number, row)))

    first = next((i for i, row in enumerate(rows) if numeric and is_data(row)), None)
    if first is None:
        if not keep_every_row or len(rows) < 2 or _usual_width(body)[0] < 2:
            raise InputError(f"{origin} holds no table of numbers. Save one row for each item.")
        first = len(rows) // 2
    elif len(rows) > first + 1 and _is_numbered_header(rows[first:], numeric):
        first += 1
    width = _usual_width(rows[first:])[0]
    if keep_every_row:
        names, first = _header_and_first_row(rows, first, width, numeric)
    else:
        names, first = _header_above_numbers(rows, first, width, numeric, origin)
    if names and names[0].startswith("#"):  # as numpy.savetxt writes a header
        names = (
            [names[0].lstrip("# "), *names[1:]]
            if names[0] != "#" or len(names) == width
            else names[1:]
        )
    if names and len(names) < width:
        trailing = not any(row[-1] for row in rows[first:])
        names = [*names, ""] if trailing else ["", *names]  # R leaves its row names unnamed.
    cells = [row[place] for row in rows[first:] for place in numeric if place < len(row)]
    others = [cell for row in rows[first:] for cell in row if delimiter != ","]
    decimal = _decimal_mark(cells) or _decimal_mark(others)
    return Layout(delimiter, names, width, list(lines)[first], decimal)


def _header_above_numbers(
    rows: list[Row], known: int, width: int, numeric: list[int], origin: str
) -> tuple[Row | None, int]:
    """`known` is the first row of numbers. Rows of gaps just above it are data too."""

    def count(row: Row, absent: Collection[str] = MISSING) -> int:
        return sum(row[place].lower() not in absent for place in numeric if place < len(row))

    def is_full(row: Row) -> bool:
        return count(row) > len(numeric) / 2

    first = known
    while first and not is_full(rows[first - 1]) and len(rows[first - 1]) == width:
        first -= 1
    block = itertools.takewhile(is_full, reversed(rows[:first]))
    above = [row for row in block if abs(len(row) - width) <= 1][::-1]
    if not above:  # Then a row with one filled cell is a title.
        gaps = (at for at in range(first, known) if count(rows[at], [""]) > len(numeric) / 2)
        return None, next(gaps, known)
    # The top one, but for a title, which leaves cells empty.
    header, *below = (row for row in above if count(row) >= max(map(count, above)) - 1)
    for row in below:
        if len(set(row)) == len(row) > _MOST_UNITS:
            raise InputError(
                f"{origin} has two rows that could be its header, one with {header[-1][:40]!r} "
                f"and one with {row[-1][:40]!r}. Remove one."
            )
    return header, first


def _header_and_first_row(
    rows: list[Row], known: int, width: int, numeric: list[int]
) -> tuple[Row | None, int]:
    """`known` is a row of data. Above it lie perhaps more data, a header, and a title."""

    def is_in_table(row: Row) -> bool:
        filled = [cell for cell in row if cell]
        is_full = abs(len(row) - width) <= 1 and len(filled) > 1
        return is_full or all(_is_number(cell) or cell.lower() in MISSING for cell in filled)

    def is_header(place: int) -> bool:
        row = rows[place]
        if abs(len(row) - width) > 1 or sum(map(bool, row)) < max(2, 0.7 * (width - 1)):
            return False
        if _is_numbered_header(rows[place:], numeric):
            return True
        words = {at for at, cell in enumerate(row) if not _is_number(cell)}
        words -= {at for at in words if row[at].lower() in MISSING}
        if any(map(_DATA_ONLY.search, row)):
            return False
        are_all_words = words and not any(map(_is_number, row))
        return bool(words.intersection(numeric) or (are_all_words and not _recurs(rows[place:])))

    above = [place for place in range(known) if is_in_table(rows[place])]
    # A title ends the search, unless nothing below it could be a header.
    for top in range(known - 1, -1, -1):
        if top not in above and any(map(is_header, range(top + 1, known))):
            above = [place for place in above if place > top]
            break
    if headers := list(filter(is_header, above)):
        header = min(headers, key=lambda place: len(rows[place]) != width)
        return rows[header], header + 1
    return None, min(above, default=known)


def _recurs(rows: list[Row]) -> bool:
    """Whether most of the first row's words come again in their columns, as no header's would."""
    first, rest = rows[0], [row for row in rows[1:] if row != rows[0]]
    words = [(place, cell) for place, cell in enumerate(first) if cell and not _is_number(cell)]
    again = sum(any(row[place : place + 1] == [cell] for row in rest) for place, cell in words)
    return 2 * again > len(words) > 0


def _plausible(candidates: dict[str, dict[int, Row]]) -> list[str]:
    """Prose is full of spaces and commas, but only a delimiter gives rows of one width."""
    regular = {}
    for mark, lines in candidates.items():
        width, count = _usual_width(list(lines.values()))
        regular[mark] = count if width > 1 else 0
    best = max(regular.values())
    return [mark for mark in _DELIMITERS if regular[mark] >= best * (1 if mark == " " else 0.6)]


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """And how many rows have it."""
    return next(iter(Counter(map(len, rows)).most_common(1)), (0, 0))


def _sample(text: str, delimiter: str) -> dict[int, Row]:
    """The first rows that hold anything, by line number."""
    head = text[: text.rfind("\n", 0, 2**23) + 1] if len(text) > 2**23 else text
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
    rows: dict[int, Row] = {}
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                rows[line] = cells[:-1] if delimiter == " " and not cells[-1] else cells
            if len(rows) == _SAMPLE_ROWS:
                break
            line = reader.line_num + 1
    except csv.Error:  # The wrong delimiter can make one cell of the whole file.
        return {}
    return rows


def _fitness(delimiter: str, lines: dict[int, Row]) -> tuple[float, bool, int, int]:
    """The right delimiter leaves the most digits in clean numbers; a space is the last resort."""
    body = list(lines.values())[len(lines) // 2 :]
    split = [row for row in body if len(row) > 1]
    numbers = [cell for row in split for cell in row if _is_number(cell)]
    whole = [
        cell for cell in numbers if cell.startswith("[") or not re.search(r"[.,].*\s|\t", cell)
    ]
    digits = sum(character.isdigit() for cell in whole for character in cell)
    regular = _usual_width(list(lines.values()))[1] if split else 0
    return digits, delimiter != " ", regular, -_DELIMITERS.index(delimiter)


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _is_numbered_header(rows: list[Row], numeric: list[int]) -> bool:
    """Whether the first row names columns by 0, 1, 2, ... as pandas does, or by years."""
    row = rows[0]
    cells = {place: row[place] for place in sorted(numeric) if place < len(row)}
    labels = [cell for cell in cells.values() if _is_number(cell)]
    if len(labels) < 2 or not all(map(str.isdecimal, labels)) or _recurs(rows):
        return False
    steps = {int(after) - int(before) for before, after in itertools.pairwise(labels)}
    has_words = any(cell.isalpha() and cell.lower() not in MISSING for cell in row)
    is_even = len(steps) == 1 and min(steps) > 0 and len(labels) > 2
    return (steps == {1} and labels[0] in ("0", "1")) or (is_even and has_words)


def _decimal_mark(cells: list[str]) -> str | None:
    commas = sum(bool(_DECIMAL_COMMA.fullmatch(cell)) for cell in cells)
    points = sum(bool(_DECIMAL_POINT.fullmatch(cell)) for cell in cells)
    return "," if commas > points else "." if points else None


def data_rows(cells: pd.DataFrame, text: str, layout: Layout, file: Path) -> pd.DataFrame:
    """Drop rows that hold only gaps, and refuse those that cannot be data, such as totals.

    Where cells may hold text and gaps, almost any line would otherwise pass. `cells` are indexed
    by line.
    """
    numbers = cells.select_dtypes(["number", "bool"])
    texts = cells.drop(columns=numbers.columns).fillna("").astype(str)
    is_gap = texts[numbers.isna().all(axis=1)].map(lambda cell: cell.strip().lower() in MISSING)
    kept = cells.drop(index=is_gap.index[is_gap.all(axis=1)])
    if kept.empty:
        raise InputError(f"{file} has no rows.")
    checks = _lone_texts(kept), _odd_texts(texts, layout), _totals(kept, numbers.loc[kept.index])
    for faults in (*checks, _short_rows(kept, text, layout)):
        for line, fault in faults:
            raise InputError(f"{file}, line {line}, {fault}")
    return kept


def _lone_texts(cells: pd.DataFrame) -> Faults:
    lone = cells.iloc[:, 0][cells.iloc[:, 1:].isna().all(axis=1) & (cells.shape[1] > 2)]
    for line, cell in lone[pd.to_numeric(lone, errors="coerce").isna()].items():
        yield line, f"holds only {str(cell)[:40]!r}. Remove it."


def _odd_texts(texts: pd.DataFrame, layout: Layout) -> Faults:
    if layout.names and texts.shape[1] == layout.width:
        for line in texts.index[(texts == layout.names[: layout.width]).all(axis=1)]:
            yield line, "repeats the header. Remove it."
    for _, column in texts.items():
        for line, cell in column[column.str.contains("\n")].items():
            if cell.count(layout.delimiter) == cell.count("\n") * (layout.width - 1):
                yield line, "opens a quote that swallows the rows below it. Remove or double it."


def _totals(cells: pd.DataFrame, numbers: pd.DataFrame) -> Faults:
    last = numbers.iloc[-1].dropna().astype(float)
    above = numbers[last.index].iloc[:-1].fillna(0).astype(float)
    has_terms = ((above != 0).sum() > 1) & (last != 0)
    if len(cells) > 3 and has_terms.sum() > 1 and np.allclose(last, above.sum(), 1e-4):
        yield cells.index[-1], "looks like a row of totals. Remove it."


def _short_rows(cells: pd.DataFrame, text: str, layout: Layout) -> Faults:
    """Editors trim the tabs and spaces at a line's end, so those count only in a cut last line."""
    if cells.iloc[:, -1].notna().all():
        return
    reader = csv.reader(io.StringIO(text), delimiter=layout.delimiter, skipinitialspace=True)
    unended = text.count("\n") + 1
    try:
        for row in reader:
            counts = not layout.delimiter.isspace() or reader.line_num == unended
            is_data = reader.line_num >= layout.first_line and any(cell.strip() for cell in row)
            if counts and is_data and len(row) < layout.width:
                yield reader.line_num, f"is cut short: it has {len(row)} cells of {layout.width}."
    except csv.Error:  # a cell too long for this reader, though not for pandas
        return
