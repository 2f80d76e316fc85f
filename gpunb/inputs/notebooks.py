"""Reading a notebook as data."""

import ast
import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

from gpunb.errors import InputError
from gpunb.inputs.text import PathLike, read_json

MOST_BYTES = 2**28
_RUNS_ITS_BODY = re.compile(r"\A\s*(%%(capture|prun|time|\w*timeit)\b.*\s*?\n)+")

Notebook = dict[str, Any]


def read_notebook(path: PathLike) -> Notebook:
    notebook = read_json(path, MOST_BYTES)
    try:
        if notebook["nbformat"] > 4:
            raise InputError(f"{path} is of a notebook format newer than 4. Upgrade gpunb.")
        well_formed = (
            notebook["nbformat"] == 4
            and isinstance(notebook["metadata"], dict)
            and all(isinstance(joined(cell["source"]), str) for cell in notebook["cells"])
            and all(isinstance(cell.get("metadata", {}), dict) for cell in notebook["cells"])
            and all(isinstance(output.get("data", {}), dict) for output in outputs(notebook))
        )
    except (AttributeError, KeyError, TypeError):
        well_formed = False
    if not well_formed:
        raise InputError(f"{path} is not a Jupyter notebook of format 4. Save it from Jupyter.")
    return notebook


def outputs(notebook: Notebook) -> Iterator[dict[str, Any]]:
    for cell in notebook["cells"]:
        yield from cell.get("outputs", ())


def code_of(notebook: Notebook) -> list[str]:
    return [joined(cell["source"]) for cell in notebook["cells"] if is_code(cell)]


def parse_cell(source: str) -> ast.Module:
    """The Python that IPython would run for it, in which a magic or `!command` is a call.

    Raises:
        SyntaxError: If IPython would.
    """
    with warnings.catch_warnings(action="ignore"):
        with contextlib.suppress(SyntaxError, ValueError):
            return ast.parse(source)
        from IPython.core.inputtransformer2 import TransformerManager  # It is slow to import.

        try:
            return ast.parse(TransformerManager().transform_cell(_RUNS_ITS_BODY.sub("", source)))
        except ValueError as error:  # a null character
            raise SyntaxError(str(error)) from None


def calls_ipython(statement: ast.stmt) -> bool:
    """Whether it was a magic or a `!command`, perhaps with its result assigned."""
    match getattr(statement, "value", None):
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")))):
            return True
    return False


def is_code(cell: dict[str, Any]) -> bool:
    return cell.get("cell_type") == "code"


def error_of(cell: dict[str, Any]) -> str | None:
    errors = (out for out in cell.get("outputs", ()) if out.get("output_type") == "error")
    return next((f"{error.get('ename')}: {error.get('evalue')}" for error in errors), None)


def joined(text: str | list[str]) -> str:
    """Jupyter stores text either whole or as a list of lines."""
    return text if isinstance(text, str) else "".join(text)
