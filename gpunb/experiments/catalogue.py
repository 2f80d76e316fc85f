"""Which charts belong to which experiment. A record's name is only ever looked up here."""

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
    try:
        return list(islice(_CHARTS.get((experiment, protocol), default_charts)(runs), most))
    except (KeyError, ValueError, TypeError, IndexError):  # A user's may have one of our names.
        return list(islice(default_charts(runs), most))
