"""Which charts belong to which experiment. A record's name is only ever looked up here."""

import contextlib
from collections.abc import Callable, Iterable
from itertools import islice

import altair as alt

from gpunb.experiments.comparison_quality import charts as comparison_quality
from gpunb.experiments.default_charts import default_charts
from gpunb.experiments.retrieval import charts as retrieval
from gpunb.experiments.timer_accuracy import charts as timer_accuracy
from gpunb.record import Runs

Charts = Iterable[alt.TopLevelMixin]

_CHARTS: dict[tuple[str, int], Callable[[Runs], Charts]] = {
    ("comparison_quality", 1): comparison_quality.summary_charts,
    ("retrieval", 1): retrieval.summary_charts,
    ("timer_accuracy", 1): timer_accuracy.summary_charts,
}


def charts_for(experiment: str, protocol: int, runs: Runs, most: int) -> list[alt.TopLevelMixin]:
    """The runs must share their experiment, protocol and device."""
    for draw in (_CHARTS.get((experiment, protocol), default_charts), default_charts):
        # A user's experiment may have one of our names, and one odd table must not cost the rest.
        with contextlib.suppress(KeyError, ValueError, TypeError, IndexError):
            return list(islice(draw(runs), most))
    return []
