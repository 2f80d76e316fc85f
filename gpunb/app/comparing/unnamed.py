"""Pairs axes and parameters whose values are functions or objects, which no name identifies."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from gpunb.app.comparing.stored_runs import StoredRun
from gpunb.record.labels import contents_of, stem_of


def with_lasting_names(sides: list[list[StoredRun]]) -> tuple[list[list[StoredRun]], list[str]]:
    """The runs with names that mean the same on both sides, and notes on what had to be guessed."""
    notes: list[str] = []
    sides = _name_parameters(sides, notes)
    cases = defaultdict(list)
    for side in sides:
        for place, run in enumerate(side):
            cases[run.experiment, repr(sorted(_parameters(run).items()))].append((side, place))
    for members in cases.values():
        names, guessed = _common_names([side[place].timings for side, place in members])
        notes += [_order_note(stem) for stem in guessed]
        for (side, place), own in zip(members, names, strict=True):
            timings = {own[name]: timing for name, timing in side[place].timings.items()}
            side[place] = replace(side[place], timings=timings)
    return sides, notes


def _parameters(run: StoredRun) -> dict[str, Any]:
    return {key: value for key, value in run.conditions.items() if key.startswith("parameters.")}


def _name_parameters(sides: list[list[StoredRun]], notes: list[str]) -> list[list[StoredRun]]:
    """Each run has its own objects, so those that hold the same count as one value."""
    # For each parameter and side: what its values hold → the texts that were stored for them.
    found: dict[tuple[str, str], list[dict[str, set[str]]]] = {}
    for number, side in enumerate(sides):
        for run in side:
            for field, value in _parameters(run).items():
                if stem_of(text := _as_text(value)) != text:
                    values = found.setdefault((run.experiment, field), [{} for _ in sides])
                    values[number].setdefault(contents_of(text), set()).add(text)
    names = {}
    for key, values in found.items():
        names[key], guessed = _common_names(values)
        notes += [_order_note(f"{key[1]}={stem}") for stem in guessed]
        notes += [
            f"Runs whose {key[1]} is {stem_of(held)} count as repeats, since nothing that was "
            "stored tells those values apart. If they differ, pass a name for each instead."
            for side in values
            for held, texts in side.items()
            if len(texts) > 1 and ("<lambda>" in held or "<locals>" in held or " object" in held)
        ]

    def renamed(run: StoredRun, number: int) -> StoredRun:
        changes = {
            field: names[run.experiment, field][number].get(contents_of(_as_text(value)), value)
            for field, value in _parameters(run).items()
            if (run.experiment, field) in names
        }
        return replace(run, conditions=run.conditions | changes)

    return [[renamed(run, number) for run in side] for number, side in enumerate(sides)]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _common_names(groups: Iterable[Iterable[str]]) -> tuple[list[dict[str, str]], list[str]]:
    """A name for each text of each group, and the stems that were paired by their order alone.

    Texts with one stem pair by what they hold. An edit changes that, so the rest pair in order.
    """
    names: list[dict[str, str]] = []
    by_stem: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for number, group in enumerate(groups):
        names.append({})
        for text in group:
            by_stem[stem_of(text)][number].append(text)
    guessed = []
    for stem, alike in by_stem.items():
        counts = [Counter(map(contents_of, texts)) for texts in alike.values()]
        shared = [held for held in counts[0] if all(count[held] == 1 for count in counts)]
        ranks = {held: rank for rank, held in enumerate(shared)}
        for number, texts in alike.items():
            ordered = sorted(texts, key=lambda text: ranks.get(contents_of(text), len(ranks)))
            names[number] |= {t: f"{stem} #{n + 1}" if n else stem for n, t in enumerate(ordered)}
        unshared = {held for count in counts for held in count} - {stem, *shared}
        most = max(map(len, alike.values()))
        if len(alike) > 1 and (most > len(shared) + 1 or len(unshared) > 1):
            guessed.append(stem)
    return names, guessed


def _order_note(stem: str) -> str:
    return (
        f"{stem} could not be paired by what its values hold, so they were paired in the order "
        "measured. Pass names in their place if that order may change."
    )
