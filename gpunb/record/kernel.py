"""What a run can learn from, and leave in, the notebook kernel that it lives in."""

import ast
import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any

# `gpunb run` describes the case here, as JSON: its name, repeat and parameter names.
CASE_VARIABLE = "GPUNB_CASE"
# papermill heads the cell that it injects with this, and so do our parameters cells.
_PARAMETERS_HEADING = "# Parameters"


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def current_case() -> dict[str, Any]:
    return json.loads(os.environ.get(CASE_VARIABLE, "{}"))


def parameters_in_effect() -> dict[str, Any]:
    if not shell():
        return {}
    names = current_case().get("parameters")
    if names is None:
        names = parameter_names(shell().history_manager.input_hist_raw)
    return {name: shell().user_ns[name] for name in names if name in shell().user_ns}


def parameter_names(cells: list[str]) -> list[str]:
    """A kernel cannot see tags, so the parameters cells are known by their look.

    They are those with papermill's heading, and the first that only assigns plain values.
    """
    names: list[str] = []
    for source in cells:
        with contextlib.suppress(SyntaxError, ValueError):
            statements = ast.parse(source).body
            if source.startswith(_PARAMETERS_HEADING) or (
                not names and all(map(_assigns_plain_value, statements))
            ):
                names += [name for statement in statements for name in assigned_names(statement)]
    return list(dict.fromkeys(names))


def assigned_names(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    nodes = [node for target in targets for node in ast.walk(target)]
    return [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]


def watch_for_interrupts(on_interrupt: Callable[[], None]) -> Callable[[], None]:
    """Calls `on_interrupt` whenever a cell is interrupted. Returns the way to stop watching."""
    if not shell():
        return lambda: None

    def after_cell(result: Any) -> None:
        if isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt):
            on_interrupt()

    shell().events.register("post_run_cell", after_cell)
    return lambda: shell().events.unregister("post_run_cell", after_cell)


def embed(bundle: dict[str, str]) -> None:
    if shell():
        from IPython.display import display

        display(bundle, raw=True)


def _assigns_plain_value(statement: ast.stmt) -> bool:
    computed = (ast.Call, ast.Attribute, ast.Lambda, ast.Subscript)
    value = getattr(statement, "value", None)
    return bool(assigned_names(statement) and value) and not any(
        isinstance(node, computed) for node in ast.walk(value or statement)
    )
