"""A file's columns, whatever its format, and how they become features and targets."""

import functools
import re
import unicodedata
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from gpunb.errors import InputError, suggest
from gpunb.experiments.boosting.data.dataset import compact, target_array
from gpunb.experiments.boosting.matrices import dense, indicators
from gpunb.inputs.dates import is_date
from gpunb.inputs.names import folded
from gpunb.inputs.table_layout import MISSING
from gpunb.inputs.tables import Table

LIST_MARK = "|"
_TRUTHS = {"true": 1, "yes": 1, "y": 1, "x": 1, "false": 0, "no": 0, "n": 0}
_WRITTEN_LIST = re.compile(r"\[.*\]|\{.*\}", re.S)

MOST_LEVELS = 256

_ID = re.compile(r"(?i:(.*[ _.-])?(id|uuid)|index|idx|row|#|unnamed: 0)|.*[a-z](Id|ID)")
_DURATION = re.compile(r"-?\d+ days .*")
_AMOUNT = re.compile(r"[-+(]?[$€£¥]? ?[-+]?[\d.,]*\d ?[%$€£¥]?\)?")

Targets = tuple[Any, list[str], list[str]]  # y, the names of its columns, and notes

_NO_LABEL = MISSING - {"none"}
_PLURALS = ("tags", "labels", "classes", "categories", "genres", "topics", "keywords")


@dataclass(frozen=True)
class Columns:
    """A file's columns as one matrix of numbers. Text is held as codes into `levels`."""

    origin: Path
    names: list[str]
    numbers: Any  # rows × names, dense or CSC; NaN where a cell is missing
    lines: np.ndarray  # of each row, for messages
    levels: dict[str, list[str]] = field(default_factory=dict)  # the texts that codes stand for
    flaws: dict[str, str] = field(default_factory=dict)  # why a column that seems numeric is not
    lists: frozenset[str] = frozenset()  # columns that held lists, now joined by LIST_MARK
    unit: str = "line"
    table: Table | None = None  # that it was made from

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    def of(self, names: list[str]) -> Any:
        return self.numbers[:, [self._places[name] for name in names]]

    def values(self, name: str) -> np.ndarray:
        column = self.of([name])
        return (column if isinstance(column, np.ndarray) else column.toarray())[:, 0]

    def texts(self, name: str) -> np.ndarray:
        """As they were written, if that is known. Empty where a cell is."""
        if self.table and name not in self.lists:
            cells = self.table.as_written(name).astype(object)
            return cells.map(_text, na_action="ignore").fillna("").to_numpy(object)
        values = self.values(name)
        if name not in self.levels:
            return np.array(["" if np.isnan(v) else number_text(v) for v in values], object)
        return np.array([*self.levels[name], ""], object)[np.nan_to_num(values, nan=-1).astype(int)]

    def truths(self, name: str) -> np.ndarray | None:
        """A column of words such as yes and no, as 1 and 0."""
        words = [level.lower() for level in self.levels[name]]
        if not _are_truths(set(words)):
            return None
        codes = np.nan_to_num(self.values(name), nan=-1).astype(int)
        return np.array([*map(_TRUTHS.get, words), np.nan], float)[codes]

    def place(self, row: int, name: str) -> str:
        return f"{self.origin}, {self.unit} {self.lines[row]}, column {name!r},"


def columns_of(table: Table) -> Columns:
    names = list(table.cells.columns)
    numbers = np.empty((len(table.cells), len(names)), order="F")
    levels, flaws, lists = {}, {}, set()
    for place, name in enumerate(names):
        if table.holds_numbers(name) or table.gaps(name).all():
            try:
                numbers[:, place] = table.numbers_or_gaps(name)
                continue
            except InputError as error:  # It matters only if the column is wanted as numbers.
                flaws[name] = str(error)
        cells = table.cells[name].astype(object)
        if _holds_lists(cells):
            lists.add(name)
        texts = cells.map(_joined if name in lists else _text, na_action="ignore").fillna("")
        truths = texts[~table.gaps(name)].str.lower()
        if _are_truths(set(truths)):
            numbers[:, place] = truths.map(_TRUTHS).reindex(texts.index).to_numpy(float)
            continue
        codes, found = pd.factorize(texts.mask(texts == ""), sort=True)
        numbers[:, place], levels[name] = np.where(codes < 0, np.nan, codes), list(found)
    lines = table.cells.index.to_numpy()
    parts = lines, levels, flaws, frozenset(lists), table.unit, table
    return Columns(table.origin, names, numbers, *parts)


def number_text(value: float) -> str:
    return f"{value:.15g}"


def _are_truths(words: set[str]) -> bool:
    """An x marks a box only where nothing else is written."""
    pairs = ({"true", "false"}, {"yes", "no"}, {"y", "n"}, {"x"})
    return any(words <= pair for pair in pairs)


def _holds_lists(cells: pd.Series) -> bool:
    def is_list(cell: object) -> bool:
        written = isinstance(cell, str) and _WRITTEN_LIST.fullmatch(cell.strip())
        return bool(written) or isinstance(cell, np.ndarray | list)

    return all(map(is_list, cells.dropna()))


def _joined(cell: Any) -> str:
    if isinstance(cell, str):
        items = re.findall(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""", cell.strip()[1:-1])
        cell = ["".join(item) for item in items]
    return LIST_MARK.join(map(_text, cell))


def _text(cell: object) -> str:
    if isinstance(cell, float):
        return number_text(cell)
    return unicodedata.normalize("NFC", str(cell)).strip()


def encode_features(columns: Columns, names: list[str]) -> tuple[Any, list[str], list[str]]:
    """The matrix, its columns' names, and notes. Ids are dropped; text is encoded or refused."""
    wanted, notes = [], []
    for name in names:
        if _is_id(columns, name):
            notes.append(f"{name!r} was dropped as an id.")
        elif name in columns.levels:
            levels = _levels(columns, name)
            wanted += [f"{name}={level}" for level in levels]
            notes.append(f"{name!r} was encoded as {len(levels)} columns of 0 and 1.")
        else:
            wanted.append(name)
    if not wanted:
        raise InputError(f"{columns.origin} has no column left to be a feature.")
    return features_named(columns, wanted), wanted, notes


def features_named(columns: Columns, wanted: list[str]) -> Any:
    """Each is a column of numbers, or "column=text" for whether that column holds that text."""
    known = set(columns.names)
    for name in (name for name in wanted if name in columns.levels):
        raise InputError(columns.flaws.get(name, f"{columns.origin}: {name!r} must hold numbers."))
    plain = [name for name in wanted if name in known]
    if len(plain) == len(wanted):
        return columns.of(plain)
    texts: dict[str, np.ndarray] = {}
    flags = {}
    for name in (name for name in wanted if name not in known):
        marks = (mark.start() for mark in re.finditer("=", name))
        source = next((name[:mark] for mark in marks if name[:mark] in known), None)
        if source is None:
            lacking = name.partition("=")[0]
            hint = suggest(lacking, known, list_all=False)
            raise InputError(f"{columns.origin} has no column {lacking!r}. {hint}".strip())
        if source not in texts:
            texts[source] = columns.texts(source)
        flags[name] = texts[source] == name[len(source) + 1 :]
    blocks = [columns.of(plain), np.column_stack(list(flags.values()))]
    if sparse.issparse(blocks[0]):
        joined = sparse.hstack([blocks[0], sparse.csc_array(blocks[1])], format="csc")
    else:
        joined = np.hstack(blocks)
    places = {name: place for place, name in enumerate([*plain, *flags])}
    return joined[:, [places[name] for name in wanted]]


def unseen_notes(columns: Columns, wanted: list[str]) -> list[str]:
    names = set(wanted)
    encoded = {name.partition("=")[0] for name in names.difference(columns.names)}
    notes = []
    for source in sorted(encoded.intersection(columns.names)):
        if new := sorted(
            t for t in set(columns.texts(source)) if t and f"{source}={t}" not in names
        ):
            notes.append(f"{source!r} has new values, such as {new[0]!r}. They count as missing.")
    return notes


def spelling_notes(names: list[str]) -> list[str]:
    """Only the user knows whether Red and red are one thing, so this also warns."""
    seen: dict[str, str] = {}
    for name in names:
        first = seen.setdefault(folded(name).rstrip("."), name)
        if first != name:
            note = f"{first!r} and {name!r} are kept apart. If they are one, spell them alike."
            warnings.warn(note, stacklevel=2)
            return [note]
    return []


def _is_id(columns: Columns, name: str) -> bool:
    """Unless it is called just that, it must look like one and hardly ever repeat."""
    is_named, is_first = bool(_ID.fullmatch(name)), name == columns.names[0]
    if not (is_named or is_first):
        return False
    values = columns.values(name)
    if name.lower() == "id":
        return True
    if len(values) < 3 or len(np.unique(values)) < 0.9 * len(values):
        return False
    if name in columns.levels:
        texts = columns.levels[name]
        are_tokens = not any(
            " " in text or is_date(text) or _AMOUNT.fullmatch(text) for text in texts
        )
        return is_named or (are_tokens and name not in columns.flaws)
    counts_rows = name == "column1" and bool((np.diff(values) == 1).all())
    return (counts_rows or is_named) and not (values % 1).any()


def _levels(columns: Columns, name: str) -> list[str]:
    if name in columns.flaws:
        raise InputError(columns.flaws[name])
    levels, rows = columns.levels[name], len(columns.lines)
    if name in columns.lists or any(LIST_MARK in level for level in levels):
        kind = "lists"
    elif levels and all(is_date(level) or _DURATION.fullmatch(level) for level in levels):
        kind = "dates"
    elif 2 * sum(bool(_AMOUNT.fullmatch(level)) for level in levels) > len(levels):
        kind = f"amounts such as {levels[0]!r}"
    elif len(levels) > MOST_LEVELS or len(levels) > max(10, 0.9 * rows):
        kind = f"{len(levels):,} different texts"
    else:
        return levels
    raise InputError(
        f"Column {name!r} of {columns.origin} holds {kind}, which cannot be encoded as a feature. "
        f"Turn it into numbers, or pass drop={name!r}."
    )


def read_targets(
    columns: Columns, names: list[str], separator: str | None, known: list[str] | None
) -> Targets:
    """The columns `names` as `y`. `known` are the labels that an earlier file had in one column."""
    if len(names) > 1:
        return _from_numbers(columns, names)
    (name,) = names
    is_text = name in columns.levels or separator is not None or known is not None
    # Whole numbers too long for a float are codes, and rounding would merge them.
    is_text |= bool(columns.table and columns.table.cells[name].dtype.kind in "iu") and bool(
        np.abs(columns.values(name)).max() > 2**53
    )
    if not (is_text or name.lower().endswith(_PLURALS)):
        return _from_numbers(columns, names)
    texts = columns.texts(name)
    if name in columns.lists:
        rows = [text.split(LIST_MARK) for text in texts]
        if _are_marks(rows):
            places = known or [f"{name}{place}" for place in range(1, len(rows[0]) + 1)]
            return target_array(np.array(rows, float)), places, []
        separator = LIST_MARK
    if separator != "":
        texts = np.array(["" if text.lower() in _NO_LABEL else text for text in texts], object)
    if separator is None:
        separator = LIST_MARK if known else _separator(columns, name, set(texts))
    if separator:
        label_sets = [[p.strip() for p in text.split(separator) if p.strip()] for text in texts]
        found = known or sorted({label for labels in label_sets for label in labels})
        if not found:
            raise InputError(f"No row of {columns.origin} has a label in {name!r}.")
        return from_label_sets(label_sets, found)
    if separator is None and (name in columns.flaws or not is_text):
        return _from_numbers(columns, names)
    if (texts == "").any():
        raise _no_target(columns, name, texts == "")
    return texts.astype(str), names, []


def from_label_sets(label_sets: list[list[str]], names: list[str]) -> Targets:
    strangers = {label for labels in label_sets for label in labels}.difference(names)
    note = f"{len(strangers):,} unknown labels, such as {min(strangers, default='')!r}, left out."
    return compact(indicators(label_sets, names)), names, [note] if strangers else []


def _from_numbers(columns: Columns, names: list[str]) -> Targets:
    y = columns.of(names)
    for place, name in enumerate(names):
        if name not in columns.levels:
            continue
        if (truths := columns.truths(name)) is None:
            raise InputError(
                columns.flaws.get(name)
                or f"The target {name!r} of {columns.origin} holds text. Several targets must be "
                "numbers, or 0 and 1. For classes, name one column."
            )
        y = dense(y, np)
        y[:, place] = truths
    values = y.data if sparse.issparse(y) else y
    gaps = ~np.isfinite(values)
    if not gaps.any():
        return target_array(y), names, []
    are_boxes = columns.table and len(names) > 1 and (np.isnan(values) | (values == 1)).all()
    for name in names:
        bad = ~np.isfinite(columns.values(name))
        if (bad := bad & (columns.texts(name) != "") if are_boxes else bad).any():
            raise _no_target(columns, name, bad)
    values[gaps] = 0
    return target_array(y), names, ["The targets hold only marks, so an empty cell counts as 0."]


def _are_marks(rows: list[list[str]]) -> bool:
    """Lists of 0 and 1, with a place for each label."""
    lengths = set(map(len, rows))
    return len(lengths) == 1 and lengths != {1} and all(set(row) <= {"0", "1"} for row in rows)


def _separator(columns: Columns, name: str, texts: set[str]) -> str | None:
    """Only | is taken on trust: a comma or a space may be part of a class's name."""
    if any(LIST_MARK in text for text in texts):
        return LIST_MARK
    is_plural = name.lower().endswith(_PLURALS)
    for mark in ";,/ ":
        marked = sorted(text for text in texts if mark in text)
        made_of_others = sum(any(part in texts for part in text.split(mark)) for text in marked)
        if marked and (mark in ";," or is_plural or made_of_others > len(marked) / 2):
            raise InputError(
                f"Column {name!r} of {columns.origin} holds {marked[0][:40]!r}: one class, or "
                f'several labels? Pass separator="{mark}" for labels, or separator="" for classes.'
            )
    return None


def _no_target(columns: Columns, name: str, bad: np.ndarray) -> InputError:
    row = int(bad.argmax())
    written = columns.texts(name)[row]
    advice = f' If {written!r} is a class, pass separator="".' if written.isalpha() else ""
    return InputError(
        f"{columns.place(row, name)} has no target, or an infinite one. Fill it in, or remove "
        f"the row.{advice}"
    )
