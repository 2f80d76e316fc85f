"""Delimited text as people save it. pandas parses it, and each row is accounted for."""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpunb.display import counted
from gpunb.errors import InputError
from gpunb.inputs.lists import is_list
from gpunb.inputs.numbers import MISSING, NUMBER, likely_mark, marks_shown, unclear_numbers
from gpunb.inputs.table_layout import Layout, TextFormat, find_layout
from gpunb.inputs.tables import Table, as_texts

_TOTAL = re.compile(r"(grand |sub)?totals?:?|summ?e?|average|mean", re.IGNORECASE)
_UNCLEAR = 'clearer: that mark could be either decimal or for thousands. Set decimal to "." or ","'

Faults = Iterator[tuple[int, str]]  # lines, and what is wrong with each


@dataclass(kw_only=True)
class TextTable(Table):
    layout: Layout
    decimal: str | None  # if the user gave it
    parsed_mark: str  # the decimal mark with which pandas converted columns
    unnamed: list[str]  # the leading columns that the header gives no name
    reread: Callable[[list[str]], pd.DataFrame]  # columns as text

    def describe(self) -> str:
        header = f"a header in line {self.layout.top_line}" if self.has_header else "no header"
        return f"{super().describe()} split at {self.layout.delimiter!r}, with {header}"

    def index_names(self) -> list[str]:
        first = self.cells.iloc[:, 0]
        if self.has_header or first.dtype.kind != "i" or not first.is_unique or len(first) < 3:
            return self.unnamed + super().index_names()
        # After a shuffle or a split, they are too many for their range to be distinct by chance.
        low, high, count = int(first.min()), int(first.max()), len(first)
        is_dealt = low >= 0 and (4 < count > high - low or count**2 > 14 * high)
        steps = np.unique(np.diff(first)).tolist()
        return self.names[:1] if steps == [1] or (is_dealt and len(steps) > 1) else []

    def texts(self, name: str) -> pd.Series:
        is_converted = pd.api.types.infer_dtype(self.cells[name]) != "string"
        return as_texts((self.reread([name]) if is_converted else self.cells)[name])

    def marks_shown(self, names: list[str]) -> Counter[str]:
        return marks_shown(_cells(self.layout.sample[names]))

    def _unconverted(self, names: list[str]) -> tuple[dict[str, pd.Series], str]:
        texts, _ = super()._unconverted(names)
        if self.decimal:
            return texts, self.decimal
        floats = [name for name in names if self.cells[name].dtype.kind == "f"]
        shown = sum(map(marks_shown, texts.values()), self.marks_shown(floats))
        assumed = "".join(shown) or "." * (self.layout.delimiter not in ";\t")
        if floats and assumed != self.parsed_mark:
            texts |= {str(name): as_texts(column) for name, column in self.reread(floats).items()}
            shown = sum(map(marks_shown, texts.values()), Counter[str]())
        for name, column in texts.items():
            self.refuse(name, unclear_numbers(column, shown, self.layout.delimiter), _UNCLEAR)
        return texts, likely_mark(shown)


def read_delimited(text: str, file: Path, told: TextFormat, *, mixed: bool = False) -> TextTable:
    """With `mixed`, any column may hold text and gaps, as in a dataset.

    Almost any line would then pass as a row, so more are refused. Without it, a row of units below
    the header is passed over.
    """
    layout = find_layout(text, str(file), told, may_have_units=not mixed)
    given = layout.names or [""] * layout.width
    if any(given[layout.width :]):
        raise InputError(f"The header of {file} has more cells than the lines below it.")
    names = [name or f"column{place}" for place, name in enumerate(given[: layout.width], 1)]
    layout.sample.columns = pd.Index(names)
    mark = told.decimal or likely_mark(marks_shown(_cells(layout.sample)))
    body = _body(text.encode(), layout)
    options = {"sep": r"\s+" if layout.delimiter == " " else layout.delimiter, "decimal": mark}
    cells = _parse(body, file, layout, options)
    lines = cells.index = _first_lines(cells, body, layout)
    if (overlong := cells.pop(str(layout.width)).first_valid_index()) is not None:
        raise InputError(f"{file}, line {overlong}, has more cells than the other lines.")
    is_blank = _holds_only(MISSING if mixed else {""}, cells)
    cells, notes = cells[~is_blank] if is_blank.any() else cells, list(layout.notes)
    if is_blank.any():
        blank = counted(int(is_blank.sum()), "line")
        notes.append(f"Left out: {blank} without any value, from line {is_blank.idxmax()} on.")
    checks = [_swallowed_rows(cells, layout), _totals(cells, mixed)]
    checks += [_stray_lines(cells, layout), _short_rows(cells, text, layout)] * mixed
    for line, fault in itertools.chain(*checks) if len(cells) else ():
        raise InputError(f"{file}, line {line}, {fault}")

    def reread(wanted: list[str]) -> pd.DataFrame:
        chosen = {str(place): name for place, name in enumerate(names) if name in wanted}
        texts = _parse(body, file, layout, options | {"dtype": str, "usecols": list(chosen)})
        return texts.set_axis(lines)[~is_blank].rename(columns=chosen)

    is_used = [bool(name) or cells[c].notna().any() for c, name in zip(cells, given, strict=False)]
    leading = len(list(itertools.takewhile(lambda name: not name, given))) % len(given)
    return TextTable(
        cells.set_axis(names, axis=1).loc[:, is_used],
        file,
        notes,
        "line",
        bool(layout.names),
        layout=layout,
        decimal=told.decimal,
        parsed_mark=mark,
        unnamed=list(itertools.compress(names[:leading], is_used)),
        reread=reread,
    )


def _body(content: bytes, layout: Layout) -> bytes:
    """The rows, below a header with a spare column: pandas would cut a long row short silently."""
    places = layout.delimiter.join(map(str, range(layout.width + 1)))
    above = sum(map(len, itertools.islice(io.BytesIO(content), layout.first_line - 1)))
    body = f"{places}\n".encode() + memoryview(content)[above:]
    return body.rstrip(b"\n") if body.endswith(b"\n\n") else body


def _parse(body: bytes, file: Path, layout: Layout, options: dict[str, Any]) -> pd.DataFrame:
    try:
        cells = pd.read_csv(
            io.BytesIO(body),
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            na_values=[""],
            low_memory="dtype" in options,  # In parts, a column could get two types.
            **options,
        )
    except pd.errors.ParserError as error:
        if found := re.search(r"(line|row) (\d+)", str(error)):  # It counts rows from 0.
            line = int(found[2]) + layout.first_line - 1 - (found[1] == "line")
            fault = "has more cells than the others" if found[1] == "line" else "opens a quote"
            raise InputError(f"{file}, line {line}, {fault}. Mend it, or set delimiter.") from None
        raise InputError(f"{file} is not a regular table. {error}") from None
    if not cells.index.equals(pd.RangeIndex(len(cells))):
        raise InputError(f"{file}, line {layout.first_line}, has more cells than the other lines.")
    return cells


def _first_lines(cells: pd.DataFrame, body: bytes, layout: Layout) -> pd.Index:
    heights = np.ones(len(cells), int)
    if b'"' in body:
        heights += sum(column.str.count("\n").to_numpy() for column in _text_columns(cells))
    return pd.Index(layout.first_line + heights.cumsum() - heights)


def _cells(texts: pd.DataFrame) -> pd.Series:
    return pd.Series(texts.to_numpy().ravel(), dtype=str)


def _text_columns(cells: pd.DataFrame) -> Iterator[pd.Series]:
    return (cells[c].fillna("").astype(str) for c in cells.select_dtypes(None, ["number", "bool"]))


def _holds_only(gaps: Set[str], cells: pd.DataFrame) -> pd.Series:
    is_blank = cells.select_dtypes(["number", "bool"]).isna().all(axis=1)
    for column in _text_columns(cells) if is_blank.any() else ():
        is_blank &= column.str.strip().str.lower().isin(gaps)
    return is_blank


def _swallowed_rows(cells: pd.DataFrame, layout: Layout) -> Faults:
    """A stray quote makes one cell of the rows up to the next, delimiters and all."""
    numbers = cells.select_dtypes("number").notna().all().sum()
    for column in _text_columns(cells):
        for line, cell in column[column.str.contains("\n", regex=False)].items():
            rows, pieces = cell.count("\n"), re.split(f"\n|{re.escape(layout.delimiter)}", cell)
            spare = len(pieces) - 1 - rows * layout.width
            found = sum(bool(re.fullmatch(NUMBER, piece)) for piece in pieces)
            is_rows = found >= rows * numbers and (spare == 0 or (spare > 0 and numbers))
            if is_rows and not is_list(cell):
                yield line, "opens a quote that swallows the rows below it. Remove or double it."


def _totals(cells: pd.DataFrame, by_sums: bool) -> Faults:
    first, numbers = cells.iloc[:, 0], cells.select_dtypes(["number", "bool"])
    ending = first.iloc[-1]
    is_total = bool(_TOTAL.fullmatch(str(ending).strip())) and (first == ending).sum() == 1
    last = numbers.iloc[-1].dropna().astype(float)
    if by_sums and len(cells) > 3 and np.allclose(2 * last, numbers[last.index].sum(), 5e-5):
        is_total |= (((numbers[last.index] != 0).sum() > 2) & (last != 0)).sum() > 1
    if is_total:
        yield cells.index[-1], "looks like a row of totals. Remove it."


def _stray_lines(cells: pd.DataFrame, layout: Layout) -> Faults:
    first = cells.iloc[:, 0]
    lone = first[cells.iloc[:, 1:].isna().all(axis=1) & (cells.shape[1] > 2)]
    for line, cell in lone[pd.to_numeric(lone, errors="coerce").isna()].items():
        yield line, f"holds only {str(cell)[:40]!r}. Remove it."
    if layout.names:
        same = cells[cells.iloc[:, -1] == layout.names[layout.width - 1]].fillna("")
        for line in same.index[(same == layout.names[: layout.width]).all(axis=1)]:
            yield line, "repeats the header. Remove it."


def _short_rows(cells: pd.DataFrame, text: str, layout: Layout) -> Faults:
    """Editors trim the tabs and spaces at a line's end, so such a row counts only if it is last."""
    if cells.iloc[:, -1].notna().all():
        return
    lines = text.split("\n")
    for number in cells.index[cells.iloc[:, -1].isna()]:
        # Two spaces may stand for a gap, and pandas would then shift the cells.
        may_shift = layout.delimiter == " " and re.search("^ |  ", lines[number - 1])
        if not layout.delimiter.isspace() or number == len(lines) or may_shift:
            rest = (lines[at].strip(" ") for at in range(number - 1, len(lines)))
            rows = csv.reader(rest, delimiter=layout.delimiter, skipinitialspace=True)
            with contextlib.suppress(csv.Error):  # a cell too long for it, though not for pandas
                if (count := len(next(rows))) < layout.width:
                    yield number, f"is cut short: it has {count} cells of {layout.width}."
