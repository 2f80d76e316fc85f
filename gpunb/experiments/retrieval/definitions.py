"""The table "definitions": the source of the functions that a notebook passed in to be timed."""

import ast
import hashlib
import textwrap
from collections.abc import Callable, Iterable

import pandas as pd

from gpunb.errors import InputError
from gpunb.record.provenance import describe_part


def definitions(given: Iterable[Callable], originals: Iterable[Callable]) -> pd.DataFrame:
    """A row for each function. It is `edited` unless its code is that of one of `originals`."""
    known = {describe(original)["code_hash"] for original in originals}
    table = pd.DataFrame(map(describe, given), columns=["function", "code", "code_hash"])
    return table.assign(edited=~table["code_hash"].isin(known))


def require_current(given: Iterable[Callable]) -> None:
    """Refuse a function that its cell has since replaced, or its time would pass for the edit's."""
    for function in given:
        name = getattr(function, "__qualname__", "")
        latest = getattr(function, "__globals__", {}).get(name, function)
        if describe(latest)["code_hash"] != describe(function)["code_hash"]:
            raise InputError(
                f"{name} was edited after its peers were made. Run the cell with set_peers again, "
                "and those below it."
            )


def describe(function: Callable) -> dict[str, str]:
    part = describe_part(function)
    code = textwrap.dedent(part.get("source", ""))
    try:
        bare = ast.unparse(_Bare().visit(ast.parse(code)))
    except SyntaxError:  # a lambda, cut out of a longer statement
        bare = code
    digest = hashlib.sha256(bare.encode()).hexdigest()[:16]
    return {"function": part["name"], "code": code, "code_hash": digest}


class _Bare(ast.NodeTransformer):
    """Drops what may differ between a cell and the package: types, docstrings and `study.`."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        if ast.get_docstring(node):
            del node.body[0]
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        is_of_study = isinstance(node.value, ast.Name) and node.value.id == "study"
        return ast.Name(node.attr) if is_of_study else self.generic_visit(node)
