"""The headline, charts, tables and sentences that show retrieval runs."""

import math
from collections.abc import Iterator

import altair as alt
import pandas as pd

from gpunb import charts
from gpunb.display import markdown_text, quantity
from gpunb.experiments.retrieval.search import STAGES
from gpunb.experiments.retrieval.study import OURS, RECALL_NOTE
from gpunb.presentation import Headline, Presentation, best_table, entries_named, timed_headline
from gpunb.record import Runs
from gpunb.record.format import Record

_WORKLOAD = ["dataset", "dim", "k"]
_MOST_BARS = 20
_SIZE_TITLE = "memories (count)"
_EDITED = "peers edited"


def headline(runs: Runs) -> Headline | None:
    if "latency" not in runs.names():
        return None
    latency = largest_table(runs, "latency")
    record = record_behind(runs, latency)
    if entries_named(record, "recall"):
        latency = with_recall(latency, Runs([record]).table("recall"))
    medians = latency.groupby("contender", sort=False)["median"].median()
    found = search_headline(latency, medians, "One search")
    return found._replace(against=f"{found.against}; {_EDITED}") if edits(record) else found


def record_behind(runs: Runs, table: pd.DataFrame) -> Record:
    return next(each for each in runs.records if each["run_id"] == table["run_id"].iloc[0])


def edits(record: Record) -> list[str]:
    """The hashes of the timed functions that were not as the notebook came."""
    if not entries_named(record, "definitions"):
        return []
    table = Runs([record]).table("definitions")
    return sorted(table.loc[table["edited"], "code_hash"])


def noted(chart: alt.TopLevelMixin, note: str) -> alt.TopLevelMixin:
    if note:
        chart.title["subtitle"] += f" · {note}"
    return chart


def with_recall(latency: pd.DataFrame, recall: pd.DataFrame) -> pd.DataFrame:
    """The table "latency", in which a peer that missed true matches has its recall in its name."""
    lowest = recall.groupby("contender")["recall"].min()
    names = {
        name: f"{name} (recall {min(share, 0.999):.3f})"
        for name, share in lowest[lowest < 1].items()
        if not name.startswith(OURS)
    }
    return latency.assign(contender=latency["contender"].replace(names))


def largest_table(runs: Runs, name: str) -> pd.DataFrame:
    """That table's rows at the largest size, from the run that went largest."""
    table = best_table(
        runs, name, lambda r: max(entry["axes"]["n"] for entry in entries_named(r, name))
    )
    return table[table["n"] == table["n"].max()]


def search_headline(table: pd.DataFrame, medians: pd.Series, what: str) -> Headline:
    first, peers = table.iloc[0], medians[~medians.index.str.startswith(OURS)]
    what = f"{what} of {first['n']:,} × {first['dim']:,}"
    return timed_headline(what, medians[OURS], peers, first["source"])


def latency_chart(
    latency: pd.DataFrame,
    bytes_per_second: float | None = None,
    title: str = "One search, host to host",
) -> alt.TopLevelMixin:
    """Chart each contender's median time against size, from the table "latency".

    With the card's `bytes_per_second`, dashed lines show the time to read every memory once.
    """
    data = _microseconds(latency, "contender")
    names = sorted(data["contender"], key=lambda name: not name.startswith(OURS))
    x = charts.size_axis("n", data["n"], _SIZE_TITLE)
    y = alt.Y("time:Q", title="p50 latency (µs)").scale(type="log", nice=False, padding=12)
    base = alt.Chart(data).encode(x=x, y=y)
    heading = charts.title(title, latency, _workload(latency))
    chart = charts.lines(base, "contender", names, heading, size=55, filled=True)
    if not bytes_per_second:
        return chart
    return chart.add_layers(_limits(data, x, y, latency["dim"].iloc[0] / bytes_per_second * 1e6))


def _limits(data: pd.DataFrame, x: alt.X, y: alt.Y, time_of_codes: float) -> alt.Chart:
    """The time to read every memory once, as float32, as int8 and at five bits a value."""
    sizes = data[["n"]].drop_duplicates().sort_values("n")
    floors = pd.concat(
        sizes.assign(time=sizes["n"] * size * time_of_codes, limit=f"reading {name}")
        for name, size in (("float32", 4), ("int8", 1), ("five bits", 5 / 8))
    )
    dashes = alt.StrokeDash("limit:N", title=None).scale(range=[[1, 2], [8, 4], [4, 3]])
    return alt.Chart(floors).mark_line(color="#888888").encode(x=x, y=y, strokeDash=dashes)


def stage_chart(stages: pd.DataFrame) -> alt.Chart:
    """Chart each stage's share of the time at each size, from the table "stages".

    It shows shares rather than times, since sizes can span a thousandfold.
    """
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
    base = alt.Chart(data, height=160).encode(x=charts.size_axis("n", data["n"], _SIZE_TITLE), y=y)
    title = charts.title("Agreement with two references", ours, _workload(ours))
    return charts.lines(base, "reference", names.values(), title, size=90)


def summary_charts(runs: Runs) -> Iterator[alt.TopLevelMixin]:
    """Runs are pooled only if they differ in nothing but sizes and the amount of sampling."""
    groups: dict[str, list] = {}
    for record in runs.records:
        if not all(entries_named(record, name) for name in ("latency", "stages", "recall")):
            continue  # The notebook was edited, or only some of its cells were run.
        options = [record["parameters"].get(name) for name in ("hops", "decay_per_second")]
        checksums = [
            i["sha256"] for i in record["inputs"] if record["parameters"].get("embeddings")
        ]
        groups.setdefault(repr((options, checksums, edits(record))), []).append(record)
    for alike in map(Runs, groups.values()):
        rate = measured_bandwidth(alike)
        stages, recall = (alike.table(name).groupby(_WORKLOAD) for name in ("stages", "recall"))
        for workload, latency in alike.table("latency").groupby(_WORKLOAD):
            chart = latency_chart(with_recall(latency, recall.get_group(workload)), rate)
            yield noted(chart, _EDITED if edits(alike.records[0]) else "")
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


def _workload(table: pd.DataFrame) -> str:
    return "{}, D = {}, K = {}".format(*table[_WORKLOAD].iloc[0])


def latency_table(latency: pd.DataFrame) -> pd.DataFrame:
    """A row for each size and contender of the table "latency": p50, p99, rate and ratio."""
    rows = latency.set_index(["n", "contender"])
    ours = latency[latency["contender"] == OURS].set_index("n")["median"]
    return pd.DataFrame(
        {
            "p50 (µs)": (rows["median"] * 1e6).round(1),
            "p99 (µs)": (rows["p99"] * 1e6).round(1),
            "queries/s": (1 / rows["mean"]).round().astype(int),
            "float32 matrix ÷ p50 (GB/s)": (rows["bytes_per_second"] / 1e9).round(1),
            f"p50 ÷ {OURS}'s": rows["median"].div(ours, level="n").round(2),
        }
    )


def beside_mars(stages: pd.DataFrame, recall: pd.DataFrame, mars: pd.DataFrame) -> pd.DataFrame:
    """A table of mean microseconds in each stage, here and as MARS published them.

    The arguments are the run's tables of the same names.
    """
    here = stages.pivot(index="n", columns="stage", values="mean").reindex(columns=STAGES)
    here["total"] = here.sum(axis=1)
    ours = recall[recall["contender"] == OURS].set_index("n")
    theirs = mars.set_index("n")
    blocks = {}
    for name, table, times, recalls in (
        (OURS, stages, here, ours["recall"]),
        ("MARS", mars, theirs[list(here.columns)], theirs["recall"].map("{:.2f} †".format)),
    ):
        label = f"{name} ({table['source'].iloc[0]}: {table['device'].iloc[0]})"
        blocks[label] = (times * 1e6).round(1).add_suffix(" (µs)").assign(recall=recalls)
    return pd.concat(blocks).rename_axis(columns=None)


def mars_footnote() -> str:
    """The note on why MARS's recall and times cannot be compared with ours."""
    return f"† {RECALL_NOTE} Its times are from another card, so they give no speed ratio."


def reading(latency: pd.DataFrame, recall: pd.DataFrame, bytes_per_second: float | None) -> str:
    """Markdown that sums up a run's tables "latency" and "recall".

    `bytes_per_second` is the card's read bandwidth, or None on a CPU.
    """
    ours = recall[recall["contender"] == OURS]
    device = markdown_text(latency["device"].iloc[0])
    lines = [
        f"On {device}, recall@{ours['k'].iloc[0]} was at least **{ours['recall'].min():.2f}** at "
        f"every size ({ours['strict_recall'].min():.3f} if near-ties count as misses). The matches "
        f"overlap the plain cosine ranking by {ours['cosine_overlap'].mean():.2f}.",
        "",
    ]
    for n, rows in with_recall(latency, recall).groupby("n"):
        medians = rows.set_index("contender")["median"]
        own = medians[medians.index.str.startswith(OURS)]
        peers = medians.drop(own.index)
        line = f"- N = {n:,}: a search took **{quantity(own[OURS], 's')}**"
        if len(own) > 1:
            line += f", or {quantity(own.iloc[1], 's')} with the walk"
        if len(peers):
            ratios = (f"{markdown_text(name)} {t / own[OURS]:.2f}×" for name, t in peers.items())
            line += f". The peers' times, against gpunb's without the walk: {'; '.join(ratios)}"
        if bytes_per_second:
            share = rows.set_index("contender")["bytes_per_second"][OURS] / bytes_per_second
            line += f". The card needs {share:.2f}× as long just to read the float32 matrix"
        lines.append(line + ".")
    return "\n".join(lines)


# "latency" is no mark, since a user's own notebook called "retrieval" may well record that.
PRESENTATION = Presentation(headline=headline, charts=summary_charts, results=("mars", "stages"))
