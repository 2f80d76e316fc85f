"""Decides which stored runs may be compared with which, and says why others may not."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from gpunb.app.benchmarks import StoredRun
from gpunb.errors import InputError, suggest

_SYNONYMS = {"workload": "parameters", "dataset": "inputs", "software": "environment"}
_GROUPS = ("protocol", "parameters", "inputs", "device", "environment", "clocks")

Replicas = list[StoredRun]  # processes that ran under equal conditions


@dataclass(frozen=True)
class Match:
    """Either side is empty if the other has no counterpart."""

    base: Replicas
    new: Replicas
    waived: dict[str, str]  # field → how it differs


def match_runs(base: list[StoredRun], new: list[StoredRun], allow: Sequence[str]) -> list[Match]:
    fields = {field for run in base + new for field in run.conditions}
    waivable = {field for name in allow for field in _fields_named(name, fields)}
    bases, news = _replicas(base), _replicas(new)
    matches = [Match(bases.pop(key), news.pop(key), {}) for key in list(bases) if key in news]
    for replicas in bases.values():
        rivals = {
            key: _differences(replicas[0], news[key][0])
            for key in news
            if key[0] == replicas[0].experiment
        }
        if not rivals:
            matches.append(Match(replicas, [], {}))
            continue
        fitting = [key for key in rivals if rivals[key].keys() <= waivable]
        if len(fitting) == 1:
            matches.append(Match(replicas, news.pop(fitting[0]), rivals[fitting[0]]))
        elif fitting:
            raise InputError(
                f"With those fields allowed, {len(fitting)} different sets of new runs of "
                f"{replicas[0].experiment} match one base. Compare them one at a time."
            )
        else:
            nearest = min(rivals.values(), key=len)
            blocking = {field: how for field, how in nearest.items() if field not in waivable}
            listing = "; ".join(f"{field} is {how}" for field, how in blocking.items())
            flags = " ".join(f"--allow {field}" for field in blocking)
            raise InputError(
                f"The runs of {replicas[0].experiment} are not comparable: {listing}. "
                f"If that is the change being tested, or does not matter, pass {flags}."
            )
    return matches + [Match([], replicas, {}) for replicas in news.values()]


def _replicas(runs: list[StoredRun]) -> dict[tuple[str, str], Replicas]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.experiment, json.dumps(run.conditions, sort_keys=True)].append(run)
    return dict(groups)


def _differences(base: StoredRun, new: StoredRun) -> dict[str, str]:
    pairs = {
        field: (base.conditions.get(field), new.conditions.get(field))
        for field in base.conditions | new.conditions
    }
    return {field: f"{a!r} in base and {b!r} in new" for field, (a, b) in pairs.items() if a != b}


def _fields_named(name: str, fields: set[str]) -> set[str]:
    """A whole field, a group such as "device", or a field's last part such as "uuid"."""
    wanted = _SYNONYMS.get(name, name)
    named = {field for field in fields if wanted in (field, *field.split(".", 1))}
    if not named and wanted not in _GROUPS:
        raise InputError(
            f"--allow {name} names no field. {suggest(name, [*_GROUPS, *sorted(fields)])}"
        )
    return named
