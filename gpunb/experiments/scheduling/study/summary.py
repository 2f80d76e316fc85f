"""What the summary notebook and the report show of stored runs: the last of each part."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from gpunb import charts
from gpunb.experiments.scheduling.charts import index_chart, timeline
from gpunb.experiments.scheduling.study import trial
from gpunb.experiments.scheduling.study.answers import answers
from gpunb.experiments.scheduling.study.stored import MINE, Case, cases_in
from gpunb.record import Runs


def summary_charts(runs: Runs) -> Iterator[alt.TopLevelMixin]:
    if last := _last_with(runs, "starts"):
        yield trial_chart(last.table("starts"))
    cases = _cases(runs)
    if "7" in cases:
        yield index_chart(*cases["7"].tables)
    if MINE in cases:
        yield timeline(*cases[MINE].tables, title="Your scenario")
    elif last := _last_with(runs, "simulated"):
        yield timeline(last.table("simulated"), title="Your scenario")


def summary_tables(runs: Runs) -> Iterator[tuple[str, pd.DataFrame]]:
    if len(table := answers(_cases(runs))):
        yield "The tests of the last run", table
    if last := _last_with(runs, "starts"):
        shares = trial.scores(last.table("starts")).set_index("method")
        yield "Agreement on random scenarios", shares.map("{:.1%}".format).reset_index()


def trial_chart(starts: pd.DataFrame) -> alt.TopLevelMixin:
    shares = trial.scores(starts).rename(
        columns=lambda name: name.replace("_sm", "_SM").replace("_", " ")
    )
    data = shares.melt("method", var_name="what", value_name="share")
    base = alt.Chart(data, width=380, height=76).encode(
        x=alt.X("share:Q", title="share that matches the card")
        .axis(format="%")
        .scale(domain=[0, 1]),
        y=alt.Y("method:N", title=None, sort=list(shares["method"])),
    )
    bars = base.mark_bar().encode(
        color=charts.series("method", shares["method"])["color"].legend(None)
    )
    labels = base.mark_text(align="left", dx=3).encode(text=alt.Text("share:Q", format=".1%"))
    rows = alt.Row("what:N", title=None, sort=list(shares.columns[1:]))
    rows = rows.header(labelAngle=0, labelOrient="top", labelAnchor="start")
    title = charts.title(f"{starts['scenario'].nunique()} random scenarios", starts)
    return alt.layer(bars, labels).facet(row=rows).properties(title=title)


def _cases(runs: Runs) -> dict[str, Case]:
    last = _last_with(runs, "blocks")
    return cases_in(last) if last else {}


def _last_with(runs: Runs, table: str) -> Runs | None:
    having = [r for r in runs.records if any(entry["name"] == table for entry in r["results"])]
    return Runs(having[-1:]) if having else None
