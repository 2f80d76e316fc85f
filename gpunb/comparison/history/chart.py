"""Draws one benchmark's history."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from gpunb import charts
from gpunb.display import one_line

if TYPE_CHECKING:
    import altair as alt

_TIME_UNITS = (("s", 1), ("ms", 1e-3), ("µs", 1e-6))
_MOST_NAMED = 4  # steps; the text of more would overlap
_LINE_HEIGHT = 13  # pixels


def history_chart(
    levels: pd.DataFrame, steps: pd.DataFrame, title: "str | alt.Title", unit: str
) -> "alt.TopLevelMixin":
    """`steps` has the index, earliest, latest, ratio, label, cause and reason of each."""
    import altair as alt

    scale, heading = 1.0, unit
    if unit == "s":
        typical = levels["seconds"].median()
        unit, scale = next((pair for pair in _TIME_UNITS if typical >= pair[1]), _TIME_UNITS[-1])
        heading = f"time ({unit})"
    data = levels.assign(
        value=levels["seconds"] / scale,
        fitted=levels["fitted"] / scale,
        stretch=levels["index"].isin(steps["index"]).cumsum(),
    )
    first, last = int(levels["index"].min()), int(levels["index"].max())
    x = alt.X("index:Q", title="revision, oldest first").axis(tickMinStep=1, format=",d")
    x = x.scale(domain=[first - 1, last + 1], nice=False)
    y: dict[str, Any] = {"title": heading, "scale": alt.Scale(zero=False, padding=20)}
    dots = alt.Chart(data).mark_point(size=30 if len(data) < 200 else 6)
    line = alt.Chart(data.dropna()).mark_line(color="black", strokeWidth=1)
    layers = [
        dots.encode(x, alt.Y("value:Q", **y), tooltip=["label:N", "value:Q", "processes:Q"]),
        line.encode(x, alt.Y("fitted:Q", **y), detail="stretch:N"),
    ]
    if len(steps):
        layers += _step_marks(steps, x, (first + last) / 2)
    return alt.layer(*layers, title=title)


def _step_marks(steps: pd.DataFrame, x: "alt.X", middle: float) -> list["alt.Chart"]:
    """A band over the revisions that may hold each step's cause, and the largest steps' names."""
    import altair as alt

    causes = alt.Scale(domain=list(steps["cause"].unique()), range=charts.COLOURS[1:])
    bands = steps.assign(index=steps["earliest"] - 0.5, end=steps["latest"] + 0.5)
    fill = alt.Fill("cause:N", scale=causes, title="put down to")
    band = alt.Chart(bands).mark_rect(opacity=0.35, strokeWidth=1)
    stroke = alt.Stroke("cause:N", scale=causes, title="put down to")
    marks = [band.encode(x, x2="end:Q", fill=fill, stroke=stroke, tooltip="reason:N")]
    largest = steps.loc[(steps["ratio"] - 1).abs().nlargest(_MOST_NAMED).index].sort_index()
    for line, step in enumerate(largest.to_dict("records"), 1):
        text = f"{step['ratio'] - 1:+.1%} at {one_line(step['label'], 30)}"
        side: dict[str, Any] = {"align": "left", "dx": 6}
        if step["index"] > middle:
            side = {"align": "right", "dx": -6}
        name = alt.Chart(pd.DataFrame({"index": [step["index"]], "text": [text]}))
        name = name.mark_text(color="black", fontSize=10, **side)
        marks.append(name.encode(x, y=alt.value(-line * _LINE_HEIGHT + 6), text="text:N"))
    return marks
