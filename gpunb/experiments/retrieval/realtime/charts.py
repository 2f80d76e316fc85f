"""Charts of one real-time run."""

import altair as alt
import numpy as np
import pandas as pd

from gpunb import charts
from gpunb.experiments.retrieval.benchmark import OURS
from gpunb.experiments.retrieval.charts import latency_chart
from gpunb.experiments.retrieval.realtime.back_to_back import SEARCHES
from gpunb.experiments.retrieval.realtime.tables import LOOP, percentile
from gpunb.record import Run, Runs

_TIME_BINS = 80
_TAIL = (50, 75, 90, 95, 98, 99, 99.5, 99.8, 99.9, 99.99)
_RESPONSE = "lateness + latency (µs)"


def timeline(queries: pd.DataFrame) -> alt.TopLevelMixin:
    loops = _main_loops(queries)
    seconds = loops["frame"] / loops["rate"]
    step = max(seconds.max() / _TIME_BINS, 1 / loops["rate"].iloc[0])
    binned = loops.assign(at=(seconds / step).round() * step).groupby(["contender", "at"])
    data = binned["time"].agg(median="median", worst="max").round(1).reset_index()
    colour = charts.series("contender", loops["contender"])["color"]
    base = alt.Chart(data.round(3)).encode(x=alt.X("at:Q", title="time (s)"), color=colour)
    return alt.layer(
        base.mark_line().encode(y=_log_time("median")),
        base.mark_circle(size=14, opacity=0.7).encode(y=_log_time("worst")),
        *_budget_line(loops),
        title=charts.title("Latency over time: median and worst", loops, *_setting(loops)),
    )


def tail_chart(queries: pd.DataFrame) -> alt.TopLevelMixin:
    loops = _main_loops(queries)
    rows = [
        (name, 100 / (100 - p), round(percentile(loop["time"], p), 1))
        for name, loop in loops.groupby("contender", sort=False)
        for p in _TAIL
    ]
    data = pd.DataFrame(rows, columns=["contender", "one_in", "time"]).dropna()
    ticks = [2, 4, 10, 20, 100, 1000, 10000]
    axis = alt.Axis(values=ticks, labelExpr="'p' + (100 - 100 / datum.value)")
    x = alt.X("one_in:Q", title="percentile", axis=axis).scale(type="log", nice=False, padding=20)
    title = charts.title("The tail, as far as the sample supports it", loops, *_setting(loops))
    base = alt.Chart(data).encode(x=x, y=_log_time("time"))
    series = charts.series("contender", loops["contender"])
    line, points = base.mark_line().encode(color=series["color"]), base.mark_point(opacity=1)
    return alt.layer(line, points.encode(**series), *_budget_line(loops), title=title)


def size_chart(queries: pd.DataFrame, bytes_per_second: float | None) -> alt.TopLevelMixin:
    loops = _alike(queries, "wait", "keepalive")
    loops = _first_walk(loops)
    if loops["scope"].nunique() > 1:
        loops = loops.assign(contender=loops["contender"] + ", " + loops["scope"])
    keys = ["source", "device", "corpus", "dim", "k", "n", "contender"]
    medians = loops.groupby(keys, sort=False)["latency"].median().rename("median").reset_index()
    title = f"One search, paced at {loops['rate'].iloc[0]:g} Hz"
    return latency_chart(medians.rename(columns={"corpus": "dataset"}), bytes_per_second, title)


def speed_chart(back_to_back: pd.DataFrame, bytes_per_second: float | None) -> alt.TopLevelMixin:
    searches = back_to_back[back_to_back["operation"].isin(SEARCHES.values())]
    suffix = np.where(searches["operation"] == SEARCHES["episode"], ", episode", "")
    named = searches.assign(contender=searches["contender"] + suffix, dataset=searches["corpus"])
    return latency_chart(named, bytes_per_second, "One search, back to back")


def waiting_chart(run: Run | Runs) -> alt.TopLevelMixin:
    """A frame's first query is the one that meets the host and the card as the wait left them."""
    queries = run.table("queries")
    loops = _first_walk(_alike(queries[queries["n"] == queries["n"].max()], "scope"))
    firsts = loops.drop_duplicates([*LOOP, "frame"])
    if firsts["source"].iloc[0] == "gpu" and (firsts["wait"] != "rehearse").any():
        firsts = pd.concat([firsts, run.table("empty_kernel").assign(contender="an empty kernel")])
    firsts = firsts.assign(
        waiting=firsts["wait"] + np.where(firsts["keepalive"], " + keepalive", ""),
        time=firsts["latency"] * 1e6,
    )
    times = firsts.groupby(["waiting", "contender"], sort=False)["time"]
    data = times.agg(p50="median", p90=lambda time: percentile(time, 90)).round(1).reset_index()
    colour = charts.series("contender", data["contender"])["color"]
    base = alt.Chart(data, height=alt.Step(16)).encode(
        y=alt.Y("waiting:N", title=None, sort=None),
        yOffset=alt.YOffset("contender:N", sort=None),
    )
    x = alt.X("p50:Q", title="latency of a frame's first query (µs): p50, and a line to p90")
    x = x.axis(tickCount=6)
    return alt.layer(
        base.mark_bar().encode(x=x, color=colour),
        base.mark_rule(color="#333333").encode(x=x, x2="p90:Q"),
        title=charts.title("What the wait between frames costs", loops, _setting(loops)[0]),
    )


def graph_chart(queries: pd.DataFrame) -> alt.TopLevelMixin:
    ours = _alike(queries[queries["contender"] == OURS], "scope", "wait", "keepalive")
    medians = ours.groupby(["graph", "hops", "n"], sort=False)["latency"].median().reset_index()
    data = pd.DataFrame(
        {
            "walk": medians["graph"] + ", hops = " + medians["hops"].astype(str),
            "size": medians["n"].map("N = {:,}".format),
            "time": (medians["latency"] * 1e6).round(1),
        }
    )
    title = charts.title("What the graph costs", ours, f"{ours['rate'].iloc[0]:g} Hz")
    return (
        alt.Chart(data, title=title, height=alt.Step(24))
        .mark_point(size=60, opacity=1)
        .encode(
            x=alt.X("time:Q", title="p50 latency (µs)"),
            y=alt.Y("walk:N", title=None, sort=alt.EncodingSortField("time", op="max")),
            **charts.series("size", data["size"]),
        )
    )


def varies_graph(queries: pd.DataFrame) -> bool:
    return len(queries.loc[queries["contender"] == OURS, ["graph", "hops"]].drop_duplicates()) > 1


def varies_waiting(queries: pd.DataFrame) -> bool:
    return len(queries[["wait", "keepalive"]].drop_duplicates()) > 1


def _alike(queries: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """The loops that have the first value of each column."""
    names = list(columns)
    return queries[(queries[names] == queries[names].iloc[0]).all(axis=1)]


def _first_walk(loops: pd.DataFrame) -> pd.DataFrame:
    """The peers' loops, and ours with the first graph and number of hops."""
    is_first = loops.index.isin(_alike(loops, "graph", "hops").index)
    return loops[is_first | (loops["contender"] != OURS)]


def _main_loops(queries: pd.DataFrame) -> pd.DataFrame:
    """Each contender's first loop at the largest size."""
    largest = queries[queries["n"] == queries["n"].max()]
    loops = largest.merge(largest.drop_duplicates("contender")[LOOP])
    return loops.assign(time=(loops["lateness"] + loops["latency"]) * 1e6)


def _setting(loops: pd.DataFrame) -> tuple[str, str]:
    first = loops.iloc[0]
    keepalive = " + keepalive" if first["keepalive"] else ""
    return (
        f"N = {first['n']:,}, {first['rate']:g} Hz, hops = {first['hops']}",
        f"{first['wait']}{keepalive}",
    )


def _log_time(field: str) -> alt.Y:
    return alt.Y(f"{field}:Q", title=_RESPONSE).scale(type="log", nice=False, padding=16)


def _budget_line(loops: pd.DataFrame) -> list[alt.Chart]:
    budget = pd.DataFrame({"time": [loops["budget"].iloc[0] * 1e6], "label": "budget"})
    base = alt.Chart(budget).encode(y=_log_time("time"))
    return [
        base.mark_rule(color="#555555", strokeDash=[4, 4]),
        base.mark_text(align="left", x=4, dy=-7, color="#555555").encode(text="label:N"),
    ]
