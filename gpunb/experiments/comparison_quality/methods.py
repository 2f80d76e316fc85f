"""A method of comparison is a warm-up, a stopping rule and a decision rule. Add yours to these."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gpunb.comparison.stored import estimate_change
from gpunb.comparison.verdict import CONFIDENCE, MARGIN
from gpunb.errors import InputError, suggest
from gpunb.experiments.comparison_quality import baselines
from gpunb.experiments.comparison_quality.baselines import Samples
from gpunb.timing import stopping

T = TypeVar("T")

OURS = "gpunb"
Decision = tuple[str, tuple[float, float] | None]  # the verdict, and the ratio's interval if any


class _Replay:
    """Feeds recorded samples to the timer's own rules, as if each had taken a millisecond."""

    def __init__(self, samples: np.ndarray) -> None:
        self.used, self._samples = 0, samples

    def take(self) -> float:
        self.used += 1
        return float(self._samples[min(self.used, len(self._samples)) - 1])

    def clock(self) -> float:
        return self.used / 1000


def _until_level(samples: np.ndarray) -> int:
    replay = _Replay(samples)
    return stopping.warm_up(replay.take, 0.4 * len(samples) / 1000, replay.clock)[0]


def _until_precise(samples: np.ndarray) -> int:
    replay = _Replay(samples)
    return len(stopping.collect(replay.take, 0.005, len(samples) / 1000, replay.clock)[0])


def _until_quiet(samples: np.ndarray) -> int:
    counts = range(10, len(samples))
    quiet = (n for n in counts if samples[:n].std(ddof=1) < 0.005 * samples[:n].mean())
    return next(quiet, len(samples))


def _ours(base: Sequence[Samples], new: Sequence[Samples], margin: float = MARGIN) -> Decision:
    before, after = ([run.process for run in side] for side in (base, new))
    estimate = estimate_change(before, after)
    return estimate.verdict(margin, 1 - CONFIDENCE), estimate.interval(1 - CONFIDENCE)


def _pooled(
    rule: Callable[..., str], base: Sequence[Samples], new: Sequence[Samples], *knob: float
) -> Decision:
    sides = (
        Samples(np.concatenate([r.seconds for r in side]), np.concatenate([r.clocks for r in side]))
        for side in (base, new)
    )
    return rule(*sides, *knob), None


@dataclass(frozen=True)
class Rule:
    """`decide(base_runs, new_runs)` takes its threshold as an optional third argument."""

    decide: Callable[..., Decision]
    thresholds: Sequence[float]  # to try, for the chart of false alarms against detection


# Each gives how many samples to drop, or to keep.
WARM_UPS: dict[str, Callable[[np.ndarray], int]] = {"level": _until_level, "none": lambda _: 0}
STOPS: dict[str, Callable[[np.ndarray], int]] = {
    "precision": _until_precise,
    "deviation": _until_quiet,
    "100 samples": lambda _: 100,
    "all": len,
}
RULES = {
    OURS: Rule(_ours, (0, 0.001, 0.0025, 0.005, 0.01)),
    "NVBench legacy": Rule(
        functools.partial(_pooled, baselines.nvbench_legacy), (0.25, 0.5, 1, 2, 4)
    ),
    "NVBench robust": Rule(
        functools.partial(_pooled, baselines.nvbench_robust), (0, 0.001, 0.0025, 0.005, 0.01)
    ),
    "U test": Rule(functools.partial(_pooled, baselines.u_test), (0.05, 1e-3, 1e-6, 1e-12, 1e-18)),
    "1% threshold": Rule(
        functools.partial(_pooled, baselines.threshold), (0.001, 0.0025, 0.005, 0.01, 0.02)
    ),
}


def named(kind: str, name: str, table: dict[str, T]) -> T:
    if name not in table:
        raise InputError(f"No {kind} is called {name!r}. {suggest(name, table)}")
    return table[name]


def taken(seconds: np.ndarray, clocks: np.ndarray, warm_up: str, stop: str) -> Samples:
    """The part of a recording that these two rules would have kept."""
    first = named("warm-up", warm_up, WARM_UPS)(seconds)
    kept = slice(first, first + named("stopping rule", stop, STOPS)(seconds[first:]))
    return Samples(seconds[kept], clocks[kept])
