"""Charts of false alarms against detection."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from gpunb import charts
from gpunb.experiments.comparison_quality import scores
from gpunb.record import Runs


def trade_off_chart(trade_off: pd.DataFrame) -> alt.TopLevelMixin:
    """For one number of runs a side. A line joins one rule's thresholds."""
    data = trade_off.groupby(["rule", "threshold"], sort=False)[
        ["false_alarms", "detection"]
    ].mean()
    runs, effect = trade_off["runs"].iloc[0], trade_off["effect"].iloc[0]
    title = charts.title(
        f"Stored runs, {runs} a side: top left is best", trade_off, "a point for each threshold"
    )
    return _against_false_alarms(data.reset_index(), effect, title)


def live_chart(trials: pd.DataFrame) -> alt.TopLevelMixin:
    """At the smallest dose, where the rules differ most."""
    changed = scores.on_changed(trials[trials["part"] == "dose"])
    size = changed["size"].min()
    data = scores.on_unchanged(trials[trials["part"] == "self"])[["rule", "false_alarms"]]
    data = data.merge(changed.loc[changed["size"] == size, ["rule", "detection"]])
    return _against_false_alarms(
        data, size, charts.title("Live comparisons: top left is best", trials)
    )


def summary_charts(runs: Runs) -> Iterator[alt.TopLevelMixin]:
    if "trials" in runs.names():
        yield live_chart(runs.table("trials"))
    if "trade_off" in runs.names():
        alike = ["device", "runs", "recordings", "warm_up", "stop", "effect"]
        yield from (trade_off_chart(table) for _, table in runs.table("trade_off").groupby(alike))


def _against_false_alarms(data: pd.DataFrame, effect: float, title: alt.Title) -> alt.TopLevelMixin:
    ticks = [0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1]
    x = alt.X("false_alarms:Q", title="false alarms on unchanged code (%)")
    y = alt.Y("detection:Q", title=f"{effect:.0%} changes found (%)")
    # A stricter threshold lowers both, so their sum orders a line even where one of them ties.
    base = alt.Chart(data.assign(place=data["false_alarms"] + data["detection"])).encode(
        x=x.scale(type="sqrt", domain=[0, 1]).axis(format=".0%", values=ticks),
        y=y.scale(domain=[0, 1]).axis(format=".0%"),
        order="place:Q",
    )
    return charts.lines(base, "rule", data["rule"], title)
