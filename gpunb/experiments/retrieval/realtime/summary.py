"""What the summary notebook and the report show of stored runs: the last of each workload."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from gpunb.experiments.retrieval.charts import measured_bandwidth
from gpunb.experiments.retrieval.realtime import charts, tables
from gpunb.record import Runs

_FIRST = ["workload", "n", "scope", "wait", "keepalive", "graph", "hops", "contender"]


def summary_tables(runs: Runs) -> Iterator[tuple[str, pd.DataFrame]]:
    workloads = _workloads(runs)
    verdicts = pd.concat(
        tables.verdict_table(run.table("queries"), run.table("answers")).assign(workload=name)
        for name, run in workloads.items()
    )
    settings = [name for name in _FIRST if name in verdicts]
    labels = verdicts[settings].convert_dtypes().astype("string").fillna("")
    yield "Deadlines", pd.concat([labels, verdicts.drop(columns=settings)], axis=1)
    for name, run in workloads.items():
        if "back_to_back" in run.names():
            yield (
                f"Back to back: {name}",
                tables.speed_table(run.table("back_to_back")).reset_index(),
            )


def summary_charts(runs: Runs) -> Iterator[alt.TopLevelMixin]:
    """A summary may have room for only a few, so the sweeps come first."""
    loops = []
    for run in _workloads(runs).values():
        names, queries = run.names(), run.table("queries")
        rate = measured_bandwidth(run)
        if queries["n"].nunique() > 1 and "back_to_back" in names:
            yield charts.speed_chart(run.table("back_to_back"), rate)
        if charts.varies_graph(queries):
            yield charts.graph_chart(queries)
        if queries["n"].nunique() > 1:
            yield charts.size_chart(queries, rate)
        if charts.varies_waiting(queries):
            yield charts.waiting_chart(run)
        loops.append(queries)
    yield from map(charts.timeline, loops)
    yield from map(charts.tail_chart, loops)


def _workloads(runs: Runs) -> dict[str, Runs]:
    latest = {repr(sorted(record["parameters"].items())): record for record in runs.records}
    named = {}
    for record in latest.values():
        name = (record["case"] or record["run_id"]).removeprefix(f"{record['experiment']}-")
        named[name if name not in named else f"{name} ({record['run_id']})"] = Runs([record])
    return named
