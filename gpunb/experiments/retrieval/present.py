"""What the summary and the report show of this experiment."""

import pandas as pd

from gpunb.experiments.retrieval.charts import summary_charts
from gpunb.presentation import (
    OURS,
    Headline,
    Presentation,
    best_table,
    entries_named,
    timed_headline,
)
from gpunb.record import Runs


def headline(runs: Runs) -> Headline:
    latency = largest_table(runs, "latency")
    return search_headline(latency, latency.set_index("contender")["median"], "One search")


def largest_table(runs: Runs, name: str) -> pd.DataFrame:
    table = best_table(
        runs, name, lambda r: max(entry["axes"]["n"] for entry in entries_named(r, name))
    )
    return table[table["n"] == table["n"].max()]


def search_headline(table: pd.DataFrame, medians: pd.Series, what: str) -> Headline:
    first, peers = table.iloc[0], medians[~medians.index.str.startswith(OURS)]
    what = f"{what} of {first['n']:,} × {first['dim']:,}"
    return timed_headline(what, medians[OURS], peers, first["source"])


PRESENTATION = Presentation(headline=headline, charts=summary_charts, results=("latency",))
