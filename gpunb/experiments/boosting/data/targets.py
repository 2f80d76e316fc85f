"""How a table's columns become targets: classes, sets of labels or real numbers."""

import re
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from gpunb.errors import InputError
from gpunb.experiments.boosting.data.dataset import are_classes, compact, target_array
from gpunb.experiments.boosting.data.features import LIST_MARK, truths_of
from gpunb.experiments.boosting.matrices import dense, indicators
from gpunb.inputs.lists import is_list, numbers_in, words_in
from gpunb.inputs.tables import Table

Targets = tuple[Any, list[str], list[str]]  # y, the names of its columns, and notes

_PLURAL = re.compile(r".*(tags|labels|classes|categories|genres|topics|keywords)", re.IGNORECASE)
_CODES = re.compile(r".*(class|label|category|code)s?|.*ids", re.IGNORECASE)


def read_labels(
    table: Table, name: str, separator: str | None, known: list[str] | None, features: list[str]
) -> Targets | None:
    """One column as `y`, or None if it is to be read as numbers, like the columns `features`.

    `known` are the labels that an earlier file had.
    """
    gaps = table.gaps(name)
    if name in table.declared and not separator and not known:
        return _classes(table, name, gaps, may_be_numbers=separator is None)
    # Beside decimal points, 3,10 is no number.
    has_commas = "," in table.marks_shown([name]) and "." in table.marks_shown(features)
    is_marked = separator is not None or known or has_commas or _PLURAL.fullmatch(name)
    if not is_marked and table.holds_numbers(name):
        return _classes(table, name, gaps) if _would_merge(table, name) else None
    texts = table.texts(name)
    if separator == "":
        return _classes(table, name, (table.column(name).isna() | (texts == "")).to_numpy())
    gaps &= (texts.str.lower() != "none").to_numpy()  # the name of many a class
    distinct = set(texts[~gaps].unique())
    if distinct and all(map(is_list, distinct)):
        return _from_lists(table, name, gaps, separator, known)
    if separator := separator or (LIST_MARK if known else _separator(table, name, distinct)):
        rows = ([part.strip() for part in text.split(separator)] for text in texts.mask(gaps, ""))
        return _from_found_labels(table, name, [list(filter(None, row)) for row in rows], known)
    if table.holds_numbers(name):
        return _classes(table, name, gaps) if _would_merge(table, name) else None
    return _classes(table, name, gaps) if truths_of(table, name) is None else None


def from_numbers(table: Table, names: list[str], numeric: list[str], y: Any) -> Targets:
    """`y` holds the columns `numeric`. The others among `names` must be words such as yes."""
    if numeric != names:
        columns = dict(zip(numeric, dense(y, np).T, strict=True))
        y = np.column_stack([columns[n] if n in columns else _truths(table, n) for n in names])
    values = y.data if sparse.issparse(y) else y
    if np.isfinite(values).all():
        return target_array(y), names, []
    are_boxes = table.may_hold_boxes and len(names) > 1 and (np.isnan(values) | (values == 1)).all()
    for name, bad in zip(names, ~np.isfinite(dense(y, np)).T, strict=True):
        _require_targets(table, name, bad & (table.column(name).notna() | (not are_boxes)))
    note = "The targets hold only marks, so an empty cell counts as 0."
    return target_array(np.nan_to_num(y)), names, [note]


def from_label_sets(label_sets: list[list[str]], names: list[str]) -> Targets:
    strangers = {label for labels in label_sets for label in labels}.difference(names)
    note = f"{len(strangers):,} unknown labels, such as {min(strangers, default='')!r}, left out."
    return compact(indicators(label_sets, names)), names, [note] if strangers else []


def _classes(table: Table, name: str, gaps: np.ndarray, may_be_numbers: bool = False) -> Targets:
    _require_targets(table, name, gaps)
    codes, classes = pd.factorize(table.texts(name))
    is_whole = may_be_numbers and classes.str.fullmatch(r"0|-?[1-9]\d{0,14}").all()
    if is_whole and are_classes(y := np.array(list(map(int, classes)))[codes]):
        return y, [name], []
    return np.array(list(classes), str)[codes], [name], []


def _would_merge(table: Table, name: str) -> bool:
    """As numbers, 007 and 7 would be one class, and so would two codes too long for a float."""
    column = table.column(name)
    if column.dtype.kind == "f" and (column % 1).any() and not _CODES.fullmatch(name):
        return False
    codes = pd.Series(table.texts(name).unique()).str.replace(r"^\+|\.0*$", "", regex=True)
    if not codes.str.fullmatch(r"-?\d+(\.\d+)?").all():
        return False
    values = codes.astype(float)
    return bool(values.nunique() < codes.nunique() or values.abs().max() >= 2**53)


def _from_lists(
    table: Table, name: str, gaps: np.ndarray, separator: str | None, known: list[str] | None
) -> Targets:
    cells: list[object] = [
        [] if gap else cell for cell, gap in zip(table.column(name), gaps, strict=True)
    ]
    rows = [numbers_in(cell) for cell, gap in zip(cells, gaps, strict=True) if not gap]
    numbers = [row for row in rows if row is not None]
    are_numbers = len(numbers) == len(rows)
    if are_numbers and _are_positions(table, name, numbers, separator, known):
        y = table.lists(name)
        names = [f"{name}{place}" for place in range(1, y.shape[1] + 1)]
        return target_array(y), known if known and len(known) == len(names) else names, []
    words = list(map(words_in, cells))
    table.refuse(name, np.array([row is None for row in words]), "a whole and flat list")
    label_sets = [row or [] for row in words]
    if are_numbers:  # NumPy writes 3 and 7 as [3. 7.].
        label_sets = [re.sub(r"\.0*(?!\d)|;", " ", " ".join(row)).split() for row in label_sets]
    return _from_found_labels(table, name, label_sets, known)


def _are_positions(
    table: Table, name: str, rows: list[np.ndarray], separator: str | None, known: list[str] | None
) -> bool:
    """Whether lists of numbers have a place for each target, or else name labels by number."""
    if known:
        return not any(label.isdecimal() for label in known) and any(map(len, rows))
    values, lengths = np.concatenate(rows), set(map(len, rows))
    are_marks = np.isin(values, (0, 1)).all()
    repeats = any(len(set(row)) < len(row) for row in rows)
    if (values % 1).any() or (are_marks and repeats):
        return True
    if len(lengths) > 1 or max(lengths) < 2:
        return False
    if are_marks or (repeats and not separator):
        return True
    if separator or _PLURAL.fullmatch(name) or _CODES.fullmatch(name):
        return False
    if table.texts(name).str.contains(".", regex=False).any():
        return True
    raise InputError(
        f"Column {name!r} of {table.origin} holds lists such as {table.texts(name).max()[:40]!r}: "
        'labels by number, or real targets? Pass separator="," for labels. Write real targets '
        "with a decimal point, or give each a column."
    )


def _from_found_labels(
    table: Table, name: str, label_sets: list[list[str]], known: list[str] | None
) -> Targets:
    if not (found := known or sorted({label for labels in label_sets for label in labels})):
        raise InputError(f"No row of {table.origin} has a label in {name!r}.")
    return from_label_sets(label_sets, found)


def _separator(table: Table, name: str, texts: set[str]) -> str | None:
    """Only | is taken on trust: a comma or a space may be part of a class's name."""
    if any(LIST_MARK in text for text in texts):
        return LIST_MARK
    for mark in ";,/ ":
        marked = sorted(text for text in texts if mark in text)
        made_of_others = sum(any(part in texts for part in text.split(mark)) for text in marked)
        if marked and (mark in ";," or _PLURAL.fullmatch(name) or made_of_others > len(marked) / 2):
            raise InputError(
                f"Column {name!r} of {table.origin} holds {marked[0][:40]!r}: one class, or "
                f'several labels? Pass separator="{mark}" for labels, or separator="" for classes.'
            )
    return None


def _truths(table: Table, name: str) -> np.ndarray:
    if (truths := truths_of(table, name)) is None:
        raise InputError(
            f"The target {name!r} of {table.origin} holds text. Several targets must be numbers, "
            "or 0 and 1. For classes, name one column."
        )
    return truths


def _require_targets(table: Table, name: str, bad: Any) -> None:
    if bad.any():
        written = table.texts(name).iloc[row := int(bad.argmax())]
        advice = f' If {written!r} is a class, pass separator="".' * (written not in ("", "?"))
        raise InputError(
            f"{table.place(row, name)} has no target, or an infinite one. Fill it in, or remove "
            f"the row.{advice}"
        )
