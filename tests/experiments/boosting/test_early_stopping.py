import numpy as np
import pytest
from scipy import sparse
from sklearn.compose import TransformedTargetRegressor
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, StandardScaler

from gpunb.experiments.boosting import SketchBoostRegressor

pytestmark = pytest.mark.filterwarnings("error", "ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(50, 10, size=(400, 3))
Y = X[:, 0] + RNG.normal(size=400) * 3
BRISK = {"n_estimators": 10, "learning_rate": 0.5, "max_depth": 2}


@pytest.mark.parametrize(
    ("step", "features"),
    [
        (StandardScaler(), X),
        (StandardScaler(), X - 50),
        (MaxAbsScaler(), sparse.csr_array(X)),
        (SimpleImputer(), np.where(RNG.random(X.shape) < 0.2, np.nan, X)),
    ],
)
def test_a_validation_set_that_missed_the_pipeline_is_named(step, features, device):
    pipeline = make_pipeline(step, SketchBoostRegressor(device=device, **BRISK))
    raw = features[250:], Y[250:]
    with pytest.warns(UserWarning, match="Feature 0 is distributed differently.*transform_input"):
        pipeline.fit(features[:250], Y[:250], sketchboostregressor__eval_set=raw)
    transformed = step.transform(raw[0]), raw[1]
    pipeline.fit(features[:250], Y[:250], sketchboostregressor__eval_set=transformed)


def test_validation_targets_that_missed_their_transformer_are_named():
    model = TransformedTargetRegressor(SketchBoostRegressor(**BRISK), transformer=StandardScaler())
    with pytest.warns(UserWarning, match="validation targets are distributed differently"):
        model.fit(X[:250], Y[:250], eval_set=(X[250:], Y[250:]))


def test_drift_in_a_feature_that_hardly_matters_is_no_cause_for_warning():
    timed = np.c_[X, np.arange(400)]
    SketchBoostRegressor(**BRISK).fit(timed[:250], Y[:250], eval_set=(timed[250:], Y[250:]))
