"""Each experiment's headline, charts, tables and datasets. Only here is its name looked up."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import altair as alt
import pandas as pd

from gpunb.experiments import headlines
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


class Presentation(NamedTuple):
    headline: Callable[[Runs], headlines.Headline] = headlines.plain
    charts: Callable[[Runs], Charts] = default_charts
    tables: Callable[[Runs], Iterable[tuple[str, pd.DataFrame]]] = lambda runs: ()


_PLAIN = Presentation()
# By name and protocol.
_EXPERIMENTS = {
    ("boosting", 1): Presentation(
        headlines.boosting, boosting.summary_charts, boosting_tables.summary_tables
    ),
    ("comparison_quality", 1): Presentation(
        headlines.comparison_quality, comparison_quality.summary_charts
    ),
    ("interference", 1): Presentation(
        headlines.interference, interference.summary_charts, interference.summary_tables
    ),
    ("retrieval", 1): Presentation(headlines.retrieval, retrieval.summary_charts),
    ("retrieval_realtime", 1): Presentation(
        headlines.realtime, realtime.summary_charts, realtime.summary_tables
    ),
    ("scheduling", 1): Presentation(
        headlines.scheduling, scheduling.summary_charts, scheduling.summary_tables
    ),
    ("timer_accuracy", 1): Presentation(headlines.timer_accuracy, timer_accuracy.summary_charts),
}
# Each takes the source that the user named, if any, and says what it did.
DATASETS: dict[str, Callable[[str | None], str]] = {"delicious": delicious.prepare}
# A user's experiment may have one of our names, and one odd table must not cost the rest.
_ODD_TABLE = (AttributeError, KeyError, ValueError, TypeError, IndexError)


def headline_for(experiment: str, protocol: int, runs: Runs) -> headlines.Headline:
    """The runs must be complete."""
    for find in (_EXPERIMENTS.get((experiment, protocol), _PLAIN).headline, headlines.plain):
        with contextlib.suppress(*_ODD_TABLE):
            return find(runs)
    return headlines.Headline("")


def tables_for(
    experiment: str, protocol: int, runs: Runs, most: int
) -> list[tuple[str, pd.DataFrame]]:
    """With their titles. The runs must be alike, as for `charts_for`."""
    with contextlib.suppress(*_ODD_TABLE):
        return list(islice(_EXPERIMENTS.get((experiment, protocol), _PLAIN).tables(runs), most))
    return []


def charts_for(experiment: str, protocol: int, runs: Runs) -> Iterator[alt.TopLevelMixin]:
    """The runs must share their experiment, protocol and device."""
    for draw in (_EXPERIMENTS.get((experiment, protocol), _PLAIN).charts, default_charts):
        has_drawn = False
        with contextlib.suppress(*_ODD_TABLE):
            for chart in draw(runs):
                has_drawn = True
                yield chart
            return
        if has_drawn:
            return
