"""Dates as people and spreadsheets write them. The order of day and month is never guessed."""

import contextlib
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_TIME = (
    r"(?:(?:,? (?:at )?|t)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[ap])?(?(half)\.?m\.?) ?(?P<zone>z|utc|gmt|[-+]\d\d(?::?\d\d)?)?)?"
)
_FORMS = [
    re.compile(f"{_WEEKDAY}{date}{_TIME}", re.ASCII)
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        rf"(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<other>\d\d?)(?P=mark) ?{_YEAR}",
        rf"{_DAY}[- ]{_MONTH},?[- ]{_YEAR}",
        rf"{_MONTH} {_DAY},? {_YEAR}",
    )
]
# Such as 20260131T0930Z, which pandas reads as it stands.
_OTHER_ISO = re.compile(r"(?P<iso>\d{4}[-\d]{3,6}(?:[T ][\d:.]+(?P<zone>Z|[-+][\d:]+)?)?)")
_LONGEST = 80

Parts = dict[str, str]


class Dates(NamedTuple):
    seconds: np.ndarray  # Unix time, with UTC where no zone is named; NaN where it is no date
    doubts: dict[str, np.ndarray]  # what a cell must be, and the cells that are not


def is_date(text: str) -> bool:
    """Or begins with one, whatever follows it."""
    plain = _plain(text)
    starts = filter(None, (form.match(plain) for form in _FORMS))
    return any(
        not re.match(r"[.]?\d", plain[start.end() :]) or "hour" in _found(start) for start in starts
    )


def seconds_of(moments: pd.Series) -> np.ndarray:
    """Of datetimes or ISO 8601 texts."""
    known = pd.to_datetime(moments, format="ISO8601", utc=True, errors="coerce")
    return np.asarray((known - pd.Timestamp(0, tz="UTC")).dt.total_seconds())


def read_dates(texts: list[str]) -> Dates:
    cells = list(map(_parts_of, texts))
    first, other = (np.array([int(c.get(key, 0)) for c in cells]) for key in ("first", "other"))
    # No country writes the month first with dots.
    shows_day_first = (first > 12) | np.array([cell.get("mark") == "." for cell in cells])
    day_first, month_first = bool(shows_day_first.any()), bool((other > 12).any())
    has_zone = np.array(["zone" in cell for cell in cells])
    doubts = {
        "a date whose year has four digits": np.array([len(c.get("year", "")) == 2 for c in cells]),
        "a date with its day first, as others in the column have it": (other > 12) & day_first,
        "a date like 2026-01-31 09:30, since nothing shows whether the day or the month is first": (
            (first != other) & (not day_first and not month_first)
        ),
        "a date with a time zone, as others in the column have one": (
            ~has_zone & has_zone.any() & np.array(list(map(bool, cells)))
        ),
    }
    return Dates(seconds_of(pd.Series([_iso(cell, day_first) for cell in cells])), doubts)


def _plain(text: str) -> str:
    return " ".join(text[:_LONGEST].lower().split())


def _parts_of(text: str) -> Parts:
    plain = _plain(text)
    match = next(filter(None, (form.fullmatch(plain) for form in _FORMS)), None)
    if match:
        return _found(match)
    other = _OTHER_ISO.fullmatch(text.strip())
    return _found(other) if other else {}


def _found(match: re.Match[str]) -> Parts:
    return {key: part for key, part in match.groupdict().items() if part}


def _iso(parts: Parts, day_first: bool) -> str:
    """Empty if they make no date."""
    if not parts or "iso" in parts:
        return parts.get("iso", "")
    if "first" in parts:
        day, month = (parts["first"], parts["other"])[:: 1 if day_first else -1]
    else:
        day, month = parts["day"], parts["month"]
        with contextlib.suppress(ValueError):
            month = str(_MONTHS.index(month) + 1)
    hour = int(parts.get("hour", 0))
    if "half" in parts:
        if not 1 <= hour <= 12:
            return ""
        hour = hour % 12 + 12 * (parts["half"] == "p")
    time = f"{hour:02}:{parts.get('minute', '00')}:{parts.get('second', '00').replace(',', '.')}"
    zone = parts.get("zone", "z")
    return f"{parts['year']}-{month:0>2}-{day:0>2}T{time}{'Z' if zone.isalpha() else zone}"
