"""The one Altair theme, and a way to show charts that survives in a saved notebook."""

import base64
import importlib.util
import json
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from gpunb.display import one_line
from gpunb.drawing import PNG_SCALE, RENDERER, CannotDraw, printable_json
from gpunb.errors import InputError
from gpunb.files import CASE_VARIABLE

if TYPE_CHECKING:
    import altair as alt

# JupyterLab draws version 6 specifications, but only under the label of version 5.
VEGA_LITE = "application/vnd.vegalite.v5+json"
PNG = "image/png"
# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#F0E442"]

# Every colour is given, or JupyterLab's dark theme would put its white text on our white ground.
_INK, _RULE = "#1A1A1A", "#888888"
THEME: dict[str, Any] = {
    "background": "white",
    "font": "sans-serif",
    "view": {"continuousWidth": 460, "continuousHeight": 260, "stroke": None},
    "range": {"category": COLOURS, "ramp": {"scheme": "viridis"}, "heatmap": {"scheme": "viridis"}},
    "mark": {"color": COLOURS[0]},
    "style": {name: {"fill": _INK} for name in ("guide-label", "guide-title", "group-title")},
    "title": {
        "color": _INK,
        "anchor": "start",
        "fontSize": 14,
        "subtitleColor": "#555555",
        "offset": 10,
    },
    "axis": {
        "domainColor": _RULE,
        "tickColor": _RULE,
        "gridColor": "#E8E8E8",
        "labelFontSize": 11,
        "labelLimit": 260,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
    },
    "legend": {"labelFontSize": 11, "labelLimit": 260, "titleFontWeight": "normal"},
    "header": {"labelFontSize": 12},
}


def show(*charts: "alt.TopLevelMixin | dict[str, Any]") -> None:
    """Display Altair charts in gpunb's theme, each as Vega-Lite and as a picture.

    The picture is what GitHub and an untrusted notebook show. It needs vl-convert-python; without
    that, `gpunb render` can add it later.

    Args:
        *charts: Altair charts, or what `specification` made of them. Each keeps all its rows.

    Example:
        >>> gpunb.charts.show(altair.Chart(table).mark_line().encode(x="n", y="median"))
    """
    from IPython.display import display

    for chart in charts:
        data, metadata = mime_bundle(chart)
        display(data, metadata=metadata, raw=True)


def specification(chart: "alt.TopLevelMixin") -> dict[str, Any]:
    """The chart in Vega-Lite, in the theme, with all its rows."""
    import altair as alt

    with alt.theme.enable("none"), alt.data_transformers.enable("default", max_rows=None):
        spec = chart.to_dict()
    spec["config"] = alt.utils.update_nested(THEME, spec.get("config", {}), copy=True)
    return json.loads(printable_json(spec))


def to_svg(spec: dict[str, Any]) -> str:
    return RENDERER.draw(spec, "svg").decode()


def mime_bundle(
    chart: "alt.TopLevelMixin | dict[str, Any]",
) -> tuple[dict[str, Any], dict[str, Any]]:
    spec = chart if isinstance(chart, dict) else specification(chart)
    data = {VEGA_LITE: spec, "text/plain": "[a chart; `gpunb render` adds its picture]"}
    metadata: dict[str, Any] = {}
    if can_draw() and CASE_VARIABLE not in os.environ:  # A batch draws once it has cleaned it.
        try:
            add_picture(data, metadata)
        except CannotDraw as fault:
            data["text/plain"] = f"[a chart that could not be drawn. {one_line(fault, 200)}]"
    return data, metadata


def can_draw() -> bool:
    return importlib.util.find_spec("vl_convert") is not None


def add_picture(data: dict[str, Any], metadata: dict[str, Any], is_patient: bool = False) -> None:
    """Draw the Vega-Lite chart of one notebook output into that output."""
    if not can_draw():
        raise InputError("Drawing charts needs vl-convert. Run `pip install vl-convert-python`.")
    png = RENDERER.draw(data[VEGA_LITE], "png", is_patient)
    data[PNG] = base64.b64encode(png).decode()
    data["text/plain"] = "[a chart]"
    metadata[PNG] = {"width": round(int.from_bytes(png[16:20]) / PNG_SCALE)}


def title(text: str, table: Any, *details: str, pooled: bool = True) -> "alt.Title":
    """Make a chart's title, whose second line says where the numbers came from.

    Args:
        text: The first line.
        table: The rows that are drawn, as `Runs.table` gave them.
        *details: More for the second line, such as the sizes.
        pooled: Whether the chart shows the median of the runs. If so, the title counts them.

    Returns:
        An Altair title.

    Example:
        >>> altair.Chart(times, title=gpunb.charts.title("Time to sort", times))
    """
    import altair as alt

    origins = table[["source", "device"]].astype(str).drop_duplicates().itertuples(index=False)
    parts = [f"{source}: {device}" for source, device in origins]
    runs = table["run_id"].nunique() if "run_id" in table else 1
    median = [f"median of {runs} runs"] if runs > 1 and pooled else []
    return alt.Title(text, subtitle=" · ".join([*parts, *details, *median]))


def series(field: str, names: Iterable[str]) -> dict[str, Any]:
    """Colour and shape encodings that share one legend, in the order of `names`."""
    import altair as alt

    scale = alt.Scale(domain=list(dict.fromkeys(names)))
    return {
        "color": alt.Color(f"{field}:N", scale=scale, title=None),
        "shape": alt.Shape(f"{field}:N", scale=scale, title=None),
    }


def lines(
    base: "alt.Chart",
    field: str,
    names: Iterable[str],
    title: "alt.Title",
    size: int = 60,
    filled: bool = False,
) -> Any:
    """A line with points for each value of `field`, on a chart whose x and y are encoded."""
    import altair as alt

    encodings = series(field, names)
    line = base.mark_line().encode(color=encodings["color"])
    dots = base.mark_point(size=size, opacity=1, filled=filled).encode(**encodings)
    return alt.layer(line, dots, title=title)


def size_axis(field: str, sizes: Iterable[float], title: str) -> "alt.X":
    """A logarithmic x axis with a tick at each of `sizes`."""
    import altair as alt

    scale = alt.Scale(type="log", nice=False, padding=20)
    ticks = sorted(set(map(float, sizes)))
    axis = alt.Axis(values=ticks, format=".3~s", labelOverlap="greedy", labelSeparation=4)
    return alt.X(f"{field}:Q", title=title, scale=scale, axis=axis)
