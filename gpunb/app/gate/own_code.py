"""Checks that a side ran its own copy of the project. Otherwise any change would pass as SAME."""

import contextlib
import json
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse

from gpunb.app.gate.side import Side
from gpunb.errors import InputError
from gpunb.record.code_hash import SOURCE_SUFFIXES

_CODE_SUFFIXES = SOURCE_SUFFIXES | {".pyc", ".so", ".ptx", ".cubin"}


def project_modules(sides: list[Side]) -> set[str]:
    """The top-level names of either copy, and those that pip installed from the working tree."""
    roots = [root for side in sides for root in side.roots()]
    names = {file.parent.name for root in roots for file in root.glob("*/__init__.py")}
    names |= {file.stem for root in roots for file in root.glob("*.py")}
    for installed in metadata.distributions():
        with contextlib.suppress(ValueError, KeyError):
            url = urlparse(json.loads(installed.read_text("direct_url.json") or "")["url"])
            source = Path(unquote(url.path)).resolve()
            if url.scheme == "file" and source.is_dir() and sides[0].is_users(source):
                names |= {file.parts[0].partition(".")[0] for file in installed.files or ()}
    return {name for name in names if name and not name.startswith("__")} - {
        "sitecustomize",
        *sys.stdlib_module_names,
    }


def require_own_code(side: Side, loaded: dict[str, str], modules: set[str]) -> None:
    """`loaded` has the files that the side's Python read, with each module's top-level name."""
    for name, module in sorted(loaded.items(), key=lambda pair: not pair[1]):
        if not (module or _CODE_SUFFIXES.intersection(Path(name).suffixes)):
            continue
        file = (side.current / name).resolve()
        if file.is_relative_to(side.folder) or not (module in modules or side.is_users(file)):
            continue
        if file.exists():
            raise InputError(
                f"The {side.name} side loaded {file}, which is not from its own copy of the "
                "project, so nothing was judged. Call python or pytest by its bare name, in the "
                "environment that has gpunb. If the project must be installed, add --setup "
                "'pip install --no-deps .'. If that file should serve both sides, name it in "
                "--share."
            )
