"""What is shown of timer_accuracy runs: each timer's errors, in microseconds."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from gpunb import charts
from gpunb.display import markdown_text
from gpunb.presentation import OURS, Headline, Presentation, best_table, scored_headline
from gpunb.record import Runs

TOLERANCE = 1.5  # µs
RELATIVE_TOLERANCE = 0.02
_GREY = "#E4E4E4"


def spin_errors(spins: pd.DataFrame) -> pd.DataFrame:
    """From the table `spins`, give each timer's reading and error for each duration, in µs."""
    medians = spins.groupby(["timer", "duration"], sort=False)["median"].median().reset_index()
    true, read = medians["duration"] * 1e6, medians["median"] * 1e6
    columns = {"timer": medians["timer"], "true": true, "read": read, "error": read - true}
    return pd.DataFrame(columns).round(2)


def cupti_errors(readings: pd.DataFrame) -> pd.DataFrame:
    """From the table `cupti`, give both timers' readings, their gap and its allowance, in µs."""
    table = readings.pivot_table("median", ["work", "mode"], "timer", "median", sort=False) * 1e6
    table["error"] = table[OURS] - table["CUPTI"]
    table["allowed"] = (table["CUPTI"] * RELATIVE_TOLERANCE).clip(lower=TOLERANCE)
    return table.round(2).rename_axis(columns=None).reset_index()


def reading(spins: pd.DataFrame, readings: pd.DataFrame | None) -> str:
    """Sum up the tables `spins` and `cupti` in Markdown. `readings` is None without CUPTI."""
    worst = spin_errors(spins).groupby("timer", sort=False)["error"].agg(lambda e: e.abs().max())
    lines = [f"On {markdown_text(spins['device'].iloc[0])}, the largest error on a spin was:", ""]
    for timer, error in worst.items():
        verdict = "within" if error <= TOLERANCE else "outside"
        lines.append(f"- {markdown_text(timer)}: **{error:.2f} µs**, {verdict} {TOLERANCE} µs")
    if readings is None:
        return "\n".join(
            [*lines, "", "CUPTI was not consulted: it needs `peers`, a GPU and PyTorch."]
        )
    errors = cupti_errors(readings)
    agreed = (errors["error"].abs() <= errors["allowed"]).sum()
    closing = (
        f"`measure` agreed with CUPTI, to {TOLERANCE} µs or {RELATIVE_TOLERANCE:.0%}, in "
        f"**{agreed} of {len(errors)}** cases."
    )
    return "\n".join([*lines, "", closing])


def spin_chart(spins: pd.DataFrame) -> alt.TopLevelMixin:
    """Draw each timer's error on work of known length, from one device's table `spins`."""
    data = spin_errors(spins)
    data["spin"] = data["true"].map("{:g} µs spin".format)
    data["allowed"] = TOLERANCE
    title = charts.title("Timers on work of known length", spins, f"grey: ±{TOLERANCE} µs")
    return _error_chart(data, "timer", "spin", "reading − true time (µs)", title)


def cupti_chart(readings: pd.DataFrame) -> alt.TopLevelMixin:
    """Draw how far `measure` lies from CUPTI on each workload, from one device's table `cupti`."""
    title = charts.title("measure against CUPTI", readings, f"grey: ±{TOLERANCE} µs or 2%")
    return _error_chart(cupti_errors(readings), "work", "mode", "measure − CUPTI (µs)", title)


def _error_chart(
    data: pd.DataFrame, row: str, series: str, axis: str, title: alt.Title
) -> alt.TopLevelMixin:
    base = alt.Chart(data.assign(least=-data["allowed"]), height=alt.Step(30))
    base = base.encode(y=alt.Y(f"{row}:N", title=None, sort=None))
    band = base.mark_bar(color=_GREY).encode(x=alt.X("least:Q", title=axis), x2="allowed:Q")
    points = base.mark_point(size=80, strokeWidth=2, opacity=1)
    points = points.encode(x="error:Q", **charts.series(series, data[series]))
    return alt.layer(band, points, title=title)


def _charts(runs: Runs) -> Iterator[alt.TopLevelMixin]:
    yield spin_chart(runs.table("spins"))
    if "cupti" in runs.names():
        yield cupti_chart(runs.table("cupti"))


def _headline(runs: Runs) -> Headline:
    spins = best_table(runs, "spins")
    errors = spin_errors(spins)
    timers = errors["timer"].mask(errors["timer"].str.startswith(OURS), OURS)  # in any mode
    worst = errors["error"].abs().groupby(timers).max()
    return scored_headline(
        "Largest error on a known duration", spins, worst, OURS, "{:.2f} µs".format
    )


PRESENTATION = Presentation(headline=_headline, charts=_charts, results=("spins",))
