"""Plain charts for an experiment that has none of its own."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from gpunb import charts
from gpunb.record import Runs

MOST_ROWS = 40


def default_charts(runs: Runs) -> Iterator[alt.TopLevelMixin]:
    """For each table and source, the median time, or else the last numeric column, by its axes."""
    varying = runs.varying_parameters()  # Runs with different parameters did different work.
    settings = dict(zip(varying.index, _labels(varying), strict=True))
    for name in runs.names():
        entries = [e for record in runs.records for e in record["results"] if e["name"] == name]
        axes = list(dict.fromkeys(axis for entry in entries for axis in entry["axes"]))
        timed = any(entry["kind"] != "table" for entry in entries)
        for _, table in runs.table(name).groupby("source"):
            numeric = [column for column in table.select_dtypes("number") if column not in axes]
            if not numeric or (timed and table["median"].isna().all()):
                continue
            quantity = "median" if timed else numeric[-1]
            others = ["mode"] if timed else [c for c in table if c not in (quantity, "samples")]
            columns = [c for c in dict.fromkeys(axes + others) if c in table and c != "run_id"]
            telling = [column for column in columns if table[column].map(str).nunique() > 1]
            labels = [
                ", ".join(filter(None, (settings[run_id], label))) or name
                for run_id, label in zip(table["run_id"], _labels(table[telling]), strict=True)
            ]
            amounts = table[quantity].astype(float) * (1e6 if timed else 1)
            axis_title = "median time (µs)" if timed else quantity
            medians = amounts.groupby(pd.Index(labels), sort=False).median()
            yield _dots(name, table, medians, axis_title)


def _labels(columns: pd.DataFrame) -> list[str]:
    if columns.columns.empty:
        return [""] * len(columns)
    return [", ".join(f"{k}={v}" for k, v in row.items()) for row in columns.to_dict("records")]


def _dots(name: str, table: pd.DataFrame, amounts: pd.Series, axis_title: str) -> alt.Chart:
    cut = [f"first {MOST_ROWS} of {len(amounts):,}"] if len(amounts) > MOST_ROWS else []
    data = pd.DataFrame({"label": amounts.index, "amount": amounts.to_numpy()}).head(MOST_ROWS)
    return (
        alt.Chart(data, title=charts.title(name, table, *cut))
        .mark_point(filled=True, size=70, opacity=1)
        .encode(x=alt.X("amount:Q", title=axis_title), y=alt.Y("label:N", title=None, sort=None))
    )
