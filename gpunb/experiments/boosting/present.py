"""What the summary and the report show of this experiment."""

from gpunb.display import counted
from gpunb.experiments.boosting.study.charts import summary_charts
from gpunb.experiments.boosting.study.tables import summary_tables
from gpunb.presentation import (
    OURS,
    Headline,
    Presentation,
    best_table,
    entries_named,
    timed_headline,
)
from gpunb.record import Runs
from gpunb.record.format import Record


def headline(runs: Runs) -> Headline:
    """The peer is another library if one ran, and otherwise our own fit without a sketch."""
    fits = best_table(runs, "fits", _has_peer_and_outputs)
    fits = fits.assign(time=fits["fit_seconds"] / fits["executed"]).sort_values("time")
    ours = fits[fits["library"] == OURS]
    chosen = ours.iloc[int((ours["sketch"] == "proj").argmax())]
    alike = fits[(fits["library"] != OURS) & (fits["sketch"] == chosen["sketch"])]
    peers = alike.set_index("library")["time"]
    if peers.empty and chosen["sketch"] != "full":
        peers = ours.loc[ours["sketch"] == "full", "time"].rename(lambda _: "no sketch")
    what = f"One tree for {counted(chosen['outputs'], 'output')}, sketch={chosen['sketch']}"
    return timed_headline(what, chosen["time"], peers, chosen["source"])


def _has_peer_and_outputs(record: Record) -> tuple[bool, int]:
    entries = entries_named(record, "fits")
    columns = [{column["name"]: column["values"] for column in e["columns"]} for e in entries]
    has_peer = any(library != OURS for each in columns for library in each["library"])
    return has_peer, max(max(each["outputs"]) for each in columns)


PRESENTATION = Presentation(
    headline=headline, charts=summary_charts, tables=summary_tables, results=("fits",)
)
