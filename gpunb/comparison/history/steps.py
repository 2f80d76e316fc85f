"""Finds the steps and the creep in one benchmark's history of stored samples."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from gpunb.comparison.history.conditions import (
    Conditions,
    changed_conditions,
    checked_conditions,
    conditions_of,
)
from gpunb.comparison.history.results import Creep, Step, Steps
from gpunb.comparison.history.revisions import Revisions, is_list
from gpunb.comparison.history.segments import Fit, Segment
from gpunb.comparison.verdict import CONFIDENCE, FAST, MARGIN, SLOW, Estimate, checked_rule
from gpunb.display import listing, one_line
from gpunb.errors import InputError, whole_number

_NOTABLE = 0.05  # A history that could hide a step of this size gets a warning.
_FEW_REVISIONS = 6


def find_steps(
    history: Sequence[Sequence[Any] | None],
    *,
    labels: Sequence[Any] | None = None,
    conditions: Sequence[Conditions | None] | None = None,
    suite_size: int = 1,
    margin: float = MARGIN,
    confidence: float = CONFIDENCE,
) -> Steps:
    """Find the revisions at which a benchmark became slower or faster, and any slow creep.

    Each process counts as one observation, as in `compare_samples`. The noise is learnt from the
    history itself, so one process a revision will do, though three is better. A spike that the
    next revision undoes is a warning, not a step.

    Args:
        history: For each revision, oldest first, a list with a 1-D array of seconds, or a
            `Measurement`, for each process. Give [] or None for one that was not measured.
        labels: A name to show for each revision, such as its commit. None numbers them from 0.
        conditions: A dict for each revision, such as {"driver": "580.65", "clock": 1.98e9}.
            A step at which one of these changes is put down to it. Give versions as text, since
            a float is taken for a reading, which must move by 0.5%. None is an unknown value.
            A `Measurement` brings its own device, mode and clock.
        suite_size: How many benchmarks are being searched, this one included. They share the
            chance of a false alarm.
        margin: A change smaller than this fraction counts as none.
        confidence: That an unchanged suite raises no alarm, and that its intervals hold.

    Returns:
        `Steps`, which is a list. Each `Step` has the `index` of the first changed revision, the
        `ratio` of the new time to the old, and its `interval`. Gradual changes are in `.creep`.

    Raises:
        InputError: If nothing was measured, a time is not finite and above 0, or `labels` or
            `conditions` does not have an item for each revision.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> times = [100e-6] * 20 + [110e-6] * 10
        >>> history = [[rng.normal(time, 1e-6, 50) for _ in range(3)] for time in times]
        >>> [(step.index, round(step.ratio, 2)) for step in find_steps(history)]
        [(20, 1.1)]
    """
    margin, alpha = checked_rule(margin, confidence)
    alpha /= whole_number("suite_size", suite_size, 1)
    measured = Revisions.of(history)
    count = len(history)
    names = [f"revision {place}" for place in range(count)]
    if labels is not None:
        names = list(map(one_line, _one_each("labels", labels, count)))
    known = list(map(conditions_of, history))
    if conditions is not None:
        given = checked_conditions(_one_each("conditions", conditions, count))
        known = [{**own, **more} for own, more in zip(known, given, strict=True)]

    spikes = measured.spikes(alpha, margin)
    fit = Fit.of(measured.only(spikes == 0), alpha)
    steps, stretches = [], [fit.segments[:1]]
    for before, after in pairwise(fit.segments):
        if _is_real(fit.jump(before, after), fit, margin, alpha):
            steps.append(_step(fit, before, after, known, alpha))
            stretches.append([])
        stretches[-1].append(after)
    creep = [each for stretch in stretches for each in _creep(fit, _ends(stretch), margin, alpha)]

    fitted = np.full(len(spikes), np.nan)
    fitted[spikes == 0] = fit.levels()
    levels = {
        "index": measured.places,
        "label": [names[place] for place in measured.places],
        "processes": measured.processes,
        "seconds": np.exp(measured.levels),
        "fitted": np.exp(fitted),
    }
    warnings = [*_spike_notes(measured, spikes, names), *_doubts(fit, steps, names)]
    return Steps(steps, creep, warnings, names, pd.DataFrame(levels))


def _one_each(name: str, values: Any, count: int) -> list[Any]:
    if not is_list(values) or len(values) != count:
        given = f"one of {len(values)}" if is_list(values) else type(values).__name__
        raise InputError(
            f"{name} must be a list with an item for each of the {count} revisions, measured or "
            f"not, rather than {given}."
        )
    return list(values)


def _is_real(change: Estimate, fit: Fit, margin: float, alpha: float) -> bool:
    is_beyond_chance = abs(change.centre) > fit.threshold * change.error
    return is_beyond_chance and change.verdict(margin, alpha) in (FAST, SLOW)


def _step(fit: Fit, before: Segment, after: Segment, known: list[Conditions], alpha: float) -> Step:
    jump, cuts = fit.jump(before, after), fit.likely_cuts(before, after, alpha)
    places, start = fit.revisions.places, before.rows.start
    around = [known[place] for place in places[start : after.rows.stop]]
    return Step(
        after.first,
        math.exp(jump.centre),
        jump.interval(alpha),
        int(places[cuts[0] - 1]) + 1,
        int(places[cuts[-1]]),
        changed_conditions(around, [cut - start for cut in cuts]),
    )


def _ends(segments: list[Segment]) -> list[tuple[Segment, int]]:
    return [(segment, place) for segment in segments for place in (segment.first, segment.last)]


def _creep(fit: Fit, ends: list[tuple[Segment, int]], margin: float, alpha: float) -> list[Creep]:
    """The largest rise or fall between two steps, and then any before it and after it.

    It may be a slope, or a staircase of changes that are each within the margin.
    """
    if len(ends) < 2:
        return []
    levels = np.array([segment.at(place) for segment, place in ends])
    first, last = sorted((int(levels.argmin()), int(levels.argmax())))
    if first + 1 < last and levels[first + 1] == levels[first]:  # It starts where a level ends.
        first += 1
    change = fit.change(*ends[first], *ends[last])
    if not _is_real(change, fit, margin, alpha):
        return []
    found = Creep(ends[first][1], ends[last][1], math.exp(change.centre), change.interval(alpha))
    earlier, later = (_creep(fit, part, margin, alpha) for part in (ends[: first + 1], ends[last:]))
    return [*earlier, found, *later]


def _spike_notes(measured: Revisions, spikes: np.ndarray, names: list[str]) -> Iterator[str]:
    said = {
        row: f"{names[measured.places[row]]} ({math.expm1(spikes[row]):+.1%})"
        for row in np.flatnonzero(spikes).tolist()
    }
    if latest := said.pop(len(spikes) - 1, None):
        yield (
            f"The time changed at the very end, at {latest}. That may be a step or a disturbed "
            "run. Measure it again, or measure a later revision."
        )
    if said:
        yield (
            f"Left out as too brief to be a step: {listing(list(said.values()))}. Measure again to "
            "tell a disturbed run from a real change."
        )


def _doubts(fit: Fit, steps: list[Step], names: list[str]) -> Iterator[str]:
    revisions = fit.revisions
    hidden = fit.threshold * 2 / math.sqrt((1 / revisions.variances).sum())  # in the middle
    if len(revisions.places) == 1:
        yield "Only one revision was measured, so no step can show. Measure another."
    elif revisions.is_noise_assumed:
        yield "So few runs cannot show the noise, so it is assumed. Take three runs a revision."
    elif hidden > _NOTABLE:
        yield (
            f"The history is so short or so noisy that a step of {math.expm1(min(hidden, 5)):.0%} "
            "could go unseen. Take more runs a revision, or use a quieter machine."
        )
    if steps and len(revisions.places) < _FEW_REVISIONS:
        yield (
            "So few revisions cannot show how the machine varies from one to the next. To confirm "
            "a step, run its two sides in alternation."
        )
    elif steps and steps[-1].index == revisions.places[-1]:
        yield f"The step at {names[steps[-1].index]} rests on one revision. Measure a later one."
