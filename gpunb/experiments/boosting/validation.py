"""Checks the `y` and weights that users pass, and turns them into numbers."""

import reprlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from gpunb.errors import InputError, real_number
from gpunb.experiments.boosting.matrices import (
    Matrix,
    dense,
    indicators,
    on_host,
    with_mask,
)
from gpunb.experiments.boosting.settings import BINARY, SOFTMAX

_MOST_WEIGHT = 1e100

LARGEST_TARGET = 1e15
_SETS = (set, frozenset, list, tuple, np.ndarray)


def unmasked(values: Any, name: str) -> Any:
    """`values` on the host. Conversion would drop a mask, and take what lies under it for data."""
    masked = with_mask(values)
    if np.ma.is_masked(masked):
        row = np.argwhere(np.atleast_1d(masked.mask))[0, 0]
        raise InputError(f"{name} is masked in row {row}. Drop that row, or fill it.")
    return on_host(values)


def checked_weights(weights: Any, rows: int, name: str) -> np.ndarray:
    if weights is None:
        return np.ones(rows)
    weights = np.full(rows, weights) if np.isscalar(weights) else unmasked(weights, name)
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name=name)
    if weights.shape != (rows,):
        raise InputError(f"{name} has the shape {weights.shape}, but there are {rows:,} rows.")
    if weights.min() < 0:
        raise InputError(f"{name} is negative in row {weights.argmin()}. Weights start at 0.")
    if weights.max() > _MOST_WEIGHT:
        raise InputError(f"{name} is over {_MOST_WEIGHT:g} in row {weights.argmax()}. Rescale it.")
    if not weights.any():
        raise InputError(f"{name} is zero in every row. Give some row a weight above zero.")
    return weights


@dataclass(frozen=True)
class Labels:
    """What a classifier's outputs stand for."""

    classes: np.ndarray
    is_multilabel: bool

    @classmethod
    def of(cls, y: Any) -> "Labels":
        """`y` is from `class_targets`."""
        if isinstance(y, list):
            names = {label for labels in y for label in labels}
            if not names:
                raise InputError("No row of y has a label.")
            return cls(_sorted(np.array(list(names), object)), True)
        if y.ndim == 2:
            return cls(np.arange(y.shape[1]), True)
        classes = _sorted(y)
        if len(classes) < 2:
            raise InputError(
                f"y holds only one class, {classes.tolist()[0]!r}. A classifier needs two."
            )
        if any(isinstance(name, str) and "|" in name for name in classes):
            warnings.warn(
                "Some classes contain '|', and each is taken as one class. If they are lists of "
                "labels, pass sets, as in [set(tags.split('|')) for tags in y].",
                stacklevel=5,
            )
        return cls(classes, False)

    @property
    def loss(self) -> str:
        return BINARY if self.is_multilabel or len(self.classes) == 2 else SOFTMAX

    @property
    def outputs(self) -> int:
        return 1 if self.loss == BINARY and not self.is_multilabel else len(self.classes)

    def encode(self, y: Any, name: str) -> Matrix:
        """Labels in sets that are not among the classes are left out."""
        if self.is_multilabel != (isinstance(y, list) or y.ndim == 2):
            kind = "several labels" if self.is_multilabel else "one class"
            raise InputError(f"{name} must give {kind} for each row, as the training y does.")
        if isinstance(y, list):
            return indicators(y, self.classes.tolist())
        if y.ndim == 2:
            require_width(y, self.outputs, name)
            return y
        numbers = pd.Index(self.classes.astype(object)).get_indexer(y.astype(object))
        if (numbers < 0).any():
            raise InputError(
                f"{name} holds {y.tolist()[numbers.argmin()]!r}, which the training y does not. "
                "Split the rows so that training sees every class."
            )
        return numbers.astype(np.int32)[:, None]


def class_factors(
    class_weight: Any, labels: Labels, y: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The factor on each class's rows. `y` holds each row's place among the classes."""
    classes = labels.classes.tolist()
    if labels.is_multilabel:
        raise InputError(
            "class_weight needs one class for each row. With several labels, weigh whole rows "
            "by sample_weight."
        )
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(y.ravel(), weights, len(classes))
        return totals.mean() / totals
    if not isinstance(class_weight, Mapping):
        raise InputError(
            'class_weight must be "balanced", a dict from classes to weights, or None, '
            f"not {class_weight!r}."
        )
    for name in class_weight.keys() - set(classes):
        raise InputError(
            f"class_weight names {name!r}, which y does not hold. Its classes are "
            f"{reprlib.repr(classes)}."
        )
    return np.array(
        [real_number(f"class_weight[{name!r}]", class_weight.get(name, 1), 0) for name in classes]
    )


def class_targets(y: Any, name: str, *, expects_sets: bool = False) -> Any:
    """A vector of classes, a 0/1 matrix, or a list of sets of labels."""
    y = unmasked(y, name)
    if _holds_label_sets(y, expects_sets):
        return [set(labels) for labels in y]
    if not sparse.issparse(y):
        y = _as_array(y, name)
    y = check_array(y, accept_sparse="csr", ensure_2d=False, dtype=None, input_name="y")
    if y.ndim == 2 and y.shape[1] == 1:
        y = column_or_1d(dense(y, np), warn=True)
    if y.ndim == 1:
        _sorted(y)
        if y.dtype == object and not isinstance(y[0], str):
            raise InputError(
                f"Unknown label type: {name} holds objects of type {type(y[0]).__name__}. "
                "Convert it with .astype(str) or .astype(int)."
            )
        check_classification_targets(y)
        return y
    values = y.data if sparse.issparse(y) else y
    is_plain = values.dtype.kind in "bu" and values.max(initial=0) <= 1
    if not is_plain and (odd := (values != 0) & (values != 1)).any():
        raise InputError(
            f"Unknown label type: {name} has {y.shape[1]} columns, so it must hold only 0 and 1, "
            f"but it holds {values[odd][0]}. For real targets, use SketchBoostRegressor."
        )
    return y.astype(np.uint8, copy=False)


def real_targets(y: Any, name: str) -> np.ndarray:
    y = unmasked(y, name)
    y = y.toarray() if sparse.issparse(y) else y
    try:
        y = check_array(y, ensure_2d=False, dtype=[np.float64, np.float32], input_name="y")
    except ValueError as error:
        raise InputError(f"{name} must be finite numbers. {error}") from None
    if max(y.max(), -y.min()) > LARGEST_TARGET:
        raise InputError(f"{name} holds values beyond ±{LARGEST_TARGET:g}. Rescale it.")
    return y


def require_width(y: Matrix, outputs: int, name: str) -> None:
    if y.shape[1] != outputs:
        raise InputError(f"{name} has {y.shape[1]} columns, and the training y has {outputs}.")


def _as_array(y: Any, name: str) -> np.ndarray:
    if isinstance(y, pd.DataFrame | pd.Series):
        array = y.infer_objects().to_numpy()
    else:
        array = np.asarray(y)
        if array.dtype.kind == "T" or (array.dtype.kind == "U" and isinstance(y, list | tuple)):
            array = np.array(y, object)  # or NumPy would turn a NaN among texts into "nan"
    if array.dtype.kind in "fO" and (gaps := np.atleast_1d(pd.isna(array))).any():
        raise InputError(f"{name} contains NaN in row {np.argwhere(gaps)[0, 0]}. Drop that row.")
    return array


def _holds_label_sets(y: Any, expected: bool) -> bool:
    """A list of equally long lists of numbers is a matrix, unless sets are expected."""
    is_column = isinstance(y, pd.Series | np.ndarray) and y.ndim == 1 and y.dtype == object
    if not (is_column or isinstance(y, list | tuple)) or not len(y):
        return False
    if not all(isinstance(row, _SETS) for row in y):
        return False
    has_text = any(isinstance(label, str) for row in y for label in row)
    are_sets = any(isinstance(row, set | frozenset) for row in y)
    return expected or has_text or are_sets or len(set(map(len, y))) > 1


def _sorted(labels: np.ndarray) -> np.ndarray:
    try:
        return np.unique(labels)
    except TypeError:
        raise InputError("Unknown label type: y mixes text and numbers. Use one kind.") from None
