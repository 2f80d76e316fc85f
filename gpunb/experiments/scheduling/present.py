"""What is shown of scheduling runs: the headline, the charts, the tables and the readings."""

from collections.abc import Iterator
from dataclasses import dataclass

import altair as alt
import numpy as np
import pandas as pd

from gpunb import charts
from gpunb.display import counted, markdown_text, quantity
from gpunb.errors import InputError
from gpunb.experiments.scheduling.gpu.launcher import LAUNCH_GAP
from gpunb.experiments.scheduling.gpu_spec import BY_GPC
from gpunb.experiments.scheduling.overlap import waits_in_words
from gpunb.experiments.scheduling.scenario import read_scenario
from gpunb.experiments.scheduling.simulator.sm import block_cost
from gpunb.experiments.scheduling.study.questions import QUESTIONS
from gpunb.experiments.scheduling.study.random_scenarios import MEASURED, OURS, RERUN, scores
from gpunb.experiments.scheduling.study.traces import MINE, SIMULATED_TESTS, Case, cases_in
from gpunb.presentation import Headline, Presentation, best_table, entries_named, scored_headline
from gpunb.record import Runs

AGREES, EXPLAINED, UNEXPLAINED = "agrees", "differs, explained", "differs, unexplained"
EDITED = "not compared: edited"
_SM = "streaming multiprocessor (SM)"
_METHODS = {
    RERUN: "a second run on the GPU",
    OURS: "the simulator",
    "round-robin, plain limits": "round-robin with plain limits",
}
_SCORES = {
    "waiting_starts": "waiting kernels with the right start",
    "all_starts": "all kernels with the right start",
    "blocks_on_their_sm": f"blocks on the right {_SM}",
    "kernels_placed_exactly": "kernels with every block on the right SM",
}
# Times are drawn to this fraction of the whole, so that blocks that ran together make one bar.
_STEPS = 400
_KINDS_OF_SM = 8
_MOST_LANES = 24
_MOST_BARS = 4000
_MOST_IN_A_LEGEND = 20
_MOST_ROWS = 24  # of kernels, in the charts of shares and of order
_MOST_POINTS = 600
_FIRST_BLOCKS = 12
_MOST_NAMED = 4  # kernels, in a sentence


def _headline(runs: Runs) -> Headline | None:
    if "starts" in runs.names():
        starts = best_table(runs, "starts")
        shares = scores(starts).set_index("method")["waiting_starts"].drop(RERUN)
        what = f"Starts of waiting kernels predicted in {starts['scenario'].nunique():,} scenarios"
        return scored_headline(what, starts, -shares, OURS, lambda share: f"{-share:.1%}")
    if len(tests := answers(_last_cases(runs))):
        edited = (tests["older_cards"] == EDITED).sum()
        what = "Tests predicted" + (f", {edited} of them edited" if edited else "")
        return Headline(what, f"{tests['predicted'].sum()} of {len(tests)}")
    if set(runs.names()) - {SIMULATED_TESTS} == {"simulated"}:
        return Headline("Your scenario, without a trace", source="simulated")
    return None


def _charts(runs: Runs) -> Iterator[alt.TopLevelMixin]:
    if "starts" in runs.names():
        yield trial_chart(best_table(runs, "starts"))
    cases = _last_cases(runs)
    if "7" in cases:
        yield from charts_of(7, cases["7"])
    if MINE in cases:
        yield timeline(*cases[MINE].tables, title="Your scenario")
    elif "simulated" in runs.names():
        yield timeline(best_table(runs, "simulated"), title="Your scenario")


def _tables(runs: Runs) -> Iterator[tuple[str, pd.DataFrame]]:
    if len(table := answers(_last_cases(runs))):
        yield "The tests of the last run", table
    if "starts" in runs.names():
        shares = _scores_in_words(best_table(runs, "starts")).set_index("method")
        yield "Agreement on random scenarios", shares.map("{:.1%}".format).reset_index()


def _last_cases(runs: Runs) -> dict[str, Case]:
    having = [record for record in runs.records if entries_named(record, "blocks")]
    return cases_in(Runs(having[-1:])) if having else {}


PRESENTATION = Presentation(
    headline=_headline, charts=_charts, tables=_tables, results=("blocks", "starts", "simulated")
)


def _scores_in_words(starts: pd.DataFrame) -> pd.DataFrame:
    return scores(starts).replace({"method": _METHODS}).rename(columns=_SCORES)


def trial_chart(starts: pd.DataFrame) -> alt.TopLevelMixin:
    """Draw how often each method matches the card, from one run's table `starts`."""
    shares = _scores_in_words(starts)
    data = shares.melt("method", var_name="what", value_name="share")
    base = alt.Chart(data, width=380, height=76).encode(
        x=alt.X("share:Q", title="share that matches the first run on the GPU")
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
        others = shares[column].drop(OURS).rename(_METHODS)
        return "; ".join(f"{share:.1%} for {name}" for name, share in others.items())

    ours = shares.loc[OURS]
    return (
        f"In {counted(measured['scenario'].nunique(), 'scenario')}, kept of "
        f"{measured['scenario'].max() + 1} drawn, {measured['waited'].sum()} of {len(measured)} "
        f"kernels waited. The simulator predicts when {ours['waiting_starts']:.1%} of those start, "
        f"to within a tenth of the shortest block's time, against {listing('waiting_starts')}. "
        f"It puts {ours['blocks_on_their_sm']:.1%} of the blocks on the {_SM} that ran them, "
        f"against {listing('blocks_on_their_sm')}."
    )


@dataclass(frozen=True)
class Answer:
    """A test's answer on one card, which a notebook displays as a paragraph.

    Attributes:
        measured: The card's answer. It is empty if the test was only simulated.
        simulated: The simulator's answer.
        verdict: Whether the card agrees with the four older cards of the original study.
        remarks: Sentences on any difference, and on how close the simulator came.
        label: What a reader must know first: that it is edited, recorded or simulated.
        predicted: Whether the simulator was right, if there is a trace to tell by.
    """

    measured: str
    simulated: str
    verdict: str
    remarks: list[str]
    label: str = ""
    predicted: bool | None = None

    def _repr_markdown_(self) -> str:
        label = f"*{markdown_text(self.label)}* " if self.label else ""
        text = markdown_text(self.measured or self.simulated)
        return f"{label}**{text}.** {markdown_text(' '.join(self.remarks))}"


def answer(number: int | str, case: Case) -> Answer:
    """Read the `Answer` to the test of this `number` from its `case`, as `cases_in` gives it.

    The fourteen answers are worded for the original kernels. An edited or added test gets an
    account of what its own kernels did.
    """
    if not case.is_original(number):
        return _account(number, case)
    question, label = QUESTIONS[int(number)], _label(case)
    simulated = question.read(case.simulated, case.gpu)
    if case.measured is None:
        remark = f"The older cards' answer was “{question.published}”."
        return Answer("", simulated, "not compared: simulated", [remark], label)
    measured = question.read(case.measured, case.gpu)
    if measured == question.published:
        verdict, remark = AGREES, "That agrees with the older cards."
    else:
        cause = _cause(int(number), case) if simulated == measured else ""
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
    return Answer(measured, simulated, verdict, remarks, label, simulated == measured)


def answers(cases: dict[str, Case]) -> pd.DataFrame:
    """Give a row for each test in `cases`: its answer, and whether the simulator predicted it."""
    numbers: list[int | str] = [number for number in QUESTIONS if str(number) in cases]
    numbers += [part for part in cases if part not in (MINE, *map(str, QUESTIONS))]
    rows = []
    for number in numbers:
        case = cases[str(number)]
        found, source = answer(number, case), _source(case.tables[0])
        predicted = "no trace" if found.predicted is None else found.predicted
        text = found.measured or found.simulated
        rows.append((number, _title(number, case), text, source, predicted, found.verdict))
    columns = ["test", "question", "answer", "source", "predicted", "older_cards"]
    return pd.DataFrame(rows, columns=columns)


def charts_of(number: int | str, case: Case) -> list[alt.TopLevelMixin]:
    """Draw the `case` of the test of this `number`, in the way that shows its answer."""
    title = _title(number, case)
    if number not in (2, 7):
        return [timeline(*case.tables, title=title)]
    chart = (
        share_chart(*case.tables, sms=case.gpu.sms) if number == 2 else index_chart(*case.tables)
    )
    return [chart] if case.is_original(number) else [timeline(*case.tables, title=title), chart]


def _title(number: int | str, case: Case) -> str:
    if case.is_original(number):
        return QUESTIONS[int(number)].text
    return (
        f"Test {number}, {'edited' if number in QUESTIONS else 'added'}: when do its kernels start?"
    )


def _label(case: Case) -> str:
    if case.measured is None:
        return "Simulated, not measured: there is no GPU, and no recording of these kernels."
    if _source(case.measured) == "recorded":
        return f"Recorded on {case.measured['device'].iloc[0]}, not measured here."
    return ""


def _account(number: int | str, case: Case) -> Answer:
    """What happened to any kernels, without supposing which question they ask."""
    told = [_starts_in_words(blocks, _tolerance(case)) for blocks in case.tables]
    waits = waits_in_words(case.simulated, [f"K{index}" for index in range(len(case.kernels))])
    remarks = [f"In the simulation, {'. '.join(waits[:_MOST_NAMED])}."] if waits else []
    label = f"{'Edited' if number in QUESTIONS else 'Added'} test. {_label(case)}".strip()
    if case.measured is None:
        return Answer("", told[0], EDITED, remarks, label)
    remarks.append(_agreement(case))
    return Answer(told[0], told[1], EDITED, remarks, label, bool(_right_starts(case).all()))


def _starts_in_words(blocks: pd.DataFrame, tolerance: float) -> str:
    starts = blocks.groupby("kernel")["start"].min()
    late = starts[starts - LAUNCH_GAP * starts.index > tolerance].sort_values(kind="stable")
    parts = [f"K{k} starts at {quantity(s, 's')}" for k, s in late.head(_MOST_NAMED).items()]
    if len(late) > _MOST_NAMED:
        parts.append(f"{len(late) - _MOST_NAMED} more after that")
    prompt = starts.index.difference(late.index)
    if late.empty:
        parts = ["Every kernel starts as soon as it is launched"]
    elif len(prompt):
        few = len(prompt) <= _MOST_NAMED
        names = ", ".join(f"K{k}" for k in prompt) if few else f"{len(prompt):,} kernels"
        parts.insert(0, f"{names} start{'s' * (len(prompt) == 1)} without waiting")
    return f"{'; '.join(parts)}. The last block ends at {quantity(blocks['end'].max(), 's')}"


def _cause(number: int, case: Case) -> str:
    """Name the learned trait that makes this card answer differently from the older ones."""
    gpu = case.gpu
    if number == 6:
        return f"This card's queue holds {counted(gpu.most_kernels, 'kernel')}."
    if number == 7 and gpu.numbering == BY_GPC:
        return (
            f"This card first serves {counted(sum(map(len, gpu.lone)), 'SM')} apart from the "
            f"rest, in {counted(len(gpu.lone), 'group')} that take turns to come first. It then "
            f"fills its {len(gpu.gpcs)} graphics processing clusters (GPCs), one after another."
        )
    if number == 7:
        return f"This card breaks ties in the order {', '.join(map(str, gpu.order[:8]))}, …."
    if number == 9:
        return f"An SM holds only {gpu.warps_per_sm} warps, which hid it on the RTX 2080 Ti too."
    if number == 13:
        first, second = (block_cost(kernel, gpu) for kernel in read_scenario(case.kernels, gpu))
        if second.least <= first.chosen:
            return "On this card, as on the RTX 2080 Ti, one carve-out suits both kernels."
        if not gpu.carveout_per_tpc:
            return (
                "On this card each SM has a carve-out of its own, and does not share one with the "
                "other SM of its texture processing cluster (TPC)."
            )
    return ""


def _tolerance(case: Case) -> float:
    return 0.1 * (case.simulated["end"] - case.simulated["start"]).min()


def _right_starts(case: Case) -> pd.Series:
    measured, simulated = (blocks.groupby("kernel")["start"].min() for blocks in case.tables)
    return (measured - simulated).abs() <= _tolerance(case)


def _agreement(case: Case) -> str:
    right, (measured, simulated) = _right_starts(case), (t["sm"].to_numpy() for t in case.tables)
    return (
        f"The simulator predicts the start of {right.sum()} of {counted(len(right), 'kernel')} to "
        f"within {quantity(_tolerance(case), 's')}, and the right SM for "
        f"{(measured == simulated).sum():,} of {counted(len(measured), 'block')}."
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
            y=alt.Y("top:Q", title=_SM, scale=scale, axis=axis),
            y2="bottom:Q",
            color=_colour(tables),
            tooltip=["kernel", "blocks"],
        )
        .properties(title=_origin(table))
        for table, own in zip(tables, bars, strict=True)
    ]
    note = "A sample of the SMs, with a lane for each kernel" if sms else "All SMs"
    return alt.hconcat(*panels, title=alt.Title(title, subtitle=note))


def share_chart(*tables: pd.DataFrame, sms: int) -> alt.HConcatChart:
    """Draw how many blocks of each kernel each of `sms` SMs got, for each of the `tables`."""
    _require_blocks(tables)
    counts = [
        pd.crosstab(table["kernel"], table["sm"]).reindex(columns=range(sms), fill_value=0)
        for table in tables
    ]
    levels = np.unique([each.head(_MOST_ROWS) for each in counts]).tolist()
    few = len(levels) <= len(charts.COLOURS)  # Distinct hues show a single SM that differs.
    scale = alt.Scale(domain=levels, **{"range": charts.COLOURS} if few else {"scheme": "viridis"})
    colour = alt.Color("blocks:O", title="blocks on the SM", scale=scale)
    panels = []
    for table, own in zip(tables, counts, strict=True):
        widest, own = (own.max(axis=1) - own.min(axis=1)).max(), own.head(_MOST_ROWS)
        cells = own.stack().rename("blocks").reset_index()
        # Neighbours with the same count make one bar, which keeps the notebook small.
        bars = cells[cells.groupby("kernel")["blocks"].diff() != 0]
        bars = bars.assign(until=bars.groupby("kernel")["sm"].shift(-1, fill_value=sms))
        spans = [" to ".join(map(str, sorted({min(row), max(row)}))) for row in own.to_numpy()]
        names = [f"K{k}: {n:,} blocks, {spans[k]} each" for k, n in own.sum(axis=1).items()]
        title = _origin(table, f"Shares of one kernel differ by {counted(widest, 'block')} at most")
        panels.append(
            alt.Chart(bars, width=264, height=alt.Step(14), title=title)
            .mark_rect()
            .encode(
                x=alt.X("sm:Q", title=_SM).scale(domain=[0, sms], nice=False).axis(grid=False),
                x2="until:Q",
                y=alt.Y("kernel:O", title=None)
                .scale(paddingInner=0.15)
                .axis(labelExpr=f"{names}[datum.value]"),
                color=colour,
            )
        )
    return alt.hconcat(*panels, title=_titled("How many blocks each SM got", tables))


def index_chart(*tables: pd.DataFrame) -> alt.HConcatChart:
    """Draw the order in which SMs got blocks, and whether it repeats, for each of the `tables`."""
    _require_blocks(tables)
    title = _titled("The order in which the SMs were used", tables)
    return alt.hconcat(*map(_order_panel, tables), title=title)


def _order_panel(table: pd.DataFrame) -> alt.VConcatChart:
    """K0's whole order, above the first blocks of every kernel, where differences can be read."""
    blocks = table.loc[table["kernel"] < _MOST_ROWS, ["kernel", "block", "sm"]]
    first = blocks[blocks["kernel"] == 0]
    expected = blocks["block"].map(first.set_index("block")["sm"])
    differs = expected.notna() & (expected != blocks["sm"])
    names = [
        f"K{kernel}: {f'{moved:,} on other SMs' if moved else 'same as K0'}" if kernel else "K0"
        for kernel, moved in differs.groupby(blocks["kernel"]).sum().items()
    ]
    shown = first.head(_MOST_POINTS)[["block", "sm"]]
    what = "Every block" if len(shown) == len(first) else f"The first {len(shown)} blocks"
    order = (
        alt.Chart(shown, width=312, height=190, title=_origin(table, f"{what} of K0"))
        .mark_point(filled=True, opacity=1, size=14)
        .encode(
            x=alt.X("block:Q", title="block index").scale(nice=False).axis(tickMinStep=1),
            y=alt.Y("sm:Q", title=_SM).scale(nice=False, reverse=True).axis(tickMinStep=1),
        )
    )
    heads = blocks.assign(differs=differs)[blocks["block"] < _FIRST_BLOCKS]
    grid = alt.Chart(heads, width=312, height=alt.Step(20)).encode(
        x=alt.X("block:O", title="block index").axis(labelAngle=0),
        y=alt.Y("kernel:O", title=None).axis(labelExpr=f"{names}[datum.value]"),
    )
    fill = alt.condition("datum.differs", alt.value(charts.COLOURS[1]), alt.value("#E8E8E8"))
    numbers = grid.mark_text(color="black", fontSize=10).encode(text="sm:Q")
    verdict = "The order changes between launches" if differs.any() else "The order repeats"
    title = alt.Title(
        verdict if len(names) > 1 else "There is only one launch",
        subtitle="The SMs of the first blocks, in orange where K0's differ",
        fontSize=11,
        subtitleFontSize=11,
    )
    cells = grid.mark_rect(stroke="white").encode(color=fill)
    return alt.vconcat(order, alt.layer(cells, numbers, title=title))


def _titled(text: str, tables: tuple[pd.DataFrame, ...]) -> alt.Title:
    is_cut = tables[0]["kernel"].max() >= _MOST_ROWS
    return alt.Title(f"{text}, for the first {_MOST_ROWS} kernels" if is_cut else text)


def _require_blocks(tables: tuple[pd.DataFrame, ...]) -> None:
    needed = {"kernel", "block", "sm", "start", "end", "source", "device"}
    if not tables or not all(len(t) and needed <= set(getattr(t, "columns", ())) for t in tables):
        raise InputError("Pass one or more tables from `trace` or `simulate`.")


def _source(table: pd.DataFrame) -> str:
    source = table["source"].iloc[0]
    return "measured" if source == "gpu" else source


def _origin(table: pd.DataFrame, *notes: str) -> alt.Title:
    lines = [f"{_source(table)}: {table['device'].iloc[0]}", *notes]
    return alt.Title(lines, fontSize=11, fontWeight="normal")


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
