"""What the summary notebook and the report show of stored runs."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from gpunb.experiments.interference.profile_charts import profiles_chart
from gpunb.experiments.interference.study import charts, scoring
from gpunb.experiments.interference.study.findings import finding
from gpunb.experiments.interference.study.samples import TABLES, agreement
from gpunb.record import Runs

_MOST_COMPARED = 4  # runs; each takes most of a second


def _tables_of(runs: Runs, study: str) -> list[pd.DataFrame]:
    """Of the last run that did the experiment, or none."""
    for record in reversed(runs.records):
        results = [entry for entry in record["results"] if entry["axes"].get("study") == study]
        if results:
            return list(map(Runs([record | {"results": results}]).table, TABLES))
    return []


def summary_charts(runs: Runs) -> Iterator[alt.TopLevelMixin]:
    """Of the last run of each part. Runs are compared in the tables."""
    for _, profiles, predicted in _trials(runs):
        yield charts.prediction_chart(predicted)
        yield profiles_chart(scoring.profiles_in(profiles))
    for study in charts.LABELS:
        if tables := _tables_of(runs, study):
            yield charts.study_chart(study, tables[0])


def summary_tables(runs: Runs) -> Iterator[tuple[str, pd.DataFrame]]:
    found = {s: finding(s, *tables) for s in charts.LABELS if (tables := _tables_of(runs, s))}
    if found:
        rows = [(study, "yes" if f.shown else "no", f.text) for study, f in found.items()]
        yield "Findings of the last run", pd.DataFrame(rows, columns=["study", "shown", "reading"])
        having = [record for record in runs.records if "samples" in Runs([record]).names()]
        last = Runs(having[-_MOST_COMPARED:])
        if not (gaps := agreement(last.table("samples"))).empty:
            yield (
                f"How far the slowdowns of the last {len(last)} runs lie apart",
                _percent(gaps, "median_gap", "largest_gap"),
            )
    for zoo, _, predicted in _trials(runs):
        errors = _percent(scoring.errors(predicted), "median_error", "p90_error")
        yield f"Error of the predicted slowdown, on the {zoo} zoo", errors


def _trials(runs: Runs) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    last = {
        entry["axes"]["zoo"]: record
        for record in runs.records
        for entry in record["results"]
        if entry["name"] == "pairs"
    }
    for zoo, record in last.items():
        profiles, pairs = (Runs([record]).table(name) for name in ("profiles", "pairs"))
        yield zoo, profiles, scoring.predictions(profiles, pairs)


def _percent(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    return table.assign(**{column: table[column].map("{:.1%}".format) for column in columns})
