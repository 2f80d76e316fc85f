"""Results as they are stored in a record."""

import dataclasses
import datetime
import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from gpunb.comparison import Comparison
from gpunb.errors import InputError, suggest
from gpunb.privacy import scrub
from gpunb.record.format import SOURCES
from gpunb.timing.measurement import Measurement

Entry = dict[str, Any]

_RESERVED = ("run_id", "experiment")
_COLUMN_TYPES = {"f": "float", "i": "int", "u": "int", "b": "bool", "M": "datetime"}


def plain(value: Any) -> Any:
    """`value` in JSON's types, fit to be shared. What JSON has no type for becomes text."""
    if isinstance(value, datetime.date):
        return None if value is pd.NaT else value.isoformat()
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if value is None or value is pd.NA:
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, bool | int | float):
        return value
    if isinstance(value, Mapping):
        return {scrub(str(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    return scrub(str(value))


def to_entry(name: str, result: Any, axes: dict[str, Any], default_source: str) -> Entry:
    if isinstance(result, Measurement | Comparison):
        kind = "measurement" if isinstance(result, Measurement) else "comparison"
        entry = {"kind": kind, kind: plain(dataclasses.asdict(result))}
        taken = set(result.summary()) - {"mode"} | {"source", "device"}
    else:
        frame = _as_frame(result)
        if "source" not in frame:
            axes = {"source": default_source} | axes
        for source in [axes["source"]] if "source" in axes else frame["source"].unique():
            if source not in SOURCES:
                raise InputError(
                    f"source says where numbers came from, and cannot be {source!r}. "
                    f"{suggest(source, SOURCES)}"
                )
        entry = {"kind": "table", "columns": [_to_column(*pair) for pair in frame.items()]}
        taken = set(frame.columns)
    if clashes := (taken & set(axes)) | (set(_RESERVED) & (taken | set(axes))):
        raise InputError(f"The table {name!r} already has a column {min(clashes)!r}. Rename yours.")
    return {"name": name, "axes": plain(axes), **entry}


def _as_frame(result: Any) -> pd.DataFrame:
    frame = result if isinstance(result, pd.DataFrame) else None
    if frame is None and hasattr(result, "to_frame"):
        frame = result.to_frame()
    if frame is None:
        raise InputError(
            f"A result must come from gpunb or be a DataFrame, not {type(result).__name__}. "
            'Wrap a value as pandas.DataFrame({"name": [value]}).'
        )
    frame = frame.set_axis([_column_name(label) for label in frame.columns], axis=1)
    counts_rows = frame.index.names == [None] and set(frame.index) == set(range(len(frame)))
    frame = frame.reset_index(drop=counts_rows, allow_duplicates=True)
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"The table has two columns named {twice!r}. Rename one.")
    return frame


def _column_name(label: Any) -> str:
    return "_".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)


def _to_column(name: str, column: pd.Series) -> dict[str, Any]:
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    kind = _COLUMN_TYPES.get(column.dtype.kind, "object")
    return {"name": scrub(name), "type": kind, "values": plain(column.tolist())}
