"""Traces and simulations, side by side."""

import altair as alt
import numpy as np
import pandas as pd

from gpunb import charts
from gpunb.errors import InputError

# Times are drawn to this fraction of the whole, so that blocks that ran together make one bar.
_STEPS = 400
_KINDS_OF_SM = 8
_MOST_LANES = 24
_MOST_BARS = 4000
_MOST_IN_A_LEGEND = 20


def timeline(
    *tables: pd.DataFrame, title: str = "Where and when the blocks ran"
) -> alt.HConcatChart:
    """SM against time, coloured by kernel, with a panel for each trace or simulation.

    Where kernels share SMs, a few SMs stand for the rest, and each kernel has a lane in them.
    """
    _require_blocks(tables)
    end = max(table["end"].max() for table in tables)
    for steps in (_STEPS, _STEPS // 10):
        stays = [_stays(table, end / steps) for table in tables]
        sms = _examples(stays) if any(map(_shares_an_sm, stays)) else None
        bars = [_lanes(each, sms) if sms else _merged(each) for each in stays]
        if max(map(len, bars)) <= _MOST_BARS:
            break
    height = len(sms) if sms else max(table["sm"].max() for table in tables) + 1
    axis = alt.Axis(format="d", tickMinStep=1)
    if sms:
        names = f"{sms}[floor(datum.value)]"
        axis = alt.Axis(values=[row + 0.5 for row in range(height)], labelExpr=names, grid=False)
    scale = alt.Scale(domain=[0, height], nice=False, reverse=True)
    panels = [
        alt.Chart(own.assign(start=1e3 * own["start"], end=1e3 * own["end"]), width=330, height=264)
        .mark_rect()
        .encode(
            x=alt.X("start:Q", title="time (ms)").scale(domain=[0, 1e3 * end], nice=False),
            x2="end:Q",
            y=alt.Y("top:Q", title="SM", scale=scale, axis=axis),
            y2="bottom:Q",
            color=_colour(tables),
            tooltip=["kernel", "blocks"],
        )
        .properties(title=_origin(table))
        for table, own in zip(tables, bars, strict=True)
    ]
    note = "SMs that stand for the others, with a lane for each kernel" if sms else "every SM"
    return alt.hconcat(*panels, title=alt.Title(title, subtitle=note))


def index_chart(*tables: pd.DataFrame) -> alt.HConcatChart:
    """The SM of each block."""
    _require_blocks(tables)
    panels = [
        alt.Chart(table[["kernel", "block", "sm"]], width=330, height=220, title=_origin(table))
        .mark_point(filled=True, opacity=0.9)
        .encode(
            x=alt.X("block:Q", title="block index").scale(nice=False),
            y=alt.Y("sm:Q", title="SM").scale(nice=False, reverse=True),
            color=_colour(tables),
            size=alt.Size("kernel:O", legend=None).scale(range=[36, 6]),
        )
        for table in tables
    ]
    return alt.hconcat(*panels, title=alt.Title("Which block went where"))


def _require_blocks(tables: tuple[pd.DataFrame, ...]) -> None:
    needed = {"kernel", "block", "sm", "start", "end", "source", "device"}
    if not tables or not all(len(t) and needed <= set(getattr(t, "columns", ())) for t in tables):
        raise InputError("Pass one or more tables from `trace` or `simulate`.")


def _origin(table: pd.DataFrame) -> alt.Title:
    source = table["source"].iloc[0]
    text = f"{'measured' if source == 'gpu' else source}: {table['device'].iloc[0]}"
    return alt.Title(text, fontSize=11, fontWeight="normal")


def _colour(tables: tuple[pd.DataFrame, ...]) -> alt.Color:
    kernels = sorted({int(kernel) for table in tables for kernel in table["kernel"].unique()})
    if len(kernels) > _MOST_IN_A_LEGEND:
        return alt.Color("kernel:Q", title="kernel")
    colours = [*charts.COLOURS, "#999999"] if len(kernels) <= 9 else None
    scale = alt.Scale(domain=kernels, **{"range": colours} if colours else {"scheme": "tableau20"})
    return alt.Color("kernel:N", title=None, scale=scale).legend(labelExpr="'K' + datum.value")


def _stays(table: pd.DataFrame, step: float) -> pd.DataFrame:
    """A row for each unbroken stay of a kernel on an SM."""
    blocks = table[["sm", "kernel"]].assign(
        start=np.rint(table["start"] / step), end=np.rint(table["end"] / step)
    )
    blocks = blocks.assign(end=blocks["end"].clip(lower=blocks["start"] + 1))
    blocks = blocks.sort_values(["sm", "kernel", "start"])
    until = (
        blocks.groupby(["sm", "kernel"])["end"].cummax().groupby([blocks["sm"], blocks["kernel"]])
    )
    stay = (~(blocks["start"] <= until.shift())).cumsum()
    stays = blocks.groupby(stay).agg(
        sm=("sm", "first"),
        kernel=("kernel", "first"),
        start=("start", "min"),
        end=("end", "max"),
        blocks=("sm", "size"),
    )
    return stays.assign(step=step).sort_values(["sm", "start"], ignore_index=True)


def _shares_an_sm(stays: pd.DataFrame) -> bool:
    """For longer than rounding could make it seem."""
    until = stays.groupby("sm")["end"].cummax().groupby(stays["sm"]).shift()
    return bool((stays["start"] < until - 1).any())


def _examples(stays: list[pd.DataFrame]) -> list[int]:
    """An SM for each of the commonest and the rarest histories, and then any others."""
    coarse = pd.concat(stays, keys=range(len(stays)), names=["panel", None]).reset_index("panel")
    coarse[["start", "end"]] = (coarse[["start", "end"]] / 10).round()
    columns = ["panel", "kernel", "start", "end"]
    histories = coarse.groupby("sm")[columns].apply(lambda rows: rows.to_numpy().tobytes())
    kinds = [histories.index[histories == each] for each in histories.value_counts().index]
    firsts = [int(sms[0]) for sms in kinds]
    last_to_start = int(coarse.sort_values(["start", "kernel"])["sm"].iloc[-1])
    wanted = [*firsts[: _KINDS_OF_SM // 2], last_to_start, *firsts[::-1], *histories.index.tolist()]
    legible = _MOST_LANES // coarse.groupby("sm")["kernel"].nunique().max()
    return sorted(list(dict.fromkeys(wanted))[: min(_KINDS_OF_SM, max(len(kinds) + 1, legible))])


def _lanes(stays: pd.DataFrame, sms: list[int]) -> pd.DataFrame:
    own = stays[stays["sm"].isin(sms)]
    kernels = own.groupby("sm")["kernel"]
    lane, height = kernels.rank("dense") - 1, 0.84 / kernels.transform("nunique")
    top = own["sm"].map(sms.index) + 0.08 + lane * height
    return _in_seconds(own.assign(top=top, bottom=top + height))


def _merged(stays: pd.DataFrame) -> pd.DataFrame:
    """Neighbouring SMs with the same stay make one bar."""
    keys = ["kernel", "start", "end", "step"]
    own = stays.sort_values([*keys, "sm"])
    bar = (own.groupby(keys)["sm"].diff() != 1).cumsum().rename("bar")
    bars = own.groupby([bar, *keys]).agg(
        top=("sm", "min"), bottom=("sm", "max"), blocks=("blocks", "sum")
    )
    return _in_seconds(bars.assign(bottom=bars["bottom"] + 1).reset_index())


def _in_seconds(bars: pd.DataFrame) -> pd.DataFrame:
    times = bars[["start", "end"]].mul(bars["step"], axis=0)
    return bars[["kernel", "blocks", "top", "bottom"]].join(times)
