"""Features and targets, ready for an estimator."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from gpunb.display import Described, counted, listing, numbered
from gpunb.errors import InputError
from gpunb.experiments.boosting.matrices import dense

MULTILABEL, MULTICLASS, REGRESSION = TASKS = ("multilabel", "multiclass", "regression")
MOST_DENSE_CELLS = 2**26
_MOST_NUMBERED_CLASSES = 100


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Described):
    """Features and targets, ready for an estimator. `load_dataset` makes one from a file.

    A matrix is a NumPy array, or SciPy's CSR if the file is sparse and it has over 2²⁶ cells.

    Attributes:
        X: The features, as rows × features. From a file they are float32, or float64 if that
            would round whole numbers.
        y: A vector for one target, and otherwise a matrix. None if the file had no targets,
            which `like` allows.
        feature_names: The names of the columns of `X`.
        target_names: The names of the columns of `y`.
        notes: Sentences that say which lines and columns were dropped or encoded.
        source: How the file was understood: its rows, delimiter, header and target columns.

    Example:
        >>> import numpy as np
        >>> data = Dataset(np.eye(3), np.array(["a", "b", "a"]), ["u", "v", "w"], ["kind"])
        >>> data.task, data.label_names
        ('multiclass', ['a', 'b'])
    """

    X: Any
    y: Any
    feature_names: list[str]
    target_names: list[str]
    notes: list[str] = field(default_factory=list)
    source: str = ""

    @property
    def task(self) -> str:
        """A guess at the task: "multilabel", "multiclass" or "regression".

        A column of at most 100 distinct whole numbers that repeat counts as classes.
        """
        if self.y is None:
            raise InputError("This dataset has no targets, and so no task.")
        if self.y.ndim == 2:
            return MULTILABEL if self.y.dtype == np.uint8 else REGRESSION
        return MULTICLASS if are_classes(self.y) else REGRESSION

    @property
    def label_names(self) -> list[str]:
        """The names of the classes, of the labels, or of the real targets."""
        if self.y is not None and self.task == MULTICLASS:
            return list(map(str, np.unique(self.y)))
        return self.target_names

    def rows(self, chosen: Any) -> "Dataset":
        """Select some rows.

        Args:
            chosen: A slice, an array of row numbers, or a boolean mask.

        Returns:
            A dataset of those rows, with the same names and notes.

        Example:
            >>> data.rows(slice(2)).y.tolist()
            ['a', 'b']
        """
        return replace(self, X=self.X[chosen], y=None if self.y is None else self.y[chosen])

    def describe(self) -> tuple[str, dict[str, str]]:
        """Return the title and the named lines that a notebook shows for this dataset."""
        title = f"{counted(self.X.shape[0], 'row')} of {counted(self.X.shape[1], 'feature')}"
        rows = {"read from": self.source} if self.source else {}
        rows["features"] = listing(self.feature_names)
        if self.y is not None:
            rows[f"{self.task}, {len(self.label_names):,}"] = listing(self.label_names)
        return title, rows | numbered("note", self.notes)


def are_classes(y: np.ndarray) -> bool:
    most = min(_MOST_NUMBERED_CLASSES, len(y) / 2 + 1)
    return y.dtype.kind not in "fiu" or not ((y % 1).any() or len(np.unique(y)) > most)


def feature_matrix(matrix: Any) -> Any:
    """float32, unless that would round whole numbers: an estimator can then say what it loses."""
    values = matrix.data if sparse.issparse(matrix) else matrix
    is_large = np.isfinite(values[(values > 2**24) | (values < -(2**24))]).any()
    dtype = np.float64 if is_large else np.float32
    return compact(matrix.astype(dtype)) if sparse.issparse(matrix) else matrix.astype(dtype, "C")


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
