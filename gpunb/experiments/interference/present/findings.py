"""What an experiment's samples say: the slowdowns, their chart, and whether its effect showed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from hashlib import sha256

import altair as alt
import numpy as np
import pandas as pd

from gpunb import charts
from gpunb.display import counted, markdown_text, quantity
from gpunb.experiments.interference.colocation import ORDER_MATTERS, mean_ratio
from gpunb.experiments.interference.study.designs import COVERED, QUEUED, SHARED, SPLIT
from gpunb.experiments.interference.study.runner import (
    ALONE,
    MODES,
    ORDERS,
    OWN_DESIGN,
    SEQUENTIAL,
    SKIPPED,
)

CLEAR = 1.2  # A ratio of at least this is an effect.
_PROVED = {
    SHARED: "ran at once on the same SMs",
    SPLIT: "ran at once on separate SMs",
    QUEUED: "were launched together",
    COVERED: "overlapped throughout, though the product's SMs are unknown",
}

_OFFSET = alt.XOffset("series:N", sort=None)
# The title, what the points vary, and what jobs a and b are.
_TWINS = ("one", "its twin")
LABELS = {
    "scheduler": ("Block scheduler: two sleeping kernels", "what each takes", _TWINS),
    "l2": ("L2: two copies on separate SMs", "size of each array", _TWINS),
    "bandwidth": ("Memory bandwidth: two copies on separate SMs", "blocks of each copy", _TWINS),
    "l1": ("L1: two readers on each SM", "size of each array", _TWINS),
    "issue": ("Issue slots", "chains × warps on each SM", ("multiply", "copy")),
    "pipeline": ("One pipeline: two multiplications", "chains", _TWINS),
    "matmul": ("A product of matrices", "library and side", ("product", "multiply-adds")),
    "utilisation": ("Utilisation: two lone blocks", "", _TWINS),
    "occupancy": ("Occupancy: twins with a small block on each SM", "", _TWINS),
    "complementarity": ("Compute-bound beside memory-bound", "", ("multiply", "copy")),
}


@dataclass(frozen=True)
class Finding:
    """Whether an experiment showed its effect, and what its data say in words."""

    shown: bool | None  # None for the user's own design, of which no effect is expected
    text: str

    def _repr_markdown_(self) -> str:
        verdicts = {
            True: "The effect showed",
            False: "The effect did not show",
            None: "Your design",
        }
        return f"**{verdicts[self.shown]}.** {markdown_text(self.text)}"


@dataclass(frozen=True)
class _Data:
    points: pd.DataFrame  # those with accepted samples, by name, averaged over launch orders
    gauges: dict[str, float]
    launches: pd.DataFrame


def computed_once(derive: Callable[..., pd.DataFrame]) -> Callable[..., pd.DataFrame]:
    """Keep what `derive` makes of each set of tables, going by their content.

    A summary's headline, charts and tables are asked for separately, and need the same figures.
    """
    known: dict[bytes, pd.DataFrame] = {}

    @wraps(derive)
    def remembering(*tables: pd.DataFrame, **named: pd.DataFrame) -> pd.DataFrame:
        texts = [table.to_csv(index=False, na_rep="NaN") for table in (*tables, *named.values())]
        if (key := sha256(repr(texts).encode()).digest()) not in known:
            known[key] = derive(*tables, **named)
        return known[key].copy()

    return remembering


@computed_once
def summarise(samples: pd.DataFrame) -> pd.DataFrame:
    """The figures behind an experiment's chart, from its table `samples`.

    There is a row for each point and launch order, with each job's slowdown and its 95% interval,
    the median times in seconds, and how many samples were accepted and rejected.
    """
    rows = []
    for point, own in samples.groupby("point", sort=False):
        times = _times(own[own["rejected"] == ""])
        solo = {job: times[mode][job] for job, mode in zip("ab", ALONE, strict=True)}
        sequential = times[SEQUENTIAL]["makespan"]
        for order in ORDERS:
            row = {"point": point, "order": order}
            ratios = {job: times[order][job] / solo[job] for job in "ab"}
            if (own["premise"] == COVERED).all():
                # The aggressor outlasts the products, and loses time only while they run.
                shared, lost = times[order]["a"], times[order]["b"] - solo["b"]
                worked = shared - lost
                ratios["b"] = shared / worked.where(worked > 0)
            for job in "ab":
                names = (f"{job}_slowdown", f"{job}_low", f"{job}_high")
                row |= dict(zip(names, mean_ratio(ratios[job]), strict=True))
            together = times[order]["makespan"]
            row |= {f"{job}_alone": solo[job].median() for job in "ab"}
            row |= {"sequential": sequential.median(), "makespan": together.median()}
            row["speed_up"] = mean_ratio(sequential / together)[0]
            row["accepted"] = len(together)
            row["rejected"] = int((own["mode"] == order).sum()) - len(together)
            rows.append(row)
    return pd.DataFrame(rows)


def with_slowdowns(launches: pd.DataFrame, samples: pd.DataFrame) -> pd.DataFrame:
    """`launches`, or its counters, with each job's slowdown in `samples`, over both orders."""
    means = summarise(samples).groupby("point")[["a_slowdown", "b_slowdown"]].mean()
    keys = zip(launches["point"], launches["job"], strict=True)
    return launches.assign(slowdown=[means.at[point, f"{job}_slowdown"] for point, job in keys])


def agreement(samples: pd.DataFrame) -> pd.DataFrame:
    """For each experiment that several runs did, how far their slowdowns lie apart."""
    rows = []
    for study, own in samples.groupby("study", sort=False):
        runs = [summarise(run) for _, run in own.groupby("run_id")]
        slowdowns = pd.concat(runs).melt(["point", "order"], ["a_slowdown", "b_slowdown"]).dropna()
        each = slowdowns.groupby(["point", "order", "variable"])["value"]
        gaps = (each.max() / each.min() - 1)[each.size() > 1]
        if len(gaps):
            rows.append((study, len(runs), len(gaps), gaps.median(), gaps.max()))
    return pd.DataFrame(rows, columns=["study", "runs", "slowdowns", "median_gap", "largest_gap"])


def _times(accepted: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """By mode, each indexed by repeat, so that ratios pair samples taken moments apart."""
    table = accepted.set_index([key for key in ("run_id", "repeat") if key in accepted])
    # A kernel that waits for room is slowed by the wait.
    waits = (table["premise"] == QUEUED) & table["mode"].isin(ORDERS)
    times = {job: table[f"{job}_end"] - table[f"{job}_start"].mask(waits, 0) for job in "ab"}
    both = pd.DataFrame(times | {"makespan": np.fmax(table["a_end"], table["b_end"])}, dtype=float)
    return {mode: both[table["mode"] == mode] for mode in MODES}


def is_own_design(gauges: pd.DataFrame) -> bool:
    """Whether the experiment with that table `gauges` was edited or added by the user."""
    return OWN_DESIGN in set(gauges["gauge"])


def study_chart(
    study: str, samples: pd.DataFrame, gauges: pd.DataFrame | None = None
) -> alt.TopLevelMixin:
    """A chart of the slowdowns and makespans in the table `samples` of the experiment `study`.

    Its `gauges` tell whether the design was edited, in which case the usual labels do not apply.
    """
    if study not in LABELS or (gauges is not None and is_own_design(gauges)):
        heading, varied, details = f"{study}: your design", "", []
    else:
        heading, varied, (a, b) = LABELS[study]
        details = [f"a: {a}, b: {b}"]
    summary = summarise(samples)
    points = list(summary["point"].unique())
    x = alt.X("point:N", title=varied or None).scale(domain=points)
    x = x.axis(labelAngle=-40 if len(points) > 4 else 0)
    width = 300 if len(points) > 2 else 240
    if "SM" in " ".join([heading, varied, *points]):
        details.append("SM: streaming multiprocessor")
    title = charts.title(heading, samples, *details, "95% intervals", pooled=False)
    panels = _slowdowns(summary, x, width), _makespans(summary, x, width)
    return alt.hconcat(*panels, title=title).resolve_scale(
        color="independent", shape="independent", xOffset="independent"
    )


def _slowdowns(summary: pd.DataFrame, x: alt.X, width: int) -> alt.LayerChart | alt.FacetChart:
    columns = ["slowdown", "low", "high"]
    data = pd.concat(
        summary[[f"{job}_{column}" for column in columns]]
        .set_axis(columns, axis=1)
        .assign(point=summary["point"], series=f"job {job} (" + summary["order"] + ")")
        for job in "ab"
    )
    series = charts.series("series", data["series"])
    base = alt.Chart(data, width=width, height=220).encode(x=x, xOffset=_OFFSET)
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
        .encode(
            x=x,
            xOffset=_OFFSET,
            y=alt.Y("ms:Q", title="makespan: time until done (ms)"),
            color=colour,
        )
    )


def finding(
    study: str, samples: pd.DataFrame, launches: pd.DataFrame, gauges: pd.DataFrame
) -> Finding:
    """Read the three tables of one run of the experiment `study`, and say what they show.

    The result has `.shown` and `.text`.
    """
    summary = summarise(samples)
    known = summary.dropna(subset=["a_slowdown", "b_slowdown", "speed_up"])
    points = known.drop(columns="order").groupby("point", sort=False).mean()
    points["slowdown"] = np.sqrt(points["a_slowdown"] * points["b_slowdown"])
    values = dict(zip(gauges["gauge"], gauges["value"], strict=True))
    is_own = study not in _READINGS or is_own_design(gauges)
    read, least = (_own_design, 1) if is_own else _READINGS[study]
    lacks_first = len(points) > 0 and points.index[0] != summary["point"][0]
    if len(points) < least or (read is _occupancy and lacks_first):
        shown, text = False, "Too few points met their premise to say anything."
    else:
        shown, text = read(_Data(points, values, launches))
    notes = [*_order_note(known), *_premise_notes(samples)]
    return Finding(None if is_own else bool(shown), " ".join([text, *notes]))


def describe_experiments(gauges: pd.DataFrame) -> str:
    """A sentence on how many experiments the table `gauges` holds, and how long they took."""
    seconds = gauges.loc[gauges["gauge"] == "seconds", "value"]
    return f"Measuring {counted(len(seconds), 'experiment')} took {seconds.sum():.0f} s."


def not_recorded(study: str) -> str:
    """Markdown for a user who has edited or added the experiment `study`, but has no GPU."""
    rest = "What follows is the recording of the original design, not of yours."
    rest = rest if study in LABELS else "There is no recording of it."
    return f"> **Your design was not run, since that takes a GPU.** {rest}"


def _own_design(data: _Data) -> tuple[bool, str]:
    """Only figures, since what the original's reading concludes may not hold of these jobs."""

    def extremes(column: str) -> str:
        values = data.points[column]
        low, high = (f"{values[at]:.2f}× ({at})" for at in (values.idxmin(), values.idxmax()))
        return low if low == high else f"between {low} and {high}"

    sentences = [
        f"Job a slows by {extremes('a_slowdown')}, and job b by {extremes('b_slowdown')}.",
        f"Together is {extremes('speed_up')} as fast as in sequence.",
    ]
    if bandwidth := data.gauges.get("attainable bandwidth"):
        sentences.append(f"The whole card copies {quantity(bandwidth, 'B/s')}.")
    sentences += [
        f"The {gauge} of the first point's job a, alone, is {data.gauges[gauge]:.1%}."
        for gauge in ("utilisation", "occupancy")
        if gauge in data.gauges
    ]
    return False, " ".join(sentences)


def _scheduler(data: _Data) -> tuple[bool, str]:
    half, full = data.points["speed_up"]
    text = (
        "Two kernels that each take half of every streaming multiprocessor (SM) finish "
        f"{half:.2f}× as fast together as in sequence; when each takes all of it, {full:.2f}×."
    )
    if half < CLEAR:
        return False, f"{text} They gained nothing even with room for both."
    if full >= CLEAR:
        return False, f"{text} So the card has more room than its thread limit suggests."
    return True, f"{text} The second waits for room, although the first only sleeps."


def _cache(name: str, data: _Data) -> tuple[bool, str]:
    slowdown = data.points["slowdown"]
    peak = slowdown.idxmax()
    text = (
        f"The slowdown is {slowdown.iloc[0]:.2f}× at {slowdown.index[0]}, peaks at "
        f"{slowdown[peak]:.2f}× at {peak}, and is {slowdown.iloc[-1]:.2f}× at "
        f"{slowdown.index[-1]}."
    )
    if slowdown[peak] >= CLEAR * slowdown.iloc[0]:
        speed_up = data.points["speed_up"][peak]
        return True, f"{text} At the peak, the pair is {speed_up:.2f}× as fast as in sequence."
    if slowdown.iloc[0] >= CLEAR:
        return False, f"{text} They compete even when both fit, so not for {name}'s capacity."
    return False, f"{text} At no size did sharing {name} cost much."


def _bandwidth(data: _Data) -> tuple[bool, str]:
    moved = data.launches[data.launches["job"] == "a"].set_index("point")["bytes"]
    points, attainable = data.points, data.gauges["attainable bandwidth"]
    asked = 2 * moved[points.index] / points["a_alone"] / attainable
    low, high = asked.idxmin(), asked.idxmax()
    text = (
        f"The whole card copies {quantity(attainable, 'B/s')}. With {low} each, the two ask for "
        f"{asked[low]:.0%} of that and slow by {points['slowdown'][low]:.2f}×. With {high}, they "
        f"ask for {asked[high]:.0%} and slow by {points['slowdown'][high]:.2f}×."
    )
    if points["slowdown"][high] >= CLEAR:
        return True, f"{text} Separate SMs do not isolate memory traffic."
    if asked[high] < CLEAR:
        return False, f"{text} Their demand hardly passes what there is."
    return False, f"{text} They got more together than the whole card's copy does."


def _fading_gain(resource: str, data: _Data) -> tuple[bool, str]:
    speed_up = data.points["speed_up"]
    first, last = speed_up.iloc[0], speed_up.iloc[-1]
    text = (
        f"Together is {first:.2f}× as fast as in sequence at {speed_up.index[0]}, and "
        f"{last:.2f}× at {speed_up.index[-1]}."
    )
    if first >= CLEAR * last:
        return True, f"{text} The gain fades with the load on {resource}."
    if first < CLEAR:
        return False, f"{text} There was no gain to lose, even at the lightest load."
    return False, f"{text} Even the heaviest load left enough of {resource} for both."


def _matmul(data: _Data) -> tuple[bool, str]:
    slowdown = data.points["a_slowdown"]
    listing = ", ".join(f"{value:.2f}× ({point})" for point, value in slowdown.items())
    text = f"Beside one small block of multiply-adds on each SM, the product slows by {listing}."
    if slowdown.max() >= CLEAR:
        return True, text
    other = data.points["b_slowdown"].max()
    return False, f"{text} It kept its pace, and the multiply-adds slowed by up to {other:.2f}×."


def _utilisation(data: _Data) -> tuple[bool, str]:
    slowdown, used = data.points["slowdown"].iloc[0], data.gauges.get("utilisation", math.nan)
    twin = f"A twin beside it slows it by {slowdown:.2f}×."
    if math.isnan(used):
        return False, f"The driver does not give this card's utilisation. {twin}"
    text = f"One block on one of {data.gauges['SMs']:.0f} SMs reads as {used:.0%} utilised. {twin}"
    if used < 0.9:
        return False, f"{text} This driver does not count a lone block as a busy card."
    if slowdown >= CLEAR:
        return False, f"{text} So the two competed for something, though not for an SM."
    return True, f"{text} The figure says that something ran, not that the card was full."


def _occupancy(data: _Data) -> tuple[bool, str]:
    slowdown = data.points["slowdown"]
    text = (
        f"The kernel's occupancy is {data.gauges['occupancy']:.1%}, and a twin on the same SMs "
        f"slows it by {slowdown.iloc[0]:.2f}×."
    )
    if len(slowdown) > 1:
        text += f" Given about that share of the SMs instead, it slows by {slowdown.iloc[1]:.1f}×."
    if slowdown.iloc[0] >= CLEAR:
        return True, f"{text} Free warp slots are not spare capacity."
    return False, f"{text} One warp of four chains leaves this card's pipeline room for another."


def _complementarity(data: _Data) -> tuple[bool, str]:
    point = data.points.iloc[0]
    text = (
        f"The copy slows by {point['b_slowdown']:.2f}× and the multiplication by "
        f"{point['a_slowdown']:.2f}×. Together is {point['speed_up']:.2f}× as fast as in sequence."
    )
    if max(point["a_slowdown"], point["b_slowdown"]) >= CLEAR:
        return True, f"{text} A compute-bound kernel is no safe partner for a memory-bound one."
    return False, f"{text} On this card, the multiplication leaves the copy enough issue slots."


def _order_note(known: pd.DataFrame) -> list[str]:
    orders = known.melt(["point", "order"], ["a_slowdown", "b_slowdown"])
    table = orders.pivot(index=["point", "variable"], columns="order", values="value")
    table = table.reindex(columns=list(ORDERS)).dropna()
    gaps = table.max(axis=1) / table.min(axis=1)
    if not (gaps > ORDER_MATTERS).any():
        return []
    point, job = widest = gaps.idxmax()
    a_first, b_first = table.loc[widest]
    return [
        f"The launch order matters, most of all for {job[0]} ({point}): it slows by "
        f"{a_first:.2f}× if a is first, and by {b_first:.2f}× if b is."
    ]


def _premise_notes(samples: pd.DataFrame) -> list[str]:
    skipped = samples[samples["mode"] == SKIPPED]
    taken = samples[samples["mode"] != SKIPPED]
    proved = taken[taken["mode"].isin(ORDERS) & (taken["rejected"] == "")]
    notes = [
        f"In {counted(len(own), 'sample')}, the jobs {_PROVED[str(premise)]}."
        for premise, own in proved.groupby("premise", sort=False)
    ]
    faults = taken.loc[taken["rejected"] != "", "rejected"].value_counts()
    listing = ", and ".join(f"{count} because {reason}" for reason, count in faults.items())
    if listing:
        notes.append(f"Of all {len(taken)} samples, the notebook rejected {listing}.")
    elif len(taken):
        notes.append("No sample was rejected.")
    if len(skipped):
        notes.append(f"Skipped: {', '.join(skipped['point'])}. {skipped['rejected'].iloc[0]}")
    return notes


# Each with the number of points that it needs.
_READINGS: dict[str, tuple[Callable[[_Data], tuple[bool, str]], int]] = {
    "scheduler": (_scheduler, 2),
    "l2": (partial(_cache, "L2"), 3),
    "bandwidth": (_bandwidth, 2),
    "l1": (partial(_cache, "L1"), 3),
    "issue": (partial(_fading_gain, "the issue slots"), 2),
    "pipeline": (partial(_fading_gain, "the pipeline"), 2),
    "matmul": (_matmul, 1),
    "utilisation": (_utilisation, 1),
    "occupancy": (_occupancy, 1),
    "complementarity": (_complementarity, 1),
}
