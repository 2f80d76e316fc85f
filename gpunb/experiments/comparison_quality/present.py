"""The headline, charts, tables and readings of this experiment."""

from collections.abc import Iterator
from typing import Any

import altair as alt
import pandas as pd

from gpunb import charts
from gpunb.comparison.verdict import AMBIGUOUS, FAST, SLOW
from gpunb.display import counted, markdown_text
from gpunb.experiments.comparison_quality.rules import RULES
from gpunb.experiments.comparison_quality.study import on_changed, on_unchanged
from gpunb.presentation import OURS, Headline, Presentation, best_table, entries_named
from gpunb.record import Runs

RATES = ("false_alarms", "same", "ambiguous", "detection", "false_same", "reversals", "coverage")


def headline(runs: Runs) -> Headline | None:
    """From the last live run in which gpunb's rule met a change, or else the last such replay."""
    for unchanged, changed, source in _scores_of_each_run(runs):
        if OURS not in set(changed["rule"]):
            continue
        size = changed["size"].min()
        alarms = unchanged.set_index("rule")["false_alarms"]
        found = changed[changed["size"] == size].set_index("rule")["detection"]
        said = {rule: f"{found[rule]:.0%} and {alarms[rule]:.1%}" for rule in found.index}
        # The strongest peer has the most detections left once its false alarms are taken off.
        # A rule from a notebook's cell is no peer: it may have been fitted to these very samples.
        peers = (found - alarms).filter(RULES).drop(OURS)
        against = f"{peers.idxmax()}: {said[peers.idxmax()]}" if len(peers) else ""
        what = f"Changes of {size:.0%} found, and false alarms"
        return Headline(what, said[OURS], against, source)
    return None


def _scores_of_each_run(runs: Runs) -> Iterator[tuple[pd.DataFrame, pd.DataFrame, str]]:
    """Scores on unchanged and on changed code, and their source. Live and late runs come first."""
    for record in reversed(runs.records):
        if entries_named(record, "trials"):
            trials = Runs([record]).table("trials")
            yield *_live_scores(trials), trials["source"].iloc[0]
    for record in reversed(runs.records):
        if entries_named(record, "changed"):
            unchanged, changed = map(Runs([record]).table, ("unchanged", "changed"))
            most = unchanged["runs"].max()
            whole = changed[(changed["runs"] == most) & (changed["change"] == "whole")]
            yield unchanged[unchanged["runs"] == most], whole, "recorded"


def _live_scores(trials: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    return on_unchanged(trials.query("part == 'self'")), on_changed(trials.query("part == 'dose'"))


def summary_charts(runs: Runs) -> Iterator[alt.TopLevelMixin]:
    """One chart of the live trials, if any had a dose, and one for each kind of replay."""
    if "trials" in runs.names() and len(_live_scores(trials := runs.table("trials"))[1]):
        yield live_chart(trials)
    if "trade_off" in runs.names():
        alike = ["device", "runs", "recordings", "warm_up", "stop", "effect"]
        yield from (trade_off_chart(table) for _, table in runs.table("trade_off").groupby(alike))


def live_chart(trials: pd.DataFrame) -> alt.TopLevelMixin:
    """Chart each rule's detection against its false alarms, from the table of live `trials`.

    It shows the smallest dose, where the rules differ most.
    """
    unchanged, changed = _live_scores(trials)
    size = changed["size"].min()
    data = unchanged[["rule", "false_alarms"]]
    data = data.merge(changed.loc[changed["size"] == size, ["rule", "detection"]])
    return _against_false_alarms(
        data, size, charts.title("Live comparisons: top left is best", trials)
    )


def trade_off_chart(trade_off: pd.DataFrame) -> alt.TopLevelMixin:
    """Chart a table from `Replay.trade_off`, for one number of runs a side.

    A line joins the thresholds of one rule.
    """
    data = trade_off.groupby(["rule", "threshold"], sort=False, dropna=False)[
        ["false_alarms", "detection"]
    ].mean()
    runs, effect = trade_off["runs"].iloc[0], trade_off["effect"].iloc[0]
    title = charts.title(
        f"Stored runs, {runs} a side: top left is best", trade_off, "a point for each threshold"
    )
    return _against_false_alarms(data.reset_index(), effect, title)


def _against_false_alarms(data: pd.DataFrame, effect: float, title: alt.Title) -> alt.TopLevelMixin:
    ticks = [0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1]
    x = alt.X("false_alarms:Q", title="false alarms on unchanged code (%)")
    y = alt.Y("detection:Q", title=f"{effect:.0%} changes found (%)")
    # A stricter threshold lowers both, so their sum orders a line even where one of them ties.
    base = alt.Chart(data.assign(place=data["false_alarms"] + data["detection"])).encode(
        x=x.scale(type="sqrt", domain=[0, 1]).axis(format=".0%", values=ticks),
        y=y.scale(domain=[0, 1]).axis(format=".0%"),
        order="place:Q",
    )
    return charts.lines(base, "rule", data["rule"], title)


def smallest_found(changed: pd.DataFrame) -> pd.Series:
    """For each rule, the smallest size tried that it found 80% of the time; NaN if none."""
    sizes = changed["size"].where(changed["detection"] >= 0.8)
    return sizes.groupby(changed["rule"], sort=False).min().rename("smallest effect found")


def as_percent(scores: pd.DataFrame) -> pd.DataFrame:
    """A table from `on_unchanged` or `on_changed`, with its rates written as percentages."""
    shown = scores.copy()
    for name in shown.columns.intersection([*RATES, "size"]):
        shown[name] = shown[name].map(lambda rate: "" if pd.isna(rate) else f"{rate:.1%}")
    return shown.round(4).set_index(shown.columns[0])


def live_reading(trials: pd.DataFrame) -> str:
    """Markdown that says how gpunb's rule, and any of your own, did in the live `trials`."""
    parts = [_reading_of_ours(trials[trials["rule"] == OURS])]
    for name, rows in trials[~trials["rule"].isin(RULES)].groupby("rule", sort=False):
        selves = rows.loc[rows["part"] == "self", "verdict"]
        parts += [
            f"The rule {markdown_text(name)} raised **{_alarms(selves)}** comparisons of "
            "unchanged code.",
            "\n".join(_detections(rows)),
        ]
    return "\n\n".join(parts)


def _alarms(verdicts: pd.Series) -> str:
    return f"{counted(verdicts.isin([FAST, SLOW]).sum(), 'false alarm')} in {len(verdicts)}"


def _detections(trials: pd.DataFrame) -> Iterator[str]:
    for row in on_changed(trials[trials["part"] == "dose"]).itertuples():
        yield (
            f"- A real change of {row.size:.0%} was found in **{row.detection:.1%}** of "
            f"{row.trials} trials, and reversed in {row.reversals:.1%}."
        )


def _reading_of_ours(ours: pd.DataFrame) -> str:
    if ours.empty:
        return "gpunb's rule was not among those scored."
    selves = ours[ours["part"] == "self"]
    long = selves.loc[selves["kernel_seconds"] > 50e-6, "verdict"]
    costs = ours.loc[ours["kernel_seconds"] < 500e-6, "seconds"]
    sentences = [
        f"On {markdown_text(ours['device'].iloc[0])}, `compare` raised "
        f"**{_alarms(selves['verdict'])}** comparisons of unchanged code."
    ]
    if len(long):
        sentences += [f"For kernels over 50 µs, {(long == AMBIGUOUS).mean():.1%} were AMBIGUOUS."]
    if len(costs):
        sentences += [f"For kernels under 0.5 ms, the median verdict took {costs.median():.2f} s."]
    sentences += [f"Clocks were {'' if ours['clocks_locked'].any() else 'not '}reported as locked."]
    return "\n".join([" ".join(sentences), "", *_detections(ours)])


def stored_reading(unchanged: pd.DataFrame, changed: pd.DataFrame) -> str:
    """Markdown that says how each rule did in the replays, from their two tables of scores."""
    lines = []
    whole = changed[changed["change"] == "whole"]
    for runs, rows in unchanged.groupby("runs"):
        smallest = smallest_found(whole[whole["runs"] == runs])
        lines += [f"With {counted(runs, 'recorded run')} a side:", ""]
        for row in rows.itertuples():
            size = smallest.get(row.rule, float("nan"))
            found = f"The smallest change that it found four times in five was {size:.0%}."
            if pd.isna(size):
                found = "It found no change tried as often as four times in five."
            lines.append(
                f"- {markdown_text(row.rule)} raised {row.false_alarms:.1%} false alarms. {found}"
            )
        lines.append("")
    return "\n".join(lines)


def histories_table(scores: pd.DataFrame) -> pd.DataFrame:
    """A row for each scenario of a table from `Histories.scores`, and a column for each detector.

    A cell gives the share of histories whose changes were found, and then that with a false alarm.
    """
    found = scores["detection"].map(lambda rate: "–" if pd.isna(rate) else f"{rate:.1%}")
    cells = scores.assign(rates=found + " / " + scores["false_alarms"].map("{:.1%}".format))
    table = cells.pivot_table("rates", ["scenario", "trials"], "detector", "last", sort=False)
    return table.rename_axis(columns=None).reset_index()


def histories_reading(scores: pd.DataFrame) -> str:
    """Markdown that says how `find_steps` did, from a table of `Histories.scores`."""
    lines = []
    for row in scores[scores["detector"] == OURS].itertuples():
        said = f"**{row.false_alarms:.1%}** of {counted(row.trials, 'suite')} raised an alarm."
        if pd.notna(row.detection):
            said = (
                f"found in **{row.detection:.1%}** of {row.trials} histories. The wrong code was "
                f"blamed in {row.false_alarms:.1%}."
            )
        lines.append(f"- {markdown_text(row.scenario)}: {said}")
    return "\n".join(lines)


def checks_table(checked: pd.DataFrame) -> pd.DataFrame:
    """A row for each kernel of the table `checked`, with what each check made of it."""

    def outcome(row: Any) -> str:
        if pd.isna(row.accepted):
            return "did not run"
        if not row.accepted:
            return "REFUSED" if row.is_right else "caught"
        speed = "" if pd.isna(row.speed_up) else f", {row.speed_up:.2f}× as fast"
        return f"{'passed' if row.is_right else 'MISSED'}{speed}"

    shown = checked.assign(
        truth=checked["is_right"].map({True: "right", False: "wrong"}),
        outcome=list(map(outcome, checked.itertuples())),
    )
    keys = ["truth", "library", "kernel"]
    table = shown.pivot_table("outcome", keys, "check", aggfunc="last", sort=False)
    return (
        table.reset_index()
        .sort_values("truth", ascending=False, kind="stable")
        .rename_axis(columns=None)
    )


def checks_reading(checked: pd.DataFrame) -> str:
    """Markdown that says how each check of the table `checked` did."""
    lines = []
    for name, rows in checked.dropna(subset="accepted").groupby("check", sort=False):
        right, wrong = (rows.loc[rows["is_right"] == truth, "accepted"] for truth in (True, False))
        lines.append(
            f"- {name} caught {len(wrong) - wrong.sum()} of {counted(len(wrong), 'wrong kernel')}, "
            f"and refused {len(right) - right.sum()} of {counted(len(right), 'right one')}."
        )
    for row in checked[checked["accepted"].isna()].drop_duplicates("kernel").itertuples():
        lines.append(f"- This could not run: {markdown_text(f'{row.kernel} ({row.message})')}")
    return "\n".join(lines)


def summary_tables(runs: Runs) -> Iterator[tuple[str, pd.DataFrame]]:
    if any(entries_named(record, "checked") for record in runs.records):
        yield "Right and wrong kernels, in the last run", checks_table(best_table(runs, "checked"))
    if any(entries_named(record, "histories") for record in runs.records):
        title = "Histories drawn from recordings, in the last run: found / false alarms"
        yield title, histories_table(best_table(runs, "histories"))


PRESENTATION = Presentation(
    headline=headline, charts=summary_charts, tables=summary_tables, results=("trials", "unchanged")
)
