"""What a run can learn from, and leave in, the Jupyter kernel that it lives in."""

import ast
import contextlib
import hashlib
import json
import os
import re
import shlex
import sys
from inspect import getattr_static
from pathlib import Path
from typing import Any

import psutil

from gpunb.files import CASE_VARIABLE
from gpunb.inputs.notebooks import calls_ipython, parse_cell

# papermill heads the cell that it injects with this, and so do our parameters cells.
PARAMETERS_HEADING = "# Parameters"
_RUNNERS = re.compile("^(jupyter-)?(papermill|nbconvert|execute)$")
_COMMAND_LINE = {"arguments": shlex.join(sys.argv[1:])} if sys.argv[1:] else {}
_CONVERSIONS = {"int", "float", "list", "range", "tuple"}


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def running_cell() -> tuple[str, str | None]:
    """Its source, and its id if the front end gives one."""
    metadata = _request().get("metadata", {})
    cell_id = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    history = shell().history_manager.input_hist_raw if shell() else [""]
    return _request().get("content", {}).get("code", history[-1]), cell_id


def deleted_cells() -> list[str]:
    """The ids of those that JupyterLab has deleted since it last ran one."""
    return list(_request().get("metadata", {}).get("deletedCells", ()))


def has_keyboard() -> bool:
    """Whether a person may be there. Programs that run notebooks allow no input."""
    return bool(_request().get("content", {}).get("allow_stdin", True))


def is_one_pass() -> bool:
    """Whether no cell can run twice, as in a script, a terminal or a batch."""
    if not shell() or current_case() or type(shell()).__name__ == "TerminalInteractiveShell":
        return True
    with contextlib.suppress(psutil.Error):
        starter = psutil.Process(os.getppid()).cmdline()[:3]
        return not has_keyboard() and any(_RUNNERS.search(Path(word).name) for word in starter)
    return False


def _request() -> dict[str, Any]:
    """The message that asked for the running cell."""
    kernel = getattr(shell(), "kernel", None)
    return kernel.get_parent() if hasattr(kernel, "get_parent") else {}  # type: ignore[union-attr]


def current_case() -> dict[str, Any]:
    return json.loads(os.environ.get(CASE_VARIABLE, "{}"))


def note_use(kind: str, *names: str) -> None:
    """Tell `gpunb run` of a "file", "code" or "package" whose change should make --resume rerun.

    A "run" is the id of a record, which must not count as complete if the case fails later.
    """
    if listing := current_case().get("uses"):
        with Path(listing).open("ab", buffering=0) as file:  # Other processes append too.
            file.write("".join(f"{json.dumps([kind, name])}\n" for name in names).encode())


def note_modules() -> None:
    """Tell `gpunb gate` where this process found its modules and compiled libraries."""
    if not current_case().get("is_command"):
        return
    found = {}
    with contextlib.suppress(OSError):
        mapped = os.fsdecode(Path("/proc/self/maps").read_bytes())
        found = dict.fromkeys(re.findall(r"(?m) (/.*\.so[.\d]*)$", mapped), "")
    for name, module in sys.modules.copy().items():
        # Reading an attribute in the usual way would make a lazy module load.
        if isinstance(file := getattr_static(module, "__file__", None), str):
            found[file] = name.partition(".")[0]
    note_use("module", *map(json.dumps, found.items()))


def cell_hash(source: str) -> str:
    text = source.replace("\r\n", "\n").strip()
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def cells_run() -> list[str] | None:
    """The hash of each cell that this kernel has run, in that order. None outside a kernel."""
    if not shell():
        return None
    return [cell_hash(cell) for cell in shell().history_manager.input_hist_raw if cell.strip()]


def parameters_in_effect() -> dict[str, Any]:
    if current_case().get("is_command"):  # Runs with other arguments must not count as repeats.
        return dict(current_case()["values"] or _COMMAND_LINE)
    if not shell():
        return {}
    names = current_case().get("parameters")
    if names is None:
        names = parameter_names(shell().history_manager.input_hist_raw)
    return {name: shell().user_ns[name] for name in names if name in shell().user_ns}


def sets_parameters(source: str, names: set[str]) -> bool:
    """Whether it is the cell that set those parameters, perhaps with some added or removed."""
    assigned = set(parameter_names([source]))
    if source.startswith(PARAMETERS_HEADING):
        return bool(assigned & names)
    return bool(names) and assigned >= names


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
            # What a command prints, such as a token, must not end up in a record.
            statements = [each for each in parse_cell(source).body if not calls_ipython(each)]
        except SyntaxError:
            continue
        names = [name for statement in statements for name in assigned_names(statement)]
        if source.startswith(PARAMETERS_HEADING):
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
