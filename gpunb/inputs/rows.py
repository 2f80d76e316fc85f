"""Where cells may hold text and gaps, almost any line would pass for data. These may not."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from gpunb.errors import InputError
from gpunb.inputs.sniffing import MISSING, Layout

Faults = Iterator[tuple[int, str]]  # lines, and what is wrong with each


def true_rows(cells: pd.DataFrame, text: str, layout: Layout, file: Path) -> pd.DataFrame:
    """Without the rows that hold only gaps. `cells` are indexed by line."""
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
