"""LIBSVM's sparse text, with one label a row or many, and the Extreme Classification variant."""

import re
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from gpunb.errors import InputError

MOST_INDEX = 2**23 - 2

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_PAIR = rf"\d+:(?:{_NUMBER}|[-+]?inf|nan)"
_ROW = re.compile(
    rf"(?:({_NUMBER}(?:,\s*{_NUMBER})*+)(?:\s+|$))?(?:qid:\d+\s+)?((?:{_PAIR}(?:\s+|$))*+)", re.I
)
_HEADER = re.compile(r"(\d+)\s+(\d+)\s+(\d+)")


@dataclass(frozen=True)
class SparseRows:
    features: sparse.csr_array  # its columns are the file's own indices
    first_index: int  # 1 in LIBSVM, unless the file uses 0
    labels: list[list[float]]
    label_count: int | None  # if the file states it


def looks_like_libsvm(text: str) -> bool:
    lines = [line for raw in text[: 2**20].split("\n")[:50] if (line := _content(raw))]
    rows = [row for line in lines if (row := _ROW.fullmatch(line)) and row[2]]
    return 2 * len(rows) >= len(lines) > 0


def parse_libsvm(text: str, origin: str) -> SparseRows:
    """A first line of "rows features labels" marks the Extreme Classification format."""
    lines = [
        (number, _content(raw))
        for number, raw in enumerate(text.split("\n"), 1)
        if not raw.lstrip().startswith("#")
    ]
    filled = [(number, line) for number, line in lines if line]
    header = _HEADER.fullmatch(filled[0][1]) if filled else None
    stated_rows, width, label_count = map(int, header.groups()) if header else (0, 0, None)
    rows = filled[bool(header) :]
    if header and len(rows) != stated_rows:  # A row with no label and no feature is a blank line.
        below = [(number, line) for number, line in lines[:-1] if number > filled[0][0]]
        rows = below + rows[-1:] * bool(lines[-1][1])
        if len(rows) != stated_rows:
            raise InputError(
                f"{origin} announces {stated_rows:,} rows, but has {len(filled) - 1:,}. "
                "It may be cut short: copy it again."
            )
    if not rows:
        raise InputError(f"{origin} has no rows.")
    labels, pairs = [], []
    for number, line in rows:
        if not (row := _ROW.fullmatch(line)):
            raise InputError(
                f"{origin}, line {number}, holds {line[:40]!r}. "
                "A row must be labels and then pairs, such as 3,7 1:0.5 12:1."
            )
        labels.append([float(label) for label in row[1].split(",")] if row[1] else [])
        pairs.append(np.array(row[2].replace(":", " ").split(), float).reshape(-1, 2))
        indices, last = pairs[-1][:, 0], min(width - 1, MOST_INDEX) if header else MOST_INDEX
        if len(indices) and (indices.max() > last or len(set(indices)) < len(indices)):
            raise InputError(
                f"{origin}, line {number}, repeats an index, or has one past {last:,}."
            )
        if label_count is not None and not all(x % 1 == 0 <= x < label_count for x in labels[-1]):
            raise InputError(
                f"{origin}, line {number}, has a label outside 0 to {label_count - 1}."
            )
    if max(width, label_count or 0) > MOST_INDEX:
        raise InputError(f"{origin} announces more than {MOST_INDEX:,} features or labels.")
    indices, values = np.concatenate(pairs).T
    starts = np.r_[0, np.cumsum([len(each) for each in pairs])]
    shape = len(rows), width or int(indices.max(initial=0)) + 1
    features = sparse.csr_array((values, indices.astype(np.int32), starts), shape=shape)
    return SparseRows(features, int(not header and indices.all()), labels, label_count)


def _content(line: str) -> str:
    return line.partition("#")[0].strip()
