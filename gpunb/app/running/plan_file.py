"""Reads a plan: its entries, still unchecked, and its variants."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gpunb.app.running.case import Variant
from gpunb.app.running.parameters import convert
from gpunb.app.running.project import Project
from gpunb.errors import InputError, suggest
from gpunb.inputs.names import spelled_as, with_known_keys
from gpunb.inputs.text import as_path, existing_file
from gpunb.inputs.yaml_text import Bare, read_yaml

_ENTRY_KEYS = ("notebook", "plan", "preset", "parameters", "matrix", "repeats", "timeout", "files")
_YAML = (".yaml", ".yml")


class Entry(NamedTuple):
    values: dict[str, Any]
    project: Project  # of the plan that it stands in
    origin: str


@dataclass(frozen=True)
class Plan:
    entries: list[Entry]
    variants: list[Variant]


def read_plan(target: str) -> Plan:
    """A notebook counts as a plan of one entry."""
    plans, notebooks = Project().plans(), Project().notebooks()
    target = spelled_as(target, [*plans, *notebooks])
    if target not in plans and Path(target).suffix.lower() not in _YAML:
        if not Path(target).suffix and target not in notebooks:
            known = [*plans, *notebooks]
            raise InputError(f"No plan or notebook is called {target!r}. {suggest(target, known)}")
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
