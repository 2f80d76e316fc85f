"""SketchBoost: gradient-boosted trees for many outputs, grown on a sketch of the gradients."""

from typing import TYPE_CHECKING, Any

from gpunb.experiments.boosting.data.dataset import Dataset
from gpunb.experiments.boosting.data.loading import load_dataset
from gpunb.lazy import lazy_modules

if TYPE_CHECKING:
    from gpunb.experiments.boosting.estimators import (
        SketchBoostClassifier,
        SketchBoostRegressor,
        load_model,
    )

__all__ = [
    "Dataset",
    "SketchBoostClassifier",
    "SketchBoostRegressor",
    "load_dataset",
    "load_model",
    "present",
    "study",
]
_load = lazy_modules(__name__, "estimators", "present", "study")


def __getattr__(name: str) -> Any:
    """The estimators load on first use, since scikit-learn is slow to import."""
    if name in ("SketchBoostClassifier", "SketchBoostRegressor", "load_model"):
        return getattr(_load("estimators"), name)
    return _load(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
