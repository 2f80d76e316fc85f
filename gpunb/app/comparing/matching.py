"""Decides which stored runs may be compared with which, and says why others may not."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpunb.app.comparing.stored_runs import StoredRun
from gpunb.errors import InputError, suggest

_SYNONYMS = {"workload": "parameters", "dataset": "inputs", "software": "environment"}
_GROUPS = ("protocol", "parameters", "inputs", "device", "environment", "clocks", "mode")

Replicas = list[StoredRun]  # processes that ran under equal conditions
Conditions = dict[str, str]  # field → its value
Alike = tuple[list[int], list[int]]  # places among the base's sets of runs, and the new ones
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
    experiments: dict[str, tuple[list[StoredRun], list[StoredRun]]] = defaultdict(lambda: ([], []))
    for number, side in enumerate((base, new)):
        for run in side:
            experiments[run.experiment][number].append(run)
    return [
        match
        for bases, news in experiments.values()
        for match in _match(_replicas(bases, waivable), _replicas(news, waivable), waivable)
    ]


def _match(bases: list[Replicas], news: list[Replicas], waivable: set[str]) -> list[Match]:
    """For one experiment. A set of runs goes by its place in its list."""
    before, after = ([_conditions_as_text(runs) for runs in side] for side in (bases, news))
    fields = {field for conditions in before + after for field in conditions}
    workload = {field for field in fields if field.startswith("parameters.")}
    lone_bases, lone_news = set(range(len(bases))), set(range(len(news)))
    matches = []

    def join(b: int, n: int) -> None:
        matches.append(Match(bases[b], news[n], _differences(before[b], after[n])))
        lone_bases.discard(b)
        lone_news.discard(n)

    def lone_but_for(ignored: set[str]) -> list[Alike]:
        return _alike((before, after), (sorted(lone_bases), sorted(lone_news)), ignored)

    # Nearest first. One workload may meet several cards or environments.
    for ignored in _ever_more_of(waivable - workload, (before, after)):
        if not (lone_bases or lone_news):
            break
        for its_bases, its_news in _alike(
            (before, after), (range(len(bases)), range(len(news))), ignored
        ):
            first = next((b for b in its_bases if b in lone_bases), its_bases[0])
            for n in [n for n in its_news if n in lone_news]:
                join(first, n)
            for b in [b for b in its_bases if b in lone_bases]:
                join(b, its_news[0])
    experiment = (bases or news)[0][0].experiment
    for its_bases, its_news in lone_but_for(waivable):
        if len(its_bases) > 1 or len(its_news) > 1:
            raise InputError(
                f"With those fields allowed, the cases of {experiment} can be paired in several "
                "ways. Compare them one at a time."
            )
        join(its_bases[0], its_news[0])
    if blocked := lone_but_for(fields - workload) or ([] if matches else lone_but_for(fields)):
        its_bases, its_news = blocked[0]
        pairs = [(its_bases[0], n) for n in its_news] + [(b, its_news[0]) for b in its_bases]
        nearest = min((_differences(before[b], after[n]) for b, n in pairs), key=len)
        raise _refusal(experiment, {key: nearest[key] for key in nearest if key not in waivable})
    matches += [Match(bases[b], [], {}) for b in sorted(lone_bases)]
    return matches + [Match([], news[n], {}) for n in sorted(lone_news)]


def _alike(
    sides: Sequence[list[Conditions]], places: Sequence[Iterable[int]], ignored: set[str]
) -> list[Alike]:
    """Groups of those `places`, from both sides, that differ in the `ignored` fields at most."""
    groups: dict[frozenset[tuple[str, str]], Alike] = defaultdict(lambda: ([], []))
    for number, side in enumerate(sides):
        for place in places[number]:
            items = side[place].items()
            key = frozenset(item for item in items if item[0] not in ignored and item[1] != "None")
            groups[key][number].append(place)
    return [group for group in groups.values() if all(group)]


def _ever_more_of(fields: set[str], sides: Sequence[list[Conditions]]) -> Iterator[set[str]]:
    """Fields to ignore: first those that tell no runs of a side apart, then one more, then all."""
    counts = {f: max(len({each.get(f) for each in side}) for side in sides) for f in fields}
    telling = sorted((f for f in fields if counts[f] > 1), key=lambda f: (counts[f], f))
    idle = fields.difference(telling)
    yield idle
    yield from (idle | {field} for field in telling)
    yield from (idle.union(telling[:count]) for count in range(2, len(telling) + 1))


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


def _conditions_as_text(runs: Replicas) -> Conditions:
    return {
        field: " or ".join(sorted({repr(run.conditions.get(field)) for run in runs}))
        for field in runs[0].conditions
    }


def _differences(base: Conditions, new: Conditions) -> Differences:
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
