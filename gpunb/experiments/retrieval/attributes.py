"""Checks what users say about their memories: when, how important, what kind, which episode."""

import datetime
import time
import warnings
from collections.abc import Iterable, Iterator, Set
from typing import Any

import numpy as np
import pandas as pd

from gpunb.device.arrays import to_host
from gpunb.errors import InputError, real_number, suggest
from gpunb.experiments.retrieval.layout import MOST_MODALITIES, NO_EPISODE, ROW, ids_of
from gpunb.experiments.retrieval.ledger import Label
from gpunb.experiments.retrieval.vectors import as_numbers

MODALITIES = {"text": 0, "audio": 1, "image": 2}
ANY_MODALITY = 2**MOST_MODALITIES - 1
LATEST_TIME = 1e18
_LATEST_LIKELY_TIME = 1e11

Facts = tuple[float, float, int, Label | None]  # timestamp, importance, modality, episode

_PLAIN_NUMBERS = {float, int, np.float64, np.float32, np.int64, np.int32}
_PLAIN_LABELS = {str, int, np.str_, np.int64, np.int32, np.uint8}
_PLAIN_MODALITIES: dict[Any, int] = {None: 0, **MODALITIES}
_PLAIN_MODALITIES |= {code: code for code in range(MOST_MODALITIES)}


def plain_memory(timestamp: Any, importance: Any, modality: Any, episode: Any) -> Facts | None:
    """One memory's facts, quickly. None if they need the general checks of `memories`."""
    timestamp = time.time() if timestamp is None else timestamp
    importance = 1.0 if importance is None else importance
    if (
        type(timestamp) in _PLAIN_NUMBERS
        and type(importance) in _PLAIN_NUMBERS
        and (modality is None or type(modality) in _PLAIN_LABELS)
        and (episode is None or type(episode) in _PLAIN_LABELS)
        and -LATEST_TIME <= timestamp <= _LATEST_LIKELY_TIME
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


def moment(now: Any) -> float:
    if isinstance(now, datetime.datetime | np.datetime64):
        return float(timestamps(now, 1)[0])
    return real_number("now", now, -LATEST_TIME, LATEST_TIME)


def timestamps(values: Any, count: int) -> np.ndarray:
    if values is None:
        return np.full(count, time.time())
    column = _one_each("timestamp", values, count)
    if column.dtype.kind == "M":
        column = column.astype("datetime64[us]").astype(object)
    if column.dtype == object and any(isinstance(value, datetime.datetime) for value in column):
        column = np.array([_unix_seconds(value) for value in column])
    seconds = _within("timestamp", column, -LATEST_TIME, LATEST_TIME, "Unix seconds or a datetime")
    if count and seconds.max() > _LATEST_LIKELY_TIME:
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
