"""SketchBoost as scikit-learn estimators.

Pickles name the estimators by this module's path, so they must stay importable from here.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from inspect import cleandoc
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted

from gpunb.experiments.boosting import model_file
from gpunb.experiments.boosting.estimator_base import SketchBoost
from gpunb.experiments.boosting.forest import Link, identity, sigmoid, softmax, two_classes
from gpunb.experiments.boosting.matrices import Matrix, dense
from gpunb.experiments.boosting.problem import Rows
from gpunb.experiments.boosting.settings import SQUARED
from gpunb.experiments.boosting.validation import (
    Labels,
    checked_weights,
    class_factors,
    class_targets,
    real_targets,
    require_width,
    unmasked,
)
from gpunb.inputs.text import PathLike


@dataclass(kw_only=True, eq=False, repr=False)
class SketchBoostClassifier(ClassifierMixin, SketchBoost):
    """Gradient-boosted trees for two classes, many classes, or many labels for each row.

    Each tree has a value for every output in each leaf. Its splits are searched on a sketch, a
    few columns that stand for all the outputs' gradients, so that many outputs cost little time.

    {arguments}
        classes_: The classes or labels, in the order of `predict_proba`'s columns.
        is_multilabel_: Whether a row may have several labels.

    Example:
        >>> import numpy as np
        >>> X = np.random.default_rng(0).normal(size=(200, 3))
        >>> y = np.where(X[:, 0] > 0, "high", "low")
        >>> model = SketchBoostClassifier(n_estimators=20).fit(X, y)
        >>> model.predict([[2, 0, 0]]).tolist()
        ['high']
    """

    class_weight: dict[Any, float] | str | None = None

    classes_: np.ndarray = field(init=False)
    is_multilabel_: bool = field(init=False)

    _loss_name = "log_loss"

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute raw scores (logits), which are the same to the bit on a GPU and a CPU.

        Args:
            X: Rows of features, in any form that `fit` takes.

        Returns:
            A float64 column for each of `classes_`; for two classes, a vector for the second.

        Example:
            >>> model.decision_function(X).shape
            (200,)
        """
        return self._shaped(self._predict(X, identity, self.forest_.values.shape[1], np.float64))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each class or label.

        Args:
            X: Rows of features, in any form that `fit` takes.

        Returns:
            A NumPy array with a column for each of `classes_`, in float32 if `X` is.

        Example:
            >>> model.predict_proba(X).shape
            (200, 2)
        """
        return self._predict(X, self._link(), len(self.classes_))

    def predict(self, X: Any) -> np.ndarray:
        """Predict each row's class, or its labels.

        Args:
            X: Rows of features, in any form that `fit` takes.

        Returns:
            The likeliest classes; with many labels, a 0/1 matrix of those more likely than not.

        Example:
            >>> model.predict([[-2, 0, 0]]).tolist()
            ['low']
        """
        return self._likeliest(self.decision_function(X))

    def staged_decision_function(self, X: Any) -> Iterator[np.ndarray]:
        """Yield the raw scores after each tree, at the cost of one pass over the trees.

        Args:
            X: Rows of features, in any form that `fit` takes.

        Returns:
            An iterator of `n_estimators_` arrays. The last is what `decision_function` gives.

        Example:
            >>> len(list(model.staged_decision_function(X)))
            20
        """
        stages = self._stages(X, identity, self.forest_.values.shape[1], np.float64)
        return (self._shaped(scores) for scores in stages)

    def staged_predict_proba(self, X: Any) -> Iterator[np.ndarray]:
        """Yield the probabilities after each tree, at the cost of one pass over the trees.

        Args:
            X: Rows of features, in any form that `fit` takes.

        Returns:
            An iterator of `n_estimators_` arrays. The last is what `predict_proba` gives.

        Example:
            >>> next(model.staged_predict_proba(X)).shape
            (200, 2)
        """
        return self._stages(X, self._link(), len(self.classes_))

    def staged_predict(self, X: Any) -> Iterator[np.ndarray]:
        """Yield the classes or labels after each tree, at the cost of one pass over the trees.

        Args:
            X: Rows of features, in any form that `fit` takes.

        Returns:
            An iterator of `n_estimators_` arrays. The last is what `predict` gives.

        Example:
            >>> accuracies = [(guesses == y).mean() for guesses in model.staged_predict(X)]
        """
        return (self._likeliest(scores) for scores in self.staged_decision_function(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy. With many labels, a row counts only if all are right.

        Args:
            X: Rows of features, in any form that `fit` takes.
            y: The true targets, in the form that `fit` was given.
            sample_weight: Each row's weight. None weighs all rows alike.

        Returns:
            The share of the rows that are right.

        Example:
            >>> model.score(X, y) > 0.9
            True
        """
        guesses = self.predict(X)
        self._require_same_columns(y, "y")
        y = self._checked_targets(y, "y")
        if not self.is_multilabel_:
            return accuracy_score(
                y, guesses, sample_weight=unmasked(sample_weight, "sample_weight")
            )
        truth = dense(self._encode(y, "y"), np)
        right = (guesses == truth).all(axis=1)
        if isinstance(y, list):  # A label that training never saw cannot have been predicted.
            right &= truth.sum(axis=1) == [len(labels) for labels in y]
        return float(np.average(right, weights=unmasked(sample_weight, "sample_weight")))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _link(self) -> Link:
        check_is_fitted(self)
        if self.is_multilabel_:
            return sigmoid
        return two_classes if len(self.classes_) == 2 else softmax

    def _shaped(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 0] if self._link() is two_classes else scores

    def _likeliest(self, scores: np.ndarray) -> np.ndarray:
        if self.is_multilabel_:
            return (scores > 0).astype(np.int64)
        return self.classes_[scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0) * 1]

    def _weighed_by_class(self, parts: list[Rows]) -> list[Rows]:
        if self.class_weight is None:
            return parts
        labels = Labels(self.classes_, self.is_multilabel_)
        factors = class_factors(self.class_weight, labels, parts[0].targets, parts[0].weights)

        def weighed(part: Rows) -> Rows:
            weights = part.weights * factors[part.targets[:, 0]]
            part = replace(part, weights=checked_weights(weights, len(part), "class_weight"))
            return part if weights.all() else part.take(np.flatnonzero(weights))

        return list(map(weighed, parts))

    def _checked_targets(self, y: Any, name: str) -> Any:
        # Classes that are not column numbers came from sets.
        classes = getattr(self, "classes_", np.empty(0))
        from_sets = getattr(self, "is_multilabel_", False) and classes.dtype == object
        is_matrix = isinstance(y, list) and all(np.shape(row) == classes.shape for row in y[:9])
        return class_targets(y, name, expects_sets=from_sets and not is_matrix)

    def _learn_outputs(self, y: Any) -> tuple[str, int]:
        labels = Labels.of(y)
        self.classes_, self.is_multilabel_ = labels.classes, labels.is_multilabel
        if not labels.is_multilabel or isinstance(y, list):
            self.label_names_ = list(map(str, labels.classes))
        return labels.loss, labels.outputs

    def _encode(self, y: Any, name: str) -> Matrix:
        return Labels(self.classes_, self.is_multilabel_).encode(y, name)


class SketchBoostRegressor(RegressorMixin, SketchBoost):
    """Gradient-boosted trees for one real target or many, by squared error.

    Each tree has a value for every target in each leaf. Its splits are searched on a sketch, a
    few columns that stand for all the targets' gradients. Splits follow the targets with the
    largest spread, so scale the targets if they matter equally.

    {arguments}
        target_shape_: The shape of one row of the training `y`.
        target_type_: The type of predictions: "float32" if `y` was, and otherwise "float64".

    Example:
        >>> import numpy as np
        >>> X = np.random.default_rng(0).normal(size=(200, 3))
        >>> y = X[:, :2] * 10
        >>> model = SketchBoostRegressor(n_estimators=50).fit(X, y)
        >>> model.predict(X).shape
        (200, 2)
    """

    target_shape_: tuple[int, ...]
    target_type_: str

    _loss_name = "squared_error"

    def predict(self, X: Any) -> np.ndarray:
        """Predict each row's targets.

        Args:
            X: Rows of features, in any form that `fit` takes.

        Returns:
            A NumPy array whose rows are shaped as in the training `y`, in float32 if that was.

        Example:
            >>> model.predict([[1, 0, 0]]).shape
            (1, 2)
        """
        guesses = self._predict(X, identity, self.forest_.values.shape[1], self.target_type_)
        return guesses.reshape(len(guesses), *self.target_shape_)

    def staged_predict(self, X: Any) -> Iterator[np.ndarray]:
        """Yield the targets after each tree, at the cost of one pass over the trees.

        Args:
            X: Rows of features, in any form that `fit` takes.

        Returns:
            An iterator of `n_estimators_` arrays. The last is what `predict` gives.

        Example:
            >>> errors = [np.abs(guesses - y).mean() for guesses in model.staged_predict(X)]
        """
        stages = self._stages(X, identity, self.forest_.values.shape[1], self.target_type_)
        return (guesses.reshape(len(guesses), *self.target_shape_) for guesses in stages)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute R², as a mean over the targets.

        Args:
            X: Rows of features, in any form that `fit` takes.
            y: The true targets, in the form that `fit` was given.
            sample_weight: Each row's weight. None weighs all rows alike.

        Returns:
            1 for perfect predictions, and 0 for those no better than the mean.

        Example:
            >>> model.score(X, y) > 0.9
            True
        """
        check_is_fitted(self)
        self._require_same_columns(y, "y")
        return super().score(X, real_targets(y, "y"), unmasked(sample_weight, "sample_weight"))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _checked_targets(self, y: Any, name: str) -> Any:
        return real_targets(y, name)

    def _learn_outputs(self, y: Any) -> tuple[str, int]:
        self.target_shape_, self.target_type_ = y.shape[1:], y.dtype.name
        return SQUARED, y[0].size

    def _encode(self, y: Any, name: str) -> Matrix:
        y = y.reshape(len(y), -1)
        require_width(y, int(np.prod(self.target_shape_)), name)
        return y


_, _, _shared = cleandoc(SketchBoost.__doc__ or "").partition("\n\n")
_CLASS_WEIGHT = """
    class_weight: A dict of factors on the weights of each class's rows, in training and in
        validation. "balanced" gives all classes the same total. It needs one class for each row."""
for _kind, _own in ((SketchBoostClassifier, _CLASS_WEIGHT), (SketchBoostRegressor, "")):
    _arguments = _shared.format(own_arguments=_own)
    _kind.__doc__ = cleandoc(_kind.__doc__ or "").format(arguments=_arguments)


def load_model(
    path: PathLike, *, device: str = "auto"
) -> SketchBoostClassifier | SketchBoostRegressor:
    """Read a model that `save` wrote, on any machine. Nothing in the file is executed.

    Args:
        path: The .npz file.
        device: Where the model predicts: "gpu", "gpu:1", "cpu", or "auto" for a GPU if usable.

    Returns:
        A fitted classifier or regressor, with its `feature_names_` and `label_names_`.

    Raises:
        ValueError: If the file is no model, is damaged, or has a later format.

    Example:
        >>> path = SketchBoostRegressor(n_estimators=2).fit([[0], [1]], [0, 1]).save("model.npz")
        >>> load_model(path, device="cpu").n_estimators_
        2
    """
    is_regressor, parameters, fitted = model_file.load(path)
    model = (SketchBoostRegressor if is_regressor else SketchBoostClassifier)(device=device)
    known = model.get_params().keys() - {"device"}
    model.set_params(**{name: value for name, value in parameters.items() if name in known})
    model.__dict__.update(fitted)
    return model
