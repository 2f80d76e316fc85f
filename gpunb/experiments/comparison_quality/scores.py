"""The metrics of docs/comparison-quality.md, from a table with one row for each verdict."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpunb.comparison.verdict import AMBIGUOUS, FAST, MARGIN, SAME, SLOW
from gpunb.display import counted, markdown_text
from gpunb.experiments.comparison_quality.methods import OURS

RATES = ("false_alarms", "same", "ambiguous", "detection", "false_same", "reversals", "coverage")


def on_unchanged(trials: pd.DataFrame) -> pd.DataFrame:
    rows = trials[trials["size"] < MARGIN]
    verdict = rows["verdict"]
    outcomes = {"false_alarms": verdict.isin([FAST, SLOW]), "same": verdict == SAME}
    return _rates(rows, outcomes, ["rule"])


def on_changed(trials: pd.DataFrame, by: Sequence[str] = ("rule", "size")) -> pd.DataFrame:
    """Sizes are rounded to whole percent, since a real dose misses its aim a little."""
    rows = trials[trials["size"] >= MARGIN].assign(size=lambda table: table["size"].round(2))
    verdict, slower = rows["verdict"], rows["effect"] > 0
    outcomes = {
        "detection": verdict == np.where(slower, SLOW, FAST),
        "reversals": verdict == np.where(slower, FAST, SLOW),
        "false_same": verdict == SAME,
    }
    return _rates(rows, outcomes, by)


def smallest_found(changed: pd.DataFrame) -> pd.Series:
    """For each rule, the smallest size tried that it found 80% of the time; NaN if none."""
    sizes = changed["size"].where(changed["detection"] >= 0.8)
    return sizes.groupby(changed["rule"], sort=False).min().rename("smallest effect found")


def as_percent(scores: pd.DataFrame) -> pd.DataFrame:
    shown = scores.copy()
    for name in shown.columns.intersection([*RATES, "size"]):
        shown[name] = shown[name].map(lambda rate: "" if pd.isna(rate) else f"{rate:.1%}")
    return shown.round(4).set_index(shown.columns[0])


def live_reading(trials: pd.DataFrame) -> str:
    ours = trials[trials["rule"] == OURS]
    if ours.empty:
        return "gpunb's rule was not among those scored."
    selves, dosed = ours[ours["part"] == "self"], ours[ours["part"] == "dose"]
    alarms = selves["verdict"].isin([FAST, SLOW]).sum()
    unsettled = (selves.loc[selves["kernel_seconds"] > 50e-6, "verdict"] == AMBIGUOUS).mean()
    seconds = ours.loc[ours["kernel_seconds"] < 500e-6, "seconds"].median()
    lines = [
        f"On {markdown_text(ours['device'].iloc[0])}, `compare` raised **{alarms} false alarms in "
        f"{len(selves)}** comparisons of unchanged code. For kernels over 50 µs, {unsettled:.1%} "
        f"were AMBIGUOUS. For kernels under 0.5 ms, the median verdict took {seconds:.2f} s. "
        f"Clocks were {'locked' if ours['clocks_locked'].any() else 'not locked'}.",
        "",
    ]
    for row in on_changed(dosed).itertuples():
        lines.append(
            f"- A real change of {row.size:.0%} was found in **{row.detection:.1%}** of "
            f"{row.trials} trials, and reversed in {row.reversals:.1%}."
        )
    return "\n".join(lines)


def stored_reading(unchanged: pd.DataFrame, changed: pd.DataFrame) -> str:
    lines = []
    whole = changed[changed["change"] == "whole"]
    for runs, rows in unchanged.groupby("runs"):
        smallest = smallest_found(whole[whole["runs"] == runs])
        lines += [f"With {counted(runs, 'recorded run')} a side:", ""]
        for row in rows.itertuples():
            size = smallest[row.rule]
            found = "no change tried" if pd.isna(size) else f"changes of {size:.0%}"
            lines.append(
                f"- {markdown_text(row.rule)} raised {row.false_alarms:.1%} false alarms, and "
                f"found {found} four times in five."
            )
        lines.append("")
    return "\n".join(lines)


def _rates(rows: pd.DataFrame, outcomes: dict[str, pd.Series], by: Sequence[str]) -> pd.DataFrame:
    truth = 1 + rows["effect"]
    covered = ((rows["low"] <= truth) & (truth <= rows["high"])).astype(float)
    outcomes |= {
        "ambiguous": rows["verdict"] == AMBIGUOUS,
        "coverage": covered.where(rows["low"].notna()),
    }
    groups = rows.assign(**outcomes).groupby(list(by), sort=False)
    table = groups[list(outcomes)].mean()
    return table.assign(seconds=groups["seconds"].median(), trials=groups.size()).reset_index()
