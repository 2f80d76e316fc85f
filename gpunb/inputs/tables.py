"""A user's table, whose columns convert to text or numbers, and Parquet, its simplest source."""

import importlib
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from gpunb.display import counted
from gpunb.errors import InputError
from gpunb.inputs.lists import numbers_in
from gpunb.inputs.names import repeated_names
from gpunb.inputs.numbers import MISSING, NUMBER, number_text, to_numbers

MOST_TEXT_BYTES = 2**30
PARQUET = (".parquet", ".pq")
_INDEX = re.compile(r"Unnamed: 0(\.\d+)*|\.\.\.1|level_0|__index_level_\d+__")


@dataclass
class Table:
    """Cells as they were read. The methods convert columns, or name the cell that stops them."""

    cells: pd.DataFrame  # indexed by `unit`
    origin: Path
    notes: list[str] = field(default_factory=list)  # what was left out
    unit: str = "row"
    has_header: bool = True
    declared: dict[str, list[str]] = field(default_factory=dict)  # the values of ARFF's nominals
    may_hold_boxes = True  # An empty cell may be a box that was not ticked.

    def __post_init__(self) -> None:
        self.names: list[str] = list(self.cells.columns)
        if repeated := repeated_names(self.names):
            raise InputError(f"{self.origin} has two columns named {repeated[0]!r}. Rename one.")
        if not len(self.cells):
            raise InputError(f"{self.origin} has no rows.")

    def describe(self) -> str:
        return f"{self.origin.name}, {counted(len(self.cells), 'row')}"

    def index_names(self) -> list[str]:
        """The columns in which pandas or R numbered or named the rows."""
        return list(filter(_INDEX.fullmatch, self.names))

    def column(self, name: str) -> pd.Series:
        return self.cells[name]

    def texts(self, name: str) -> pd.Series:
        """As written, where 01 is not 1, and 3,10 no number. Empty where a cell is."""
        return as_texts(self.column(name))

    def gaps(self, name: str) -> np.ndarray:
        column = self.column(name)
        is_typed = column.dtype.kind in "fiubM"
        return np.array(column.isna() if is_typed else as_texts(column).str.lower().isin(MISSING))

    def is_converted(self, name: str) -> bool:
        return self.column(name).dtype.kind in "fiub"

    def holds_numbers(self, name: str) -> bool:
        """Whether most of it does: one bad cell must not turn a column into ignored text."""
        if self.is_converted(name):
            return True
        texts = as_texts(self.column(name)[~self.gaps(name)])
        return 2 * texts.str.fullmatch(NUMBER).sum() > len(texts) or texts.empty

    def numbers(self, names: list[str]) -> Any:
        """Rows × names, with NaN for a gap. These columns alone show the decimal mark."""
        texts, mark = self._unconverted(names)
        values = np.empty((len(self.cells), len(names)), order="F")
        for name, column in zip(names, values.T, strict=True):
            if name in texts:
                column[:] = to_numbers(texts[name], mark)
                self.refuse(name, np.isnan(column) & ~self.gaps(name), "a number, or empty")
            else:
                column[:] = self.column(name).to_numpy(float, na_value=np.nan)
        return values

    def marks_shown(self, names: list[str]) -> Counter[str]:
        """The decimal marks in the first rows."""
        return Counter()

    def lists(self, name: str) -> np.ndarray:
        """A column of lists of numbers, as a matrix."""
        rows = [numbers_in(cell) for cell in self.column(name)]
        lengths = np.array([0 if row is None else len(row) for row in rows])
        self.refuse(name, lengths == 0, "a whole list of finite numbers")
        usual = np.bincount(lengths).argmax()
        self.refuse(name, lengths != usual, f"a list of {usual} numbers, like the others")
        return np.array(rows)

    def place(self, row: int, name: str) -> str:
        return f"{self.origin}, {self.unit} {self.cells.index[row]}, column {name!r},"

    def refuse(self, name: str, bad: np.ndarray, wanted: str) -> None:
        if bad.any():
            cell = self.texts(name).iloc[row := int(bad.argmax())]
            found = f"holds {cell[:40]!r}" if cell else "is empty"
            raise InputError(f"{self.place(row, name)} {found}. It must be {wanted}.")

    def _unconverted(self, names: list[str]) -> tuple[dict[str, pd.Series], str]:
        """Those columns that are still text, and their decimal mark."""
        return {n: self.texts(n) for n in names if not self.is_converted(n)}, "."


def as_texts(column: pd.Series) -> pd.Series:
    texts = column.map(number_text, na_action="ignore") if column.dtype.kind == "f" else column
    codes, distinct = texts.astype(str).mask(column.isna(), "").factorize()
    return pd.Series(distinct.str.strip().str.normalize("NFC")[codes], column.index)


def load_pyarrow() -> ModuleType:
    try:
        return importlib.import_module("pyarrow")
    except ImportError as error:  # Its newest releases install beside NumPy 1, but do not load.
        raise InputError(
            f"Parquet needs pyarrow, which fails to load ({error}). "
            "Run `pip install --upgrade numpy pyarrow`, or use CSV."
        ) from None


def read_parquet(file: Path) -> Table:
    load_pyarrow()
    try:
        cells = pd.read_parquet(file)
    except (ValueError, OSError) as error:
        raise InputError(f"{file} cannot be read as Parquet: {error}") from None
    notes = [f"{name!r} was dropped as the rows' index." for name in cells.index.names if name]
    return Table(cells.rename(columns=str).set_axis(range(1, len(cells) + 1)), file, notes)
