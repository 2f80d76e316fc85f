"""Which charts belong to which experiment. A record's name is only ever looked up here."""

from collections.abc import Callable

import altair as alt

from gpunb.experiments.comparison_quality import charts as comparison_quality
from gpunb.experiments.default_charts import default_charts
from gpunb.experiments.retrieval import charts as retrieval
from gpunb.experiments.timer_accuracy import charts as timer_accuracy
from gpunb.record import Runs

Charts = list[alt.TopLevelMixin]

_CHARTS: dict[tuple[str, int], Callable[[Runs], Charts]] = {
    ("comparison_quality", 1): comparison_quality.summary_charts,
    ("retrieval", 1): retrieval.summary_charts,
    ("timer_accuracy", 1): timer_accuracy.summary_charts,
}


def charts_for(experiment: str, protocol: int, runs: Runs) -> Charts:
    """The runs must share their experiment, protocol and device."""
    try:
        return _CHARTS.get((experiment, protocol), default_charts)(runs)
    except (KeyError, ValueError):  # A user's experiment may have one of our names.
        return default_charts(runs)
