"""A notebook's parameters: what its parameters cell declares, and checking values against that."""

import ast
import contextlib
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from gpunb.app.running.plan.declarations import common_type, defaults_in, stated_in, types_in
from gpunb.app.sharing import restore_code
from gpunb.errors import InputError, suggest
from gpunb.inputs.names import spelled_as, with_known_keys
from gpunb.inputs.notebooks import Notebook, is_code, joined, parse_cell, read_notebook
from gpunb.inputs.yaml_text import Bare, parse_yaml
from gpunb.record.jupyter import assigned_names

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_FORM_WITH_CHOICES = re.compile(r"(\w+).*# ?@param \[(.*)\]")
_NOT_FINITE = re.compile(r"(?i)[-+]?\.?(inf|nan)|[-+]?infinity")
_OTHER_BASE = re.compile(r"(?i)[-+]?0(x[\da-f]+|o[0-7]+|b[01]+)")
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
    """A literal default's type is the parameter's type, unless the cell states a wider one.

    Any other parameter admits anything, but gets its likely type if the value can have that.
    """

    notebook: Path
    content: Notebook  # as it was when the plan was read
    defaults: dict[str, Any]  # the parameters that a record holds even if nobody sets them
    types: dict[str, Any]  # an example of each parameter's likely type
    stated: set[str]  # those whose type the cell states
    choices: dict[str, list[str]]  # as its Colab form lists them
    injected: dict[str, Any]  # the values that an executed notebook ran with
    command: tuple[str, ...] = ()  # its words, if it stands for a script or a command

    def check(self, values: dict[str, Any], origin: str) -> dict[str, Any]:
        checked = {}
        for name, value in with_known_keys(values, self.types, origin).items():
            if self.command and name not in self.types:
                raise InputError(
                    f"{origin} sets {name}, but a script or a command has only the parameters that "
                    "its plan gives it. Put its own arguments after `--`."
                )
            if not self.types:
                raise InputError(
                    f"{origin} sets {name}, but {self.notebook.name} has no parameters. "
                    'Give the cell that declares them the tag "parameters".'
                )
            if name not in self.types:
                raise InputError(
                    f"{origin}: {self.notebook.name} has no parameter {name!r}. "
                    f"{suggest(name, self.types)}"
                )
            checked[name] = self._converted(name, value, f"{origin}: {name}")
            if isinstance(checked[name], str):
                checked[name] = spelled_as(checked[name], self.choices.get(name, ()))
        return checked

    def _converted(self, name: str, value: Any, label: str) -> Any:
        default, likely = self.defaults.get(name), self.types[name]
        if type(default) not in (*_WANTED, tuple):
            return _convert_if_possible(value, likely, label)
        if name in self.stated and likely not in (None, [], [None]):
            with contextlib.suppress(InputError):
                return convert(value, likely, label)
        return convert(value, default, label)


def declared_by(notebook: Path) -> Declared:
    content = read_notebook(notebook)
    restore_code(content)
    source, tree = _cell_tagged("parameters", content, notebook)
    forms = filter(None, map(_FORM_WITH_CHOICES.match, source.splitlines()))
    choices = {form[1]: re.findall(r'"([^"]*)"', form[2]) for form in forms}
    injected = _injected(content, notebook)
    content["cells"] = [cell for cell in content["cells"] if _INJECTED not in _tags(cell)]
    types, stated = types_in(tree, source), stated_in(tree, source)
    return Declared(notebook, content, defaults_in(tree), types, stated, choices, injected)


def _injected(content: Notebook, notebook: Path) -> dict[str, Any]:
    """papermill would keep them all if given no parameter, and drop them all if given one."""
    values = {}
    for statement in _Floats().visit(_cell_tagged(_INJECTED, content, notebook)[1]).body:
        try:
            (name,) = assigned_names(statement)
            values[name] = ast.literal_eval(getattr(statement, "value", statement))
        except (ValueError, TypeError):
            raise InputError(
                f"The {_INJECTED} cell of {notebook} holds more than plain values. Delete it."
            ) from None
    return values


class _Floats(ast.NodeTransformer):
    """papermill writes infinity as `float('inf')`, which is no literal."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        match node:
            case ast.Call(ast.Name("float"), [ast.Constant("inf" | "-inf" | "nan" as text)]):
                return ast.Constant(float(text))
        return node


def _cell_tagged(tag: str, content: Notebook, notebook: Path) -> tuple[str, ast.Module]:
    tagged = [cell for cell in content["cells"] if tag in _tags(cell)]
    source = joined(tagged[0]["source"]) if tagged and is_code(tagged[0]) else ""
    # The body of a magic that IPython does not bring, such as %%memit, may be Python too.
    for code in (re.sub(r"\A\s*%%.*", "", source), source):
        try:
            return source, parse_cell(code)
        except SyntaxError as error:
            fault = f"{error.msg}, in line {error.lineno}"
    if re.fullmatch(r"\s*\w+ [^=\n]*\s*", source):  # A lone magic, as `pip list`, needs no %.
        return "", parse_cell("")
    raise InputError(f"The {tag} cell of {notebook} is not Python: {fault}.")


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
    if wanted is float and is_number:
        return float(Decimal(value))
    if wanted is float and isinstance(value, str) and _NOT_FINITE.fullmatch(value):
        return float(value.replace(".", ""))
    # A float would turn 1e23 into 99999999999999991611392.
    if wanted is int and is_number and Decimal(value) == int(Decimal(value)):
        return int(Decimal(value))
    if wanted is int and isinstance(value, str) and _OTHER_BASE.fullmatch(value):
        return int(value, 0)
    if wanted is list and isinstance(value, list):
        _refuse_split_number(value, name)
        return [convert(item, common_type(like), f"{name}[{i}]") for i, item in enumerate(value)]
    if wanted is dict and isinstance(value, dict):
        if not all(isinstance(key, str) for key in like):
            raise InputError(f"{name} has keys that papermill would turn into text. Use text keys.")
        return {key: _convert_if_possible(item, like.get(key), name) for key, item in value.items()}
    raise InputError(f"{name} must be {_WANTED[wanted]}, not {value!r}.")


def _convert_if_possible(value: Any, like: Any, name: str) -> Any:
    is_null = isinstance(value, Bare | Typed) and Bare(value).guess() is None
    is_quoted = type(value) is str
    if not is_null and not is_quoted:
        with contextlib.suppress(InputError):
            return convert(value, like, name)
    return convert(value, None, name)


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
