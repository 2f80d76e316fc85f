"""How a sweep and a tuning are shown. Nothing here changes what is measured or recorded."""

from collections import defaultdict
from typing import TYPE_CHECKING

import pandas as pd

from gpunb import charts
from gpunb.display import one_line
from gpunb.errors import InputError

if TYPE_CHECKING:
    import altair as alt

_MOST_DRAWN = 30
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


def setting_name(point: dict[str, object]) -> str:
    return ", ".join(f"{axis}={one_line(str(value), 30)}" for axis, value in point.items())


def ranking(table: pd.DataFrame, axes: list[str]) -> pd.DataFrame:
    """The few columns of `Tuned.table` that a notebook displays, with the fastest first."""
    ranked = table.sort_values("ratio", kind="stable")
    shown = ranked[[*axes, "outcome"]].assign(ratio=ranked["ratio"].round(4))
    shown["median (µs)"] = (ranked["median"] * 1e6).round(2)
    shown["samples"] = ranked["samples"].map(len, na_action="ignore").astype("Int64")
    return shown.astype(object).fillna("")


def ranking_chart(table: pd.DataFrame, points: list[dict[str, object]]) -> "alt.TopLevelMixin":
    """The fastest settings' times over the best one's, with their intervals."""
    import altair as alt

    timed = table.assign(setting=list(map(setting_name, points))).query("status == 'ok'")
    data = timed.sort_values("ratio", kind="stable").head(_MOST_DRAWN)
    is_near = data["ratio"] <= max(2, *data["ratio"].head(2))
    data = data.loc[is_near, ["setting", "outcome", "ratio", "ratio_low", "ratio_high"]]
    # A loser's few samples can give an interval that would squeeze all the rest.
    data["ratio_high"] = data["ratio_high"].clip(upper=1.2 * data["ratio"].max())
    data["ratio_low"] = data["ratio_low"].clip(lower=0.8)
    scale = alt.Scale(type="log", nice=False, padding=15)
    colours = charts.series("outcome", ["best", "tie", "slower"])
    base = alt.Chart(data).encode(y=alt.Y("setting:N", title=None, sort=list(data["setting"])))
    time = alt.X("ratio:Q", title="time over the best setting's", scale=scale)
    spans = base.mark_rule().encode(x="ratio_low:Q", x2="ratio_high:Q", color=colours["color"])
    dots = base.mark_point(filled=True, size=60, opacity=1).encode(x=time, **colours)
    title = charts.title(f"The fastest {len(data)} of {len(table)} settings", timed)
    return alt.layer(dots, spans, title=title).properties(height=16 * len(data) + 20)
