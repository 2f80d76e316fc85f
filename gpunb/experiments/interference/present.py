"""What the summary and the report show of this experiment."""

from gpunb.display import counted
from gpunb.experiments.interference.study import scoring
from gpunb.experiments.interference.study.summary import summary_charts, summary_tables
from gpunb.presentation import Headline, Presentation, best_table, scored_headline
from gpunb.record import Runs


def headline(runs: Runs) -> Headline:
    if "pairs" not in runs.names():
        (_, findings), *_ = summary_tables(runs)
        shown = f"{(findings['shown'] == 'yes').sum()} of {len(findings)}"
        return Headline("Experiments that showed their effect", shown)
    pairs = best_table(runs, "pairs")
    errors = scoring.errors(scoring.predictions(best_table(runs, "profiles"), pairs))
    errors = errors[errors["kind"] == errors["kind"].iloc[0]]
    what = f"Median error of the predicted slowdowns of {counted(errors['pairs'].iloc[0], 'pair')}"
    by_method = errors.set_index("method")["median_error"]
    return scored_headline(what, pairs, by_method, scoring.OURS, "{:.1%}".format)


PRESENTATION = Presentation(
    headline=headline,
    charts=summary_charts,
    tables=summary_tables,
    results=("samples", "pairs", "profiles"),
)
