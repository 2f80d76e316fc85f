"""A file's other columns as features: ids are dropped, and text is encoded or refused by name."""

import re
import warnings
from typing import Any

import numpy as np
from scipy import sparse

from gpunb.errors import InputError, suggest
from gpunb.inputs.columns import LIST_MARK, Columns
from gpunb.inputs.dates import is_date
from gpunb.inputs.names import folded

MOST_LEVELS = 256

_ID = re.compile(r"(?i:(.*[ _.-])?(id|uuid)|index|idx|row|#|unnamed: 0)|.*[a-z](Id|ID)")
_DURATION = re.compile(r"-?\d+ days .*")
_AMOUNT = re.compile(r"[-+(]?[$€£¥]? ?[-+]?[\d.,]*\d ?[%$€£¥]?\)?")


def encode_features(columns: Columns, names: list[str]) -> tuple[Any, list[str], list[str]]:
    """The matrix, the names of its columns, and notes."""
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
