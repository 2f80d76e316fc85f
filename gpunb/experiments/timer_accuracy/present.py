"""What the summary and the report show of this experiment."""

from gpunb.experiments.timer_accuracy.charts import summary_charts
from gpunb.experiments.timer_accuracy.reading import spin_errors
from gpunb.presentation import OURS, Headline, Presentation, best_table, scored_headline
from gpunb.record import Runs


def headline(runs: Runs) -> Headline:
    spins = best_table(runs, "spins")
    errors = spin_errors(spins)
    timers = errors["timer"].mask(errors["timer"].str.startswith(OURS), OURS)  # in any mode
    worst = errors["error"].abs().groupby(timers).max()
    return scored_headline(
        "Largest error on a known duration", spins, worst, OURS, "{:.2f} µs".format
    )


PRESENTATION = Presentation(headline=headline, charts=summary_charts, results=("spins",))
