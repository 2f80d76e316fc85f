"""Scores stored verdicts on recordings made harder. Usage: python tools/stored_stress.py [NAME]

NAME is "held-out" (the default), "tuning" or a path. The disturbances are simulated, from seed 0.
"""

import sys
from collections.abc import Callable

import numpy as np
import pandas as pd

from gpunb import Measurement
from gpunb.comparison.stored import Process, estimate_change
from gpunb.comparison.verdict import CONFIDENCE, FAST, MARGIN, SLOW
from gpunb.experiments.comparison_quality.recordings import load_recordings
from gpunb.experiments.comparison_quality.rules import kept_samples

DRAWS = 1000
SLOWDOWN = 1.05
STEP = 1.024e-6
Runs = list[np.ndarray]
Recipe = Callable[[Runs, np.random.Generator], Runs]
Readings = list[tuple[np.ndarray, float]]  # each run's samples, and the overhead taken from them
Timer = Callable[[Runs, np.random.Generator], Readings]


def unchanged(runs: Runs, _: np.random.Generator) -> Runs:
    return runs


def apart(deviation: float, chance: float = 0, always: int = 0) -> Recipe:
    """Each process gets a lognormal factor. By `chance`, or `always`, one is 10 to 30% slower."""

    def recipe(runs: Runs, rng: np.random.Generator) -> Runs:
        count = len(runs)
        is_far = (rng.random(count) < chance) | (rng.permutation(count) < always)
        factors = rng.lognormal(0, deviation, count) * (1 + is_far * rng.uniform(0.1, 0.3, count))
        return [run * factor for run, factor in zip(runs, factors, strict=True)]

    return recipe


def two_kinds(runs: Runs, rng: np.random.Generator) -> Runs:
    """Half of all processes are 10% slower, so that none is an exception."""
    return [run * rng.choice([1, 1.1]) for run in runs]


def spells(runs: Runs, rng: np.random.Generator) -> Runs:
    """5% slower, in spells that last as long as a run on average."""
    switches = (np.cumsum(rng.random(len(run)) < 1 / len(run)) + rng.integers(2) for run in runs)
    return [run * (1 + 0.05 * (count % 2)) for run, count in zip(runs, switches, strict=True)]


def shortened(runs: Runs, rng: np.random.Generator) -> Runs:
    """Moved to between 4 and 6 µs, with all the noise that they had at up to 75 µs."""
    shift = np.median(runs[0]) - rng.uniform(4e-6, 6e-6)
    return [run - shift for run in runs]


def scaled_down(runs: Runs, rng: np.random.Generator) -> Runs:
    """To between 4 and 6 µs, noise and all."""
    factor = rng.uniform(4e-6, 6e-6) / np.median(runs[0])
    return [run * factor for run in runs]


def exactly(runs: Runs, _: np.random.Generator) -> Readings:
    return [(run, 0.0) for run in runs]


def in_ticks(runs: Runs, rng: np.random.Generator) -> Readings:
    return [(np.floor(run / STEP + rng.random(len(run))) * STEP, 0.0) for run in runs]


def less_overhead(runs: Runs, rng: np.random.Generator) -> Readings:
    """In ticks, less the median of 31 readings of an empty kernel of 2 to 3 µs, as 0.1.0 took."""
    empty = rng.uniform(2e-6, 3e-6)
    overheads = [float(np.median(x)) for x, _ in in_ticks([np.full(31, empty)] * len(runs), rng)]
    raw = in_ticks([run + empty for run in runs], rng)
    return [(x - overhead, overhead) for (x, _), overhead in zip(raw, overheads, strict=True)]


# The runs a side, what disturbs the true times, and how the timer reads them.
TRIALS: dict[str, tuple[int, Recipe, Timer]] = {
    "2% apart": (8, apart(0.02), exactly),
    "2% apart, one in 32 far off": (8, apart(0.02, chance=1 / 32), exactly),
    "2% apart, one of the 16 far off": (8, apart(0.02, always=1), exactly),
    "1% apart, one of the 16 far off": (8, apart(0.01, always=1), exactly),
    "two kinds of process": (8, two_kinds, exactly),
    "slow spells": (1, spells, exactly),
    "coarse timer, as recorded": (1, unchanged, in_ticks),
    "coarse timer, scaled to 4 to 6 µs": (1, scaled_down, in_ticks),
    "coarse timer, scaled, less overhead": (1, scaled_down, less_overhead),
    "coarse timer, moved to 4 to 6 µs": (1, shortened, in_ticks),
    "fine timer, moved to 4 to 6 µs": (1, shortened, exactly),
    "coarse timer, moved, eight runs": (8, shortened, in_ticks),
}


def scores(name: str) -> pd.DataFrame:
    """On the short kernels, with the samples that `measure` would have kept."""
    recordings = load_recordings(name)
    kernels = [
        [
            kept_samples(seconds[place], clocks[place], "level", "precision")
            for seconds, clocks in zip(recordings.seconds, recordings.clocks, strict=True)
        ]
        for place, kernel in enumerate(recordings.kernels)
        if kernel.endswith("short")
    ]
    rows, alpha = [], 1 - CONFIDENCE
    for trial, (count, disturb, read) in TRIALS.items():
        rng = np.random.default_rng(0)
        for draw in range(DRAWS):
            recorded = kernels[draw % len(kernels)]
            chosen = [recorded[place] for place in rng.permutation(len(recorded))[: 2 * count]]
            times = disturb([run.seconds for run in chosen], rng)
            times += [run * SLOWDOWN for run in times[count:]]
            clocks = [run.clocks for run in chosen + chosen[count:]]
            runs = [
                Process.of_measurement(Measurement(x, "cold", "gpu", "", overhead=by, sm_clocks=hz))
                for (x, by), hz in zip(read(times, rng), clocks, strict=True)
            ]
            same, slowed = (
                estimate_change(runs[:count], runs[n * count : (n + 1) * count]) for n in (1, 2)
            )
            (low, high), (slow_low, slow_high) = same.interval(alpha), slowed.interval(alpha)
            rows.append(
                {
                    "trial": trial,
                    "false alarms": same.verdict(MARGIN, alpha) in (FAST, SLOW),
                    "5% found": slowed.verdict(MARGIN, alpha) == SLOW,
                    "covers 1": low <= 1 <= high,
                    "covers 1.05": slow_low <= SLOWDOWN <= slow_high,
                }
            )
    return 100 * pd.DataFrame(rows).groupby("trial", sort=False).mean()


if __name__ == "__main__":
    print(scores(sys.argv[1] if sys.argv[1:] else "held-out").round(1).to_string())
