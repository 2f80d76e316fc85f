"""Numbers written with a decimal point or a decimal comma, and the words for a missing one."""

from collections import Counter

import numpy as np
import pandas as pd

MISSING = frozenset(["", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none"])

_SIGN = "[-+\u2212]?"
# For each decimal mark, what may stand between thousands, and how a number then looks.
_GROUPING = {".": "[,' \u2019\xa0\u202f]", ",": "[.' \u2019\xa0\u202f]"}
_NUMBERS = {
    mark: rf"{_SIGN}(?:(?i:inf|infinity)|(?:(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"
    rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE]{_SIGN}\d+)?)"
    for mark, group in _GROUPING.items()
}
NUMBER = f"(?:{'|'.join(_NUMBERS.values())})"


def marks_shown(texts: pd.Series) -> Counter[str]:
    """How many are numbers with one decimal mark only. 12 and 1,200 show neither."""
    point, comma = (texts.str.fullmatch(pattern) for pattern in _NUMBERS.values())
    return +Counter({".": (point & ~comma).sum(), ",": (comma & ~point).sum()})


def likely_mark(shown: Counter[str]) -> str:
    return "," if shown[","] > shown["."] else "."


def to_numbers(texts: pd.Series, mark: str) -> np.ndarray:
    """NaN where a text is no number."""
    plain = texts.str.replace(_GROUPING[mark], "", regex=True).str.replace(mark, ".")
    chosen = plain.where(texts.str.fullmatch(_NUMBERS[mark]), texts).str.replace("\u2212", "-")
    return pd.to_numeric(chosen, errors="coerce").to_numpy(float, na_value=np.nan)


def unclear_numbers(texts: pd.Series, shown: Counter[str], delimiter: str) -> np.ndarray:
    """The cells such as 1,200 whose meaning neither their column nor the marks `shown` settle."""
    unclear = texts.str.fullmatch(rf"{_SIGN}[1-9]\d{{0,2}}[.,]\d{{3}}").to_numpy(bool)
    if not unclear.any() or likely_mark(shown) in marks_shown(texts) or set(shown) == {"."}:
        return np.zeros_like(unclear)
    # Between semicolons, or beside 950, a point may well mark thousands.
    may_group = delimiter == ";" or texts.str.fullmatch(rf"{_SIGN}\d{{1,3}}").any()
    points = unclear & texts.str.contains(".", regex=False).to_numpy(bool)
    if not shown:
        return unclear if may_group and delimiter in ";\t" else unclear & ~points
    return unclear if len(shown) > 1 else points & (not may_group)


def number_text(value: float) -> str:
    return f"{value:.15g}"
