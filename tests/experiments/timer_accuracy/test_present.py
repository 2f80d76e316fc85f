import numpy as np
import pytest

import gpunb
from gpunb import charts
from gpunb.experiments.timer_accuracy import present
from gpunb.experiments.timer_accuracy.present import PRESENTATION

SPINS, CUPTI = "Timers on work of known length", "measure against CUPTI"


def timed(microseconds):
    return gpunb.Measurement(np.array([microseconds / 1e6]), "cold", "gpu", "Card")


def record_of(errors, workloads=()):
    """`errors` are by timer, and `workloads` are pairs of our reading and CUPTI's, all in µs."""
    run = gpunb.start_run("timer_accuracy", device="cpu")
    for timer, error in errors.items():
        run.add("spins", timed(10 + error), timer=timer, duration=1e-5)
        run.add("spins", timed(100), timer=timer, duration=1e-4)
    for place, readings in enumerate(workloads):
        for timer, reading in zip(("gpunb", "CUPTI"), readings, strict=True):
            run.add("cupti", timed(reading), timer=timer, work=f"copy {place}")
    return run.finish().record


ALONE = {"gpunb, wall": 0.2}, ()
WITH_PEERS = {"gpunb, cold": 0.1, "gpunb, batch": -0.3, "CuPy": 9, "Triton": 4}, [(10, 11)]


@pytest.mark.parametrize(
    ("kinds", "figures", "titles"),
    [
        ([ALONE], ("0.20 µs", ""), [SPINS]),
        ([WITH_PEERS], ("0.30 µs", "Triton: 4.00 µs"), [SPINS, CUPTI]),
        ([WITH_PEERS, ALONE], ("0.20 µs", ""), [SPINS, CUPTI]),
    ],
    ids=["alone", "with peers", "mixed"],
)
def test_the_headline_is_our_worst_error_beside_the_best_peer_of_the_last_run(
    kinds, figures, titles
):
    runs = gpunb.Runs([record_of(*kind) for kind in kinds])
    headline = PRESENTATION.headline(runs)
    assert (headline.figure, headline.against) == figures
    for chart, title in zip(PRESENTATION.charts(runs), titles, strict=True):
        assert title in charts.to_svg(charts.specification(chart))


def test_the_reading_allows_a_fixed_error_on_short_work_and_a_relative_one_on_long():
    workloads = [(10, 11.4), (10, 11.6), (1019, 1000), (1021, 1000)]
    runs = gpunb.Runs([record_of({"gpunb, cold": -1.4, "Triton": 1.6}, workloads)])
    text = present.reading(runs.table("spins"), runs.table("cupti"))
    assert "**1.40 µs**, within" in text and "**1.60 µs**, outside" in text and "**2 of 4**" in text
    assert "CUPTI was not consulted" in present.reading(runs.table("spins"), None)
