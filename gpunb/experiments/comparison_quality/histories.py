"""Histories with known changes, drawn from recorded processes, and how well detectors read them."""

import importlib.util
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from gpunb.comparison import find_steps
from gpunb.comparison.history.revisions import Revisions
from gpunb.comparison.verdict import MARGIN
from gpunb.device.peers import can_import, note_skipped, skipping
from gpunb.errors import InputError, real_number, whole_number
from gpunb.experiments.comparison_quality.recordings import Recordings
from gpunb.experiments.comparison_quality.rules import Samples, named
from gpunb.presentation import OURS

_LONG = 150e-6  # seconds
_SEED = 0
# For a cut by ruptures, times log(revisions). It did best of 3, 6 and 10 on the tuning recordings.
_PENALTY = 10


@dataclass(frozen=True)
class Scenario:
    """What happens in a history. The first step falls on a random revision after the first.

    Attributes:
        kernels: Which are changed: "long" (over 150 µs), "short" or "all".
        steps: Each step's size as a fraction, by how many revisions it follows the first.
        creep: The fraction by which the time grows evenly from the first revision to the last.
        driver: The driver changes so many revisions after the first step, counting round to the
            start of the history. With 0 it is that step's cause. With None it never changes.
        processes: How many each revision has. A list gives counts to draw from, where 0 is a
            revision that was not measured. The first and the last revision have the most.
    """

    kernels: str = "all"
    steps: Mapping[int, float] = field(default_factory=dict)
    creep: float = 0.0
    driver: int | None = None
    processes: int | Sequence[int] = 3


@dataclass(frozen=True)
class KnownHistory:
    """One kernel's samples by revision and process, and the truth about them."""

    samples: list[list[np.ndarray]]
    conditions: list[dict[str, str]]
    suite_size: int
    steps: dict[int, float]  # sizes, by the first measured revision that shows each
    driver_step: int | None  # the one among them that the driver caused
    creep: float


@dataclass(frozen=True)
class Finding:
    """A change that a detector reports."""

    index: int | None  # the first changed revision; None for creep
    ratio: float
    blames_code: bool = True
    interval: tuple[float, float] | None = None


Detector = Callable[[KnownHistory], list[Finding]]


def our_detector(history: KnownHistory) -> list[Finding]:
    """`gpunb.find_steps`, at its defaults."""
    steps = find_steps(
        history.samples, conditions=history.conditions, suite_size=history.suite_size
    )
    found = [Finding(s.index, s.ratio, not s.conditions, s.interval) for s in steps]
    return found + [Finding(None, c.ratio, False, c.interval) for c in steps.creep]


def asv_detector(threshold: float) -> Detector:
    """The regressions that `asv publish` would list, given its least relative `threshold`."""
    from asv._stats import get_weight
    from asv.step_detect import detect_regressions, detect_steps
    from asv_runner.statistics import compute_stats

    def detect(history: KnownHistory) -> list[Finding]:
        # asv joins the samples of a revision's processes, and weighs their median by its interval.
        joined: list[list[float]] = [
            np.concatenate(runs).tolist() if runs else [] for runs in history.samples
        ]
        medians, facts = zip(*(compute_stats(samples, 1) for samples in joined), strict=True)
        pieces = detect_steps(medians, list(map(get_weight, facts)))
        jumps = detect_regressions(pieces, threshold)[2] or []
        return [Finding(index, after / before) for _, index, before, after in jumps]

    return detect


def ruptures_detector(history: KnownHistory) -> list[Finding]:
    """PELT from ruptures, which is compiled, on gpunb's levels and with its margin."""
    from ruptures import KernelCPD

    revisions = Revisions.of(history.samples)
    levels, count = revisions.levels, len(revisions.levels)
    scaled = (levels - levels.mean()) / math.sqrt(revisions.variances.mean())
    ends = KernelCPD("linear", min_size=1).fit(scaled).predict(pen=_PENALTY * math.log(count))
    jumps = np.diff([part.mean() for part in np.split(levels, ends[:-1])])
    return [
        Finding(int(revisions.places[end]), math.exp(jump))
        for end, jump in zip(ends[:-1], jumps, strict=True)
        if abs(jump) > MARGIN
    ]


def detectors(asv_thresholds: Sequence[float]) -> dict[str, Detector]:
    """Detectors by name: gpunb's, asv's at each of `asv_thresholds`, and one from ruptures.

    A peer that is not installed is left out, with a note.
    """
    found: dict[str, Detector] = {OURS: our_detector}
    if _is_there("asv"):
        with skipping("asv"):
            found |= {f"asv at {100 * t:g}%": asv_detector(t) for t in asv_thresholds}
    if _is_there("ruptures"):
        found["ruptures"] = ruptures_detector
    return found


def _is_there(peer: str) -> bool:
    if peer not in sys.modules and not importlib.util.find_spec(peer):
        note_skipped(peer, f"it is not installed. Run `pip install {peer}`.")
    return can_import(peer, peer)


class Histories:
    """Draws histories of so many `revisions` from the processes of `recordings`, with replacement.

    `warm_up` and `stop` decide which samples are kept, as for `Replay`.
    """

    def __init__(self, recordings: Recordings, warm_up: str, stop: str, revisions: int) -> None:
        self._revisions = whole_number("revisions", revisions, 2)
        self._count = len(recordings.seconds)
        self._runs = recordings.kept(warm_up, stop)
        is_long = np.median(recordings.seconds, axis=(0, 2)) > _LONG
        names = np.array(recordings.kernels)
        self._groups = {"all": names, "long": names[is_long], "short": names[~is_long]}

    def draw(self, scenario: Scenario, seed: int = _SEED) -> dict[str, KnownHistory]:
        """A history for each of the `scenario`'s kernels, by name. They share their processes."""
        if not isinstance(scenario.steps, Mapping):
            raise InputError("steps must be a dict of sizes by place, such as {0: 0.03}.")
        rng, count = np.random.default_rng(seed), self._revisions
        choices = [whole_number("processes", n, 0) for n in np.atleast_1d(scenario.processes)]
        span = max((whole_number("A step's place", at, 0) for at in scenario.steps), default=0)
        if span > count - 2 or not any(choices):
            raise InputError(
                f"A scenario needs some processes, and steps that fit in {count} revisions."
            )
        processes = rng.choice(choices, count)
        processes[[0, -1]] = max(choices)
        drawn = [rng.integers(self._count, size=(size,)) for size in processes]
        first, measured = int(rng.integers(1, count - span)), np.flatnonzero(processes)

        def shown_at(place: int) -> int:
            return int(measured[measured.searchsorted(place)])

        scales = np.linspace(1, 1 + real_number("creep", scenario.creep, -0.99), count)
        steps: dict[int, float] = {}
        for offset, size in scenario.steps.items():
            scales[first + offset :] *= 1 + real_number("A step's size", size, -0.99)
            place = shown_at(first + offset)
            steps[place] = (1 + steps.get(place, 0)) * (1 + size) - 1
        upgrade = count if scenario.driver is None else (first + scenario.driver) % count
        conditions = [{"driver": "old" if place < upgrade else "new"} for place in range(count)]
        truth = steps, shown_at(upgrade) if upgrade < count else None, scenario.creep

        def history(runs: list[Samples]) -> KnownHistory:
            samples = [
                [runs[i].seconds * by for i in ids] for ids, by in zip(drawn, scales, strict=True)
            ]
            return KnownHistory(samples, conditions, len(self._runs), *truth)

        kernels = named("group of kernels", scenario.kernels, self._groups)
        return {str(kernel): history(self._runs[kernel]) for kernel in kernels}

    def scores(
        self, scenarios: Mapping[str, Scenario], detectors: Mapping[str, Detector], draws: int
    ) -> pd.DataFrame:
        """A row for each of the `scenarios` and `detectors`, from so many `draws` of each.

        `detection` is the share of histories whose every change was found, each step within one
        measured revision. `false_alarms` is the share in which code was blamed that had not
        changed. An unchanged scenario counts whole suites instead, and any alarm. `coverage` is
        the share of the found changes whose interval held the true size.
        """
        rows = [
            {"scenario": title, "detector": name, **outcome}
            for title, scenario in scenarios.items()
            for seed in range(whole_number("draws", draws, 1))
            for suite in [self.draw(scenario, seed)]
            for name, detect in detectors.items()
            for outcome in _outcomes(list(suite.values()), detect)
        ]
        rates = ["detection", "false_alarms", "coverage"]
        table = pd.DataFrame(rows, columns=["scenario", "detector", *rates])
        groups = table.astype(dict.fromkeys(rates, float)).groupby(
            ["scenario", "detector"], sort=False
        )
        return groups[rates].mean().assign(trials=groups.size()).reset_index()


def _outcomes(suite: list[KnownHistory], detect: Detector) -> Iterator[dict[str, Any]]:
    changed = [history for history in suite if history.steps or history.creep]
    if suite and not changed:
        yield {"false_alarms": any(map(detect, suite))}
    for history in changed:
        yield _outcome(history, detect(history))


def _outcome(history: KnownHistory, findings: list[Finding]) -> dict[str, Any]:
    rank = np.cumsum([bool(runs) for runs in history.samples])
    rest, matches, is_misattributed = list(findings), [], False
    for place, size in history.steps.items():
        near = (f for f in rest if f.index is not None and abs(rank[f.index] - rank[place]) <= 1)
        if match := next((f for f in near if (f.ratio > 1) == (size > 0)), None):
            rest.remove(match)
            is_drivers = place == history.driver_step
            is_misattributed |= is_drivers and match.blames_code
            if is_drivers or match.blames_code:  # A real regression that is excused is missed.
                matches.append((match, size))
    if history.creep:  # Any report in the right direction counts, though a step blames a commit.
        agreeing = (f for f in rest if (f.ratio > 1) == (history.creep > 0))
        if match := min(agreeing, key=lambda f: f.index is not None, default=None):
            matches.append((match, history.creep))
    held = [f.interval[0] <= 1 + size <= f.interval[1] for f, size in matches if f.interval]
    return {
        "detection": len(matches) == len(history.steps) + bool(history.creep),
        "false_alarms": is_misattributed or any(finding.blames_code for finding in rest),
        "coverage": np.mean(held) if held else math.nan,
    }
