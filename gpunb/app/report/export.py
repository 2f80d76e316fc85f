"""Tables as CSV and Parquet."""

import csv
import io
import json
import numbers
from decimal import Decimal
from typing import Any

import pandas as pd

from gpunb.errors import InputError
from gpunb.inputs.tables import load_pyarrow
from gpunb.record import Runs
from gpunb.record.results import stacked
from gpunb.record.values import plain

_SAMPLES = ("samples", "base_samples")
# A spreadsheet runs a cell that starts with one of these, even after blanks.
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def long_table(runs: Runs, name: str | None) -> pd.DataFrame:
    """One table, or all of them with a column to say which. Each row has its run's parameters."""
    complete = Runs([record for record in runs.records if record["status"] == "complete"])
    if not complete.names():
        raise InputError("No complete run holds a result, so there is nothing to export.")
    tables = {each: complete.table(each) for each in ([name] if name else complete.names())}
    table = stacked(list(tables.values())).reset_index(drop=True)
    about = pd.DataFrame(
        [
            {key: record[key] for key in ("case", "repeat")}
            | {f"parameters.{key}": value for key, value in record["parameters"].items()}
            for record in complete.records
        ],
        index=[record["run_id"] for record in complete.records],
        dtype=object,  # so that a gap turns no whole number into a float
    ).reindex(table["run_id"])
    about.insert(0, "table", [each for each, rows in tables.items() for _ in range(len(rows))])
    about.columns = [f"run.{column}" if column in table else column for column in about]
    about = about.reset_index(drop=True)
    return pd.concat([about.iloc[:, :1], table, about.iloc[:, 1:]], axis=1)


def to_csv(table: pd.DataFrame) -> bytes:
    """Without the samples, which are too long for a spreadsheet's cell."""
    cells = {}
    for name, column in table.items():
        if column.dtype.kind == "O":
            if name in _SAMPLES and column.map(_is_array).any():
                column = column.mask(column.map(_is_array))
                if column.isna().all():
                    continue
            # `map` would make floats of whole numbers that stand beside a gap.
            pairs = zip(column, column.isna(), strict=True)
            column = pd.Series([None if gap else _csv_cell(v) for v, gap in pairs], dtype=object)
        cells[_csv_cell(name)] = column
    # With all text quoted, a spreadsheet that splits on semicolons finds no formula within it.
    text = pd.DataFrame(cells).to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC)
    return text.encode(errors="replace")


def to_parquet(table: pd.DataFrame) -> bytes:
    pyarrow, columns = load_pyarrow(), {}
    for name, column in table.items():
        try:
            pyarrow.array(column, from_pandas=True)
            is_plain = not any(isinstance(value, dict) for value in column)
        except (pyarrow.ArrowException, OverflowError):  # A Parquet column has one type.
            is_plain = False
        columns[name] = column if is_plain else column.map(_as_text, na_action="ignore")
    buffer = io.BytesIO()
    pd.DataFrame(columns).to_parquet(buffer, index=False)
    return buffer.getvalue()


def _csv_cell(value: Any) -> Any:
    if isinstance(value, bool | numbers.Real | Decimal):
        return value
    text = _as_text(value)
    is_formula = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text


def _as_text(value: Any) -> str:
    value = value.tolist() if _is_array(value) else value
    if isinstance(value, list | tuple | dict):
        return json.dumps(plain(value), ensure_ascii=False)
    return str(value)


def _is_array(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0
