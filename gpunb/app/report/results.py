"""The results of like runs, as tables for a person to read."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from gpunb.app.report.blocks import Block, Heading, Table, Text
from gpunb.comparison.verdict import describe_interval
from gpunb.display import counted, quantity
from gpunb.record import Runs
from gpunb.record.format import Record
from gpunb.record.tables import row_count, table_of

MOST_ROWS = 200
_MOST_TABLES = 50
_MOST_WARNINGS = 5
_WIDEST = 30  # characters of parameters on each row; more are listed once, and numbered
_SETTING = "setting no."
_RATES = {"bytes_per_second": ("bandwidth", "B/s"), "flops_per_second": ("arithmetic", "FLOP/s")}


def result_blocks(runs: Runs) -> Iterator[Block]:
    settings = runs.settings()
    if sum(max(len(name), column.str.len().max()) for name, column in settings.items()) > _WIDEST:
        yield Heading("Settings", 3)
        numbers = settings.groupby(list(settings), sort=False).ngroup() + 1
        yield as_table(pd.concat([numbers.rename(_SETTING), settings], axis=1).drop_duplicates())
        settings = numbers.to_frame(_SETTING)
    parts: dict[tuple[str, bool], list[Record]] = defaultdict(list)
    for record in runs.records:
        for entry in record["results"]:
            parts[entry["name"], entry["kind"] == "table"].append(record | {"results": [entry]})
    for (name, is_plain), records in list(parts.items())[:_MOST_TABLES]:
        yield Heading(name, 3)
        yield from (_plain if is_plain else _timed)(name, records, settings)
    if rest := len(list(parts)[_MOST_TABLES:]):
        yield Text(f"There is no room for {counted(rest, 'more table')}. Export them as CSV.")


def as_table(frame: pd.DataFrame, total: int = 0) -> Table:
    rows = [list(map(_cell, row)) for row in frame.head(MOST_ROWS).itertuples(index=False)]
    return Table(list(map(str, frame.columns)), rows, total or len(frame))


def _plain(name: str, records: list[Record], settings: pd.DataFrame) -> Iterator[Block]:
    lengths = [row_count(record["results"][0]) for record in records]
    shown = table_of(records[: np.searchsorted(np.cumsum(lengths), MOST_ROWS) + 1], name)
    table, added = _with_settings(shown.head(MOST_ROWS), settings, records[0])
    if not settings.loc[table["run_id"].unique()].assign(all=0).duplicated().any():
        table = table.drop(columns="run_id")  # The settings tell the runs apart.
    labels = [column for column in table if column in (*added, "source", "device")]
    yield from _without_constants(table, labels, sum(lengths))


def _timed(name: str, records: list[Record], settings: pd.DataFrame) -> Iterator[Block]:
    """A row for each thing timed, over all its repeats."""
    table, added = _with_settings(table_of(records, name), settings, records[0])
    axes = [axis for record in records for axis in record["results"][0]["axes"]]
    keys = [k for k in dict.fromkeys([*added, *axes, "mode", "source", "device"]) if k in table]
    labels = table[keys].astype(object).map(_label)
    groups = list(labels.groupby(keys, sort=False).groups.values())
    figures = pd.DataFrame([_figures(table.loc[rows]) for rows in groups[:MOST_ROWS]])
    labels = labels.loc[[rows[0] for rows in groups[:MOST_ROWS]]].reset_index(drop=True)
    labels.columns = [f"{key} (label)" if key in figures else key for key in keys]
    yield from _without_constants(labels.join(figures), list(labels), len(groups))
    for warning in list(filter(None, table["warnings"].unique()))[:_MOST_WARNINGS]:
        yield Text(f"Warning: {warning}")


def _figures(repeats: pd.DataFrame) -> dict[str, str]:
    times, first = repeats["median"], repeats.iloc[0]
    figures = {"median": quantity(times.median(), "s")}
    if len(repeats) > 1:
        spread = f"{quantity(times.min(), 's')} to {quantity(times.max(), 's')}"
        figures |= {"repeats": f"{len(repeats):,}", "range": spread}
    elif pd.notna(first.get("low")):
        figures["95% interval"] = f"{quantity(first['low'], 's')} to {quantity(first['high'], 's')}"
    for column, (label, unit) in _RATES.items():
        if column in repeats and repeats[column].notna().any():
            figures[label] = quantity(repeats[column].median(), unit)
    if "ratio" in repeats and "base_median" in repeats and repeats["ratio"].notna().any():
        figures["base"] = quantity(repeats["base_median"].median(), "s")
        figures["change"] = f"{repeats['ratio'].median() - 1:+.2%}"
        if len(repeats) == 1:
            figures["change"] += (
                f" ({describe_interval((first['ratio_low'], first['ratio_high']))})"
            )
        counts = Counter(repeats["verdict"].dropna())
        tally = (f"{count} {word}" if len(repeats) > 1 else word for word, count in counts.items())
        figures["verdict"] = ", ".join(tally)
    return figures


def _with_settings(
    table: pd.DataFrame, settings: pd.DataFrame, record: Record
) -> tuple[pd.DataFrame, list[str]]:
    """Also gives the columns that it added. What the section's title says is taken out."""

    def repeats(name: str, values: Any) -> bool:
        return name in table and bool((table[name].astype(object).map(str) == values).all())

    said = [
        key for key in ("experiment", "variant") if record.get(key) and repeats(key, record[key])
    ]
    own = settings.reindex(table["run_id"]).set_axis(table.index)
    own = own.drop(columns=[name for name in own if repeats(name, own[name])])
    own.columns = [f"parameters.{name}" if name in table else name for name in own]
    return pd.concat([own, table.drop(columns=said)], axis=1), list(own)


def _without_constants(frame: pd.DataFrame, labels: list[str], total: int) -> Iterator[Block]:
    """Labels that every row shares are said once, above the table."""
    shared = [label for label in labels if frame[label].map(_label).nunique() == 1]
    if said := ", ".join(f"{label}={frame[label].iloc[0]}" for label in shared):
        yield Text(said if total == len(frame) else f"In the rows shown, {said}")
    if len(shared) < len(frame.columns):
        yield as_table(frame.drop(columns=shared), total)


def _label(value: Any) -> str:
    """Unlike a figure, it is never rounded."""
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.12g}"
    return "" if value is None or value is pd.NA else str(value)


def _cell(value: Any) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:.15g}" if value.is_integer() else f"{value:.6g}"
    return str(value)
