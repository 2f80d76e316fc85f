"""Charts of boosting runs. Each takes results from one device and one study."""

from collections.abc import Iterator
from typing import Any

import altair as alt
import pandas as pd

from gpunb import charts
from gpunb.experiments.boosting.data.dataset import REGRESSION
from gpunb.experiments.boosting.settings import SKETCHES
from gpunb.experiments.boosting.study import published, tables
from gpunb.experiments.boosting.study.contenders import OURS
from gpunb.experiments.boosting.study.trial import CAPPED, CONVERGED
from gpunb.record import Runs


def learning_chart(curves: pd.DataFrame, fits: pd.DataFrame) -> alt.TopLevelMixin:
    """Of the first fold, the longest fit of each method at its most usual k."""
    curves = curves[curves["fold"] == curves["fold"].min()]
    usual = fits.loc[fits["sketch"] != "full", "k"].mode().tolist()[:1]
    curves = curves[(curves["sketch"] == "full") | curves["k"].isin(usual)]
    longest = curves.groupby(["library", "sketch"])["limit"].transform("max")
    data = curves[curves["limit"] == longest].groupby(["library", "sketch", "trees"])["loss"].mean()
    details = [f"fold {curves['fold'].min()}", *(f"k = {k}" for k in usual)]
    details += ["capped fits are diagnostics"] * bool((fits["status"] == CAPPED).any())
    x = alt.X("trees:Q", title="trees (count)").scale(type="log", nice=False)
    encodings = {
        "x": x.axis(format=",.3~r", values=_ticks(1, curves["trees"].max())),
        "y": alt.Y("loss:Q", title=f"validation {_loss_name(fits)}").scale(zero=False),
        "color": _colour(curves),
    }
    if curves["library"].nunique() > 1:
        encodings["strokeDash"] = alt.StrokeDash("library:N", title=None, sort=[OURS])
    title = _title("Learning curves", fits, *details)
    return alt.Chart(_labelled(data.reset_index()), title=title).mark_line().encode(**encodings)


def loss_time_charts(fits: pd.DataFrame, parameters: dict[str, Any]) -> Iterator[alt.TopLevelMixin]:
    """Capped fits get a chart of their own, and never stand beside the paper's."""
    for status, alike in _on_equal_folds(fits):
        data = tables.over_folds(alike).assign(who=lambda table: table["library"])
        folds = data["folds"].min()
        details = [f"means of {folds} folds" if folds > 1 else "one fold"]
        paper = published.paper_results(parameters) if status == CONVERGED else None
        if paper is not None:
            beside = paper.merge(data[["sketch", "k"]].drop_duplicates())
            data = pd.concat([data, beside.assign(who=f"published: {published.DEVICE}")])
            details.append("the paper's own split differs from Mulan's")
        yield _loss_time_chart(data, _title(f"Loss against time, {status}", alike, *details), fits)


def scaling_chart(fits: pd.DataFrame) -> alt.TopLevelMixin:
    ours = fits[fits["library"] == OURS]
    ours = ours[ours["limit"] == ours.groupby(["outputs", "sketch"])["limit"].transform("max")]
    times = ours.assign(time=1e3 * ours["fit_seconds"] / ours["executed"])
    data = times.groupby(["outputs", "sketch"])["time"].median().reset_index()
    x = alt.X("outputs:Q", title="outputs (count)").scale(type="log", nice=False, padding=20)
    chart = alt.Chart(
        _labelled(data), title=_title("Time against outputs", fits, "set-up included")
    )
    return chart.mark_line(point=True).encode(
        x=x.axis(values=sorted(set(data["outputs"].tolist())), labelOverlap="greedy"),
        y=alt.Y("time:Q", title="time for a tree (ms)").scale(type="log", nice=False, padding=12),
        color=_colour(data),
    )


def summary_charts(runs: Runs) -> Iterator[alt.TopLevelMixin]:
    for study in tables.studies(runs):
        fits = study.table("fits")
        if fits["outputs"].nunique() > 1:
            yield scaling_chart(fits)
            continue
        yield from loss_time_charts(fits, study.records[0]["parameters"])
        if "curves" in study.names():
            yield learning_chart(study.table("curves"), fits)


def _on_equal_folds(fits: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """For each status, the methods with the most folds; then all, on the folds that they share."""
    for status, alike in fits.groupby("status"):
        counts = alike.groupby(tables.METHOD)["fold"].transform("nunique")
        yield str(status), alike[counts == counts.max()]
        common = set.intersection(*(set(own) for _, own in alike.groupby(tables.METHOD)["fold"]))
        if common and counts.min() < counts.max():
            yield str(status), alike[alike["fold"].isin(common)]


def _loss_time_chart(data: pd.DataFrame, title: alt.Title, fits: pd.DataFrame) -> alt.TopLevelMixin:
    data = _labelled(data[["who", "sketch", "k", "limit", "fit_seconds", "test_loss"]])
    times, losses = data["fit_seconds"], data["test_loss"]
    room = 0.1 * (losses.max() - losses.min()) or 0.05 * losses.max()
    domain = [times.min() / 1.5, times.max() * 1.5]
    x = alt.X("fit_seconds:Q", title="time to fit (s)").scale(type="log", domain=domain, nice=False)
    y = alt.Y("test_loss:Q", title=f"test {_loss_name(fits)}")
    base = alt.Chart(data).encode(
        x=x.axis(format=",.3~r", values=_ticks(*domain)),
        y=y.scale(domain=[losses.min() - room, losses.max() + room], nice=False),
        color=_colour(data),
    )
    shape = alt.Shape("who:N", title=None, sort=[OURS])
    layers = [base.mark_point(size=70, opacity=1).encode(shape=shape, tooltip=list(data))]
    if data.loc[data["sketch"] != "full", "k"].nunique() > 1:
        layers.append(base.mark_line(strokeWidth=1).encode(detail="who:N", order="k:Q"))
        title.text = f"{title.text}; lines run from k = {data['k'].min()} upward"
    if data["limit"].nunique() > 1:
        unusual = f"datum.limit > 0 && datum.limit != {data['limit'].mode().max()}"
        labels = base.transform_filter(unusual).transform_calculate(cap="datum.limit + ' trees'")
        layers.append(labels.mark_text(dy=13).encode(text="cap:N"))
    return alt.layer(*layers, title=title)


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers for a logarithmic axis, fewer the more it spans."""
    steps = (1,) if high / low > 500 else (1, 2, 5) if high / low > 8 else (1, 1.5, 2, 3, 5, 7)
    ticks = (step * 10.0**power for power in range(-4, 8) for step in steps)
    return [tick for tick in ticks if low <= tick <= high]


def _title(text: str, fits: pd.DataFrame, *details: str) -> alt.Title:
    title = charts.title(text, fits, tables.workload_label(fits), pooled=False)
    title.subtitle = [title.subtitle, " · ".join(details)]
    return title


def _labelled(data: pd.DataFrame) -> pd.DataFrame:
    return data.assign(method=data["sketch"].map(tables.sketch_label))


def _colour(data: pd.DataFrame) -> alt.Color:
    """A sketch has the same colour in every chart."""
    present = [sketch for sketch in SKETCHES if sketch in set(data["sketch"])]
    return alt.Color("method:N", title=None).scale(
        domain=list(map(tables.sketch_label, present)),
        range=[charts.COLOURS[SKETCHES.index(sketch)] for sketch in present],
    )


def _loss_name(fits: pd.DataFrame) -> str:
    return "RMSE (target units)" if fits["task"].iloc[0] == REGRESSION else "log loss (nats)"
