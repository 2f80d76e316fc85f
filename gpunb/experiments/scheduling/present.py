"""What is shown of scheduling runs: the headline, the charts, the tables and the readings."""

from collections.abc import Iterator
from dataclasses import dataclass

import altair as alt
import numpy as np
import pandas as pd

from gpunb import charts
from gpunb.display import counted, markdown_text, quantity
from gpunb.errors import InputError
from gpunb.experiments.scheduling.gpu_spec import BY_GPC
from gpunb.experiments.scheduling.scenario import read_scenario
from gpunb.experiments.scheduling.simulator.sm import block_cost
from gpunb.experiments.scheduling.study.questions import QUESTIONS
from gpunb.experiments.scheduling.study.random_scenarios import MEASURED, OURS, RERUN, scores
from gpunb.experiments.scheduling.study.traces import MINE, Case, cases_in
from gpunb.presentation import Headline, Presentation, best_table, entries_named, scored_headline
from gpunb.record import Runs

AGREES, EXPLAINED, UNEXPLAINED = "agrees", "differs, explained", "differs, unexplained"
# Times are drawn to this fraction of the whole, so that blocks that ran together make one bar.
_STEPS = 400
_KINDS_OF_SM = 8
_MOST_LANES = 24
_MOST_BARS = 4000
_MOST_IN_A_LEGEND = 20


def _headline(runs: Runs) -> Headline | None:
    if "starts" in runs.names():
        starts = best_table(runs, "starts")
        shares = scores(starts).set_index("method")["waiting_starts"].drop(RERUN)
        what = f"Starts of waiting kernels predicted in {starts['scenario'].nunique():,} scenarios"
        return scored_headline(what, starts, -shares, OURS, lambda share: f"{-share:.1%}")
    if len(tests := answers(_last_cases(runs))):
        return Headline("Tests predicted", f"{tests['predicted'].sum()} of {len(tests)}")
    if runs.names() == ["simulated"]:
        return Headline("Your scenario, without a trace", source="simulated")
    return None


def _charts(runs: Runs) -> Iterator[alt.TopLevelMixin]:
    if "starts" in runs.names():
        yield trial_chart(best_table(runs, "starts"))
    cases = _last_cases(runs)
    if "7" in cases:
        yield index_chart(*cases["7"].tables)
    if MINE in cases:
        yield timeline(*cases[MINE].tables, title="Your scenario")
    elif "simulated" in runs.names():
        yield timeline(best_table(runs, "simulated"), title="Your scenario")


def _tables(runs: Runs) -> Iterator[tuple[str, pd.DataFrame]]:
    if len(table := answers(_last_cases(runs))):
        yield "The tests of the last run", table
    if "starts" in runs.names():
        shares = scores(best_table(runs, "starts")).set_index("method")
        yield "Agreement on random scenarios", shares.map("{:.1%}".format).reset_index()


def _last_cases(runs: Runs) -> dict[str, Case]:
    having = [record for record in runs.records if entries_named(record, "blocks")]
    return cases_in(Runs(having[-1:])) if having else {}


PRESENTATION = Presentation(
    headline=_headline, charts=_charts, tables=_tables, results=("blocks", "starts", "simulated")
)


def trial_chart(starts: pd.DataFrame) -> alt.TopLevelMixin:
    """Draw how often each method matches the card, from one run's table `starts`."""
    shares = scores(starts).rename(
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


def trial_reading(starts: pd.DataFrame) -> str:
    """Say in a paragraph how well each method did, from one run's table `starts`."""
    measured, shares = starts[starts["method"] == MEASURED], scores(starts).set_index("method")

    def listing(column: str) -> str:
        others = (f"{shares[column][name]:.1%} for {name}" for name in shares.index.drop(OURS))
        return f"{shares[column][OURS]:.1%}, against {'; '.join(others)}"

    return (
        f"In {counted(measured['scenario'].nunique(), 'scenario')}, kept of "
        f"{measured['scenario'].max() + 1} drawn, {measured['waited'].sum()} of {len(measured)} "
        "kernels waited. The share of their starts that is right to a tenth of the shortest block "
        f"is {listing('waiting_starts')}. The share of blocks on the very SM is "
        f"{listing('blocks_on_their_sm')}."
    )


@dataclass(frozen=True)
class Answer:
    """A test's answer on one card, which a notebook displays as a paragraph.

    Attributes:
        measured: The card's answer.
        simulated: The simulator's answer.
        verdict: Whether the card agrees with the four older cards of the original study.
        remarks: Sentences on any difference, and on how close the simulator came.
    """

    measured: str
    simulated: str
    verdict: str
    remarks: list[str]

    def _repr_markdown_(self) -> str:
        return f"**{markdown_text(self.measured)}.** {markdown_text(' '.join(self.remarks))}"


def answer(number: int, case: Case) -> Answer:
    """Read the `Answer` to the test of this `number` from its `case`, as `cases_in` gives it."""
    question = QUESTIONS[number]
    measured, simulated = (question.read(blocks, case.gpu) for blocks in case.tables)
    if measured == question.published:
        verdict, remark = AGREES, "That agrees with the older cards."
    else:
        cause = _cause(number, case) if simulated == measured else ""
        verdict = EXPLAINED if cause else UNEXPLAINED
        remark = f"The older cards' answer was “{question.published}”. "
        remark += cause or "Nothing that was learned of this card explains the difference."
    remarks = [remark]
    if number == 11:
        returned = quantity(case.measured["launched"].max(), "s")
        remarks.append(f"The host's call to launch K1 returned after {returned}.")
    remarks.append(_agreement(case))
    if simulated != measured:
        remarks.append(f"Its answer was “{simulated}”.")
    return Answer(measured, simulated, verdict, remarks)


def answers(cases: dict[str, Case]) -> pd.DataFrame:
    """Give a row for each test in `cases`: its answer, and whether the simulator predicted it."""
    found = {n: answer(n, cases[str(n)]) for n in QUESTIONS if str(n) in cases}
    rows = [
        (n, QUESTIONS[n].text, each.measured, each.simulated == each.measured, each.verdict)
        for n, each in found.items()
    ]
    return pd.DataFrame(rows, columns=["test", "question", "answer", "predicted", "older_cards"])


def _cause(number: int, case: Case) -> str:
    """Name the learned trait that makes this card answer differently from the older ones."""
    gpu = case.gpu
    if number == 6:
        return f"This card's queue holds {counted(gpu.most_kernels, 'kernel')}."
    if number == 7 and gpu.numbering == BY_GPC:
        return (
            f"This card serves its {counted(sum(map(len, gpu.lone)), 'lone SM')} first, in "
            f"{counted(len(gpu.lone), 'group')} that take turns to lead, and then numbers the "
            f"blocks GPC by GPC, over {len(gpu.gpcs)} of them."
        )
    if number == 7:
        return f"This card breaks ties in the order {', '.join(map(str, gpu.order[:8]))}, …."
    if number == 9:
        return f"Its SMs hold {gpu.warps_per_sm} warps, as does the RTX 2080 Ti, which hid it too."
    if number == 13:
        first, second = (block_cost(kernel, gpu) for kernel in read_scenario(case.kernels, gpu))
        if second.least <= first.chosen:
            return "On this card, as on the RTX 2080 Ti, one carve-out suits both kernels."
        if not gpu.carveout_per_tpc:
            return "On this card each SM has a carve-out of its own, not one for each TPC."
    return ""


def _agreement(case: Case) -> str:
    measured, simulated = (blocks.groupby("kernel")["start"].min() for blocks in case.tables)
    tolerance = 0.1 * (case.simulated["end"] - case.simulated["start"]).min()
    right = ((measured - simulated).abs() <= tolerance).sum()
    same = (case.measured["sm"].to_numpy() == case.simulated["sm"].to_numpy()).sum()
    return (
        f"The simulator has the start of {right} of {counted(len(measured), 'kernel')} to a "
        f"tenth of a block, and the very SM of {same:,} of {counted(len(case.measured), 'block')}."
    )


def timeline(
    *tables: pd.DataFrame, title: str = "Where and when the blocks ran"
) -> alt.HConcatChart:
    """Draw when each kernel ran on each streaming multiprocessor (SM), coloured by kernel.

    Where kernels share SMs, it shows up to eight SMs, chosen for having the commonest and the
    rarest histories, and gives each kernel a lane in them.

    Args:
        tables: One or more results of `trace` or `simulate`. Each gets a panel.
        title: The chart's title.

    Returns:
        An Altair chart, with time across and SMs down.

    Raises:
        InputError: If there is no table, or one is not a table of blocks.

    Example:
        >>> from gpunb.experiments.scheduling import simulate
        >>> kernels = [{"blocks": 300, "threads": 1024, "duration": 0.005}]
        >>> chart = timeline(simulate(kernels, "A100"), simulate(kernels, "H100"))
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
    """Draw each block's SM against its index, with a panel for each of the `tables` of blocks."""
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
    """Whether two kernels are on one SM together, for longer than rounding could explain."""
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
