"""Decides which stored runs may be compared with which, and says why others may not."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpunb.app.comparing.stored_runs import StoredRun
from gpunb.errors import InputError, suggest

_SYNONYMS = {"workload": "parameters", "dataset": "inputs", "software": "environment"}
_GROUPS = ("protocol", "parameters", "inputs", "device", "environment", "clocks", "mode")

Replicas = list[StoredRun]  # processes that ran under equal conditions
Differences = dict[str, str]  # field → how it differs


@dataclass(frozen=True)
class Match:
    """Either side is empty if the other has no counterpart."""

    base: Replicas
    new: Replicas
    waived: Differences


def match_runs(base: list[StoredRun], new: list[StoredRun], allow: Sequence[str]) -> list[Match]:
    fields = {field for run in base + new for field in run.conditions}
    waivable = {field for name in allow for field in _fields_named(name, fields)}
    matches = []
    for experiment in dict.fromkeys(run.experiment for run in base + new):
        bases, news = (
            _replicas([run for run in side if run.experiment == experiment], waivable)
            for side in (base, new)
        )
        matches += _match(bases, news, waivable)
    return matches


def _match(bases: list[Replicas], news: list[Replicas], waivable: set[str]) -> list[Match]:
    """For one experiment. A set of runs goes by its place in its list."""
    places = itertools.product(range(len(bases)), range(len(news)))
    before, after = ([_conditions_as_text(runs) for runs in side] for side in (bases, news))
    apart = {(b, n): _differences(before[b], after[n]) for b, n in places}
    fitting = [pair for pair in apart if apart[pair].keys() <= waivable]
    lone_bases, lone_news = set(range(len(bases))), set(range(len(news)))
    matches = []

    def join(b: int, n: int) -> None:
        matches.append(Match(bases[b], news[n], apart[b, n]))
        lone_bases.discard(b)
        lone_news.discard(n)

    def both_lone(pairs: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
        return [(b, n) for b, n in pairs if b in lone_bases and n in lone_news]

    # Nearest first. One workload may meet several cards or environments.
    for b, n in sorted(fitting, key=lambda pair: len(apart[pair])):
        if _same_workload(apart[b, n]) and (b in lone_bases or n in lone_news):
            join(b, n)
    across_workloads = both_lone(fitting)
    experiment = (bases or news)[0][0].experiment
    if any(len(set(side)) < len(side) for side in zip(*across_workloads, strict=True)):
        raise InputError(
            f"With those fields allowed, the cases of {experiment} can be paired in several ways. "
            "Compare them one at a time."
        )
    for pair in across_workloads:
        join(*pair)
    unpaired = [apart[pair] for pair in both_lone(apart)]
    if blocked := [each for each in unpaired if not matches or _same_workload(each)]:
        nearest = min(blocked, key=len)
        raise _refusal(experiment, {key: nearest[key] for key in nearest if key not in waivable})
    matches += [Match(bases[b], [], {}) for b in sorted(lone_bases)]
    return matches + [Match([], news[n], {}) for n in sorted(lone_news)]


def _same_workload(differences: Differences) -> bool:
    return not any(field.startswith("parameters.") for field in differences)


def _refusal(experiment: str, blocking: Differences) -> InputError:
    listing = "; ".join(f"{field} is {how}" for field, how in blocking.items())
    flags = " ".join(f"--allow {field}" for field in blocking)
    return InputError(
        f"The runs of {experiment} are not comparable: {listing}. "
        f"If that is the change being tested, or does not matter, pass {flags}."
    )


def _replicas(runs: list[StoredRun], waivable: set[str]) -> list[Replicas]:
    """Where the card's identity is waived, cards of one model count as repeats."""
    groups = defaultdict(list)
    for run in runs:
        pooled = dict.fromkeys(waivable & {"device.uuid"})
        groups[json.dumps(run.conditions | pooled, sort_keys=True)].append(run)
    return list(groups.values())


def _conditions_as_text(runs: Replicas) -> dict[str, str]:
    return {
        field: " or ".join(sorted({repr(run.conditions.get(field)) for run in runs}))
        for field in runs[0].conditions
    }


def _differences(base: dict[str, str], new: dict[str, str]) -> Differences:
    pairs = {field: (base.get(field, "None"), new.get(field, "None")) for field in base | new}
    return {field: f"{a} in base and {b} in new" for field, (a, b) in pairs.items() if a != b}


def _fields_named(name: str, fields: set[str]) -> set[str]:
    """A whole field, a group such as "device", or a field's last part such as "uuid"."""
    wanted = _SYNONYMS.get(name, name)
    named = {field for field in fields if wanted in (field, *field.split(".", 1))}
    if not named and wanted not in _GROUPS:
        raise InputError(
            f"--allow {name} names no field. {suggest(name, [*_GROUPS, *sorted(fields)])}"
        )
    return named
