"""Which cell added what to a run, so that running a cell again replaces its part of the record.

JupyterLab, VS Code and Colab tell the kernel each cell's id. Without one, a cell is known by its
code, and an edited cell by its likeness to one that added the same thing.
"""

import difflib
import functools
import re
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from gpunb.display import one_line
from gpunb.errors import CheckFailed
from gpunb.record import jupyter

_LEAST_LIKENESS = 0.5  # the share of words and signs that an edit leaves as they were


@dataclass(eq=False)
class Item:
    """A result, a check, an input or a subject, as the record's list of that name will hold it."""

    part: str
    content: dict[str, Any]
    origin: Any = None  # for a subject, the function, kernel, module or path itself
    variable: str | None = None  # the notebook's name for that function or kernel

    @functools.cached_property
    def key(self) -> Hashable:
        return self.part, self.content["name"], repr(sorted(self.content.get("axes", {}).items()))


@dataclass(eq=False)
class Cell:
    """One execution of a cell. A script is a single cell that never ends."""

    source: str = ""
    id: str | None = None
    number: int | None = None
    items: dict[str, list[Item]] = field(default_factory=dict)  # by part
    keys: set[Hashable] = field(default_factory=set)  # of those items
    error: type[BaseException] | None = None
    had_items: bool = False  # in an execution that this one replaced
    # What it measured with: the parameters as text, and each subject's name and hash.
    parameters: dict[str, str] = field(default_factory=dict)
    versions: set[tuple[str, str | None]] = field(default_factory=set)
    awaits_subject: bool = False  # It measured before any was declared.

    @property
    def was_interrupted(self) -> bool:
        return self.error is not None and issubclass(self.error, KeyboardInterrupt)

    @property
    def was_cut_short(self) -> bool:
        """A failed check is a result, and no accident."""
        return self.error not in (None, CheckFailed)

    def holds(self, *parts: str) -> bool:
        return any(map(self.items.get, parts))

    def is_rerun_of(self, other: "Cell") -> bool:
        if self.id and other.id:
            return self.id == other.id
        return bool(self.source) and self.source.strip() == other.source.strip()

    def resembles(self, other: "Cell") -> bool:
        mine, its = (re.findall(r"\w+|\S", cell.source) for cell in (self, other))
        return difflib.SequenceMatcher(None, mine, its, autojunk=False).ratio() >= _LEAST_LIKENESS

    def __str__(self) -> str:
        lines = [line for line in self.source.splitlines() if line.strip()]
        telling = [line for line in lines if re.search(r"start_run|\.(add\w*|check)\(", line)]
        return f"[{self.number or '*'}] {one_line((telling or lines or [''])[0], 70)}"


class Cells:
    """The cells that have a part in one run, each as it last ran."""

    def __init__(self, after_cell: Callable[[Cell], None]) -> None:
        self.first = Cell(*jupyter.running_cell())  # It started the run.
        self.running: Cell | None = self.first
        self.all = [self.first]
        self.from_earlier_run: list[Cell] = []  # Their outputs are on screen, but in no record.
        self.has_gone_back = False
        self._after_cell = after_cell
        self._seen = [self.first]
        self._depth = 0  # A magic such as %%capture runs a cell within a cell.
        self._is_one_pass = jupyter.is_one_pass()
        _follow(self)

    @property
    def may_be_edited(self) -> bool:
        """A program that drives the kernel is taken to go straight down, until it goes back."""
        return not self._is_one_pass and (self.has_gone_back or jupyter.has_keyboard())

    @property
    def may_go_on(self) -> bool:
        return not self._is_one_pass

    def items(self, part: str) -> list[Item]:
        return [item for cell in self.all for item in cell.items.get(part, ())]

    def add(self, item: Item) -> Cell:
        """Returns the cell that it now belongs to."""
        cell = self.running or Cell()  # as from a widget's callback
        if cell is self.running and not cell.id and self.may_be_edited:
            self._replace_older(item, cell)
        if cell not in self.all:
            self.all.append(cell)
        cell.items.setdefault(item.part, []).append(item)
        cell.keys.add(item.key)
        if not cell.id:
            self.from_earlier_run = [c for c in self.from_earlier_run if item.key not in c.keys]
        return cell

    def begin(self, cell: Cell) -> None:
        if self.running:
            self._depth += 1
            return
        self.running = cell
        if self._is_one_pass:
            return
        self.has_gone_back |= any(map(cell.is_rerun_of, self._seen))
        self._seen = [*(old for old in self._seen if not cell.is_rerun_of(old)), cell]
        deleted = jupyter.deleted_cells()
        self.all = [old for old in self.all if old.id not in deleted or old is self.first]
        self.from_earlier_run = [
            old for old in self.from_earlier_run if not (cell.is_rerun_of(old) or old.id in deleted)
        ]
        for old in list(filter(cell.is_rerun_of, self.all)):
            self._replace(old, cell)

    def end(self, result: Any) -> None:
        if not (cell := self.running):
            return
        error = getattr(result, "error_before_exec", None) or getattr(result, "error_in_exec", None)
        cell.error = cell.error or (type(error) if error else None)
        if self._depth:
            self._depth -= 1
            return
        self.running, cell.number = None, getattr(result, "execution_count", None)
        if cell is self.first:
            cell.id = cell.id or getattr(getattr(result, "info", None), "cell_id", None)
            self._recall_earlier_run()
        if not cell.id and not cell.error and self.may_be_edited:
            for old in [old for old in self.all if old.was_cut_short and cell.resembles(old)]:
                self._replace(old, cell)
        if cell.was_interrupted and cell not in self.all:
            self.all.append(cell)
        self.has_gone_back |= cell.was_interrupted
        self._after_cell(cell)

    def _recall_earlier_run(self) -> None:
        start = self.first.id or self.first.source
        if (earlier := _latest.get(start)) and earlier.first.number != self.first.number:
            others = earlier.all[1:] + earlier.from_earlier_run
            self.from_earlier_run = [cell for cell in others if cell.keys]
            self.has_gone_back = True
        if not self._is_one_pass:
            _latest[start] = self

    def _replace(self, old: Cell, new: Cell) -> None:
        """In its place, so that the record keeps the notebook's order."""
        if old is self.first:  # It keeps its items, since it is about to start another run.
            return
        new.had_items |= old.had_items or bool(old.keys)
        self.all = [new if cell is old else cell for cell in self.all if cell is not new]

    def _replace_older(self, item: Item, cell: Cell) -> None:
        """For a cell without an id, which may be an edited one."""
        if item.key in cell.keys:
            return
        for old in [old for old in self.all if item.key in old.keys and not old.id]:
            is_its_work = item.part == "results" or old.error or not old.holds("results")
            if is_its_work and old is not self.first and cell.resembles(old):
                self._replace(old, cell)
            elif item.part != "checks" and item.content.get("kind") != "table":
                old.items[item.part] = [i for i in old.items[item.part] if i.key != item.key]
                old.keys.remove(item.key)
            else:
                continue
            if item.part == "results":
                print(
                    f"This replaces what cell [{old.number}] added to {item.content['name']!r}. "
                    "To keep both, give them different axes."
                )


_followed: "weakref.WeakSet[Cells]" = weakref.WeakSet()
_latest: dict[str, Cells] = {}  # by the cell that started the run


def _follow(cells: Cells) -> None:
    """One pair of hooks serves every run."""
    if shell := jupyter.shell():
        _followed.add(cells)
        for event, hook in (("pre_run_cell", _before_cell), ("post_run_cell", _after_cell)):
            if hook not in shell.events.callbacks[event]:
                shell.events.register(event, hook)


def _before_cell(info: Any) -> None:
    cell_id = getattr(info, "cell_id", None) or jupyter.running_cell()[1]
    for cells in list(_followed):
        cells.begin(Cell(info.raw_cell, cell_id))


def _after_cell(result: Any) -> None:
    for cells in list(_followed):
        cells.end(result)
