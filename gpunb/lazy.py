"""Lets a package export modules that are slow to import, such as those that draw charts."""

import importlib
from collections.abc import Callable
from types import ModuleType


def lazy_modules(package: str, *names: str) -> Callable[[str], ModuleType]:
    """A `__getattr__` for `package` that imports each of those modules on first use."""

    def load(name: str) -> ModuleType:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return load
