"""Checks what users say about their memories: when, how important, what kind, which episode."""

import datetime
import time
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from gpunb.errors import InputError, real_number, suggest
from gpunb.experiments.retrieval.layout import NO_EPISODE
from gpunb.experiments.retrieval.vectors import as_numbers, to_host

MODALITIES = {"text": 0, "audio": 1, "image": 2}
MOST_MODALITIES = 16
ANY_MODALITY = 2**MOST_MODALITIES - 1
LATEST_TIME = 1e18

Episodes = dict[int | str, int]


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
    if count and isinstance(column[0], datetime.datetime):
        column = np.array([_unix_seconds(value) for value in column])
    seconds = _within("timestamp", column, -LATEST_TIME, LATEST_TIME, "Unix seconds or a datetime")
    if count and seconds.max() > 1e11:
        warnings.warn(
            "Timestamps are in seconds, but these look like milliseconds or finer.", stacklevel=3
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


def episodes(values: Any, count: int, known: Episodes) -> tuple[np.ndarray, Episodes]:
    """Each row's episode code, and the codes that `known` lacks."""
    positions, labels = _distinct("episode", _one_each("episode", values, count))
    added: Episodes = {}
    codes = [
        known[label] if label in known else added.setdefault(label, len(known) + len(added))
        for label in map(episode_label, labels)
    ]
    # factorize gives a missing value the position -1.
    return np.array([*codes, NO_EPISODE], np.int32)[positions], added


def episode_label(label: Any) -> int | str:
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
    return isinstance(value, int | float | np.integer | np.floating) and float(value).is_integer()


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
    numbers = as_numbers(name, column.tolist() if column.dtype == object else column).astype(float)
    bad = ~((numbers >= low) & (numbers <= high))
    if bad.any():
        raise InputError(f"{name} of row {bad.argmax()} is {numbers[bad][0]}; it must be {wanted}.")
    return numbers
