"""One execution of one notebook, script or command, and what became of it."""

import copy
import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpunb.app.running.plan import commands
from gpunb.app.running.plan.parameters import Declared
from gpunb.inputs.notebooks import Notebook, code_of, is_code
from gpunb.record.code_hash import python_hash


@dataclass(frozen=True)
class Variant:
    """A Python environment. The nameless one is that of the process which runs the case."""

    name: str = ""
    python: str | None = None
    env: tuple[tuple[str, str], ...] = ()
    folder: Path | None = None  # in which its commands run, if not in the current one

    @property
    def hides_checkout(self) -> bool:
        """Whether its packages must win over those of a current folder that all variants share."""
        return bool(self.python and not self.folder)

    def variables(self) -> dict[str, str]:
        """As if it had been activated. An inherited PYTHONPATH would give all the same library."""
        if not self.python:
            return dict(self.env)
        path = os.pathsep.join([str(Path(self.python).parent), os.environ.get("PATH", os.defpath)])
        return {"PATH": path, "PYTHONPATH": ""} | dict(self.env)


@dataclass(frozen=True)
class Case:
    name: str
    declared: Declared
    parameters: dict[str, Any]
    repeat: int = 0
    timeout: float | None = None
    variant: Variant = field(default_factory=Variant)
    files: tuple[str, ...] = ()  # that the plan says it reads
    turn: int = 0  # its place in the plan, which the variants of a case share
    git: dict[str, Any] | None = None  # the sender's working tree, if it runs on another machine

    @property
    def values(self) -> dict[str, Any]:
        return self.declared.defaults | self.parameters

    @property
    def command(self) -> list[str]:
        """Empty for a notebook."""
        return commands.filled(self.declared.command, self.values)

    @property
    def label(self) -> str:
        parts = [self.name, self.variant.name, f"repeat {self.repeat}" if self.repeat else ""]
        return ", ".join(filter(None, parts))

    def blank_notebook(self) -> Notebook:
        if self.command:
            return commands.notebook_of(self.command)
        notebook = copy.deepcopy(self.declared.content)
        for cell in filter(is_code, notebook["cells"]):
            cell.update(outputs=[], execution_count=None)
        return notebook

    def cell_hashes(self) -> list[str]:
        cells = code_of(self.declared.content)
        return [python_hash(cell.encode(errors="backslashreplace")) for cell in cells]

    def key(self, verbatim: bool = False) -> str:
        """Equal for two cases if one can stand for the other, files and packages aside.

        With `verbatim`, the cells' comments count too, as in the marks that 0.1.0 wrote.
        """
        values = {name: repr(value) for name, value in self.values.items()}
        cells = code_of(self.declared.content) if verbatim else self.cell_hashes()
        notebook = self.declared.notebook.stem, cells
        # A computed default looks like None, so setting None must count.
        nones = sorted(name for name, value in self.parameters.items() if value is None)
        parts = notebook, values, nones, self.repeat, self.variant.name, self.variant.env
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Place:
    """The folders that a case sees, on the machine that runs it."""

    current: Path
    beside: Path  # the notebook's
    results: Path

    @classmethod
    def here(cls, case: Case, out: Path) -> "Place":
        current = case.variant.folder or Path.cwd()
        return cls(current, (current / case.declared.notebook).resolve().parent, out.resolve())


@dataclass(frozen=True)
class Attempt:
    notebook: Notebook  # as far as it got
    error: str | None
    seconds: float = 0.0
    interrupted: bool = False
    needs: dict[str, str | None] = field(default_factory=dict)  # each dependency's digest
    files: dict[str, bytes] = field(default_factory=dict)  # results made on another machine
    runs: list[str] = field(default_factory=list)  # the id of each record that it wrote
    # Files that Python read, each with its top-level package if a command's run had imported it.
    loaded: dict[str, str] = field(default_factory=dict)

    @classmethod
    def lost(cls, case: Case, error: object, interrupted: bool = False) -> "Attempt":
        """A failure that has no executed notebook to show."""
        return cls(case.blank_notebook(), str(error), interrupted=interrupted)


@dataclass(frozen=True)
class Outcome:
    path: Path
    error: str | None
