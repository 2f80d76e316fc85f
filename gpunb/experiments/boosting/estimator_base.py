"""What the classifier and the regressor share: their parameters, fitting and saving."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from gpunb.device import resolve_device
from gpunb.device.memory import MemoryEstimate
from gpunb.errors import InputError
from gpunb.experiments.boosting import model_file
from gpunb.experiments.boosting.early_stopping import unpacked, warn_if_unlike_training
from gpunb.experiments.boosting.feature_checks import checked_features
from gpunb.experiments.boosting.forest import Forest, Link
from gpunb.experiments.boosting.gpu.prediction import sums_on_gpu
from gpunb.experiments.boosting.matrices import Matrix, dense, store
from gpunb.experiments.boosting.problem import Problem, Rows, find_bins
from gpunb.experiments.boosting.settings import Settings
from gpunb.experiments.boosting.training import Trained, estimate_memory, train
from gpunb.experiments.boosting.validation import (
    checked_weights,
    rows_of,
)
from gpunb.inputs.text import PathLike


@dataclass(kw_only=True, eq=False, repr=False)
class SketchBoost(BaseEstimator, ABC):
    """What both estimators share. The sections below become part of their docstrings.

    Args:
        sketch: The columns of gradients that splits are searched on. "proj" mixes all outputs at
            random, "topk" takes those with the largest gradients, "rand" draws them by that size,
            "filter" draws them by their gain on the previous tree's leaves, and "full" takes all.
        sketch_outputs: The sketch's number of columns. With no more outputs, nothing is sketched.
        n_estimators: The most trees to grow.
        learning_rate: The factor on each leaf's values, from 0 to 1.
        max_depth: The most levels of splits in a tree, up to 30.
        min_data_in_leaf: A leaf has more sampled rows than this, whatever their weights.
        subsample: The share of the rows that is drawn for each tree.
        colsample: The share of the features that is drawn for each tree. It saves little time.
        lambda_l2: λ, the L2 penalty on leaf values.
        min_gain_to_split: The gain that a split must exceed.
        max_bin: The most bins for a feature, from 3 to 256. One of them is for NaN.
        use_hess: Search for splits with hessians rather than weights. One output always does.
        early_stopping_rounds: With an `eval_set`, stop after this many trees without a new best
            loss, and keep the trees up to the best. 0 or None grows and keeps them all.
        random_state: A whole number, a RandomState, or None for a new seed each time. The same
            seed gives the same model on the same device.
        device: Where to fit and predict: "gpu", "gpu:1", "cpu", or "auto" for a GPU if one is
            usable. The CPU runs the NumPy reference, which is slow.
        progress: Whether to show a progress bar. "auto" shows one once a fit has taken 2 s.

    Attributes:
        label_names_: The names of the classes, labels or targets, or None if `y` gave none.
        trained_: The fit's trees, starting scores and history, which the properties read.
    """

    # The defaults are also class attributes, which serve a pickle from before a parameter existed.
    sketch: str = "proj"
    sketch_outputs: int = 5
    n_estimators: int = 100
    learning_rate: float = 0.05
    max_depth: int = 6
    min_data_in_leaf: int = 10
    subsample: float = 1.0
    colsample: float = 1.0
    lambda_l2: float = 1.0
    min_gain_to_split: float = 0.0
    max_bin: int = 256
    use_hess: bool = False
    early_stopping_rounds: int | None = 100
    random_state: Any = 42
    device: str = "auto"
    progress: bool | str = "auto"

    trained_: Trained = field(init=False)
    label_names_: list[str] | None = field(init=False)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, eval_set: Any = None) -> Self:
        """Grow the trees. A fit that fails leaves the previous model as it was.

        Args:
            X: The features: a NumPy or CuPy array, a DataFrame of numbers, or a SciPy sparse
                matrix. NaN and masked cells are missing, and infinity is a value. They are held
                as float32, and a warning names a feature whose differences are lost by that.
            y: For a classifier, a vector of classes, a 0/1 matrix (dense or sparse), or a set of
                labels for each row. For a regressor, a vector or a matrix within ±10¹⁵; each
                target is centred, and then kept to seven digits of its spread.
            sample_weight: A factor on each row's gradient and hessian. A row of weight 0 is as if
                absent. None weighs all rows alike.
            eval_set: `(X, y)` or `(X, y, weights)`, scored after every tree for early stopping.
                A pipeline does not transform it. Labels that training never saw are ignored.

        Returns:
            This estimator, fitted.

        Raises:
            ValueError: If an argument is wrong, or the fit needs more memory than is free.

        Example:
            >>> model = model.fit(X[:150], y[:150], eval_set=(X[150:], y[150:]))
        """
        if self.progress not in (True, False, "auto"):
            raise InputError(f'progress must be True, False or "auto", not {self.progress!r}.')
        fresh = type(self)(**self.get_params())  # A fit that fails leaves the old model whole.
        problem = fresh._problem(X, y, sample_weight, eval_set)
        fresh.trained_ = train(problem, resolve_device(self.device), self.progress)
        for name in ("feature_names_in_", "feature_names_", "column_labels_"):
            vars(self).pop(name, None)
        vars(self).update({name: value for name, value in vars(fresh).items() if name[-1] == "_"})
        warn_if_unlike_training(problem, self)
        return self

    def estimate_memory(
        self, X: Any, y: Any, sample_weight: Any = None, *, eval_set: Any = None
    ) -> MemoryEstimate:
        """Say how much memory `fit` would need on its device, without fitting.

        Scores take 9 to 12 bytes × rows × outputs, and features 1 to 3 bytes × rows × features,
        even if `X` is sparse. Histograms take 8 bytes × all features' bins × (`sketch_outputs` + 1)
        × nodes, where nodes is 2^(`max_depth` − 1), or the leaves that the rows allow if fewer.

        Args:
            X: The features, as for `fit`.
            y: The targets, as for `fit`.
            sample_weight: The rows' weights, as for `fit`.
            eval_set: The validation set, as for `fit`.

        Returns:
            An estimate in bytes, with its `total`, its `parts` and what is `available`.

        Example:
            >>> needed = model.estimate_memory(X, y)
            >>> needed.total < needed.available
            True
        """
        problem = type(self)(**self.get_params())._problem(X, y, sample_weight, eval_set)
        device = resolve_device(self.device)
        with device.use():
            least = estimate_memory(problem, None, device)
            if least.total > least.available:
                return least
            bins = find_bins(problem.parts[0].features, problem.settings.max_bin, device.xp)
            return estimate_memory(problem, bins, device)

    def save(
        self,
        path: PathLike,
        *,
        feature_names: Sequence[str] | None = None,
        label_names: Sequence[str] | None = None,
    ) -> Path:
        """Write the model to one .npz file, atomically, for `load_model`.

        Args:
            path: The file to write.
            feature_names: A name for each feature, which comes back as `feature_names_` and lets
                `load_dataset(like=model)` find the columns. None keeps any that the model has.
            label_names: Likewise for the classes, labels or targets, as `label_names_`.

        Returns:
            The file's path.

        Example:
            >>> model.save("model.npz", feature_names=["u", "v", "w"]).name
            'model.npz'
        """
        check_is_fitted(self)
        return model_file.save(self, path, feature_names, label_names)

    @property
    def forest_(self) -> Forest:
        """The trees, as arrays of nodes and of leaf values."""
        check_is_fitted(self)
        return self.trained_.forest

    @property
    def n_estimators_(self) -> int:
        """The number of trees that were kept."""
        return len(self.forest_)

    @property
    def n_iter_(self) -> int:
        """The number of trees that were grown, with any that early stopping then dropped."""
        return self.trained_.executed

    @property
    def validation_loss_(self) -> np.ndarray:
        """Log loss or RMSE after each tree that was grown. Empty without an `eval_set`."""
        return self.trained_.losses

    @property
    def ended_by_(self) -> str:
        """What ended the fit: "early stopping", "n_estimators", or the host's "memory"."""
        return self.trained_.ended_by

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's share of the gain of all splits."""
        forest = self.forest_
        splits = forest.feature >= 0
        gains = np.bincount(forest.feature[splits], forest.gain[splits], self.n_features_in_)
        return gains / (gains.sum() or 1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    @abstractmethod
    def _checked_targets(self, y: Any, name: str) -> Any: ...

    @abstractmethod
    def _learn_outputs(self, y: Any) -> tuple[str, int]:
        """Returns the loss and the number of outputs."""

    @abstractmethod
    def _encode(self, y: Any, name: str) -> Matrix: ...

    def _problem(self, X: Any, y: Any, weights: Any, eval_set: Any) -> Problem:
        settings = Settings.checked(self.get_params())
        self.label_names_ = list(map(str, y.columns)) if isinstance(y, pd.DataFrame) else None
        features, targets, weights = self._checked_rows("", X, y, weights)
        loss, outputs = self._learn_outputs(targets)
        parts = [Rows(features, self._encode(targets, "y"), weights)]
        if eval_set is not None:
            validation = unpacked(eval_set)
            self._require_same_columns(validation[1], "eval_set's y")
            features, targets, weights = self._checked_rows("eval_set's ", *validation)
            parts.append(Rows(features, self._encode(targets, "eval_set's y"), weights))
        return Problem.of(tuple(parts), settings, loss, outputs)

    def _require_same_columns(self, y: Any, name: str) -> None:
        given = list(map(str, y.columns)) if isinstance(y, pd.DataFrame) else []
        if self.label_names_ not in (None, given) and set(given) & set(self.label_names_ or ()):
            raise InputError(f"{name} must have the training y's columns, in the same order.")

    def _checked_rows(self, whose: str, X: Any, y: Any, weights: Any = None) -> tuple[Any, ...]:
        """A row whose weight is zero is as if it were not there."""
        if y is None:
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        features = checked_features(self, X, reset=not whose, layout="csc")
        targets = self._checked_targets(y, f"{whose}y")
        rows, given = features.shape[0], len(targets) if type(targets) is list else targets.shape[0]
        if rows != given:
            raise InputError(
                f"Found inconsistent numbers of samples: {whose}X has {rows:,} rows, "
                f"and {whose}y has {given:,}."
            )
        weights = checked_weights(weights, rows, f"{whose}sample_weight")
        parts = features, targets, weights
        return parts if weights.all() else tuple(rows_of(p, np.flatnonzero(weights)) for p in parts)

    def _predict(self, X: Any, finish: Link, columns: int, dtype: Any = None) -> np.ndarray:
        """`finish` turns float64 scores into the result. By default that is float32 if X is."""
        forest, device = self.forest_, resolve_device(self.device)
        features = checked_features(self, X, reset=False, layout="csr")
        dtype = dtype or (np.float32 if features.dtype == np.float32 else np.float64)
        result = np.empty((features.shape[0], columns), dtype)
        with device.use():
            base = dense(self.trained_.base, device.xp)
            for span, sums in (sums_on_gpu if device.is_gpu else Forest.sums)(forest, features):
                store(finish(sums + base, device.xp).astype(dtype, copy=False), result[span])
        return result
