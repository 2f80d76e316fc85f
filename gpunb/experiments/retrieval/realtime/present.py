"""What the summary and the report show of this experiment."""

import pandas as pd

from gpunb.display import counted
from gpunb.experiments.retrieval.present import largest_table, search_headline
from gpunb.experiments.retrieval.realtime import tables as realtime_tables
from gpunb.experiments.retrieval.realtime.summary import summary_charts, summary_tables
from gpunb.presentation import (
    OURS,
    Headline,
    Presentation,
)
from gpunb.record import Runs

_MOST_JUDGED = 50  # runs


def headline(runs: Runs) -> Headline:
    queries = largest_table(runs, "queries")
    first_loops = queries.merge(queries.drop_duplicates("contender")[realtime_tables.LOOP])
    medians = first_loops.groupby("contender", sort=False)["latency"].median()
    headline = search_headline(queries, medians, f"At {queries['rate'].iloc[0]:g} Hz, one search")
    loops = pd.concat(
        realtime_tables.verdicts(*map(Runs([record]).table, ("queries", "answers")))
        for record in runs.records[-_MOST_JUDGED:]
    )
    passed = loops.loc[loops["contender"] == OURS, "passed"]
    which = f" in the last {_MOST_JUDGED} runs" if len(runs) > _MOST_JUDGED else ""
    on_time = f"{passed.sum()} of {counted(len(passed), 'loop')} on time{which}"
    return headline._replace(figure=f"{headline.figure}; {on_time}")


PRESENTATION = Presentation(
    headline=headline, charts=summary_charts, tables=summary_tables, results=("queries",)
)
