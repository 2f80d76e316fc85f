"""What the interference notebook, the summary and the report show: charts, tables and findings."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from gpunb.display import counted
from gpunb.experiments.interference.present import findings, scoring
from gpunb.experiments.interference.present.findings import (
    finding,
    study_chart,
    summarise,
    with_slowdowns,
)
from gpunb.experiments.interference.present.scoring import (
    describe_trial,
    gains,
    prediction_chart,
    predictions,
    profiles_chart,
    profiles_in,
)
from gpunb.experiments.interference.study.runner import TABLES
from gpunb.presentation import Headline, Presentation, scored_headline
from gpunb.record import Runs
from gpunb.record.format import Record

_MOST_RUNS = 4  # that are compared; each takes most of a second
_TABLES_BY_AXIS = {"study": TABLES, "zoo": ("profiles", "pairs")}


def headline(runs: Runs) -> Headline | None:
    """The predictor's error in the last trial, or else how many experiments showed their effect."""
    for _, trial in reversed(list(_parts(runs.records, "zoo"))):
        if not (scores := scoring.errors(predictions(*_tables(trial)))).empty:
            scores = scores[scores["kind"] == scores["kind"].iloc[0]]
            pairs = counted(scores["pairs"].iloc[0], "pair")
            what = f"Median error of the predicted slowdowns of {pairs}"
            costs = scores.set_index("method")["median_error"]
            return scored_headline(what, trial.table("pairs"), costs, scoring.OURS, "{:.1%}".format)
    if not (shown := [finding(study, *tables).shown for study, tables in _experiments(runs)]):
        return None
    return Headline("Experiments that showed their effect", f"{sum(shown)} of {len(shown)}")


def summary_charts(runs: Runs) -> Iterator[alt.TopLevelMixin]:
    """Those of the last run of each zoo and each experiment. The tables compare runs."""
    for profiles, pairs in map(_tables, dict(_parts(runs.records, "zoo")).values()):
        if pairs["slowdown"].notna().any():
            yield prediction_chart(predictions(profiles, pairs))
        yield profiles_chart(profiles_in(profiles))
    for study, (samples, _, _) in _experiments(runs):
        yield study_chart(study, samples)


def summary_tables(runs: Runs) -> Iterator[tuple[str, pd.DataFrame]]:
    """The findings, how well the last few runs agree, and the predictor's errors."""
    if found := {study: finding(study, *tables) for study, tables in _experiments(runs)}:
        rows = [(study, "yes" if f.shown else "no", f.text) for study, f in found.items()]
        yield "Findings of the last run", pd.DataFrame(rows, columns=["study", "shown", "reading"])
        last = [record for record in runs.records if any(_parts([record], "study"))][-_MOST_RUNS:]
        samples = pd.concat(part.table("samples") for _, part in _parts(last, "study"))
        if not (gaps := findings.agreement(samples)).empty:
            title = f"How far the slowdowns of the last {len(last)} runs lie apart"
            yield title, _percent(gaps, "median_gap", "largest_gap")
    for zoo, trial in dict(_parts(runs.records, "zoo")).items():
        if not (scores := scoring.errors(predictions(*_tables(trial)))).empty:
            title = f"Error of the predicted slowdown, on the {zoo} zoo"
            yield title, _percent(scores, "median_error", "p90_error")


def _parts(records: list[Record], axis: str) -> Iterator[tuple[str, Runs]]:
    """Each study or zoo that has all its tables, as a run of its own, oldest first.

    Of a cell that was run twice, the later results count.
    """
    names = _TABLES_BY_AXIS[axis]
    for record in records:
        results = {(e["axes"][axis], e["name"]): e for e in record["results"] if axis in e["axes"]}
        for value in dict.fromkeys(value for value, _ in results):
            if all(own := [results.get((value, name)) for name in names]):
                yield value, Runs([record | {"results": own}])


def _experiments(runs: Runs) -> list[tuple[str, list[pd.DataFrame]]]:
    """The tables of each experiment's last run."""
    latest = dict(_parts(runs.records, "study"))
    return [(study, _tables(latest[study])) for study in findings.LABELS if study in latest]


def _tables(part: Runs) -> list[pd.DataFrame]:
    return list(map(part.table, part.names()))


def _percent(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    return table.assign(**{column: table[column].map("{:.1%}".format) for column in columns})


PRESENTATION = Presentation(
    headline=headline,
    charts=summary_charts,
    tables=summary_tables,
    # Not "samples" or "pairs", which a user's own notebook may well call its results.
    results=("gauges", "profiles"),
)
