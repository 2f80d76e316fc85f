"""LIBSVM's sparse text, with one label a row or many, and the Extreme Classification variant."""

import contextlib
import io
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from gpunb.errors import InputError

MOST_INDEX = 2**23 - 2

_ROW = re.compile(
    r"(?:[-+\d.eE]+(?:,\s*[-+\d.eE]+)*+\s+)?(?:qid:\d+\s+)?(?:\d+:[-+\w.]+(?:\s+|$))++"
)
_HEADER = re.compile(r"(\d+)\s+(\d+)\s+(\d+)")


@dataclass(frozen=True)
class SparseRows:
    features: sparse.csr_array  # its columns are the file's own indices
    first_index: int  # 1 in LIBSVM, unless the file uses 0
    labels: list[tuple[float, ...]]
    label_count: int | None  # if the file states it


def looks_like_libsvm(text: str) -> bool:
    lines = [line for raw in text[: 2**20].split("\n")[:50] if (line := _content(raw))]
    return 2 * sum(bool(_ROW.fullmatch(line)) for line in lines) >= len(lines) > 0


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
    if max(width, label_count or 0) > MOST_INDEX:
        raise InputError(f"{origin} announces more than {MOST_INDEX:,} features or labels.")
    last = width - 1 if header else MOST_INDEX
    try:
        features, labels = _load(rows, last, origin)
    except InputError:  # The format wants a row's indices in order, but not every writer obeys.
        features, labels = _load([(number, _tidied(line)) for number, line in rows], last, origin)
    for (number, _), row in zip(rows, labels, strict=True):
        if label_count is not None and not all(x % 1 == 0 <= x < label_count for x in row):
            raise InputError(
                f"{origin}, line {number}, has a label outside 0 to {label_count - 1}."
            )
    features.resize(len(rows), width or features.shape[1])
    first_index = int(not header and features.indices.all())
    return SparseRows(sparse.csr_array(features), first_index, labels, label_count)


def _load(rows: list[tuple[int, str]], last: int, origin: str) -> tuple[Any, list[Any]]:
    """scikit-learn names no line, so a fault is looked for in each half."""
    content = "\n".join(line or "0:0" for _, line in rows).encode()
    with contextlib.suppress(ValueError, OverflowError):
        features, labels = load_svmlight_file(io.BytesIO(content), multilabel=True, zero_based=True)
        if features.shape[1] <= last + 1 and np.isfinite([x for row in labels for x in row]).all():
            return features, labels
    for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]) if len(rows) > 1 else ():
        _load(half, last, origin)
    raise InputError(
        f"{origin}, line {rows[0][0]}, repeats an index, or has one past {last:,}, or is not "
        f"labels and then pairs, such as 3,7 1:0.5 12:1. It holds {rows[0][1][:40]!r}."
    )


def _tidied(line: str) -> str:
    parts = re.sub(r",\s+", ",", line).split()
    return " ".join(sorted(parts, key=lambda p: int(m[1]) if (m := re.match(r"(\d+):", p)) else -1))


def _content(line: str) -> str:
    return line.partition("#")[0].strip()
