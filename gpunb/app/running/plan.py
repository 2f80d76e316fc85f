"""Expands a plan, or one notebook, into cases whose parameters have all been checked."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpunb.app.running.case import Case, Variant
from gpunb.app.running.parameters import Declared, Typed, convert, declared_by
from gpunb.app.running.plan_file import Entry, as_mapping, read_mapping, read_plan
from gpunb.app.running.project import Project
from gpunb.errors import InputError, real_number, suggest, whole_number
from gpunb.inputs.names import with_known_keys
from gpunb.inputs.text import as_path

MOST_CASES = 100_000


def cases_for(
    target: str, presets: Sequence[str] = (), overrides: Sequence[tuple[str, str]] = ()
) -> list[Case]:
    """`target` is a plan or a notebook: a path, or the name of one of ours.

    Presets, then overrides, go over the plan's values, in each notebook that declares them.
    """
    plan = read_plan(target)
    notebooks = [declared_by(_notebook_of(entry)) for entry in plan.entries]
    known = {name for declared in notebooks for name in declared.defaults}
    cases: list[Case] = []
    for entry, declared in zip(plan.entries, notebooks, strict=True):
        files = [Project().preset(preset, declared.notebook) for preset in presets]
        layers = [(read_mapping(file), str(file)) for file in files]
        layers.append(({name: Typed(value) for name, value in overrides}, "-p"))
        forced: dict[str, Any] = {}
        for values, source in layers:
            if len(notebooks) > 1:
                values = with_known_keys(values, known, source)
                if unknown := values.keys() - known:
                    name = min(unknown)
                    raise InputError(f"{source}: no notebook has {name!r}. {suggest(name, known)}")
                values = {name: values[name] for name in values if name in declared.defaults}
            forced |= declared.check(values, source)
        labels = [file.stem for file in files]
        room = MOST_CASES // len(plan.variants) - len(cases)
        cases += _expand(*entry, declared, forced, labels, room)
    return _in_alternation(cases, plan.variants)


def _in_alternation(cases: list[Case], variants: list[Variant]) -> list[Case]:
    """A B, B A, A B, ... over the repeats, so that neither drift nor going first favours one."""
    return [
        replace(case, variant=variant, turn=turn)
        for turn, case in enumerate(cases)
        for variant in (variants[::-1] if case.repeat % 2 else variants)
    ]


def _expand(
    entry: dict[str, Any],
    project: Project,
    origin: str,
    declared: Declared,
    forced: dict[str, Any],
    labels: list[str],
    room: int,
) -> list[Case]:
    values = dict(declared.injected)
    if preset := convert(entry.get("preset", ""), "", f"{origin}: preset"):
        file = project.preset(preset, declared.notebook)
        values |= declared.check(read_mapping(file), str(file))
        labels = [file.stem, *labels]
    values |= declared.check(as_mapping(entry.get("parameters"), f"{origin}: parameters"), origin)
    axes = {}
    matrix = as_mapping(entry.get("matrix"), f"{origin}: matrix")
    for name, choices in with_known_keys(matrix, declared.defaults, origin).items():
        if not isinstance(choices, list) or not choices:
            raise InputError(f"{origin}: {name} in the matrix must be a list of values.")
        checked = [declared.check({name: choice}, origin)[name] for choice in choices]
        if name not in forced:
            axes[name] = checked
    name = f"{origin}: repeats"
    repeats = whole_number(name, convert(entry.get("repeats", 1), 1, name), 1)
    timeout = None
    if "timeout" in entry:
        name = f"{origin}: timeout, in seconds,"
        timeout = real_number(name, convert(entry["timeout"], 1.0, name), 0.001)
    if repeats * math.prod(map(len, axes.values())) > room:
        raise InputError(f"{origin} takes the plan past {MOST_CASES:,} cases. Split it.")
    files = _files_of(entry, origin)
    cases = []
    for repeat, chosen in itertools.product(range(repeats), itertools.product(*axes.values())):
        point = dict(zip(axes, chosen, strict=True))
        parts = [declared.notebook.stem, *labels, *(f"{k}={v}" for k, v in point.items())]
        settings = values | point | forced
        cases.append(Case("-".join(parts), declared, settings, repeat, timeout, files=files))
    return cases


def _notebook_of(entry: Entry) -> Path:
    name = convert(entry.values.get("notebook", ""), "", f"{entry.origin}: notebook")
    if not name:
        raise InputError(f"{entry.origin}: every case needs a line `notebook: NAME`.")
    return entry.project.notebook(name, entry.origin)


def _files_of(entry: dict[str, Any], origin: str) -> tuple[str, ...]:
    listed = entry.get("files", [])
    names = convert([listed] if isinstance(listed, str) else listed, [""], f"{origin}: files")
    for name in names:
        if not name or not as_path(name).exists():
            raise InputError(f"{origin}: files lists {name!r}, which is not in {Path.cwd()}.")
    return tuple(names)
