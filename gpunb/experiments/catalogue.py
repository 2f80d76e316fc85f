"""Each experiment's charts, tables and datasets. A record's name is only ever looked up here."""

import contextlib
from collections.abc import Callable, Iterable
from itertools import islice

import altair as alt
import pandas as pd

from gpunb.experiments.boosting.data import delicious
from gpunb.experiments.boosting.study import charts as boosting
from gpunb.experiments.boosting.study import tables as boosting_tables
from gpunb.experiments.comparison_quality import charts as comparison_quality
from gpunb.experiments.default_charts import default_charts
from gpunb.experiments.interference.study import summary as interference
from gpunb.experiments.retrieval import charts as retrieval
from gpunb.experiments.retrieval.realtime import summary as realtime
from gpunb.experiments.scheduling.study import summary as scheduling
from gpunb.experiments.timer_accuracy import charts as timer_accuracy
from gpunb.record import Runs

Charts = Iterable[alt.TopLevelMixin]

_CHARTS: dict[tuple[str, int], Callable[[Runs], Charts]] = {
    ("boosting", 1): boosting.summary_charts,
    ("comparison_quality", 1): comparison_quality.summary_charts,
    ("interference", 1): interference.summary_charts,
    ("retrieval", 1): retrieval.summary_charts,
    ("retrieval_realtime", 1): realtime.summary_charts,
    ("scheduling", 1): scheduling.summary_charts,
    ("timer_accuracy", 1): timer_accuracy.summary_charts,
}
_TABLES = {
    ("boosting", 1): boosting_tables.summary_tables,
    ("interference", 1): interference.summary_tables,
    ("retrieval_realtime", 1): realtime.summary_tables,
    ("scheduling", 1): scheduling.summary_tables,
}
# Each takes the source that the user named, if any, and says what it did.
DATASETS: dict[str, Callable[[str | None], str]] = {"delicious": delicious.prepare}
# A user's experiment may have one of our names, and one odd table must not cost the rest.
_ODD_TABLE = (KeyError, ValueError, TypeError, IndexError)


def tables_for(
    experiment: str, protocol: int, runs: Runs, most: int
) -> list[tuple[str, pd.DataFrame]]:
    """With their titles. The runs must be alike, as for `charts_for`."""
    with contextlib.suppress(*_ODD_TABLE):
        return list(islice(_TABLES[experiment, protocol](runs), most))
    return []


def charts_for(experiment: str, protocol: int, runs: Runs, most: int) -> list[alt.TopLevelMixin]:
    """The runs must share their experiment, protocol and device."""
    for draw in (_CHARTS.get((experiment, protocol), default_charts), default_charts):
        with contextlib.suppress(*_ODD_TABLE):
            return list(islice(draw(runs), most))
    return []
