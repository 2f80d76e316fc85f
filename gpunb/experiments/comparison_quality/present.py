"""What the summary and the report show of this experiment."""

from gpunb.experiments.comparison_quality import scores
from gpunb.experiments.comparison_quality.charts import summary_charts
from gpunb.presentation import OURS, Headline, Presentation, best_table
from gpunb.record import Runs


def headline(runs: Runs) -> Headline:
    """The strongest peer has the most detections left once its false alarms are taken off."""
    if "trials" in runs.names():
        table = best_table(runs, "trials")
        unchanged = scores.on_unchanged(table[table["part"] == "self"])
        changed = scores.on_changed(table[table["part"] == "dose"])
    else:
        table, changed = best_table(runs, "unchanged"), best_table(runs, "changed")
        most = table["runs"].max()
        unchanged = table[table["runs"] == most]
        changed = changed[(changed["runs"] == most) & (changed["change"] == "whole")]
    size = changed["size"].min()
    alarms = unchanged.set_index("rule")["false_alarms"]
    found = changed[changed["size"] == size].set_index("rule")["detection"]
    peer = (found - alarms).drop(OURS).idxmax()
    figure, against = (f"{found[rule]:.0%} and {alarms[rule]:.1%}" for rule in (OURS, peer))
    what = f"Changes of {size:.0%} found, and false alarms"
    return Headline(what, figure, f"{peer}: {against}", table["source"].iloc[0])


PRESENTATION = Presentation(
    headline=headline, charts=summary_charts, results=("trials", "unchanged")
)
