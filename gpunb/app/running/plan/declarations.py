"""What a parameters cell assigns, and the types of those values, found without running it.

A type is given by an example, as `0.0` for a float and `[""]` for a list of text. None is any type.
"""

import ast
import contextlib
import re
from collections.abc import Iterator
from typing import Any

from gpunb.inputs.notebooks import calls_ipython, parse_cell
from gpunb.record.jupyter import assigned_names

_SCALARS = {"bool": False, "int": 0, "float": 0.0, "str": "", "Path": ""}
_SEQUENCES = {"list", "List", "tuple", "Tuple", "Sequence", "Iterable"}
_RESULTS = _SCALARS | {"len": 0, "range": [0], "getenv": ""}
_CONSTANTS = {"inf": 0.0, "nan": 0.0, "pi": 0.0}
_TYPE_COMMENT = re.compile(r"#\s*type:\s*([^#]+)")
_NUMBER_FORM = re.compile(r"""#\s?@param\s*\{.*type\W+number""")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def defaults_in(tree: ast.Module) -> dict[str, Any]:
    """What Python's own statements assign outside any block. A computed value is None."""
    defaults: dict[str, Any] = {}
    for statement in tree.body:
        if not calls_ipython(statement):
            for name, node in _assignments(statement):
                defaults[name] = _default(node, getattr(statement, "annotation", None))
    return defaults


def types_in(tree: ast.Module, source: str) -> dict[str, Any]:
    """The likely type of everything that the cell assigns, in `if` and `try` blocks too."""
    types: dict[str, Any] = {}
    for statement in _statements(tree):
        stated = _stated_type(statement, source)
        for name, node in _assignments(statement):
            example = _from_annotation(stated) if stated else _from_value(node, types)
            types[name] = types.get(name) if example is None and not stated else example
    return types


def stated_in(tree: ast.Module, source: str) -> set[str]:
    """The names whose type is stated, and so need not be that of their default."""
    stated = (statement for statement in tree.body if _stated_type(statement, source))
    return {name for statement in stated for name in assigned_names(statement)}


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        match child:
            case ast.Expr(ast.Call(args=[ast.Constant("time"), ast.Constant(str(code))])):
                with contextlib.suppress(SyntaxError):  # %time n = 3
                    yield from parse_cell(code).body
        if not isinstance(child, (*_SCOPES, ast.expr)):
            yield from _statements(child)


def _assignments(statement: ast.stmt) -> Iterator[tuple[str, ast.expr | None]]:
    """Each name, with the expression that it gets if there is one for it alone."""
    if isinstance(statement, ast.Assign):
        for target in statement.targets:
            yield from _paired(target, statement.value)
    elif isinstance(statement, ast.AnnAssign):
        yield from _paired(statement.target, statement.value)


def _paired(target: ast.expr, value: ast.expr | None) -> Iterator[tuple[str, ast.expr | None]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    elif isinstance(target, ast.Starred):
        yield from _paired(target.value, None)
    elif isinstance(target, ast.Tuple | ast.List):
        items = value.elts if isinstance(value, ast.Tuple | ast.List) else []
        for place, part in enumerate(target.elts):
            yield from _paired(part, items[place] if len(items) == len(target.elts) else None)


def _default(node: ast.expr | None, annotation: ast.expr | None) -> Any:
    stated = ast.unparse(annotation) if annotation else ""
    if "|" in stated or stated.startswith(("Optional", "Any")):
        return None
    value = _literal(node)
    return float(value) if stated == "float" and type(value) is int else value


def _literal(node: ast.expr | None) -> Any:
    try:
        return ast.literal_eval(node) if node else None
    except (ValueError, TypeError):
        return None


def _stated_type(statement: ast.stmt, source: str) -> ast.expr | None:
    """By an annotation, a type comment or a Colab form."""
    if isinstance(statement, ast.AnnAssign):
        return statement.annotation
    for name in assigned_names(statement)[:1]:
        for line in re.findall(rf"(?m)^\s*{name}\s*=.*", source):
            if _NUMBER_FORM.search(line):
                return ast.Name("float", ast.Load())
            if (comment := _TYPE_COMMENT.search(line)) and not comment[1].startswith("ignore"):
                return ast.Constant(comment[1].strip())
    return None


def _from_annotation(node: ast.expr) -> Any:
    match node:
        case ast.Constant(str(text)):
            with contextlib.suppress(SyntaxError):
                return _from_annotation(ast.parse(text, mode="eval").body)
        case ast.BinOp(left, ast.BitOr(), right):
            return _either([left, right])
        case ast.Subscript(outer, inner):
            parts = inner.elts if isinstance(inner, ast.Tuple) else [inner]
            if _last_name(outer) in _SEQUENCES:
                return [_either(parts)]
            if _last_name(outer) in ("Optional", "Union", "Final"):
                return _either(parts)
            if _last_name(outer) == "Literal":
                return common_type(list(map(_literal, parts)))
    return [] if _last_name(node) in _SEQUENCES else _SCALARS.get(_last_name(node))


def _either(options: list[ast.expr]) -> Any:
    types = [option for option in options if ast.unparse(option) not in ("None", "...")]
    return common_type(list(map(_from_annotation, types)))


def _from_value(node: ast.expr | None, known: dict[str, Any]) -> Any:
    match node:
        case ast.Name(name):
            return known.get(name)
        case ast.Attribute(attr=name):
            return _CONSTANTS.get(name)
        case ast.JoinedStr():
            return ""
        case ast.Compare() | ast.UnaryOp(ast.Not()):
            return False
        case ast.UnaryOp(operand=operand):
            return _from_value(operand, known)
        case ast.IfExp(body=one, orelse=other) | ast.BoolOp(values=[one, other]):
            return common_type([_from_value(one, known), _from_value(other, known)])
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return [common_type([_from_value(item, known) for item in items])]
        case ast.BinOp(left, operation, right):
            return _from_operation(_from_value(left, known), operation, _from_value(right, known))
        case ast.Call(ast.Name("list" | "tuple" | "sorted"), [inner]):
            return items if isinstance(items := _from_value(inner, known), list) else []
        case ast.Call(ast.Attribute(source, "get")) | ast.Subscript(source):
            return "" if _last_name(source) == "environ" else None
        case ast.Call(function):
            return _RESULTS.get(_last_name(function))
    return _literal(node)


def _from_operation(left: Any, operation: ast.operator, right: Any) -> Any:
    if isinstance(left, str | list):
        return left
    number = common_type([left, right])
    if not isinstance(number, int | float):
        return None
    return 0.0 if isinstance(operation, ast.Div) else number


def _last_name(node: ast.expr) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def common_type(examples: list[Any] | tuple[Any, ...]) -> Any:
    """The type that suits them all, if there is one."""
    kinds = set(map(type, examples))
    return examples[0] if len(kinds) == 1 else 0.0 if kinds == {int, float} else None
