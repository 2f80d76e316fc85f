import json

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

from gpunb.experiments.boosting import (
    SketchBoostClassifier,
    SketchBoostRegressor,
    load_model,
    onnx_file,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
WHOLE = RNG.normal(size=(300, 4)).round(1).astype(np.float32)
X = np.where(RNG.random(WHOLE.shape) < 0.15, np.float32("nan"), WHOLE)
THIRDS = np.digitize(WHOLE[:, 0] + np.isnan(X[:, 1]), [0, 1])


def served(path, rows):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {"X": rows}), strict=True))


def awkward_rows(model):
    """The training rows, and rows that are missing, infinite or exactly on each threshold."""
    edges = np.r_[model.forest_.threshold, np.nan, np.inf, -np.inf].astype(np.float32)
    return np.vstack([X, edges[:, None].repeat(X.shape[1], axis=1)])


@pytest.mark.parametrize(
    "y",
    [
        THIRDS > 0,
        np.where(THIRDS > 0, "yes", "nö"),
        THIRDS * 10,
        pd.Series(np.array(["a", "bb", "é"])[THIRDS], dtype="category"),
        WHOLE > 0,
        WHOLE[:, :2] > 0,
        [{"p", "q"} if third else {"r"} for third in THIRDS],
    ],
)
def test_onnxruntime_classifies_as_we_do(y, device, tmp_path):
    model = SketchBoostClassifier(n_estimators=12, learning_rate=0.3, device=device).fit(X, y)
    rows = awkward_rows(model)
    outputs = served(model.to_onnx(tmp_path / "new" / "model.onnx"), rows)
    assert outputs["prediction"].tolist() == model.predict(rows).tolist()
    np.testing.assert_allclose(
        outputs["probabilities"], model.predict_proba(rows), rtol=0, atol=1e-6, strict=True
    )


@pytest.mark.parametrize(
    "y", [WHOLE[:, 0], WHOLE[:, :1], WHOLE.astype(float) + 1e9, np.zeros(len(X))]
)
def test_onnxruntime_regresses_as_we_do(y, device, tmp_path):
    model = SketchBoostRegressor(n_estimators=12, learning_rate=0.3, device=device).fit(X, y)
    path = model.to_onnx(tmp_path / "model.onnx")
    for rows in (awkward_rows(model), X[:1]):
        np.testing.assert_allclose(
            served(path, rows)["prediction"], model.predict(rows), rtol=0, atol=1e-5, strict=True
        )


def test_a_stored_model_exports_with_its_names(project, tmp_path):
    model = load_model(project / "tests/samples/boosting-model-v1.npz", device="cpu")
    path = model.to_onnx(tmp_path / "model.onnx")
    names = {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}
    assert names == {"feature_names": ["u", "v"], "label_names": ["high", "low", "mid"]}
    assert served(path, X[:, :2])["prediction"].tolist() == model.predict(X[:, :2]).tolist()


def test_what_cannot_be_exported_leaves_no_file(tmp_path, monkeypatch):
    model = SketchBoostClassifier(n_estimators=2, device="cpu")
    with pytest.raises(NotFittedError):
        model.to_onnx(tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="is a folder"):
        model.fit(X, THIRDS).to_onnx(tmp_path)
    monkeypatch.setattr(onnx_file, "_MOST_BYTES", 100)
    with pytest.raises(ValueError, match="too many for an ONNX file"):
        model.to_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
