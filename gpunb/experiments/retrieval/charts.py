"""Charts of retrieval runs. Each takes results from one device and one workload."""

import math
from collections.abc import Iterator

import altair as alt
import pandas as pd

from gpunb import charts
from gpunb.experiments.retrieval.benchmark import OURS
from gpunb.experiments.retrieval.request import STAGES
from gpunb.record import Runs

_WORKLOAD = ["dataset", "dim", "k"]
_MOST_BARS = 20


def latency_chart(
    latency: pd.DataFrame,
    bytes_per_second: float | None = None,
    title: str = "One search, host to host",
) -> alt.TopLevelMixin:
    data = _microseconds(latency, "contender")
    names = data["contender"].tolist()
    x, y = (
        _size_axis(data),
        alt.Y("time:Q", title="p50 latency (µs)").scale(type="log", nice=False, padding=12),
    )
    series = charts.series("contender", sorted(names, key=lambda name: not name.startswith(OURS)))
    base = alt.Chart(data).encode(x=x, y=y)
    layers = [
        base.mark_line().encode(color=series["color"]),
        base.mark_point(filled=True, size=55, opacity=1).encode(**series),
    ]
    if bytes_per_second:
        layers.append(_limits(data, x, y, latency["dim"].iloc[0] / bytes_per_second * 1e6))
    return alt.layer(*layers, title=charts.title(title, latency, _workload(latency)))


def _limits(data: pd.DataFrame, x: alt.X, y: alt.Y, time_of_codes: float) -> alt.Chart:
    """The time to read every memory once, as float32 and as int8."""
    sizes = data[["n"]].drop_duplicates().sort_values("n")
    floors = pd.concat(
        sizes.assign(time=sizes["n"] * size * time_of_codes, limit=f"reading {name}")
        for name, size in (("float32", 4), ("int8", 1))
    )
    dashes = alt.StrokeDash("limit:N", title=None).scale(range=[[6, 4], [2, 3]])
    return alt.Chart(floors).mark_line(color="#888888").encode(x=x, y=y, strokeDash=dashes)


def stage_chart(stages: pd.DataFrame) -> alt.Chart:
    """Shares rather than times, since sizes can span a thousandfold. Labels give the totals."""
    data = _microseconds(stages, "stage")
    sizes = sorted(set(data["n"]))
    data = data[data["n"].isin(sizes[:: -math.ceil(len(sizes) / _MOST_BARS)])].copy()
    totals = data.groupby("n")["time"].transform("sum")
    data["label"] = [f"{n:,} ({total:,.0f} µs)" for n, total in zip(data["n"], totals, strict=True)]
    data["order"] = data["stage"].map(STAGES.index)
    title = charts.title("Where the staged search spends its time", stages, _workload(stages))
    return (
        alt.Chart(data.sort_values("n"), title=title, height=alt.Step(30))
        .mark_bar()
        .encode(
            x=alt.X("time:Q", title="share of the time (%)").stack("normalize").axis(format=".0%"),
            y=alt.Y("label:N", title="memories (total)", sort=None),
            color=alt.Color("stage:N", title=None).scale(domain=list(STAGES)),
            order="order:Q",
            tooltip=["stage:N", alt.Tooltip("time:Q", title="µs", format=".1f")],
        )
    )


def recall_chart(recall: pd.DataFrame) -> alt.TopLevelMixin:
    ours = recall[recall["contender"] == OURS]
    names = {"recall": "float64, same formula", "cosine_overlap": "plain cosine"}
    medians = ours.groupby("n")[list(names)].median().rename(columns=names).reset_index()
    data = medians.melt("n", var_name="reference", value_name="share")
    y = alt.Y("share:Q", title="top K found (fraction)").scale(domain=[0, 1])
    base = alt.Chart(data, height=160).encode(x=_size_axis(data), y=y)
    title = charts.title("Agreement with two references", ours, _workload(ours))
    return charts.lines(base, "reference", names.values(), title, size=90)


def summary_charts(runs: Runs) -> Iterator[alt.TopLevelMixin]:
    """Runs are pooled only if they differ in nothing but sizes and the amount of sampling."""
    groups: dict[str, list] = {}
    for record in runs.records:
        options = [record["parameters"].get(name) for name in ("hops", "decay_per_second")]
        checksums = [
            i["sha256"] for i in record["inputs"] if record["parameters"].get("embeddings")
        ]
        groups.setdefault(repr((options, checksums)), []).append(record)
    for alike in map(Runs, groups.values()):
        rate = measured_bandwidth(alike)
        stages, recall = (alike.table(name).groupby(_WORKLOAD) for name in ("stages", "recall"))
        for workload, latency in alike.table("latency").groupby(_WORKLOAD):
            yield latency_chart(latency, rate)
            yield stage_chart(stages.get_group(workload))
            yield recall_chart(recall.get_group(workload))


def measured_bandwidth(runs: Runs) -> float | None:
    """Bytes a second; None on a CPU."""
    if "read_bandwidth" not in runs.names():
        return None
    return float(runs.table("read_bandwidth")["bytes_per_second"].median())


def _microseconds(table: pd.DataFrame, series: str) -> pd.DataFrame:
    medians = table.groupby(["n", series], sort=False)["median"].median()
    return (medians * 1e6).rename("time").reset_index()


def _size_axis(data: pd.DataFrame) -> alt.X:
    sizes = sorted(set(data["n"].tolist()))
    scale = alt.Scale(type="log", nice=False, padding=20)
    axis = alt.Axis(values=sizes, format="~s", labelOverlap="greedy", labelSeparation=4)
    return alt.X("n:Q", title="memories (count)", scale=scale, axis=axis)


def _workload(table: pd.DataFrame) -> str:
    return "{}, D = {}, K = {}".format(*table[_WORKLOAD].iloc[0])
