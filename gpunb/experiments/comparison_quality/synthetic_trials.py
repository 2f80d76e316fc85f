"""Comparisons replayed from recordings. The two sides never share a process."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from gpunb.comparison import stored
from gpunb.comparison.verdict import CONFIDENCE, FAST, MARGIN, SLOW
from gpunb.errors import InputError, whole_number
from gpunb.experiments.comparison_quality.baselines import Samples
from gpunb.experiments.comparison_quality.methods import RULES, named, taken
from gpunb.experiments.comparison_quality.recordings import Recordings

PARTS = {"whole": (0, 2), "first half": (0, 1), "second half": (1, 2)}
_SEED = 0
Draw = tuple[np.ndarray, np.ndarray]


class Replay:
    """The recordings as one warm-up and one stopping rule would have left them."""

    def __init__(self, recordings: Recordings, warm_up: str, stop: str) -> None:
        self._count = len(recordings.seconds)
        self._runs = {
            kernel: [
                taken(seconds[place], clocks[place], warm_up, stop)
                for seconds, clocks in zip(recordings.seconds, recordings.clocks, strict=True)
            ]
            for place, kernel in enumerate(recordings.kernels)
        }
        typical = np.median(recordings.seconds, axis=(0, 2))
        self._seconds = dict(zip(recordings.kernels, typical, strict=True))

    def trials(
        self, rules: Sequence[str], sizes: Sequence[float], runs: int, draws: int
    ) -> pd.DataFrame:
        """Each rule on unchanged runs, and on runs scaled up and down, in whole and by halves."""
        effects = [sign * size for size in sizes for sign in (1, -1)]
        changes = [(0.0, "whole"), *itertools.product(effects, PARTS)]
        rows = []
        for kernel, effect, part, sides in self._sides(changes, runs, draws):
            seconds = sum(float(run.seconds.sum()) for side in sides for run in side)
            for rule in rules:
                verdict, interval = named("rule", rule, RULES).decide(*sides)
                # Half a run altered has no one true ratio for an interval to cover.
                low, high = interval if interval and part == "whole" else (math.nan, math.nan)
                facts = (kernel, self._seconds[kernel], part, effect, abs(effect), seconds)
                rows.append((*facts, rule, verdict, low, high))
        columns = ["kernel", "kernel_seconds", "change", "effect", "size", "seconds"]
        return pd.DataFrame(rows, columns=[*columns, "rule", "verdict", "low", "high"])

    def trade_off(self, rules: Sequence[str], effect: float, runs: int, draws: int) -> pd.DataFrame:
        """False alarms and detection of `effect`, for each rule at each of its thresholds."""
        rows = []
        for _, change, _, sides in self._sides([(0.0, "whole"), (effect, "whole")], runs, draws):
            for name in rules:
                rule = named("rule", name, RULES)
                for threshold in rule.thresholds:
                    verdict, _ = rule.decide(*sides, threshold)
                    hit = verdict == SLOW if change else verdict in (FAST, SLOW)
                    rows.append((name, threshold, "detection" if change else "false_alarms", hit))
        hits = pd.DataFrame(rows, columns=["rule", "threshold", "measure", "hit"])
        table = hits.pivot_table("hit", ["rule", "threshold"], "measure", "mean", sort=False)
        return table.rename_axis(columns=None).reset_index().assign(effect=effect)

    def suites(self, sizes: Sequence[float], runs: int, draws: int) -> pd.DataFrame:
        """gpunb's rule on all the kernels at once, with one of them slowed at a time, or none."""
        processes = [[run.process for run in side] for side in self._runs.values()]
        alphas = 1 - CONFIDENCE, 1 - stored.SUITE_CONFIDENCE

        def verdicts(estimates: list) -> list[str]:
            steps = stored.suite_alphas(estimates, MARGIN, *alphas)
            return [e.verdict(MARGIN, step) for e, step in zip(estimates, steps, strict=True)]

        rows = []
        for base, new in self._draws(runs, draws):
            same = [
                stored.estimate_change([each[i] for i in base], [each[i] for i in new])
                for each in processes
            ]
            rows.append(("any", math.nan, 0.0, bool({FAST, SLOW} & set(verdicts(same)))))
            for (place, kernel), size in itertools.product(enumerate(self._runs), sizes):
                slowed = dataclasses.replace(
                    same[place], centre=same[place].centre + math.log1p(size)
                )
                verdict = verdicts([*same[:place], slowed, *same[place + 1 :]])[place]
                rows.append((kernel, self._seconds[kernel], size, verdict == SLOW))
        table = pd.DataFrame(rows, columns=["kernel", "kernel_seconds", "size", "flagged"])
        keys = ["kernel", "kernel_seconds", "size"]
        return table.groupby(keys, sort=False, dropna=False).mean().reset_index()

    def _draws(self, runs: int, draws: int) -> Iterator[Draw]:
        if 2 * whole_number("runs a side", runs, 1) > self._count:
            raise InputError(
                f"{runs} runs a side need {2 * runs} processes; there are {self._count}."
            )
        rng = np.random.default_rng(_SEED)
        for _ in range(whole_number("draws", draws, 1)):
            order = rng.permutation(self._count)
            yield order[:runs], order[runs : 2 * runs]

    def _sides(
        self, changes: Sequence[tuple[float, str]], runs: int, draws: int
    ) -> Iterator[tuple[str, float, str, tuple[list[Samples], list[Samples]]]]:
        for (base, new), (kernel, each), (effect, part) in itertools.product(
            self._draws(runs, draws), self._runs.items(), changes
        ):
            altered = [_scaled(each[place], effect, part) for place in new]
            yield kernel, effect, part, ([each[place] for place in base], altered)


def _scaled(run: Samples, effect: float, part: str) -> Samples:
    first, last = (len(run.seconds) * half // 2 for half in PARTS[part])
    seconds = run.seconds.copy()
    seconds[first:last] *= 1 + effect
    return Samples(seconds, run.clocks)
