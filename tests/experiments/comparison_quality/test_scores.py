import numpy as np
import pandas as pd
import pytest

from gpunb.experiments.comparison_quality import scores


def test_each_rate_counts_what_it_names():
    rows = [
        *((0.0, verdict) for verdict in ("SAME", "SAME", "FAST", "AMBIGUOUS")),
        (0.02, "SLOW"),
        (-0.02, "FAST"),
        (-0.02, "SLOW"),
        (0.02, "SAME"),
        (0.01, "AMBIGUOUS"),
        (np.nan, "SLOW"),  # of unknown truth, and so not scored
    ]
    trials = pd.DataFrame(rows, columns=["effect", "verdict"])
    trials = trials.assign(size=trials["effect"].abs(), rule="r", seconds=1, low=0.99, high=1.03)
    unchanged = scores.on_unchanged(trials).iloc[0]
    assert unchanged[["false_alarms", "same", "ambiguous", "trials"]].tolist() == [
        0.25,
        0.5,
        0.25,
        4,
    ]
    changed = scores.on_changed(trials)
    rates = changed.iloc[0][["detection", "reversals", "false_same", "coverage"]]
    assert rates.tolist() == pytest.approx([0.5, 0.25, 0.25, 0.5])
    assert scores.smallest_found(changed).isna().all()
    assert scores.smallest_found(changed.assign(detection=[0.8, 0.7]))["r"] == 0.02
