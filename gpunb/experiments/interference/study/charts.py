"""The charts of the ten experiments, and of the predictor's trial."""

import altair as alt
import pandas as pd

from gpunb import charts
from gpunb.experiments.interference.study.samples import ORDERS, summarise
from gpunb.experiments.interference.study.scoring import METHODS, OURS, errors

# The title, what the points vary, and what jobs a and b are.
_TWINS = ("one", "its twin")
LABELS = {
    "scheduler": ("Block scheduler: two sleeping kernels", "what each takes", _TWINS),
    "l2": ("L2: two copies on disjoint SMs", "size of each array", _TWINS),
    "bandwidth": ("Memory bandwidth: two copies on disjoint SMs", "grid of each copy", _TWINS),
    "l1": ("L1: two readers on each SM", "size of each array", _TWINS),
    "issue": ("Issue slots", "chains × warps on each SM", ("multiply", "copy")),
    "pipeline": ("One pipeline: two multiplications", "chains", _TWINS),
    "matmul": ("A matrix product beside FMAs", "library and side", ("product", "aggressor")),
    "utilisation": ("Utilisation: two lone blocks", "", _TWINS),
    "occupancy": ("Occupancy: twins of one small block an SM", "", _TWINS),
    "complementarity": ("Compute-bound beside memory-bound", "", ("multiply", "copy")),
}


def study_chart(study: str, samples: pd.DataFrame) -> alt.TopLevelMixin:
    heading, varied, jobs = LABELS[study]
    summary = summarise(samples)
    points = list(summary["point"].unique())
    x = alt.X("point:N", title=varied or None).scale(domain=points)
    x = x.axis(labelAngle=-40 if len(points) > 4 else 0)
    width = 300 if len(points) > 2 else 240
    roles = ", ".join(f"{job}: {name}" for job, name in zip("ab", jobs, strict=True))
    title = charts.title(heading, samples, roles, "95% intervals", pooled=False)
    panels = _slowdowns(summary, x, width), _makespans(summary, x, width)
    return alt.hconcat(*panels, title=title).resolve_scale(
        color="independent", shape="independent", xOffset="independent"
    )


def _slowdowns(summary: pd.DataFrame, x: alt.X, width: int) -> alt.LayerChart | alt.FacetChart:
    columns = ["slowdown", "low", "high"]
    data = pd.concat(
        summary[[f"{job}_{column}" for column in columns]]
        .set_axis(columns, axis=1)
        .assign(point=summary["point"], series=f"{job}, with " + summary["order"])
        for job in "ab"
    )
    series = charts.series("series", data["series"])
    base = alt.Chart(data, width=width, height=220).encode(x=x, xOffset=_offset())
    y = alt.Y("slowdown:Q", title="slowdown (×)")
    return alt.layer(
        alt.Chart(data.head(1)).mark_rule(color="#888888").encode(y=alt.datum(1)),
        base.mark_rule().encode(
            y=alt.Y("low:Q", title="slowdown (×)"), y2="high:Q", color=series["color"]
        ),
        base.mark_point(size=40, opacity=1).encode(y=y, **series),
    )


def _makespans(summary: pd.DataFrame, x: alt.X, width: int) -> alt.Chart:
    once = summary[summary["order"] == ORDERS[0]]
    parts = {
        "a alone": once["a_alone"],
        "b alone": once["b_alone"],
        "sequential": once["sequential"],
    }
    parts |= {f"together, {o}": summary["makespan"][summary["order"] == o] for o in ORDERS}
    data = pd.concat(
        pd.DataFrame({"point": summary["point"][times.index], "series": name, "ms": 1e3 * times})
        for name, times in parts.items()
    )
    colours = ["#DDDDDD", "#BBBBBB", "#555555", *charts.COLOURS[:2]]
    colour = alt.Color("series:N", title=None).scale(domain=list(parts), range=colours)
    return (
        alt.Chart(data, width=width, height=220)
        .mark_bar()
        .encode(x=x, xOffset=_offset(), y=alt.Y("ms:Q", title="makespan (ms)"), color=colour)
    )


def _offset() -> alt.XOffset:
    return alt.XOffset("series:N", sort=None)


def prediction_chart(predicted: pd.DataFrame) -> alt.TopLevelMixin:
    data = predicted.dropna(subset="measured").rename(columns={OURS: "predicted"})
    both = data[["measured", "predicted"]]
    ends = [0.9 * both.min().min(), 1.1 * both.max().max()]
    scale = alt.Scale(type="log", domain=ends, nice=False)
    x = alt.X("measured:Q", title="measured slowdown (×)", scale=scale)
    y = alt.Y("predicted:Q", title="predicted slowdown (×)", scale=scale)
    exact = alt.Chart(pd.DataFrame({"measured": ends, "predicted": ends}))
    shown = data[["pair", "workload", "kind", "measured", "predicted"]]
    dots = alt.Chart(shown).mark_point(size=40, opacity=0.8)
    scatter = alt.layer(
        exact.mark_line(color="#888888", strokeWidth=1).encode(x=x, y=y),
        dots.encode(x=x, y=y, tooltip=list(shown), **charts.series("kind", sorted(data["kind"]))),
        width=280,
        height=280,
    )
    bars = (
        alt.Chart(errors(predicted), width=200)
        .mark_bar()
        .encode(
            x=alt.X("median_error:Q", title="median error").axis(format="%"),
            y=alt.Y("method:N", title=None, sort=list(METHODS)),
            yOffset="kind:N",
            color=charts.series("kind", sorted(data["kind"]))["color"],
        )
    )
    title = charts.title("Predicted against measured", data, "a point for each job of each pair")
    return alt.hconcat(scatter, bars, title=title)
