"""Dates as people and spreadsheets write them. pandas reads them, but is left nothing to guess."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

LATEST_LIKELY_TIME = 1e11  # Unix seconds, in the year 5138. More is probably milliseconds.

_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_MONTH = rf"(?:{_MONTHS})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_NUMBERED = r"(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<other>\d\d?)(?P=mark) ?"
_DATE = re.compile(
    r"(?:\d{4}[-/.](?:0?\d|1[0-2])[-/.]\d\d?"
    rf"|(?:{_NUMBERED}|{_DAY}[- ]{_MONTH},?[- ]|{_MONTH} {_DAY},? )(?P<year>\d{{4}}|\d\d))(?!\.?\d)"
)
_TIME = r"(?:,? (?:at )?|t)\d[\d:]*(?:[.,]\d+)?(?: ?[ap]m)? ?(?P<zone>z|utc|gmt|[-+][\d:]+)?"
_FRILLS = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?<=[ap])\.(?=m)|(?<=m)\.")


class Dates(NamedTuple):
    seconds: np.ndarray  # Unix time, with UTC where no zone is named; NaN where it is no date
    doubts: dict[str, np.ndarray]  # what a cell must be, and the cells that are not


def is_date(text: str) -> bool:
    """Or begins with one, whatever follows it."""
    return bool(_DATE.match(_plain(text)))


def seconds_of(moments: pd.Series) -> np.ndarray:
    known = pd.to_datetime(moments, format="mixed", utc=True, errors="coerce")
    return np.asarray((known - pd.Timestamp(0, tz="UTC")).dt.as_unit("us").dt.total_seconds())


def read_dates(texts: list[str]) -> Dates:
    cells = pd.Series(map(_plain, texts), dtype=object)
    parts = cells.str.extract(rf"^(?P<all>(?:{_DATE.pattern}|\d{{8}})(?:{_TIME})?|\d{{4}}-\d\d)$")
    first, other = (parts[key].astype(float).fillna(0).to_numpy() for key in ("first", "other"))
    # No country writes the month first with dots.
    day_first = bool((first > 12).any() or (parts["mark"] == ".").any())
    has_zone = parts["zone"].notna().to_numpy()
    doubts = {
        "a date whose year has four digits": (parts["year"].map(str).str.len() == 2).to_numpy(),
        "a date with its day first, as others in the column have it": (other > 12) & day_first,
        "a date like 2026-01-31 09:30, since nothing shows whether the day or the month is first": (
            (first != other) & (not day_first and not (other > 12).any())
        ),
        "a date with a time zone, as others in the column have one": (
            ~has_zone & has_zone.any() & parts["all"].notna().to_numpy()
        ),
    }
    order = r"\4-\3-\1" if day_first else r"\4-\1-\3"
    ordered = cells.str.replace(rf"^{_NUMBERED}(\d{{4}})", order, regex=True)
    ordered = ordered.str.replace(r"(?<=\d),(?=\d)", ".", regex=True)  # pandas 2 stops at a comma.
    return Dates(seconds_of(ordered.str.upper().where(parts["all"].notna())), doubts)


def _plain(text: str) -> str:
    return _FRILLS.sub("", " ".join(text[:80].lower().split()))
