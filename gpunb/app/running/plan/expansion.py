"""Expands a plan, a notebook, a script or a command into cases whose parameters are checked."""

import itertools
import math
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from gpunb.app.running.plan import commands
from gpunb.app.running.plan.case import Case, Variant
from gpunb.app.running.plan.parameters import Declared, Typed, convert, declared_by
from gpunb.app.running.plan.project import Project
from gpunb.errors import InputError, real_number, suggest, whole_number
from gpunb.inputs.names import spelled_as, with_known_keys
from gpunb.inputs.text import as_path, existing_file
from gpunb.inputs.yaml_text import Bare, read_yaml

MOST_CASES = 100_000

_KINDS = ("notebook", "script", "command")
_ENTRY_KEYS = (*_KINDS, "plan", "preset", "parameters", "matrix", "repeats", "timeout", "files")
_YAML = (".yaml", ".yml")


class Entry(NamedTuple):
    values: dict[str, Any]
    project: Project  # of the plan that it stands in
    origin: str


@dataclass(frozen=True)
class Plan:
    entries: list[Entry]
    variants: list[Variant]


def cases_for(
    target: str | None,
    presets: Sequence[str] = (),
    overrides: Sequence[tuple[str, str]] = (),
    words: Sequence[str] = (),
    **settings: str | None,
) -> list[Case]:
    """`target` is a plan, a notebook or a script: a path, or the name of one of ours.

    `words` are the script's arguments, or without a target a whole command. Presets, then
    overrides, go over the plan's values, in each notebook that declares them. `settings` replace
    those keys of every entry.
    """
    if target is None:
        plan = Plan([Entry({"command": list(words)}, Project(), "The command")], [Variant()])
    elif words and not _is_script(target):
        raise InputError(f"{target} is no script, so nothing may follow `--`. Use -p NAME VALUE.")
    else:
        plan = read_plan(target)
    for entry in plan.entries:
        entry.values.update({key: Typed(text) for key, text in settings.items() if text})
    notebooks = [_declared_in(entry, words) for entry in plan.entries]
    known = {name for declared in notebooks for name in declared.types}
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
                values = {name: values[name] for name in values if name in declared.types}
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
    for name, choices in with_known_keys(matrix, declared.types, origin).items():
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
        parts = [_name_of(declared), *labels, *(f"{k}={v}" for k, v in point.items())]
        settings = values | point | forced
        cases.append(Case("-".join(parts), declared, settings, repeat, timeout, files=files))
    return cases


def _declared_in(entry: Entry, arguments: Sequence[str]) -> Declared:
    values, origin = entry.values, entry.origin
    kinds = [kind for kind in _KINDS if values.get(kind, "") != ""]
    if len(kinds) != 1:
        raise InputError(
            f"{origin}: every case needs a line `notebook: NAME`, `script: FILE` or "
            "`command: WORDS`, and only one of them."
        )
    if kinds == ["command"]:
        declared = commands.command(commands.words_of(values["command"], f"{origin}: command"))
    else:
        name = convert(values[kinds[0]], "", f"{origin}: {kinds[0]}")
        if kinds == ["notebook"] and not _is_script(name):
            return declared_by(entry.project.notebook(name, origin))
        if not _is_script(name):
            raise InputError(f"{origin}: a script is one .py file. Use `command:` for {name!r}.")
        declared = commands.script(entry.project.notebook(name, origin), arguments)
    groups = (as_mapping(values.get(key), f"{origin}: {key}") for key in ("parameters", "matrix"))
    names = commands.text_parameters(declared.command, [n for each in groups for n in each], origin)
    return replace(declared, defaults=names, types=names)


def _is_script(name: str) -> bool:
    return name.lower().endswith(".py")


def _name_of(declared: Declared) -> str:
    """Its arguments are part of it, since cases with other arguments are no repeats."""
    if declared.command and not declared.notebook.suffix:
        return shlex.join([Path(declared.command[0]).name, *declared.command[1:]])
    return " ".join([declared.notebook.stem, *map(shlex.quote, declared.command[2:])])


def _files_of(entry: dict[str, Any], origin: str) -> tuple[str, ...]:
    listed = entry.get("files", [])
    names = convert([listed] if isinstance(listed, str) else listed, [""], f"{origin}: files")
    for name in names:
        if not name or not as_path(name).exists():
            raise InputError(f"{origin}: files lists {name!r}, which is not in {Path.cwd()}.")
    return tuple(names)


def is_target(word: str) -> bool:
    """Whether it names something that `read_plan` takes, rather than a program."""
    named = [*Project().plans(), *Project().notebooks()]
    return word.lower().endswith((*_YAML, ".ipynb", ".py")) or spelled_as(word, named) in named


def read_plan(target: str) -> Plan:
    """A notebook or a script counts as a plan of one entry."""
    plans, notebooks = Project().plans(), Project().notebooks()
    target = spelled_as(target, [*plans, *notebooks])
    if target not in plans and Path(target).suffix.lower() not in _YAML:
        if not Path(target).suffix and target not in notebooks:
            known = [*plans, *notebooks]
            raise InputError(f"No plan or notebook is called {target!r}. {suggest(target, known)}")
        if target.lower().endswith(".sh"):
            raise InputError(f"A script is a .py file. For this one: gpunb run -- sh {target}")
        return Plan([Entry({"notebook": target}, Project(), target)], [Variant()])
    file = plans.get(target) or existing_file(target)
    plan = _checked_plan(file)
    entries = [entry for part in _entries(plan, file) for entry in _or_included(part)]
    named = as_mapping(plan.get("variants"), f"{file}: variants")
    variants = [_variant(name, settings, file) for name, settings in named.items()]
    return Plan(entries, variants or [Variant()])


def _checked_plan(file: Path) -> dict[str, Any]:
    plan = read_mapping(file)
    if "cases" not in map(str.lower, plan):
        raise InputError(
            f"{file} is not a plan: it has no `cases:`. If it is a preset, name its notebook: "
            f"`gpunb run NOTEBOOK -f {file}`."
        )
    plan = _with_only(plan, ["cases", "variants"], str(file))
    if not isinstance(plan["cases"], list) or not plan["cases"]:
        raise InputError(f"{file}: cases must be a list whose items start `- notebook: NAME`.")
    return plan


def _entries(plan: dict[str, Any], file: Path) -> Iterator[Entry]:
    for number, item in enumerate(plan["cases"], 1):
        origin = f"{file}, case {number}"
        values = _with_only(as_mapping(item, origin), _ENTRY_KEYS, origin)
        yield Entry(values, Project(file.parent), origin)


def _or_included(entry: Entry) -> list[Entry]:
    """The entry itself, or the entries of the plan that it names."""
    if "plan" not in entry.values:
        return [entry]
    if len(entry.values) > 1:
        raise InputError(f"{entry.origin}: `plan:` must stand alone in its case.")
    file = entry.project.plan(convert(entry.values["plan"], "", entry.origin), entry.origin)
    plan = _checked_plan(file)
    included = list(_entries(plan, file))
    if "variants" in plan or any("plan" in each.values for each in included):
        raise InputError(
            f"{entry.origin}: {file} has variants or includes a plan, so it cannot be included. "
            "List its cases here instead."
        )
    return included


def read_mapping(file: Path) -> dict[str, Any]:
    if (document := read_yaml(file)) is None:
        raise InputError(f"{file} is empty. It needs lines of `name: value`.")
    return as_mapping(document, str(file))


def as_mapping(value: Any, origin: str) -> dict[str, Any]:
    if value is None or (isinstance(value, Bare) and value.guess() is None):
        return {}
    if not isinstance(value, dict):
        raise InputError(f"{origin} must be lines of `name: value`, with a space after the colon.")
    return value


def _variant(name: str, settings: Any, file: Path) -> Variant:
    origin = f"{file}: the variant {name!r}"
    if not re.fullmatch(r"\w[\w.+-]{0,59}", name):
        raise InputError(f"{origin} names a folder of results. Use letters, digits, _ . + and -.")
    settings = {"python": settings} if isinstance(settings, str) else as_mapping(settings, origin)
    settings = _with_only(settings, ["python", "env"], origin)
    python = None
    if given := convert(settings.get("python", ""), "", f"{origin}: python"):
        # Not resolved: a virtual environment's Python is a link out of it.
        path = Path(os.path.abspath(file.parent / as_path(given)))  # noqa: PTH100
        python = str(
            path if path.name.startswith("python") and not path.is_dir() else path / "bin/python"
        )
    env = as_mapping(settings.get("env"), f"{origin}: env")
    if odd := [key for key in env if not re.fullmatch(r"\w+", key)]:
        raise InputError(f"{origin}: {odd[0]!r} cannot name an environment variable.")
    if "CUDA_VISIBLE_DEVICES" in env:
        raise InputError(f"{origin} sets CUDA_VISIBLE_DEVICES. Variants share a card: use --gpu.")
    pairs = ((key, convert(value, "", f"{origin}: {key}")) for key, value in sorted(env.items()))
    return Variant(name, python, tuple(pairs))


def _with_only(mapping: dict[str, Any], known: Sequence[str], origin: str) -> dict[str, Any]:
    mapping = with_known_keys(mapping, known, origin)
    for key in mapping:
        if key not in known:
            raise InputError(f"{origin}: unknown key {key!r}. {suggest(key, known)}")
    return mapping
