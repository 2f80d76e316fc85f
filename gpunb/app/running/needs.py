"""What a case reads besides its notebook, as far as its text shows.

A need is written "file:PATH" (from the current folder, or absolute), "beside:PATH" (from the
notebook's folder) or "package:NAME".
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gpunb.app.running.case import Case, Place
from gpunb.inputs.notebooks import code_of

MOST_FILES = 10_000
# Patterns rather than a parser, since cells hold magics.
_IMPORT = re.compile(r"(?m)(?:^|[;:])[ \t]*(?:from +(\w+)[\w.]* +import|import +([\w., ]+))")
_QUOTED = re.compile(r"""(?=["']([^"'\n]{1,255})["'])""")
_COMMAND = re.compile(r"(?m)^[ \t]*[!%]+(.*)")
_NO_PART_IN_RESULTS = sys.stdlib_module_names | {"IPython"}


def needs_of(case: Case, place: Place) -> set[str]:
    """Files that its plan, its parameters or its code name, and the modules that it imports."""
    named = (text for text in _texts(case.values) if _is_input(text, place, folders=True))
    needs = {f"file:{text}" for text in (*case.files, *named)}
    pending = [(source, place.current) for source in code_of(case.declared.content)]
    while pending:
        source, folder = pending.pop()
        commands = " ".join(_COMMAND.findall(source)).split()
        for text in _QUOTED.findall(source) + commands:
            if _is_input(text, place, folders=False):
                needs.add(f"file:{text}")
            elif folder != place.current and _is_input(str(folder / text), place, folders=False):
                needs.add(need_for(folder / text, place))  # such as a kernel beside its module
        for name in _imported(source) - _NO_PART_IN_RESULTS:
            if f"package:{name}" not in needs:
                needs.add(f"package:{name}")
                for module in _local_modules(name, place):
                    needs.add(need_for(module, place))
                    code = (file for file in files_under(module, place) if file.suffix == ".py")
                    pending += [(file.read_text(errors="replace"), file.parent) for file in code]
    return needs


def path_of(need: str, place: Place) -> Path:
    kind, _, name = need.partition(":")
    return (place.beside if kind == "beside" else place.current) / os.path.expanduser(name)  # noqa: PTH111


def travels(need: str) -> bool:
    """Whether it is sent along with the case. The rest must be where the case runs."""
    return not need.startswith(("package:", "file:/", "file:~"))


def files_under(path: Path, place: Place) -> list[Path]:
    """The file itself, or the visible files of a folder, up to one past the limit."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    files: list[Path] = []
    for parent, folders, names in os.walk(path):
        folders[:] = [
            name
            for name in sorted(folders)
            if not name.startswith((".", "__pycache__"))
            and Path(parent, name).resolve() != place.results
        ]
        shown = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        files += filter(Path.is_file, shown)
        if len(files) > MOST_FILES:
            break
    return files[: MOST_FILES + 1]


def _is_input(text: str, place: Place, folders: bool) -> bool:
    try:
        path = path_of(f"file:{text}", place).resolve()
        if path.is_relative_to("/proc") or path.is_relative_to("/sys"):
            return False
        # "", "." and "/" are folders too, but hardly meant as data.
        is_ours = place.current.is_relative_to(path) or path == place.results or text == "~"
        return path.is_file() or (folders and path.is_dir() and not is_ours)
    except (OSError, ValueError, RuntimeError):  # Most text is no path.
        return False


def need_for(path: Path, place: Place) -> str:
    for kind, folder in (("beside", place.beside), ("file", place.current)):
        if path.is_relative_to(folder):
            return f"{kind}:{path.relative_to(folder)}"
    return f"file:{path}"


def _imported(source: str) -> set[str]:
    lists = (first or several for first, several in _IMPORT.findall(source))
    return {word for names in lists for word in re.findall(r"(?:^|,) *(\w+)", names)}


def _local_modules(name: str, place: Place) -> Iterable[Path]:
    if name == "gpunb":  # Even in its checkout it counts as installed, and does not travel.
        return
    for folder in {place.current, place.beside}:
        yield from (file for file in folder.glob(f"{name}.*") if file.suffix in (".py", ".so"))
        if any((folder / name).glob("*.py")) or any((folder / name).glob("*/*.py")):
            yield folder / name


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
