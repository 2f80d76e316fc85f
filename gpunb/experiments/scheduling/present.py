"""What the summary and the report show of this experiment."""

from gpunb.experiments.scheduling.study import trial
from gpunb.experiments.scheduling.study.summary import summary_charts, summary_tables
from gpunb.presentation import Headline, Presentation, best_table, scored_headline
from gpunb.record import Runs


def headline(runs: Runs) -> Headline:
    if runs.names() == ["simulated"]:
        return Headline("Your scenario, without a trace", source="simulated")
    if "starts" not in runs.names():
        (_, tests), *_ = summary_tables(runs)
        return Headline("Tests predicted", f"{tests['predicted'].sum()} of {len(tests)}")
    starts = best_table(runs, "starts")
    shares = trial.scores(starts).set_index("method")["waiting_starts"].drop(trial.RERUN)
    what = f"Starts of waiting kernels predicted in {starts['scenario'].nunique():,} scenarios"
    return scored_headline(what, starts, -shares, trial.OURS, lambda share: f"{-share:.1%}")


PRESENTATION = Presentation(
    headline=headline,
    charts=summary_charts,
    tables=summary_tables,
    results=("blocks", "starts", "simulated"),
)
