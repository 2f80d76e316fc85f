"""A notebook's parameters: what its parameters cell declares, and checking values against that."""

import ast
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpunb.errors import InputError, suggest
from gpunb.inputs.names import spelled_as, with_known_keys
from gpunb.inputs.notebooks import Notebook, joined, read_notebook
from gpunb.inputs.yaml_text import Bare, parse_yaml
from gpunb.privacy import restore
from gpunb.record.jupyter import assigned_names

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_FORM_WITH_CHOICES = re.compile(r"(\w+).*# ?@param \[(.*)\]")
_INJECTED = "injected-parameters"
_WANTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number, with a point for decimals",
    str: "text",
    list: "a list, such as [1, 2]",
    dict: "a mapping, such as {a: 1}",
}


class Typed(str):
    """A value from the command line: text as it stands if text is wanted, and YAML otherwise."""


@dataclass(frozen=True)
class Declared:
    """A default's type is the parameter's type. None, or a computed default, admits anything."""

    notebook: Path
    content: Notebook  # as it was when the plan was read
    defaults: dict[str, Any]
    choices: dict[str, list[str]]  # as its Colab form lists them
    injected: dict[str, Any]  # the values that an executed notebook ran with

    def check(self, values: dict[str, Any], origin: str) -> dict[str, Any]:
        checked = {}
        for name, value in with_known_keys(values, self.defaults, origin).items():
            if not self.defaults:
                raise InputError(
                    f"{origin} sets {name}, but {self.notebook.name} has no parameters. "
                    'Give the cell that declares them the tag "parameters".'
                )
            if name not in self.defaults:
                raise InputError(
                    f"{origin}: {self.notebook.name} has no parameter {name!r}. "
                    f"{suggest(name, self.defaults)}"
                )
            checked[name] = convert(value, self.defaults[name], f"{origin}: {name}")
            if isinstance(checked[name], str):
                checked[name] = spelled_as(checked[name], self.choices.get(name, ()))
        return checked


def declared_by(notebook: Path) -> Declared:
    content = read_notebook(notebook)
    lines, tree = _cell_tagged("parameters", content, notebook)
    defaults: dict[str, Any] = {}
    for statement in tree.body:
        names = assigned_names(statement)
        value = _literal(statement)
        if len(names) > 1 and isinstance(value, tuple) and len(value) == len(names):
            defaults.update(zip(names, value, strict=True))
        else:
            defaults.update(dict.fromkeys(names, value))
    forms = filter(None, map(_FORM_WITH_CHOICES.match, lines))
    choices = {form[1]: re.findall(r'"([^"]*)"', form[2]) for form in forms}
    injected = _injected(content, notebook)
    content["cells"] = [cell for cell in content["cells"] if _INJECTED not in _tags(cell)]
    return Declared(notebook, content, defaults, choices, injected)


def _injected(content: Notebook, notebook: Path) -> dict[str, Any]:
    """papermill would keep them all if given no parameter, and drop them all if given one."""
    values = {}
    for statement in _cell_tagged(_INJECTED, content, notebook)[1].body:
        try:
            (name,) = assigned_names(statement)
            values[name] = _unscrubbed(ast.literal_eval(getattr(statement, "value", statement)))
        except (ValueError, TypeError):
            raise InputError(
                f"The {_INJECTED} cell of {notebook} holds more than plain values. Delete it."
            ) from None
    return values


def _unscrubbed(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_unscrubbed, value))
    if isinstance(value, dict):
        return {key: _unscrubbed(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    return restore(f"{Path.home()}{value[1:]}" if value.startswith("~/") else value)


def _cell_tagged(tag: str, content: Notebook, notebook: Path) -> tuple[list[str], ast.Module]:
    tagged = [cell for cell in content["cells"] if tag in _tags(cell)]
    lines = joined(tagged[0]["source"]).splitlines() if tagged else []
    try:
        code = "\n".join("" if line.startswith(("%", "!")) else line for line in lines)
        return lines, ast.parse(code)
    except SyntaxError as error:
        raise InputError(f"The {tag} cell of {notebook} is not Python: {error}") from None


def _tags(cell: dict[str, Any]) -> list[str]:
    return list(cell.get("metadata", {}).get("tags", ()))


def convert(value: Any, like: Any, name: str) -> Any:
    """`value`, as read from YAML or the command line, in the type of `like`."""
    wanted = list if isinstance(like, tuple) else type(like)
    if isinstance(value, Typed):
        value = str(value) if wanted is str else parse_yaml(value, name)
    if wanted not in _WANTED:
        return _guessed(value)
    if wanted is str and isinstance(value, str):
        return "" if _guessed(value) is None else str(value)
    guess = Bare(value).guess() if isinstance(value, str) else value
    is_number = type(guess) is int or (type(guess) is float and math.isfinite(guess))
    if wanted is bool and isinstance(value, str) and value.lower() in _BOOLEANS:
        return _BOOLEANS[value.lower()]
    if (wanted is float and is_number) or (wanted is int and is_number and guess == int(guess)):
        return wanted(guess)
    if wanted is list and isinstance(value, list):
        _refuse_split_number(value, name)
        return [convert(item, _item_like(like), f"{name}[{i}]") for i, item in enumerate(value)]
    if wanted is dict and isinstance(value, dict):
        if not all(isinstance(key, str) for key in like):
            raise InputError(f"{name} has keys that papermill would turn into text. Use text keys.")
        return _guessed(value)
    raise InputError(f"{name} must be {_WANTED[wanted]}, not {value!r}.")


def _literal(statement: ast.stmt) -> Any:
    try:
        value = ast.literal_eval(getattr(statement, "value", statement))
    except (ValueError, TypeError):
        return None
    annotation = ast.unparse(statement.annotation) if isinstance(statement, ast.AnnAssign) else ""
    if "|" in annotation or annotation.startswith(("Optional", "Any")):
        return None
    return float(value) if annotation == "float" and type(value) is int else value


def _item_like(items: list[Any] | tuple[Any, ...]) -> Any:
    kinds = set(map(type, items))
    return items[0] if len(kinds) == 1 else 0.0 if kinds == {int, float} else None


def _refuse_split_number(items: list[Any], name: str) -> None:
    for item in items[1:]:
        if isinstance(item, Bare) and len(item) == 3 and item.isdecimal() and item[0] == "0":
            raise InputError(f"{name} has an item {item}. Write 10000 or 10_000, not 10,000.")


def _guessed(value: Any) -> Any:
    if isinstance(value, list):
        return [_guessed(item) for item in value]
    if isinstance(value, dict):
        return {key: _guessed(item) for key, item in value.items()}
    return value.guess() if isinstance(value, Bare) else value
