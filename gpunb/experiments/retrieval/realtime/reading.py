"""Sentences about one real-time run, worked out from its results."""

import pandas as pd

from gpunb.display import counted, markdown_text, quantity
from gpunb.experiments.retrieval.benchmark import OURS
from gpunb.experiments.retrieval.realtime.tables import verdicts

_CHANGES = (
    ("wait", "spin", "sleep", "Sleeping instead of spinning"),
    ("wait", "spin", "rehearse", "A rehearsal before each frame"),
    ("keepalive", False, True, "Keepalive"),
)


def reading(queries: pd.DataFrame, answers: pd.DataFrame) -> str:
    """Markdown."""
    table = verdicts(queries, answers)
    ours, device = table[table["contender"] == OURS], markdown_text(queries["device"].iloc[0])
    lines = [
        f"On {device}, {OURS} passed **{ours['passed'].sum()} of {counted(len(ours), 'loop')}**. "
        f"{ours['misses'].sum():,} of its {ours['queries'].sum():,} queries missed the budget.",
        "",
    ]
    for n, loops in table.groupby("n"):
        parts = [_of_loop(loop) for _, loop in loops.drop_duplicates("contender").iterrows()]
        lines.append(f"- N = {n:,}: {'; '.join(parts)}.")
    for column, before, after, change in _CHANGES:
        medians = ours.groupby(column)["p50"].mean()
        if {before, after} <= set(medians.index):
            difference = medians[after] - medians[before]
            effect = f"{'raised' if difference > 0 else 'lowered'} the median"
            lines.append(f"- {change} {effect} by **{quantity(abs(difference), 's')}** on average.")
    return "\n".join(lines)


def _of_loop(loop: pd.Series) -> str:
    hops = f" with {counted(loop['hops'], 'hop')}" if loop["hops"] else ""
    tail = "" if pd.isna(loop["p99"]) else f", p99 {quantity(loop['p99'], 's')}"
    verdict = "PASS" if loop["passed"] else "FAIL"
    return f"{loop['contender']}{hops} took {quantity(loop['p50'], 's')}{tail} ({verdict})"
