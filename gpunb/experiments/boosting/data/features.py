"""How a table's columns become features: ids are dropped, and text is encoded or refused."""

import re
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from gpunb.device.host_memory import host_memory
from gpunb.display import byte_size
from gpunb.errors import InputError, suggest
from gpunb.experiments.boosting.data.dataset import feature_matrix
from gpunb.inputs.dates import is_date
from gpunb.inputs.lists import is_list
from gpunb.inputs.names import folded
from gpunb.inputs.tables import Table, as_texts

LIST_MARK = "|"
MOST_LEVELS = 256

_FEW = 10  # So few texts are categories even if none repeats.
_TRUTHS = ({"true": 1, "false": 0}, {"yes": 1, "no": 0}, {"y": 1, "n": 0}, {"x": 1})
_ID = re.compile(r"(?i:(.*[ _.-])?(id|uuid)|index|idx|row|#)|.*[a-z](Id|ID)")
_DURATION = re.compile(r"-?\d+ days .*")
_AMOUNT = re.compile(r"[-+(]?[$€£¥]? ?[-+]?[\d.,]*\d ?[%$€£¥]?\)?")


@dataclass
class Features:
    """Each name is that of a column, or "column=text" for whether that column holds that text."""

    names: list[str] = field(default_factory=list)
    numeric: list[str] = field(default_factory=list)  # the columns to be read as numbers
    truths: dict[str, np.ndarray] = field(default_factory=dict)
    encoded: dict[str, pd.Categorical] = field(default_factory=dict)  # by column
    notes: list[str] = field(default_factory=list)


def choose_features(table: Table, names: list[str]) -> Features:
    chosen, index = Features(), table.index_names()
    for name in names:
        if name in index or _is_id(table, name):
            kind = "the rows' index" if name in index else "an id"
            chosen.notes.append(f"{name!r} was dropped as {kind}.")
        elif _is_plain(table, name, chosen):
            chosen.names.append(name)
        else:
            levels = _levels(table, name)
            chosen.encoded[name] = _categories(table, name, levels)
            chosen.names += [f"{name}={level}" for level in levels]
            chosen.notes.append(f"{name!r} was encoded as {len(levels)} columns of 0 and 1.")
    if not chosen.names:
        raise InputError(f"{table.origin} has no column left to be a feature.")
    chosen.notes += spelling_notes(chosen.names)
    return chosen


def features_named(table: Table, wanted: list[str]) -> Features:
    """The features that an earlier file had."""
    chosen, known, levels = Features(wanted), set(table.names), dict[str, list[str]]()
    for name in wanted:
        if name in known:
            if not _is_plain(table, name, chosen):
                chosen.numeric.append(name)  # Reading it will name a cell that is no number.
            continue
        marks = (mark.start() for mark in re.finditer("=", name))
        source = next((name[:mark] for mark in marks if name[:mark] in known), None)
        if source is None:
            lacking = name.partition("=")[0]
            hint = suggest(lacking, known, list_all=False)
            raise InputError(f"{table.origin} has no column {lacking!r}. {hint}".strip())
        levels.setdefault(source, []).append(name[len(source) + 1 :])
    for source in levels:
        found = chosen.encoded[source] = _categories(table, source, levels[source])
        if len(new := table.texts(source)[found.isna() & ~table.gaps(source)]):
            note = f"{source!r} has new values, such as {new.min()!r}. They count as missing."
            chosen.notes.append(note)
    return chosen


def matrix_of(features: Features, numbers: Any, table: Table) -> Any:
    """`numbers` are the values of `features.numeric`."""
    numbers = feature_matrix(numbers)
    if len(features.numeric) == len(features.names):
        return numbers
    places = {name: place for place, name in enumerate(features.names)}
    shape, is_sparse = (len(table.cells), len(places)), sparse.issparse(numbers)
    if not is_sparse and (size := 4 * shape[0] * shape[1]) > host_memory().available:
        raise InputError(
            f"As columns of 0 and 1, the text in {table.origin} would take {byte_size(size)}, more "
            "than is free. Pass drop with the columns that have the most values."
        )
    rows, numeric = np.arange(shape[0]), np.array([places[name] for name in features.numeric], int)
    entries = [(rows, np.full(len(rows), places[n]), v) for n, v in features.truths.items()]
    for name, cells in features.encoded.items():
        columns = np.array([places[f"{name}={level}"] for level in cells.categories])
        codes = cells.codes[filled := cells.notna()]
        entries.append((rows[filled], columns[codes], np.ones(len(codes))))
    if is_sparse:
        part = numbers.tocoo()
        entries.append((part.row, numeric[part.col], part.data))
        *where, values = map(np.concatenate, zip(*entries, strict=True))
        return sparse.csr_array((values, where), shape, numbers.dtype)
    X = np.zeros(shape, numbers.dtype)
    X[:, numeric] = numbers
    for row, column, values in entries:
        X[row, column] = values
    return X


def truths_of(table: Table, name: str) -> np.ndarray | None:
    """Words such as yes and no, as 1 and 0. An x marks a box if nothing else is there."""
    words = as_texts(table.column(name)).str.lower().mask(table.gaps(name))
    found = set(words.dropna().unique())
    return next((np.array(words.map(pair), float) for pair in _TRUTHS if found <= set(pair)), None)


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


def _is_plain(table: Table, name: str, chosen: Features) -> bool:
    """Whether the column is one feature as it stands. If so, it joins `chosen`."""
    if table.holds_numbers(name) and len(table.declared.get(name, ())) <= 2:
        chosen.numeric.append(name)
    elif name not in table.declared and (truths := truths_of(table, name)) is not None:
        chosen.truths[name] = truths
    else:
        return False
    return True


def _categories(table: Table, name: str, levels: list[str]) -> pd.Categorical:
    codes = pd.Index(levels).get_indexer(table.texts(name))
    return pd.Categorical.from_codes(np.where(table.column(name).isna(), -1, codes), levels)


def _is_id(table: Table, name: str) -> bool:
    """Unless it is called just that, it must look like one and hardly ever repeat."""
    is_named = bool(_ID.fullmatch(name))
    if name.lower() == "id" or not (is_named or name == table.names[0]):
        return is_named
    if (is_number := table.holds_numbers(name)) and not is_named:
        return False
    column = table.column(name)
    distinct = (column if column.dtype.kind in "fiu" else table.texts(name)).unique()
    if len(distinct) < max(0.9 * len(column), _FEW if name in table.declared else 3):
        return False
    if is_number:
        return not (pd.to_numeric(column, errors="coerce") % 1).any()
    return is_named or not any(
        " " in text or is_date(text) or is_list(text) or _AMOUNT.fullmatch(text)
        for text in distinct
    )


def _levels(table: Table, name: str) -> list[str]:
    if name in table.declared:
        return table.declared[name]
    levels = sorted(table.texts(name)[~table.gaps(name)].unique())
    if all(map(is_list, levels)) or any(LIST_MARK in level for level in levels):
        kind = "lists"
    elif all(is_date(level) or _DURATION.fullmatch(level) for level in levels):
        kind = "dates"
    elif 2 * sum(bool(_AMOUNT.fullmatch(level)) for level in levels) > len(levels):
        kind = f"amounts such as {levels[0]!r}"
    elif len(levels) > min(MOST_LEVELS, max(_FEW, 0.9 * len(table.cells))):
        kind = f"{len(levels):,} different texts"
    else:
        return levels
    raise InputError(
        f"Column {name!r} of {table.origin} holds {kind}, which cannot be encoded as a feature. "
        f"Turn it into numbers, or pass drop={name!r}."
    )
