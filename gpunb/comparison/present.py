"""How a sweep is shown. Nothing here changes what is measured or recorded."""

from collections import defaultdict
from typing import TYPE_CHECKING

import pandas as pd

from gpunb import charts
from gpunb.display import one_line
from gpunb.errors import InputError

if TYPE_CHECKING:
    import altair as alt

_SHOWN = ("contender", "status", "verdict", "ratio", "median (µs)", "base (µs)", "source")


def sweep_table(table: pd.DataFrame, axes: list[str]) -> pd.DataFrame:
    """The few columns of `Sweep.table` that a notebook displays."""
    times = {"median (µs)": "median", "base (µs)": "base_median"}
    table = table.assign(**{k: (table[v] * 1e6).round(2) for k, v in times.items() if v in table})
    return table[[name for name in (*axes, *_SHOWN) if name in table]].astype(object).fillna("")


def sweep_warnings(table: pd.DataFrame, axes: list[str]) -> list[str]:
    """Each once, with the rows that it concerns."""
    places = defaultdict(list)
    for row in table.to_dict("records"):
        if isinstance(text := row.get("warnings"), str) and text:
            places[text].append(
                ", ".join([str(row["contender"]), *(f"{a}={row[a]}" for a in axes)])
            )
    return [f"Warning ({one_line('; '.join(rows), 100)}): {text}" for text, rows in places.items()]


def sweep_chart(table: pd.DataFrame, axes: list[str]) -> "alt.TopLevelMixin":
    """Median time against the first axis, with a line for each contender and other setting."""
    import altair as alt

    table = table.query("status == 'ok'")
    if table.empty:
        raise InputError("Every point ran out of memory or failed, so there is nothing to draw.")
    first, *others = axes or ["contender"]
    mixed = ["source"] if table["source"].nunique() > 1 else []
    labels = table[["contender", *others, *mixed]].astype(str).agg(", ".join, axis=1)
    numeric = table[first].dtype.kind in "iuf" and (table[first] > 0).all()
    x = table[first] if numeric else table[first].astype(str)
    data = pd.DataFrame({"x": x, "line": labels, "time": table["median"] * 1e6})
    log = alt.Scale(type="log", nice=False, padding=15)
    base = alt.Chart(data).encode(
        x=charts.size_axis("x", x, first) if numeric else alt.X("x:N", title=first, sort=None),
        y=alt.Y("time:Q", title="median time (µs)", scale=log),
    )
    return charts.lines(base, "line", labels, charts.title(f"Time against {first}", table))
