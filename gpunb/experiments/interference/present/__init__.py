"""What the interference notebook, the summary and the report show: charts, tables and findings."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from gpunb.display import counted
from gpunb.experiments.interference.present import findings, scoring
from gpunb.experiments.interference.present.findings import (
    describe_experiments,
    finding,
    not_recorded,
    study_chart,
    summarise,
    with_slowdowns,
)
from gpunb.experiments.interference.present.scoring import (
    JOBS_NOT_RUN,
    ZOO_NOT_RUN,
    beside_prediction,
    describe_trial,
    gains,
    prediction_chart,
    predictions,
    profiles_chart,
    profiles_in,
    recorded_pair,
)
from gpunb.experiments.interference.profiles import Profile
from gpunb.experiments.interference.study.runner import TABLES
from gpunb.presentation import Headline, Presentation, scored_headline
from gpunb.record import Runs
from gpunb.record.format import Record

_MOST_RUNS = 4  # that are compared; each takes most of a second
_TABLES_BY_AXIS = {"study": TABLES, "zoo": ("profiles", "pairs")}
_OWN_TABLES = ("own_profiles", "own_pair")
_VERDICTS = {True: "yes", False: "no", None: "your design"}


def headline(runs: Runs) -> Headline | None:
    """The predictor's error in the last trial, or else how many experiments showed their effect."""
    for _, trial in reversed(list(_parts(runs.records, "zoo"))):
        if not (scores := scoring.errors(predictions(*_tables(trial)))).empty:
            scores = scores[scores["kind"] == scores["kind"].iloc[0]]
            pairs = counted(scores["pairs"].iloc[0], "pair")
            what = f"Median error of the predicted slowdowns of {pairs}"
            costs = scores.set_index("method")["median_error"][list(scoring.METHODS)]
            return scored_headline(what, trial.table("pairs"), costs, scoring.OURS, "{:.1%}".format)
    verdicts = [finding(study, *tables).shown for study, tables in _experiments(runs)]
    if shown := [verdict for verdict in verdicts if verdict is not None]:
        return Headline("Experiments that showed their effect", f"{sum(shown)} of {len(shown)}")
    if verdicts:
        return Headline("Experiments of your own design", str(len(verdicts)))
    if (pair := _own_pair(runs)) is not None:
        slowdowns = " and ".join(f"{value:.2f}×" for value in pair["measured"])
        return Headline("Slowdowns of the notebook's two jobs", slowdowns)
    return None


def summary_charts(runs: Runs) -> Iterator[alt.TopLevelMixin]:
    """Those of the last run of each zoo and each experiment. The tables compare runs."""
    for profiles, pairs in map(_tables, dict(_parts(runs.records, "zoo")).values()):
        if pairs["slowdown"].notna().any():
            yield prediction_chart(predictions(profiles, pairs))
        yield profiles_chart(profiles_in(profiles))
    for study, (samples, _, gauges) in _experiments(runs):
        yield study_chart(study, samples, gauges)


def summary_tables(runs: Runs) -> Iterator[tuple[str, pd.DataFrame]]:
    """The findings, how well the last few runs agree, and the predictor's errors."""
    if found := {study: finding(study, *tables) for study, tables in _experiments(runs)}:
        rows = [(study, _VERDICTS[f.shown], f.text) for study, f in found.items()]
        yield "Findings of the last run", pd.DataFrame(rows, columns=["study", "shown", "reading"])
    last = [record for record in runs.records if _original_samples([record])][-_MOST_RUNS:]
    if last and not (gaps := findings.agreement(pd.concat(_original_samples(last)))).empty:
        title = f"How far the slowdowns of the last {len(last)} runs lie apart"
        yield title, _percent(gaps, "median_gap", "largest_gap")
    for zoo, trial in dict(_parts(runs.records, "zoo")).items():
        if not (scores := scoring.errors(predictions(*_tables(trial)))).empty:
            # The count shows whether the user added any.
            size = counted(trial.table("profiles")["workload"].nunique(), "workload")
            title = f"Error of the predicted slowdown, on the {zoo} zoo with {size}"
            yield title, _percent(scores, "median_error", "p90_error")
    if (pair := _own_pair(runs)) is not None:
        yield "Slowdowns of the notebook's two jobs, in the last run", pair


def _original_samples(records: list[Record]) -> list[pd.DataFrame]:
    """An edited design may keep a point's label and change its jobs, so it is never compared."""
    parts = (part for _, part in _parts(records, "study"))
    return [p.table("samples") for p in parts if not findings.is_own_design(p.table("gauges"))]


def _own_pair(runs: Runs) -> pd.DataFrame | None:
    for record in reversed(runs.records):
        if {entry["name"] for entry in record["results"]}.issuperset(_OWN_TABLES):
            profiles, pair = map(Runs([record]).table, _OWN_TABLES)
            a, b = (Profile.from_frame(profiles[profiles["job"] == job]) for job in "ab")
            return beside_prediction(a, b, pair)
    return None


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
    in_order = dict.fromkeys([*findings.LABELS, *latest])
    return [(study, _tables(latest[study])) for study in in_order if study in latest]


def _tables(part: Runs) -> list[pd.DataFrame]:
    return list(map(part.table, part.names()))


def _percent(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    return table.assign(**{column: table[column].map("{:.1%}".format) for column in columns})


PRESENTATION = Presentation(
    headline=headline,
    charts=summary_charts,
    tables=summary_tables,
    # Not "samples" or "pairs", which a user's own notebook may well call its results.
    results=("gauges", "profiles", "own_pair"),
)
