"""Checks what users pass to an index: its settings, vectors in any kind of array, attributes."""

import datetime
import math
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Set
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from gpunb.device.arrays import to_host
from gpunb.display import counted
from gpunb.errors import InputError, real_number, suggest
from gpunb.experiments.retrieval.layout import MOST_MODALITIES, NO_EPISODE, ROW, ids_of
from gpunb.experiments.retrieval.metadata import Label
from gpunb.inputs.dates import LATEST_LIKELY_TIME

_VALUES_PER_BLOCK = 2**23
_FLOAT32 = np.dtype(np.float32)

MODALITIES = {"text": 0, "audio": 1, "image": 2}
ANY_MODALITY = 2**MOST_MODALITIES - 1
LATEST_TIME = 1e18

Facts = tuple[float, float, int, Label | None]  # timestamp, importance, modality, episode

_PLAIN_NUMBERS = {float, int, np.float64, np.float32, np.int64, np.int32}
_PLAIN_LABELS = {str, int, np.str_, np.int64, np.int32, np.uint8}
_PLAIN_MODALITIES: dict[Any, int] = {None: 0, **MODALITIES}
_PLAIN_MODALITIES |= {code: code for code in range(MOST_MODALITIES)}


def as_numbers(name: str, values: Any) -> Any:
    """A NumPy or CuPy array of real numbers, without a copy where there is one already."""
    if hasattr(values, "detach"):  # a PyTorch tensor, perhaps in a type that NumPy lacks
        values = values.detach().cpu()
        values = values.float() if values.element_size() < 4 else values
    if not _is_cupy(values):
        try:
            values = np.asarray(values)
            if values.dtype == object:  # a pandas column of arrays, or of nullable numbers
                values = np.asarray(values.tolist())
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be an array of numbers: {error}") from None
    if values.dtype.kind not in "fiub":
        raise InputError(f"{name} must hold real numbers, not {values.dtype}.")
    return values


def as_matrix(vectors: Any, dim: int, name: str = "vectors") -> Any:
    matrix = as_numbers(name, vectors)
    if matrix.shape in ((dim,), (0,)):
        return matrix.reshape(-1, dim)
    if matrix.ndim != 2 or matrix.shape[1] != dim:
        raise InputError(
            f"{name} have shape {matrix.shape}, but this index has dimension {dim}. "
            f"Pass shape (n, {dim}), or ({dim},) for one."
        )
    return matrix


def blocks_of(count: int, dim: int) -> Iterator[slice]:
    """Few enough rows at a time that float64 copies of them stay small."""
    step = max(1, _VALUES_PER_BLOCK // dim)
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def check_rows(matrix: Any, xp: ModuleType) -> None:
    for block in blocks_of(*matrix.shape):
        unit_rows(matrix[block], xp, "vectors", block.start)


def unit_vector(vector: Any) -> np.ndarray:
    """As `unit_rows` would give it on the host, in a fraction of the time."""
    values = to_host(vector).astype(np.float64)
    squared_norm = float(np.vdot(values, values))
    if not 1e-200 < squared_norm < 1e200:
        return unit_rows(values[None], np, "vectors", 0)[0]
    values /= math.sqrt(squared_norm)
    return values


def unit_rows(block: Any, xp: ModuleType, name: str, first_row: int | None = None) -> Any:
    """The rows at unit length, as float64 in `xp`. Errors count rows from `first_row`."""
    if xp is np or not _is_cupy(block):
        block = to_host(block)
        # CuPy takes neither swapped bytes nor long doubles.
        block = np.ascontiguousarray(block, np.float32 if block.dtype == np.float32 else np.float64)
    rows = xp.asarray(block).astype(np.float64, order="C")
    largest = xp.abs(rows).max(axis=1, keepdims=True)
    on_host = to_host(largest).ravel()
    if xp is not np and (on_host < 1e-30).any():  # CuPy reads subnormal float32 as zero.
        return xp.asarray(unit_rows(block, np, name, first_row))
    for bad, fault in (
        (~np.isfinite(on_host), "contains NaN or infinity"),
        (on_host == 0, "is a zero vector, which has no direction"),
    ):
        if bad.any():
            where = name if first_row is None else f"Row {first_row + bad.argmax()} of {name}"
            raise InputError(f"{where} {fault}. Remove it or compute it again.")
    rows /= largest  # So that the squares neither overflow nor vanish.
    rows /= xp.sqrt((rows * rows).sum(axis=1, keepdims=True))
    return rows


def prepare_query(query: Any, dim: int, row: int | None = None) -> tuple[np.ndarray, float]:
    """The query as float32 on the host, and the factor that brings it to unit length."""
    if type(query) is np.ndarray and query.dtype is _FLOAT32 and query.shape == (dim,):
        if 1e-12 < (squared_norm := float(np.vdot(query, query))) < 1e12:
            return query, 1 / math.sqrt(squared_norm)
    elif type(query) is not np.ndarray or query.dtype.kind != "f":
        query = to_host(as_numbers("query", query)).astype(np.float64)
    if query.shape != (dim,):
        if query.shape != (1, dim):
            raise InputError(
                f"query has shape {query.shape}, but this index has dimension {dim}. "
                f"Pass one vector of shape ({dim},)."
            )
        query = query[0]
    if query.itemsize == 2:
        query = query.astype(np.float32)
    squared_norm = float(np.vdot(query, query))
    if 1e-12 < squared_norm < 1e12:
        return query.astype(np.float32, copy=False), 1 / math.sqrt(squared_norm)
    name = "query" if row is None else "queries"
    return unit_rows(query[None], np, name, row)[0].astype(np.float32), 1.0


def prepare_queries(queries: Any, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Each exactly as `prepare_query` gives it, so that a batch and single searches agree."""
    matrix = to_host(as_matrix(queries, dim, "queries"))
    if matrix.dtype == np.float32 and matrix.flags.c_contiguous:
        with np.errstate(all="ignore"):  # Products of this shape are summed as `vdot` sums them.
            squared_norms = (matrix[:, None] @ matrix[:, :, None]).ravel().astype(np.float64)
        if ((squared_norms > 1e-12) & (squared_norms < 1e12)).all():
            return matrix, 1 / np.sqrt(squared_norms)
    vectors, inverse_norms = np.empty(matrix.shape, np.float32), np.empty(len(matrix))
    for row, query in enumerate(matrix):
        vectors[row], inverse_norms[row] = prepare_query(query, dim, row)
    return vectors, inverse_norms


def _is_cupy(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def plain_memory(timestamp: Any, importance: Any, modality: Any, episode: Any) -> Facts | None:
    """One memory's facts, quickly. None if they need the general checks of `memories`."""
    timestamp = time.time() if timestamp is None else timestamp
    importance = 1.0 if importance is None else importance
    if (
        type(timestamp) in _PLAIN_NUMBERS
        and type(importance) in _PLAIN_NUMBERS
        and (modality is None or type(modality) in _PLAIN_LABELS)
        and (episode is None or type(episode) in _PLAIN_LABELS)
        and -LATEST_TIME <= timestamp <= LATEST_LIKELY_TIME
        and 0 <= importance <= 1e30
        and modality in _PLAIN_MODALITIES
    ):
        label = None if episode is None else episode_label(episode)
        return float(timestamp), float(importance), _PLAIN_MODALITIES[modality], label
    return None


def memories(
    count: int, timestamp: Any, importance: Any, modality: Any, episode: Any
) -> tuple[np.ndarray, list[Label]]:
    """Rows without their tags, and the labels that their episode codes count."""
    rows = np.zeros(count, ROW)
    rows["timestamp"] = timestamps(timestamp, count)
    rows["importance"] = importances(importance, count)
    rows["modality"] = modalities(modality, count)
    is_nullable = isinstance(getattr(episode, "dtype", None), pd.api.extensions.ExtensionDtype)
    if is_nullable or isinstance(episode, list | tuple):
        episode = np.fromiter(episode, object)  # Through floats, long numbers would merge.
    # factorize gives a missing value the position -1, which is NO_EPISODE.
    rows["episode"], labels = _distinct("episode", _one_each("episode", episode, count))
    return rows, [episode_label(label) for label in labels]


def each(rows: np.ndarray, labels: list[Label]) -> Iterator[Facts]:
    for timestamp, importance, _, code, modality in rows.tolist():
        yield timestamp, importance, modality, None if code == NO_EPISODE else labels[code]


def frame_of(rows: np.ndarray, labels: list[Label | None]) -> pd.DataFrame:
    """In a form that `add` takes."""
    names = {code: name for name, code in MODALITIES.items()}
    index = pd.Index(ids_of(rows["tag"]), name="id")
    kinds = [names.get(code, code) for code in rows["modality"].tolist()]
    frame = pd.DataFrame({name: rows[name] for name in ("timestamp", "importance")}, index)
    return frame.assign(
        modality=pd.Series(kinds, index, object), episode=pd.Series(labels, index, object)
    )


def ids(values: Any) -> np.ndarray:
    listed = list(values) if isinstance(values, Set | Iterator) else values
    column = np.atleast_1d(to_host(as_numbers("ids", listed)))
    if column.ndim != 1 or (column.size and column.dtype.kind not in "iu"):
        raise InputError(
            f"ids must be a whole number or a list of them, not {column.dtype} of shape "
            f"{column.shape}."
        )
    return column.astype(np.int64)


def changes(
    ids: np.ndarray, dim: int, vectors: Any, timestamp: Any, importance: Any
) -> tuple[Any, np.ndarray | None, np.ndarray | None]:
    """The matrix, timestamps and importances of an update, each None if it was not given."""
    if vectors is None and timestamp is None and importance is None:
        raise InputError("There is nothing to update. Pass vectors, timestamp or importance.")
    distinct, counts = np.unique(ids, return_counts=True)
    if len(distinct) < len(ids):
        raise InputError(f"Memory {distinct[counts.argmax()]} is listed twice. List each id once.")
    matrix = None if vectors is None else as_matrix(vectors, dim)
    if matrix is not None and len(matrix) != len(ids):
        raise InputError(
            f"There are {counted(len(ids), 'id')} and {counted(len(matrix), 'vector')}. "
            "Pass one vector for each id."
        )
    return (
        matrix,
        None if timestamp is None else timestamps(timestamp, len(ids)),
        None if importance is None else importances(importance, len(ids)),
    )


def moment(now: Any, name: str = "now") -> float:
    if isinstance(now, datetime.datetime | np.datetime64):
        return float(timestamps(now, 1)[0])
    return real_number(name, now, -LATEST_TIME, LATEST_TIME)


def timestamps(values: Any, count: int) -> np.ndarray:
    if values is None:
        return np.full(count, time.time())
    column = _one_each("timestamp", values, count)
    if column.dtype.kind == "M":
        column = column.astype("datetime64[us]").astype(object)
    if column.dtype == object and any(isinstance(value, datetime.datetime) for value in column):
        column = np.array([_unix_seconds(value) for value in column])
    seconds = _within("timestamp", column, -LATEST_TIME, LATEST_TIME, "Unix seconds or a datetime")
    if count and seconds.max() > LATEST_LIKELY_TIME:
        warnings.warn(
            "Timestamps are in seconds, but these look like milliseconds or finer.", stacklevel=4
        )
    return seconds


def importances(values: Any, count: int) -> np.ndarray:
    column = _one_each("importance", 1.0 if values is None else values, count)
    return _within("importance", column, 0, np.finfo(float).max, "a finite number of at least 0")


def modalities(values: Any, count: int) -> np.ndarray:
    column = _one_each("modality", 0 if values is None else values, count)
    positions, labels = _distinct("modality", column, use_na_sentinel=False)
    return np.array([_modality_code(label) for label in labels], np.uint8)[positions]


def modality_mask(wanted: Any) -> int:
    several = isinstance(wanted, Iterable) and not isinstance(wanted, str)
    return sum({1 << _modality_code(label) for label in (wanted if several else [wanted])})


def episode_label(label: Any) -> Label:
    if isinstance(label, str):
        return str(label)
    if _is_whole(label):
        return int(label)
    raise InputError(f"An episode must be a whole number or a string, not {label!r}.")


def _unix_seconds(value: Any) -> float:
    """Without a zone it is local time, as for Python's datetime. pandas would take it as UTC."""
    is_time = isinstance(value, datetime.datetime) and not pd.isna(value)
    return datetime.datetime.timestamp(value) if is_time else np.nan


def _modality_code(label: Any) -> int:
    if isinstance(label, str):
        if label.lower() not in MODALITIES:
            raise InputError(f"Unknown modality {str(label)!r}. {suggest(label, MODALITIES)}")
        return MODALITIES[label.lower()]
    if _is_whole(label) and 0 <= label < MOST_MODALITIES:
        return int(label)
    raise InputError(
        f"modality must be 'text', 'audio', 'image' or a code from 0 to {MOST_MODALITIES - 1}, "
        f"not {label}."
    )


def _distinct(name: str, column: np.ndarray, **options: bool) -> tuple[np.ndarray, np.ndarray]:
    try:
        return pd.factorize(column, **options)
    except TypeError as error:
        raise InputError(f"{name} must hold whole numbers or strings: {error}.") from None


def _is_whole(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return float(value).is_integer() and abs(float(value)) <= 2**53
    return isinstance(value, int | np.integer)


def _one_each(name: str, values: Any, count: int) -> np.ndarray:
    mixed = isinstance(values, list | tuple) and len(set(map(type, values))) > 1
    # NumPy would turn [1, "a"] into two strings.
    column = np.array(values, object) if mixed else to_host(values)
    if column.shape not in ((), (count,)):
        raise InputError(
            f"{name} has shape {column.shape}. Pass one value, or one for each of the "
            f"{count} vectors."
        )
    return np.broadcast_to(column, count)


def _within(name: str, column: np.ndarray, low: float, high: float, wanted: str) -> np.ndarray:
    numbers = as_numbers(name, column).astype(float)
    bad = ~((numbers >= low) & (numbers <= high))
    if bad.any():
        raise InputError(f"{name} of row {bad.argmax()} is {numbers[bad][0]}; it must be {wanted}.")
    return numbers
