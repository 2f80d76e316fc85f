"""Python's values in JSON's types, and back again.

Every value is stored in a plain form, which any reader of JSON can use. Where that loses its type,
an exact form such as `{"tuple": [1, 2]}` is stored as well.
"""

import contextlib
import datetime
import math
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from gpunb.errors import InputError
from gpunb.privacy import scrub
from gpunb.record.labels import label

_LARGEST_WHOLE_FLOAT = 2**53
_READERS: dict[str, Callable[[Any], Any]] = {
    "tuple": lambda items: tuple(map(_read, items)),
    "dict": lambda pairs: {_read(key): _read(item) for key, item in pairs},
    "float": float,
    "complex": complex,
    "decimal": Decimal,
    "fraction": lambda pair: Fraction(*pair),
    "bytes": lambda text: text.encode("latin-1"),
    "datetime": pd.Timestamp,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "nanoseconds": pd.Timedelta,
    "timedelta": lambda parts: datetime.timedelta(*parts),
}


def plain(value: Any) -> Any:
    """`value` in JSON's types, fit to be shared. What JSON has no type for becomes text."""
    value = _unwrapped(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, Mapping):
        return {scrub(label(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    return scrub(label(value))


def exact_forms(values: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Of those that need one, by their names or places."""
    forms = {}
    for place, value in values:
        if isinstance(value, str | int) or (stored := plain(value)) is None:
            continue
        if (form := _exact(value)) != stored and repr(_read(form)) != repr(stored):
            forms[scrub(str(place))] = form
    return forms


def restored(forms: Any) -> dict[str, Any]:
    """The values of what `exact_forms` gave. A type that a later gpunb added is left out."""
    values = {}
    try:
        for place, form in forms.items():
            with contextlib.suppress(KeyError):
                values[place] = _read(form)
    except (ArithmeticError, AttributeError, TypeError, ValueError) as fault:
        raise InputError(f"A record holds a malformed value: {str(fault)[:200]}") from None
    return values


def series_of(values: list[Any], *, beside_floats: bool = False) -> pd.Series:
    """As pandas would make it, except that neither a gap nor a float changes a whole number.

    `beside_floats` says that a NaN came from a column of floats, so it is no mere gap.
    """
    kinds = set(map(type, values))
    if int not in kinds:
        return pd.Series(values)
    whole = [value for value in values if type(value) is int]
    gaps = sum(_is_gap(value) for value in values) if len(kinds) > 1 else 0
    low, high = min(whole), max(whole)
    fits_float = max(-low, high) <= _LARGEST_WHOLE_FLOAT
    if len(whole) + gaps == len(values) and not (fits_float and beside_floats):
        for name in ("Int64", "UInt64"):
            if (limits := np.iinfo(name.lower())).min <= low and high <= limits.max:
                items = [value if type(value) is int else None for value in values]
                return pd.Series(items, dtype=name if gaps else name.lower())
    elif fits_float:
        return pd.Series([None if value is pd.NA else value for value in values])
    return pd.Series(values, dtype=object)


def _is_gap(value: Any) -> bool:
    return value is None or value is pd.NA or (isinstance(value, float) and math.isnan(value))


def _unwrapped(value: Any) -> Any:
    """Python's own type in place of an array library's, and None for pandas' gaps."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        if isinstance(value, np.datetime64 | np.timedelta64):  # `tolist` may give a bare count.
            value = (pd.Timestamp if isinstance(value, np.datetime64) else pd.Timedelta)(value)
        else:
            value = value.tolist()
    return None if value is pd.NA or value is pd.NaT else value


def _exact(value: Any) -> Any:
    match value := _unwrapped(value):
        case list():
            return list(map(_exact, value))
        case tuple():
            return {"tuple": list(map(_exact, value))}
        case Mapping():
            return {"dict": [[_exact_key(key), _exact(item)] for key, item in value.items()]}
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case complex():
            return {"complex": str(value)}
        case Decimal():
            return {"decimal": str(value)}
        case Fraction():
            return {"fraction": [value.numerator, value.denominator]}
        case bytes() if scrub(text := value.decode("latin-1")) == text:
            return {"bytes": text}
        case datetime.datetime():
            return {"datetime": value.isoformat()}
        case datetime.date():
            return {"date": value.isoformat()}
        case datetime.time():
            return {"time": value.isoformat()}
        case pd.Timedelta():
            return {"nanoseconds": value.value}
        case datetime.timedelta():
            return {"timedelta": [value.days, value.seconds, value.microseconds]}
    return plain(value)


def _exact_key(key: Any) -> Any:
    try:
        hash(_read(form := _exact(key)))
    except TypeError:  # such as a range, which is stored as a list
        return scrub(label(key))
    return form


def _read(form: Any) -> Any:
    if isinstance(form, dict):
        ((kind, content),) = form.items()
        return _READERS[kind](content)
    return list(map(_read, form)) if isinstance(form, list) else form
