"""What a run can learn from, and leave in, the Jupyter kernel that it lives in."""

import ast
import hashlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpunb.files import CASE_VARIABLE

# papermill heads the cell that it injects with this, and so do our parameters cells.
_PARAMETERS_HEADING = "# Parameters"
_CONVERSIONS = {"int", "float", "list", "range", "tuple"}


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def current_case() -> dict[str, Any]:
    return json.loads(os.environ.get(CASE_VARIABLE, "{}"))


def note_use(kind: str, name: str) -> None:
    """Tell `gpunb run` of a "file", "code" or "package" whose change should make --resume rerun."""
    if listing := current_case().get("uses"):
        with Path(listing).open("a") as file:
            print(json.dumps([kind, name]), file=file)


def cell_hash(source: str) -> str:
    text = source.replace("\r\n", "\n").strip()
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def cells_run() -> list[str] | None:
    """The hash of each cell that this kernel has run, in that order. None outside a kernel."""
    if not shell():
        return None
    return [cell_hash(cell) for cell in shell().history_manager.input_hist_raw if cell.strip()]


def parameters_in_effect() -> dict[str, Any]:
    if not shell():
        return {}
    names = current_case().get("parameters")
    if names is None:
        names = parameter_names(shell().history_manager.input_hist_raw)
    return {name: shell().user_ns[name] for name in names if name in shell().user_ns}


def watch_parameters() -> Callable[[], bool]:
    """Gives a test of whether the parameters cell has since been run again with other values."""
    values = {} if current_case() else parameters_in_effect()
    if not values:
        return lambda: False
    history = shell().history_manager.input_hist_raw
    start, names, before = len(history), set(values), repr(values)

    def changed() -> bool:
        again = any(set(parameter_names([cell])) == names for cell in history[start:])
        return again and repr(parameters_in_effect()) != before

    return changed


def parameter_names(cells: list[str]) -> list[str]:
    """A kernel cannot see tags, so the parameters cells are known by their look.

    They are those with papermill's heading, and the cell before if they override it. Failing
    that, the first cell that only assigns plain values.
    """
    headed: list[str] = []
    first_plain: list[str] = []
    before: list[str] = []
    for source in cells:
        try:
            statements = ast.parse(source).body
        except (SyntaxError, ValueError):
            continue
        names = [name for statement in statements for name in assigned_names(statement)]
        if source.startswith(_PARAMETERS_HEADING):
            headed += before + names if set(names) & set(before) else names
        elif not first_plain and all(map(_assigns_plain_value, statements)):
            first_plain = names
        before = names
    return list(dict.fromkeys(headed or first_plain))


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
    calls = {ast.unparse(node.func) for node in ast.walk(statement) if isinstance(node, ast.Call)}
    # Such as os.environ["TOKEN"], which must not end up in a record.
    looks_up = any(
        isinstance(node, ast.Subscript) and isinstance(node.value, ast.Attribute)
        for node in ast.walk(statement)
    )
    return bool(assigned_names(statement)) and calls <= _CONVERSIONS and not looks_up
