"""Charts of timer errors. Each takes results from one device."""

import altair as alt
import pandas as pd

from gpunb import charts
from gpunb.experiments.timer_accuracy.reading import TOLERANCE, cupti_errors, spin_errors
from gpunb.record import Runs

_GREY = "#E4E4E4"


def spin_chart(spins: pd.DataFrame) -> alt.TopLevelMixin:
    data = spin_errors(spins)
    data["spin"] = data["true"].map("{:g} µs spin".format)
    data["allowed"] = TOLERANCE
    title = charts.title("Timers on work of known length", spins, f"grey: ±{TOLERANCE} µs")
    return _errors(data, "timer", "spin", "reading − true time (µs)", title)


def cupti_chart(readings: pd.DataFrame) -> alt.TopLevelMixin:
    title = charts.title("measure against CUPTI", readings, f"grey: ±{TOLERANCE} µs or 2%")
    return _errors(cupti_errors(readings), "work", "mode", "measure − CUPTI (µs)", title)


def summary_charts(runs: Runs) -> list[alt.TopLevelMixin]:
    drawn: list[alt.TopLevelMixin] = [spin_chart(runs.table("spins"))]
    return [*drawn, cupti_chart(runs.table("cupti"))] if "cupti" in runs.names() else drawn


def _errors(
    data: pd.DataFrame, row: str, series: str, axis: str, title: alt.Title
) -> alt.TopLevelMixin:
    base = alt.Chart(data.assign(least=-data["allowed"]), height=alt.Step(30))
    base = base.encode(y=alt.Y(f"{row}:N", title=None, sort=None))
    band = base.mark_bar(color=_GREY).encode(x=alt.X("least:Q", title=axis), x2="allowed:Q")
    points = base.mark_point(size=80, strokeWidth=2, opacity=1)
    points = points.encode(x="error:Q", **charts.series(series, data[series]))
    return alt.layer(band, points, title=title)
