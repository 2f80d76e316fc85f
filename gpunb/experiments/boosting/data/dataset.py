"""Features and targets, ready for an estimator."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from gpunb.display import Described, counted, numbered
from gpunb.errors import InputError
from gpunb.experiments.boosting.matrices import dense

MULTILABEL, MULTICLASS, REGRESSION = TASKS = ("multilabel", "multiclass", "regression")
MOST_DENSE_CELLS = 2**26
_MOST_NUMBERED_CLASSES = 100


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Described):
    """A matrix is a NumPy array, or SciPy's CSR if it is sparse and over MOST_DENSE_CELLS."""

    X: Any
    y: Any  # a matrix, or a vector for one target; None if `like` allowed a file without any
    feature_names: list[str]
    target_names: list[str]  # of y's columns
    notes: list[str] = field(default_factory=list)  # on what was dropped or encoded

    @property
    def task(self) -> str:
        """A guess: whole numbers are classes if they are few."""
        if self.y is None:
            raise InputError("This dataset has no targets, and so no task.")
        if self.y.ndim == 2:
            return MULTILABEL if self.y.dtype == np.uint8 else REGRESSION
        if self.y.dtype.kind in "fiu":
            distinct = len(np.unique(self.y))
            if (self.y % 1).any() or distinct > min(_MOST_NUMBERED_CLASSES, len(self.y) / 2 + 1):
                return REGRESSION
        return MULTICLASS

    @property
    def label_names(self) -> list[str]:
        """Of the classes, the labels or the real targets."""
        if self.y is not None and self.task == MULTICLASS:
            return list(map(str, np.unique(self.y)))
        return self.target_names

    def rows(self, chosen: Any) -> "Dataset":
        return replace(self, X=self.X[chosen], y=None if self.y is None else self.y[chosen])

    def describe(self) -> tuple[str, dict[str, str]]:
        title = f"{counted(self.X.shape[0], 'row')} of {counted(self.X.shape[1], 'feature')}"
        rows = {"features": listing(self.feature_names)}
        if self.y is not None:
            rows[f"{self.task}, {len(self.label_names):,}"] = listing(self.label_names)
        return title, rows | numbered("note", self.notes)


def listing(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + f", … {names[-1]}" * (len(names) > most)


def feature_matrix(matrix: Any) -> Any:
    """float32, unless that would round whole numbers: an estimator can then say what it loses."""
    sizes = np.abs(matrix.data if sparse.issparse(matrix) else matrix)
    is_large = np.max(sizes, initial=0, where=np.isfinite(sizes)) > 2**24
    return compact(matrix.astype(np.float64 if is_large else np.float32))


def target_array(y: Any) -> Any:
    """One column becomes a vector, whole numbers become integers, and 0/1 columns bytes."""
    if y.ndim == 2 and y.shape[1] == 1:
        y = dense(y, np)[:, 0]
    if y.ndim == 1:
        is_whole = y.dtype.kind == "f" and np.abs(y).max() < 2**53 and not (y % 1).any()
        return y.astype(np.int64) if is_whole else y
    values = y.data if sparse.issparse(y) else y
    if ((values == 0) | (values == 1)).all():
        return compact(y.astype(np.uint8))
    return dense(y, np).astype(np.result_type(y.dtype, np.float32))


def compact(matrix: Any) -> Any:
    if not sparse.issparse(matrix):
        return np.ascontiguousarray(matrix)
    rows, columns = matrix.shape
    return matrix.toarray(order="C") if rows * columns <= MOST_DENSE_CELLS else matrix.tocsr()
