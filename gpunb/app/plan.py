"""Expands a plan, or one notebook, into cases whose parameters have all been checked."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpunb.app.parameters import Declared, Typed, convert, declared_by
from gpunb.errors import InputError, real_number, suggest, whole_number
from gpunb.files import bundled
from gpunb.inputs.text import as_path, existing_file
from gpunb.inputs.yaml_text import Bare, read_yaml

MOST_CASES = 100_000
_ENTRY_KEYS = ("notebook", "preset", "parameters", "matrix", "repeats", "timeout")
_YAML = (".yaml", ".yml")


@dataclass(frozen=True)
class Case:
    """One execution of one notebook."""

    name: str
    declared: Declared
    parameters: dict[str, Any]
    repeat: int = 0
    timeout: float | None = None


def cases_for(
    target: str, presets: Sequence[str] = (), overrides: Sequence[tuple[str, str]] = ()
) -> list[Case]:
    """`target` is a plan or a notebook: a path, or the name of one of ours.

    Presets, then overrides, go over the plan's values, in each notebook that declares them.
    """
    entries, base, origin = _entries(target)
    notebooks = [declared_by(_find_notebook(entry, base, origin)) for entry in entries]
    known = {name for declared in notebooks for name in declared.defaults}
    cases: list[Case] = []
    for number, (entry, declared) in enumerate(zip(entries, notebooks, strict=True), 1):
        files = [_find_preset(preset, declared, Path()) for preset in presets]
        layers = [(_read_mapping(file), str(file)) for file in files]
        layers.append(({name: Typed(value) for name, value in overrides}, "-p"))
        forced: dict[str, Any] = {}
        for values, source in layers:
            if len(notebooks) > 1 and (unknown := values.keys() - known):
                name = min(unknown)
                raise InputError(f"{source}: no notebook has {name!r}. {suggest(name, known)}")
            if len(notebooks) > 1:
                values = {name: values[name] for name in values if name in declared.defaults}
            forced |= declared.check(values, source)
        labels = [file.stem for file in files]
        room = MOST_CASES - len(cases)
        cases += _expand(entry, declared, base, f"{origin}, case {number}", forced, labels, room)
    return cases


def _entries(target: str) -> tuple[list[dict[str, Any]], Path, str]:
    plans = {plan.stem: plan for plan in sorted(bundled("parameters").glob("*.yaml"))}
    if target not in plans and Path(target).suffix.lower() not in _YAML:
        if not Path(target).suffix and target not in _our_notebooks():
            known = [*plans, *_our_notebooks()]
            raise InputError(f"No plan or notebook is called {target!r}. {suggest(target, known)}")
        return [{"notebook": target}], Path(), target
    file = plans.get(target) or existing_file(target)
    plan = _read_mapping(file)
    if "cases" not in map(str.lower, plan):
        raise InputError(
            f"{file} is not a plan: it has no `cases:`. If it is a preset, name its notebook: "
            f"`gpunb run NOTEBOOK -f {file}`."
        )
    _refuse_unknown_keys(plan, ["cases"], str(file))
    if not isinstance(plan["cases"], list) or not plan["cases"]:
        raise InputError(f"{file}: cases must be a list whose items start `- notebook: NAME`.")
    entries = []
    for number, entry in enumerate(plan["cases"], 1):
        entries.append(_mapping(entry, f"{file}, case {number}"))
        _refuse_unknown_keys(entries[-1], _ENTRY_KEYS, f"{file}, case {number}")
    return entries, file.parent, str(file)


def _expand(
    entry: dict[str, Any],
    declared: Declared,
    base: Path,
    origin: str,
    forced: dict[str, Any],
    labels: list[str],
    room: int,
) -> list[Case]:
    values: dict[str, Any] = {}
    if preset := convert(entry.get("preset", ""), "", f"{origin}: preset"):
        file = _find_preset(preset, declared, base)
        values = declared.check(_read_mapping(file), str(file))
        labels = [file.stem, *labels]
    values |= declared.check(_mapping(entry.get("parameters"), f"{origin}: parameters"), origin)
    axes = {}
    for name, choices in _mapping(entry.get("matrix"), f"{origin}: matrix").items():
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
    cases = []
    for repeat, chosen in itertools.product(range(repeats), itertools.product(*axes.values())):
        point = dict(zip(axes, chosen, strict=True))
        parts = [declared.notebook.stem, *labels, *(f"{k}={v}" for k, v in point.items())]
        cases.append(Case("-".join(parts), declared, values | point | forced, repeat, timeout))
    return cases


def _our_notebooks() -> dict[str, Path]:
    return {notebook.stem: notebook for notebook in sorted(bundled("notebooks").glob("*.ipynb"))}


def _find_notebook(entry: dict[str, Any], base: Path, origin: str) -> Path:
    name = convert(entry.get("notebook", ""), "", f"{origin}: notebook")
    if not name:
        raise InputError(f"{origin}: every case needs a line `notebook: NAME`.")
    return _find(name, _our_notebooks(), base, f"{origin}: no notebook")


def _find_preset(name: str, declared: Declared, base: Path) -> Path:
    folder = bundled("parameters") / declared.notebook.stem
    ours = {preset.stem: preset for preset in sorted(folder.glob("*.yaml"))}
    return _find(name, ours, base, f"No preset of {declared.notebook.stem}")


def _find(name: str, ours: dict[str, Path], base: Path, none_such: str) -> Path:
    if Path(name).suffix:
        return existing_file(base / as_path(name.replace("\\", "/")))
    if name not in ours:
        raise InputError(f"{none_such} is called {name!r}. {suggest(name, ours)}")
    return ours[name]


def _read_mapping(file: Path) -> dict[str, Any]:
    if (document := read_yaml(file)) is None:
        raise InputError(f"{file} is empty. It needs lines of `name: value`.")
    return _mapping(document, str(file))


def _mapping(value: Any, origin: str) -> dict[str, Any]:
    if value is None or (isinstance(value, Bare) and value.guess() is None):
        return {}
    if not isinstance(value, dict):
        raise InputError(f"{origin} must be lines of `name: value`, with a space after the colon.")
    return value


def _refuse_unknown_keys(mapping: dict[str, Any], known: Sequence[str], origin: str) -> None:
    for key in mapping:
        if key not in known:
            raise InputError(f"{origin}: unknown key {key!r}. {suggest(key, known)}")
