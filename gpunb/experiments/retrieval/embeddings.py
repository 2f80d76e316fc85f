"""A user's file of embeddings: which arrays or columns are the vectors, and what else it knows."""

import fnmatch
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpunb.display import listing
from gpunb.errors import InputError, suggest
from gpunb.inputs.arrays import read_arrays
from gpunb.inputs.dates import LATEST_LIKELY_TIME, read_dates, seconds_of
from gpunb.inputs.delimited import read_delimited
from gpunb.inputs.lists import inside_of
from gpunb.inputs.table_layout import TextFormat
from gpunb.inputs.tables import MOST_TEXT_BYTES, PARQUET, Table, read_parquet
from gpunb.inputs.text import existing_file, read_text

_ROLES = {
    "vectors": ("vectors", "vector", "embeddings", "embedding"),
    "queries": ("queries", "query"),
    "timestamp": ("timestamp", "timestamps"),
    "importance": ("importance", "importances"),
    "modality": ("modality", "modalities"),
}
_LABEL = re.compile(r"(.*[ _])?(id|index|row|label|class|episode)", re.IGNORECASE)
_VECTORS = re.compile(r"(.*[ _])?(embedding|vector)s?", re.IGNORECASE)
_QUOTE_AS_WORD = re.compile(r'\n"(?=[^\s"]*+( [-+.\de]++){3,}+ ?$)', re.M)  # in GloVe's files
_SPREADSHEET_DAYS = range(36_526, 54_789)  # the years 2000 to 2049
_TEXT = (".csv", ".tsv", ".txt", ".gz")
_CHOOSE = 'Set vector_columns to a name, a pattern such as "e*" or a range such as "a:z".'

Found = dict[str, np.ndarray]


class Embeddings(NamedTuple):
    found: Found  # "vectors", and any of "queries", "timestamp", "importance" and "modality"
    source: str  # how the file was understood
    notes: list[str]  # what was left out


def read_embeddings(path: Path, columns: str = "", told: TextFormat | None = None) -> Embeddings:
    suffix, told = path.suffix.lower(), told or TextFormat()
    if suffix in (".npy", ".npz"):
        read = _from_arrays(read_arrays(path), path, columns)
    elif suffix in PARQUET:
        read = _from_table(read_parquet(existing_file(path)), columns)
    elif suffix in _TEXT:
        text = _QUOTE_AS_WORD.sub("\n'", read_text(path, MOST_TEXT_BYTES, told.encoding))
        read = _from_table(read_delimited(text, path, told), columns)
    else:
        raise InputError(
            f'embeddings must be "sample" or a .npy, .npz, .parquet or .csv file, not {path}.'
        )
    dim = read.found["vectors"].shape[-1:]
    for role in read.found.keys() & {"vectors", "queries"}:
        matrix = read.found[role]
        if (
            matrix.ndim != 2
            or not matrix.size
            or matrix.dtype.kind not in "fiu"
            or matrix.shape[1:] != dim
        ):
            raise InputError(
                f"The {role} in {path} are {matrix.dtype} of shape {matrix.shape}. "
                "They must be numbers of shape (rows, dimension), with one dimension throughout."
            )
    return read


def _roles(names: list[str]) -> dict[str, str]:
    return {role: name for role in _ROLES for name in names if name.strip().lower() in _ROLES[role]}


def _from_arrays(arrays: Found, path: Path, chosen: str) -> Embeddings:
    if len(arrays) == 1 and not chosen:
        return Embeddings({"vectors": next(iter(arrays.values()))}, path.name, [])
    roles = _roles(list(arrays))
    matrices = [name for name in arrays if arrays[name].ndim == 2 and name != roles.get("queries")]
    if chosen and chosen not in arrays:
        raise InputError(f"{path} has no array {chosen!r}. {suggest(chosen, arrays)}")
    if not chosen and "vectors" not in roles and len(matrices) != 1:
        raise InputError(
            f"Which array of {path} holds the vectors? Set vector_columns to one of {list(arrays)}."
        )
    roles["vectors"] = chosen or roles.get("vectors") or matrices[0]
    for name in roles.values():
        if arrays[name].dtype == object:
            raise InputError(f"{name} in {path} holds Python objects. Save it as numbers or str.")
    found = {role: arrays[name] for role, name in roles.items()}
    return _described(found, path.name, {role: [roles[role]] for role in roles}, list(arrays), [])


def _from_table(table: Table, pattern: str) -> Embeddings:
    roles = _roles(table.names)
    used = {
        role: [roles[role]] for role in ("timestamp", "importance", "modality") if role in roles
    }
    taken = {*table.index_names(), *(names[0] for names in used.values())}
    free = [name for name in table.names if name not in taken]
    chosen = _matching(table.names, pattern) if pattern else _guess(table, free)
    is_listed = len(chosen) == 1 and not table.holds_numbers(chosen[0])
    numeric = chosen * (not is_listed) + used.get("importance", [])
    numbers = _finite_numbers(table, numeric)
    vectors = table.lists(chosen[0]) if is_listed else numbers[:, : len(chosen)]
    found = {"vectors": np.ascontiguousarray(vectors)}
    if not (pattern or is_listed or _families(chosen)):
        _refuse_odd_columns(table, chosen, vectors)
    if "importance" in used:
        found["importance"] = numbers[:, -1].copy()
    if "timestamp" in used:
        found["timestamp"] = _unix_seconds(table, roles["timestamp"], numeric)
    if "modality" in used:
        labels = table.column(roles["modality"])
        found["modality"] = labels.map(lambda x: x.strip() if isinstance(x, str) else x).to_numpy()
    return _described(found, table.describe(), {"vectors": chosen} | used, table.names, table.notes)


def _described(
    found: Found, origin: str, used: dict[str, list[str]], names: list[str], notes: list[str]
) -> Embeddings:
    source = "; ".join([origin, *(f"{role} from {listing(used[role], 3)}" for role in used)])
    taken = {name for each in used.values() for name in each}
    unused = [name for name in names if name not in taken]
    return Embeddings(found, source, notes + [f"Not used: {listing(unused, 12)}."] * bool(unused))


def _finite_numbers(table: Table, names: list[str]) -> np.ndarray:
    values: np.ndarray = table.numbers(names)
    for name, column in zip(names, values.T, strict=True):
        table.refuse(name, ~np.isfinite(column), "a finite number")
    return values


def _unix_seconds(table: Table, name: str, beside: list[str]) -> np.ndarray:
    """`beside` are columns of numbers that help to show the decimal mark."""
    column, wanted = table.column(name), "Unix seconds or a date like 2026-01-31 09:30"
    table.refuse(name, table.gaps(name), wanted)
    if column.dtype.kind == "M":
        return seconds_of(column)
    if table.holds_numbers(name) and not _are_days(column):
        seconds = _finite_numbers(table, [*beside[:8], name])[:, -1]
        too_late = seconds > LATEST_LIKELY_TIME
        table.refuse(name, too_late, "in seconds, but looks like milliseconds or finer")
        if table.unit == "line" and all(int(day) in _SPREADSHEET_DAYS for day in seconds):
            wanted = "a date like 2026-01-31 09:30, but looks like a spreadsheet's day number"
            table.refuse(name, seconds > 0, wanted)
        return seconds
    seconds, doubts = read_dates(column.astype(str).tolist())
    for what, cells in (doubts | {wanted: np.isnan(seconds)}).items():
        table.refuse(name, cells, what)
    return seconds


def _are_days(column: pd.Series) -> bool:
    """Such as 20260131. As Unix seconds, they would all lie in August 1970."""
    if column.dtype.kind not in "iu" or not column.between(19_00_01_01, 21_00_01_01).all():
        return False
    return bool(pd.to_datetime(column.astype(str), format="%Y%m%d", errors="coerce").notna().all())


def _matching(names: list[str], pattern: str) -> list[str]:
    first, _, last = pattern.partition(":")
    if first in names and last in names:
        chosen = names[names.index(first) : names.index(last) + 1]
    else:
        chosen = [pattern] if pattern in names else fnmatch.filter(names, pattern)
    if not chosen:
        raise InputError(f"No column matches {pattern!r}; the first are {names[:8]}. {_CHOOSE}")
    return chosen


def _guess(table: Table, names: list[str]) -> list[str]:
    """A column named for them, else one of lists, else e0, e1, ..., else all those of numbers."""
    texts = (name for name in names if not table.is_converted(name))
    lengths = {name: length for name in texts if (length := _list_length(table, name))}
    named = [n for n in names if _VECTORS.fullmatch(n.strip()) and (n in lengths or _roles([n]))]
    numeric = [
        name
        for name in names
        if not _LABEL.fullmatch(name.strip())
        and table.column(name).dtype.kind != "b"
        and table.holds_numbers(name)
        and not table.gaps(name).all()
    ]
    families = [family for family in _families(names) if len(set(family) & set(numeric)) > 1]
    # A short list, such as a position, gives way to a family.
    listed = [name for name in lengths if lengths[name] >= max(map(len, families), default=0)]
    if chosen := [name for name in named if _roles([name])] or named or listed:
        is_short = not named and lengths[chosen[0]] < len(numeric)
        if len(chosen) > 1 or is_short or (chosen[0] in numeric and len(numeric) > 1):
            rivals = listing(list(dict.fromkeys(chosen + numeric)))
            raise InputError(
                f"Which columns of {table.origin} are the vectors: {rivals}? {_CHOOSE}"
            )
        return chosen
    if families:
        others = list(pd.Index(numeric).difference(families[0], sort=False))
        if len(families) > 1 or len(others) >= len(families[0]):
            raise InputError(
                f"{table.origin} has the columns {families[0][0]} to {families[0][-1]}, but also "
                f"{others[0]} to {others[-1]}. {_CHOOSE}"
            )
        return sorted(families[0], key=lambda name: int(re.findall(r"\d+", name)[-1]))
    first = table.column(numeric[0]) if numeric else pd.Series()
    if first.dtype.kind in "fiu" and len(first) > 2 and (np.diff(first) == 1).all():
        numeric = numeric[1:]  # It counts the rows.
    if not numeric:
        raise InputError(f"{table.origin} holds no table of numbers. {_CHOOSE}")
    return numeric


def _list_length(table: Table, name: str) -> int:
    """Roughly, of the column's first list of numbers, even a faulty one. 0 if it has none."""
    cell = next(iter(table.column(name).dropna().head(1)), None)
    if isinstance(cell, np.ndarray):
        return cell.size if cell.dtype.kind in "fiu" else 0
    inside = inside_of(cell) or ""
    if not re.match(r"[\[\s]*(nan|[-+]?\.?\d)", inside):
        return 0
    return len(inside) if "..." in inside else len(re.split(r"[,;\s]+", inside))


def _families(names: list[str]) -> list[list[str]]:
    """Columns that are numbered, such as e0, e1 and e2."""
    families = defaultdict(list)
    for name in names:
        if (numbered := re.fullmatch(r"(.*?)\d+", name)) and numbered[1] != "column":
            families[numbered[1].lower()].append(name)
    return [family for family in families.values() if len(family) > 1]


def _refuse_odd_columns(table: Table, names: list[str], values: np.ndarray) -> None:
    """An id, a label or a time among the coordinates would change every answer without a sign."""
    whole = (values % 1 == 0).all(axis=0)
    sizes = np.median(np.abs(values), axis=0)
    usual = np.median(np.abs(values[values != 0])) if values.any() else 0
    for strange, how in (
        (whole & values.any(axis=0) & ~whole.all(), "whole numbers"),
        (sizes > 1000 * usual, "far larger numbers"),
    ):
        if strange.any():
            raise InputError(
                f"Column {names[strange.argmax()]!r} of {table.origin} holds {how}, unlike others, "
                f"so it may be an id or a label. The last column of numbers is {names[-1]!r}. "
                f"{_CHOOSE}"
            )
