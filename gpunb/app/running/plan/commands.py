"""Scripts and commands as cases. Each stands in a notebook of one cell, which gets its output."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from gpunb.app.running.plan.parameters import Declared, convert
from gpunb.errors import InputError
from gpunb.inputs.notebooks import Notebook

PYTHON = "python"  # As a command's first word, it means the variant's Python, or else gpunb's.
_OPERATORS = {"|", "||", "&&", "&", ";", "<", ">", ">>", "2>&1"}
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def script(file: Path, arguments: Sequence[str] = ()) -> Declared:
    path = os.path.relpath(file)
    return _declared(file, [PYTHON, f"./{path}" if path[0] == "-" else path, *arguments])


def command(words: Sequence[str]) -> Declared:
    return _declared(Path("command"), words)


def _declared(file: Path, words: Sequence[str]) -> Declared:
    return Declared(file, notebook_of(words), {}, {}, set(), {}, {}, tuple(words))


def words_of(value: Any, origin: str) -> list[str]:
    """From a plan, which has either a list or a line that is split as a shell would split it."""
    if isinstance(value, list):
        words = convert(value, [""], origin)
    else:
        try:
            words = shlex.split(convert(value, "", origin))
        except ValueError as error:
            raise InputError(f"{origin} cannot be split into words: {error}.") from None
        if operators := _OPERATORS.intersection(words):
            raise InputError(
                f"{origin} has {min(operators)}, but no shell runs it. Write [sh, -c, '...']."
            )
    if not words or not words[0] or any("\0" in word for word in words):
        raise InputError(f"{origin} must be a program and its arguments, as in `pytest tests`.")
    return words


def text_parameters(words: Sequence[str], names: Iterable[str], origin: str) -> dict[str, str]:
    """A command's parameters are the names that its plan sets. Each must appear as {name}."""
    used = {name for word in words for name in _PLACEHOLDER.findall(word)}
    for name in names:
        if name not in used:
            raise InputError(
                f"{origin} sets {name}, but its command has no {{{name}}} to take the value. "
                f"Write it as in `command: python bench.py --{name} {{{name}}}`."
            )
    return dict.fromkeys(names, "")


def filled(words: Sequence[str], values: dict[str, Any]) -> list[str]:
    """A value stays within its word. Braces around any other name are left as they are."""
    return [_PLACEHOLDER.sub(lambda name: values.get(name[1], name[0]), word) for word in words]


def notebook_of(words: Sequence[str]) -> Notebook:
    cell: dict[str, Any] = {
        "cell_type": "code",
        "id": "command",
        "metadata": {},
        "source": f"%%sh\n{shlex.join(words)}",
        "outputs": [],
        "execution_count": None,
    }
    return {"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": [cell]}
