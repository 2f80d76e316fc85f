"""Results as they are stored in a record, and as the tables that they are read back into."""

import dataclasses
import datetime
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from gpunb.comparison import Comparison
from gpunb.errors import InputError, suggest
from gpunb.privacy import scrub
from gpunb.record.format import SOURCES, Record
from gpunb.timing.measurement import Measurement

Entry = dict[str, Any]

_RESERVED = ("run_id", "experiment")
_SAMPLE_FIELDS = ("samples", "sm_clocks", "throttled_samples")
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


def to_frame(entry: Entry, record: Record) -> pd.DataFrame:
    device = record["device"]["name"]
    if entry["kind"] != "table":
        result = _timed_result(entry)
        frame = result.to_frame()
        measurement = result.new if isinstance(result, Comparison) else result
        device = device if measurement.source == record["device"]["kind"] else measurement.device
    else:
        frame = pd.DataFrame({column["name"]: _from_column(column) for column in entry["columns"]})
    labels = {"run_id": record["run_id"], "experiment": record["experiment"], "device": device}
    labels = {key: value for key, value in labels.items() if key not in frame} | entry["axes"]
    front = pd.DataFrame({key: [value] * len(frame) for key, value in labels.items()})
    return pd.concat([front, frame.drop(columns=list(labels), errors="ignore")], axis=1)


def measurements_in(entry: Entry) -> list[tuple[dict[str, Any], Measurement]]:
    """Each with its axes. A comparison holds two, and a table none."""
    if entry["kind"] == "table":
        return []
    result = _timed_result(entry)
    if isinstance(result, Measurement):
        return [(entry["axes"], result)]
    return [(entry["axes"] | {"side": side}, getattr(result, side)) for side in ("base", "new")]


def table_of(records: list[Record], name: str) -> pd.DataFrame:
    entries = [(entry, record) for record in records for entry in record["results"]]
    frames = [to_frame(entry, record) for entry, record in entries if entry["name"] == name]
    if not frames:
        names = (entry["name"] for entry, _ in entries)
        raise InputError(f"No result is named {name!r}. {suggest(name, names)}")
    return pd.concat(frames, ignore_index=True)


def _timed_result(entry: Entry) -> Measurement | Comparison:
    def measurement(stored: dict[str, Any]) -> Measurement:
        arrays: dict[str, Any] = {key: np.array(stored[key], float) for key in _SAMPLE_FIELDS}
        return Measurement(**stored | arrays)

    stored = entry[entry["kind"]]
    if entry["kind"] == "measurement":
        return measurement(stored)
    sides = {side: measurement(stored[side]) for side in ("base", "new")}
    return Comparison(**stored | sides | {"interval": tuple(stored["interval"])})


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


def _from_column(column: dict[str, Any]) -> pd.Series:
    values = column["values"]
    if column["type"] == "float":
        return pd.Series(np.array(values, object).astype(float))
    if column["type"] == "datetime":
        zoned = any(value[-6] in "+-" for value in values if value)
        return pd.Series(pd.to_datetime(values, format="ISO8601", utc=zoned))
    if None in values and column["type"] != "object":
        return pd.Series(values, dtype="Int64" if column["type"] == "int" else "boolean")
    return pd.Series(values)
