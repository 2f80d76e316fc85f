"""A list in one cell, as Python, NumPy, PyTorch, pandas, JSON and Postgres write it."""

import re

import numpy as np

_LIST = re.compile(
    r"\[(.*)\]|\{(.*)\}|\((?=[^,]*,)(.*)\)|(?:set)?\(()\)|[\w.]+\(\[(.*)\](?:,\s*\w+=.*)?\)", re.S
)
_SCALAR = re.compile(r"(?:np|numpy)\.(?:(True|False)_|\w+\(('.*?'|[^()]*)\))")
_ITEM = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^,\s][^,]*)""")
_TRUTHS = {"True": "1", "true": "1", "t": "1", "False": "0", "false": "0", "f": "0"}


def inside_of(cell: object) -> str | None:
    """What stands between a written list's brackets. None if the cell is no such list."""
    match = _LIST.fullmatch(cell.strip()) if isinstance(cell, str) else None
    return _SCALAR.sub(r"\1\2", match[match.lastindex or 0]).strip() if match else None


def is_list(cell: object) -> bool:
    return isinstance(cell, np.ndarray | list) or inside_of(cell) is not None


def numbers_in(cell: object) -> np.ndarray | None:
    """None unless it lists finite numbers, or truth values. The brackets may be left out."""
    if isinstance(cell, str):
        text = cell if (inside := inside_of(cell)) is None else inside
        # Commas are decimal if something else separates the numbers, and none has a point.
        items = [] if "." in text else re.split(r"\s*[,;]?\s+|;", text)
        if len(items) < 2 or any(item.count(",") > 1 for item in items):
            items = re.sub("[,;]", " ", text).split()
        cell = items if "." in text else [_TRUTHS.get(i, i.replace(",", ".")) for i in items]
    elif np.asarray(cell).dtype.kind not in "fiub":
        return None
    try:
        values = np.asarray(cell, float)
    except (TypeError, ValueError):
        return None
    return values if values.ndim == 1 and np.isfinite(values).all() else None


def words_in(cell: object) -> list[str] | None:
    """None unless it is a flat and whole list. NumPy shortens a long one with three dots."""
    if isinstance(cell, np.ndarray | list):
        return None if any(np.ndim(item) or item is None for item in cell) else list(map(str, cell))
    if (inside := inside_of(cell)) is None:
        return None
    items = _ITEM.findall(inside)
    if any(re.search(r"^[:(]|[\[{]|\.\.\.", bare) for *_, bare in items):
        return None
    return [re.sub(r"\\(.)", r"\1", "".join(item)).strip() for item in items]
