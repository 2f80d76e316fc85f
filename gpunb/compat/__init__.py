"""Keeps the import paths of earlier releases working. Nothing else in gpunb uses them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# A module that is gone → the modules that now hold its names → the names, "old=new" if renamed.
MOVED: dict[str, dict[str, str]] = {
    "gpunb.app.glance": {"gpunb.app.summary": "glance=first_tables"},
    "gpunb.record.reference": {"gpunb.record": "recording_of"},
}

for _part in ("boosting", "interference", "retrieval", "scheduling", "timing"):
    MOVED |= importlib.import_module(f"gpunb.compat._rows_{_part}").ROWS


class _OldModules:
    """Python asks this last, so a module that exists is never replaced."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        below = [old for old in MOVED if old.startswith(f"{name}.")]
        if name not in MOVED and not below:
            return None
        return ModuleSpec(name, self, is_package=bool(below))  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home, names in MOVED.get(module.__name__, {}).items():
            for old, _, new in (name.partition("=") for name in names.split()):
                setattr(module, old, getattr(importlib.import_module(home), new or old))


def install() -> None:
    sys.meta_path.append(_OldModules())
