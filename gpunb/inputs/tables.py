"""Parquet files, and delimited text as people and spreadsheets save it."""

import functools
import importlib
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from gpunb.errors import InputError
from gpunb.inputs.dates import read_dates, seconds_of
from gpunb.inputs.names import repeated_names
from gpunb.inputs.table_layout import MISSING, data_rows, find_layout
from gpunb.inputs.text import PathLike, existing_file, read_text

MOST_TEXT_BYTES = 2**30
LATEST_LIKELY_TIME = 1e11  # Unix seconds, in the year 5138. More is probably milliseconds.
_SPREADSHEET_DAYS = range(36_526, 54_789)  # the years 2000 to 2049
_TOTAL = re.compile(r"(grand |sub)?totals?:?|summ?e?|average|mean", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """Cells as they were read. The methods convert a column, or name the cell that stops them."""

    cells: pd.DataFrame  # indexed by line, or in Parquet by row
    origin: Path
    decimal: str | None = "."
    unit: str = "line"
    has_header: bool = True
    reread: Callable[[str], pd.Series] | None = None  # a column of a text file, unconverted
    delimiter: str = ""

    def as_written(self, name: str) -> pd.Series:
        """Where 01 is not 1, and 3,10 no number."""
        return self.reread(name) if self.reread else self.cells[name]

    def numbers(self, name: str) -> np.ndarray:
        values = self._parsed(name)
        self._refuse(name, ~np.isfinite(values), "a finite number")
        return values

    def numbers_or_gaps(self, name: str) -> np.ndarray:
        """NaN for an empty cell, or for one such as "NA". Infinity is a number here."""
        values = self._parsed(name)
        self._refuse(name, np.isnan(values) & ~self.gaps(name), "a number, like the rest, or empty")
        return values

    def gaps(self, name: str) -> np.ndarray:
        column = self.cells[name]
        if column.dtype.kind in "fiub":
            return column.isna().to_numpy()
        return (column.isna() | column.astype(str).str.strip().str.lower().isin(MISSING)).to_numpy()

    def holds_numbers(self, name: str) -> bool:
        """Whether most of it does: one bad cell must not turn a column into ignored text."""
        return (~np.isnan(self._parsed(name))).sum() > (~self.gaps(name)).sum() / 2

    def holds_lists(self, name: str) -> bool:
        first = next(iter(self.cells[name].dropna()), None)
        if isinstance(first, str):
            return bool(re.match(r"\s*\[\s*[-+]?\.?\d", first))
        return isinstance(first, np.ndarray) and first.dtype.kind in "fiu"

    def lists(self, name: str) -> np.ndarray:
        """A column of lists of numbers, as a matrix."""
        rows = [_as_list(cell) for cell in self.cells[name]]
        lengths = np.array([len(row) for row in rows])
        self._refuse(name, lengths == 0, "a list of finite numbers")
        usual = np.bincount(lengths).argmax()
        self._refuse(name, lengths != usual, f"a list of {usual} numbers, like the others")
        return np.stack(rows)

    def unix_seconds(self, name: str) -> np.ndarray:
        column = self.cells[name]
        if column.dtype.kind != "M" and self.holds_numbers(name) and not _are_days(column):
            seconds = self.numbers(name)
            too_late = seconds > LATEST_LIKELY_TIME
            self._refuse(name, too_late, "in seconds, but looks like milliseconds or finer")
            if self.unit == "line" and all(int(day) in _SPREADSHEET_DAYS for day in seconds):
                wanted = "a date like 2026-01-31 09:30, but looks like a spreadsheet's day number"
                self._refuse(name, seconds > 0, wanted)
            return seconds
        wanted = "Unix seconds or a date like 2026-01-31 09:30"
        self._refuse(name, self.gaps(name), wanted)
        if column.dtype.kind == "M":
            return seconds_of(column)
        seconds, doubts = read_dates(column.astype(str).tolist())
        for what, cells in doubts.items():
            self._refuse(name, cells, what)
        self._refuse(name, np.isnan(seconds), wanted)
        return seconds

    def _parsed(self, name: str) -> np.ndarray:
        column = self.cells[name]
        if self.decimal is None and self.delimiter in (";", "\t") and column.dtype.kind != "i":
            self._refuse_unclear_points(name)
        if column.dtype.kind in "fiu":
            return column.to_numpy(float, na_value=np.nan)
        text = column.astype(str).str.strip().str.replace("\u2212", "-")
        group = "[.' \u2019\xa0\u202f]" if self.decimal == "," else "[,' \u2019\xa0\u202f]"
        grouped = text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({group}\d{{3}})+([.,]\d*)?", na=False)
        if self.decimal is None:
            unclear = (grouped & text.str.fullmatch(r"[-+]?\d+,\d+", na=False)).to_numpy(bool)
            self._refuse(name, unclear, "a number with a decimal point: that comma could be either")
        text = text.mask(grouped, text.str.replace(group, "", regex=True))
        if self.decimal == ",":
            text = text.str.replace(",", ".")
        return pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)

    def _refuse_unclear_points(self, name: str) -> None:
        """Where semicolons are used, or beside 950, a cell of 1.200 may well mean 1200."""
        text = self.as_written(name).fillna("").str.strip()
        unclear = text.str.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d{3}").to_numpy(bool)
        is_likely = self.delimiter == ";" or text.str.fullmatch(r"[-+]?\d{1,3}").any()
        if is_likely and text.str.contains(".", regex=False).sum() == unclear.sum():
            wanted = "written like 1200 or 1.2, since that point could be marking thousands"
            self._refuse(name, unclear, wanted, text)

    def _refuse(self, name: str, bad: np.ndarray, wanted: str, shown: Any = None) -> None:
        if bad.any():
            cell = (self.cells[name] if shown is None else shown).iloc[int(bad.argmax())]
            found = "is empty" if pd.isna(cell) is True else f"holds {str(cell)[:40]!r}"
            place = f"{self.unit} {self.cells.index[bad.argmax()]}, column {name!r}"
            raise InputError(f"{self.origin}, {place}, {found}. It must be {wanted}.")


def read_table(path: PathLike, *, keep_every_row: bool = False) -> Table:
    """Read Parquet or delimited text. `keep_every_row` is as in `find_layout`."""
    file = existing_file(path)
    if file.suffix.lower() in (".parquet", ".pq"):
        return _read_parquet(file)
    return _read_text(file, keep_every_row)


def load_pyarrow() -> ModuleType:
    try:
        return importlib.import_module("pyarrow")
    except ImportError as error:  # Its newest releases install beside NumPy 1, but do not load.
        raise InputError(
            f"Parquet needs pyarrow, which fails to load ({error}). "
            "Run `pip install --upgrade numpy pyarrow`, or use CSV."
        ) from None


def _read_parquet(file: Path) -> Table:
    load_pyarrow()
    try:
        cells = pd.read_parquet(file)
    except (ValueError, OSError) as error:
        raise InputError(f"{file} cannot be read as Parquet: {error}") from None
    if cells.empty:
        raise InputError(f"{file} has no rows.")
    cells = cells.rename(columns=str).set_axis(range(1, len(cells) + 1))
    return Table(cells, file, unit="row")


def _read_text(file: Path, keep_every_row: bool) -> Table:
    text = read_text(file, MOST_TEXT_BYTES)
    layout = find_layout(text, str(file), keep_every_row=keep_every_row)
    body = text.split("\n", layout.first_line - 1)[-1].encode()

    def parse(**options: Any) -> pd.DataFrame:
        return pd.read_csv(
            io.BytesIO(body),
            sep=r"\s+" if layout.delimiter == " " else layout.delimiter,
            header=None,
            # One spare column, since pandas would cut a long row short without a word.
            names=range(layout.width + 1),
            decimal=layout.decimal or ".",
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
            **options,
        )

    try:
        cells = parse()
    except pd.errors.ParserError as error:
        cause = re.sub(
            r"(?<=line )\d+", lambda n: str(int(n[0]) + layout.first_line - 1), str(error)
        )
        raise InputError(f"{file} is not a regular table. {cause.strip()}") from None
    if not isinstance(cells.index, pd.RangeIndex):
        raise InputError(f"{file}, line {layout.first_line}, has more cells than the other lines.")
    cells.index += layout.first_line
    cells = cells.dropna(how="all")
    if (overlong := cells.pop(layout.width).first_valid_index()) is not None:
        raise InputError(f"{file}, line {overlong}, has more cells than the other lines.")
    ending = cells.iloc[-1, 0]
    if _TOTAL.fullmatch(str(ending).strip()) and (cells.iloc[:, 0] == ending).sum() == 1:
        raise InputError(f"{file}, line {cells.index[-1]}, looks like a row of totals. Remove it.")
    given = layout.names or [""] * layout.width
    if any(given[layout.width :]):
        raise InputError(f"The header of {file} has more cells than the lines below it.")
    names = [name or f"column{place}" for place, name in enumerate(given[: layout.width], 1)]
    if repeated := repeated_names(names):
        raise InputError(f"{file} has two columns named {repeated[0]!r}. Rename one.")
    unused = [
        name for place, name in enumerate(names) if not given[place] and cells[place].isna().all()
    ]
    if keep_every_row:
        cells = data_rows(cells, text, layout, file)

    @functools.cache
    def as_text() -> pd.DataFrame:
        return parse(dtype=str).iloc[cells.index - layout.first_line].set_axis(cells.index)

    return Table(
        cells.set_axis(names, axis=1).drop(columns=unused),
        file,
        layout.decimal,
        has_header=bool(layout.names),
        reread=lambda name: as_text()[names.index(name)],
        delimiter=layout.delimiter,
    )


def _are_days(column: pd.Series) -> bool:
    """Such as 20260131. As Unix seconds, they would all lie in August 1970."""
    if column.dtype.kind not in "iu" or not column.between(19_00_01_01, 21_00_01_01).all():
        return False
    return bool(pd.to_datetime(column.astype(str), format="%Y%m%d", errors="coerce").notna().all())


def _as_list(cell: object) -> np.ndarray:
    """Empty if the cell is anything but a list of finite numbers."""
    if isinstance(cell, str):
        inside = re.fullmatch(r"\s*\[(.*)\]\s*", cell, re.S)
        cell = _items(inside[1].strip()) if inside else []
    try:
        values = np.asarray(cell, float)
    except (TypeError, ValueError):
        return np.empty(0)
    return values if values.ndim == 1 and np.isfinite(values).all() else np.empty(0)


def _items(text: str) -> list[str]:
    """Commas are decimal if something else separates the numbers, and none has a point."""
    spaced = [] if "." in text else re.split(r"\s*[,;]?\s+|;", text)
    if len(spaced) > 1 and all(item.count(",") <= 1 for item in spaced):
        return [item.replace(",", ".") for item in spaced]
    return re.sub("[,;]", " ", text).split()
