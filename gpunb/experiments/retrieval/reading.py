"""Tables and sentences about one run of the retrieval notebook, worked out from its results."""

import pandas as pd

from gpunb.display import markdown_text, quantity
from gpunb.experiments.retrieval.benchmark import OURS
from gpunb.experiments.retrieval.published import RECALL_NOTE
from gpunb.experiments.retrieval.request import STAGES


def latency_table(latency: pd.DataFrame) -> pd.DataFrame:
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
    """Mean microseconds in each stage, here and as MARS published them."""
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
    return f"† {RECALL_NOTE} Its times are from another card, so they give no speed ratio."


def reading(latency: pd.DataFrame, recall: pd.DataFrame, bytes_per_second: float | None) -> str:
    """Markdown. `bytes_per_second` is the card's read bandwidth, if there is a card."""
    ours = recall[recall["contender"] == OURS]
    device = markdown_text(latency["device"].iloc[0])
    lines = [
        f"On {device}, recall@{ours['k'].iloc[0]} was at least **{ours['recall'].min():.2f}** at "
        f"every size ({ours['strict_recall'].min():.3f} if near-ties count as misses). The matches "
        f"overlap the plain cosine ranking by {ours['cosine_overlap'].mean():.2f}.",
        "",
    ]
    for n, rows in latency.groupby("n"):
        medians = rows.set_index("contender")["median"]
        own = medians[medians.index.str.startswith(OURS)]
        peers = medians.drop(own.index)
        line = f"- N = {n:,}: a search took **{quantity(own[OURS], 's')}**"
        if len(own) > 1:
            line += f", or {quantity(own.iloc[1], 's')} with the walk"
        for name in dict.fromkeys([peers.index[0], peers.idxmin()] if len(peers) else []):
            line += f". {name} took {peers[name] / own[OURS]:.2f}× as long"
            if len(own) > 1:
                line += f" ({peers[name] / own.iloc[1]:.2f}× against the walk)"
        if bytes_per_second:
            share = rows.set_index("contender")["bytes_per_second"][OURS] / bytes_per_second
            line += f". The card needs {share:.2f}× as long just to read the float32 matrix"
        lines.append(line + ".")
    return "\n".join(lines)
