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
_LONGEST = 80

Parts = dict[str, str]


class Dates(NamedTuple):
    seconds: np.ndarray  # Unix time, with UTC where no zone is named; NaN where it is no date
    doubts: dict[str, np.ndarray]  # what a cell must be, and the cells that are not


def is_date(text: str) -> bool:
    """Even one whose time zone cannot be read."""
    plain = _plain(text)
    starts = filter(None, (form.match(plain) for form in _FORMS))
    return any("hour" in _found(start) or start.end() == len(plain) for start in starts)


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
    written = [_iso(cell, day_first) for cell in cells]
    moments = pd.to_datetime(pd.Series(written), format="ISO8601", utc=True, errors="coerce")
    seconds = (moments - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()
    return Dates(seconds, doubts)


def _plain(text: str) -> str:
    return " ".join(text[:_LONGEST].lower().split())


def _parts_of(text: str) -> Parts:
    plain = _plain(text)
    match = next(filter(None, (form.fullmatch(plain) for form in _FORMS)), None)
    return _found(match) if match else {}


def _found(match: re.Match[str]) -> Parts:
    return {key: part for key, part in match.groupdict().items() if part}


def _iso(parts: Parts, day_first: bool) -> str:
    """Empty if they make no date."""
    if not parts:
        return ""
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
