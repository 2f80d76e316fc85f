"""SketchBoost: gradient-boosted trees for many outputs, grown on a sketch of the gradients."""

from gpunb.experiments.boosting.data.dataset import Dataset
from gpunb.experiments.boosting.data.loading import load_dataset
from gpunb.experiments.boosting.estimators import (
    SketchBoostClassifier,
    SketchBoostRegressor,
    load_model,
)
from gpunb.lazy import lazy_modules

__all__ = ["Dataset", "SketchBoostClassifier", "SketchBoostRegressor", "load_dataset", "load_model"]
__all__ += ["present", "study"]
__getattr__ = lazy_modules(__name__, "present", "study")
