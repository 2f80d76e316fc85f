"""Which conditions of a run, such as its driver or its clock, changed together with a step."""

import numbers
from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import Any

import numpy as np

from gpunb.comparison.stored import mean_clock
from gpunb.comparison.verdict import MARGIN
from gpunb.errors import InputError
from gpunb.timing import Measurement

Conditions = Mapping[str, Any]
_NEARBY = 5  # revisions on each side


def conditions_of(revision: Sequence[Any] | None) -> Conditions:
    """What the revision's measurements say of themselves. Bare arrays say nothing."""
    runs = [run for run in (() if revision is None else revision) if isinstance(run, Measurement)]
    if not runs:
        return {}
    known: dict[str, Any] = {
        name: " and ".join(sorted({getattr(run, name) for run in runs}))
        for name in ("device", "mode")
    }
    if clocks := [clock for run in runs if (clock := mean_clock(run.sm_clocks))]:
        known["clock"] = median_low(clocks)
    return known


def checked_conditions(conditions: Sequence[Conditions | None]) -> list[Conditions]:
    """Without the values that are unknown."""
    known: list[Conditions] = []
    for place, each in enumerate(conditions):
        if each is not None and not isinstance(each, Mapping):
            raise InputError(
                f'conditions[{place}] must be a dict such as {{"driver": "580.65"}}, or None, '
                f"not {type(each).__name__}."
            )
        values = {name: value for name, value in (each or {}).items() if value is not None}
        for name, value in values.items():
            if not isinstance(value, str | numbers.Real | np.bool_):
                raise InputError(
                    f"conditions[{place}][{name!r}] must be text, a number or None, not "
                    f"{type(value).__name__}. Give each package or setting a key of its own."
                )
        known.append({name: value for name, value in values.items() if value == value})  # not NaN
    return known


def changed_conditions(
    conditions: Sequence[Conditions], cuts: Sequence[int]
) -> dict[str, tuple[Any, Any]]:
    """Each that changes just before one of the `cuts`, with its old value and its new one."""
    changes: dict[str, tuple[Any, Any]] = {}
    for cut in cuts:
        sides = conditions[max(cut - _NEARBY, 0) : cut], conditions[cut : cut + _NEARBY]
        for name in dict.fromkeys(name for each in sides[1] for name in each):
            before, after = ([each[name] for each in side if name in each] for side in sides)
            if before and name not in changes and (change := _change(before, after)):
                changes[name] = change
    return changes


def _change(before: list[Any], after: list[Any]) -> tuple[Any, Any] | None:
    """A value that varies anyway would coincide with every step, so the sides must stand apart."""
    values = before + after
    if all(isinstance(value, numbers.Real) for value in values):
        old, new = median_low(before), median_low(after)
        is_apart = max(before) < min(after) or max(after) < min(before)
        is_whole = all(isinstance(value, numbers.Integral) for value in values)
        is_large = is_whole or abs(new - old) > MARGIN * abs(old)
        return (old, new) if is_apart and is_large else None
    is_always_new = len(set(values)) == len(values) > 2
    return (before[-1], after[0]) if set(before).isdisjoint(after) and not is_always_new else None
