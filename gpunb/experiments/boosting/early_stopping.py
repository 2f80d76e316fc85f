"""The validation set that decides when a fit stops, and warnings about what it shows."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from gpunb.errors import InputError
from gpunb.experiments.boosting.matrices import Matrix, single
from gpunb.experiments.boosting.problem import Problem
from gpunb.experiments.boosting.settings import SQUARED

_SAMPLE_ROWS, _SAMPLE_COLUMNS = 512, 16
# Kolmogorov-Smirnov distances. Targets may drift further, as they do in a split by time.
_FEATURE_DISTANCE, _TARGET_DISTANCE = 0.25, 0.5
_BEYOND_CHANCE = 2.2  # Two samples of one distribution exceed this once in 8,000 times.
_LEAST_GAPS = 0.1
_NOTABLE_IMPORTANCE = 0.25


def unpacked(eval_set: Any) -> Sequence[Any]:
    if isinstance(eval_set, list) and len(eval_set) == 1:  # as XGBoost and LightGBM take it
        eval_set = eval_set[0]
    is_sequence = isinstance(eval_set, tuple | list) and len(eval_set) in (2, 3)
    if not is_sequence or isinstance(eval_set[0], tuple | dict):
        raise InputError("eval_set must be one validation set: (X, y), or (X, y, weights).")
    return eval_set


def warn_if_unlike_training(problem: Problem, model: Any) -> None:
    """A pipeline transforms X but not a validation set, which only the values can show."""
    if not problem.validates:
        return
    training, validation = problem.parts
    importances = model.feature_importances_
    used = np.argsort(-importances, kind="stable")[:_SAMPLE_COLUMNS]
    unlike = used[_differ(training.features, validation.features, used, _FEATURE_DISTANCE)]
    if importances[unlike].sum() > _NOTABLE_IMPORTANCE * importances[used].sum():
        names = getattr(model, "feature_names_in_", range(len(importances)))
        warnings.warn(
            f"Feature {names[unlike[0]]!r} is distributed differently in the validation rows and "
            "the training rows, so early stopping may keep the wrong trees. A pipeline does not "
            "transform a validation set unless told to: set validation_fraction instead, or pass "
            'X_val and y_val to Pipeline(..., transform_input=["X_val"]).',
            stacklevel=3,
        )
    elif problem.shape.loss == SQUARED:
        some = np.arange(min(problem.shape.outputs, _SAMPLE_COLUMNS))
        if _differ(training.targets, validation.targets, some, _TARGET_DISTANCE).mean() >= 0.5:
            warnings.warn(
                "The validation targets are distributed differently from the training targets, so "
                "early stopping may keep the wrong trees. If y is transformed, transform them too, "
                "or set validation_fraction instead.",
                stacklevel=3,
            )


def _differ(training: Matrix, validation: Matrix, columns: np.ndarray, least: float) -> np.ndarray:
    """Whether each of those columns has another distribution in the validation rows."""
    ours, theirs = (_sorted_sample(matrix, columns) for matrix in (training, validation))
    count, other_count = ours.shape[1], theirs.shape[1]
    least = max(least, _BEYOND_CHANCE * (1 / count + 1 / other_count) ** 0.5)

    def distance(one: np.ndarray, other: np.ndarray) -> float:
        both = np.concatenate([one, other])
        below, other_below = one.searchsorted(both, "right"), other.searchsorted(both, "right")
        return np.abs(below / count - other_below / other_count).max()

    # An imputer leaves no gaps in the training rows, and changes little else.
    gaps = np.isnan(theirs).sum(axis=1) > max(_LEAST_GAPS * other_count, 4)
    imputed = gaps & ~np.isnan(ours).any(axis=1)
    return imputed | (np.array(list(map(distance, ours, theirs))) > least)


def _sorted_sample(matrix: Matrix, columns: np.ndarray) -> np.ndarray:
    """Some rows of those columns, as columns × rows."""
    count = matrix.shape[0]
    rows = np.random.default_rng(0).choice(count, min(count, _SAMPLE_ROWS), replace=False)
    sample = matrix[:, columns][rows] if sparse.issparse(matrix) else matrix[rows][:, columns]
    return np.sort(single(sample, np).T, axis=1)
