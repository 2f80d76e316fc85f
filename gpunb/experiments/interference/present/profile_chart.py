"""Draws `Profile.chart()`. It takes a table, so that it need not import `profiles`."""

import altair as alt
import pandas as pd

from gpunb import charts


def profile_chart(data: pd.DataFrame) -> alt.TopLevelMixin:
    """Bars for one profile's rows of `by_resource`, in their order."""
    order = data["resource"].tolist()
    base = alt.Chart(data, width=220).encode(y=alt.Y("resource:N", title=None, sort=order))
    suffers = base.mark_bar().encode(
        x=alt.X("suffers:Q", title="suffers: its slowdown (×)").scale(zero=False),
        x2=alt.datum(1),
    )
    presses = base.mark_bar(color=charts.COLOURS[1]).encode(
        x=alt.X("presses:Q", title="presses: its demand").scale(domain=[0, 1]).axis(format="%"),
        y=alt.Y("resource:N", sort=order, axis=None),
    )
    title = charts.title("Beside each stressor", data)
    return alt.hconcat(suffers, presses, title=title).resolve_scale(y="shared")
