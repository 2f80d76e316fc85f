import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunb.experiments.boosting import SketchBoostClassifier, SketchBoostRegressor, load_model

X = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 3)), columns=["a", "b", "é"])
X.iloc[::7, 0] = np.nan
SIGN = (X["b"] > 0).to_numpy()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = SketchBoostClassifier(n_estimators=3, device="cpu").fit(X, X > 0)
    return model.save(tmp_path_factory.mktemp("models") / "model.npz")


def rewritten(saved, path, header=None, **changes):
    arrays = dict(np.load(saved)) | changes
    text = json.dumps(json.loads(arrays["header"].tobytes()) | (header or {}))
    np.savez(path, **arrays | {"header": np.frombuffer(text.encode(), np.uint8)})
    return path


@pytest.mark.parametrize(
    ("kind", "y"),
    [
        (SketchBoostClassifier, SIGN),
        (SketchBoostClassifier, SIGN * 10**6),
        (SketchBoostClassifier, pd.Series(np.array(["x", "yy", "ü"])[SIGN * 1 + (X["é"] > 0)])),
        (SketchBoostClassifier, [{"p", "q"} if sign else {"r"} for sign in SIGN]),
        (SketchBoostClassifier, X > 0),
        (SketchBoostRegressor, X["b"]),
        (SketchBoostRegressor, X[["b", "é"]].astype(np.float32)),
    ],
)
def test_a_model_comes_back_whole(kind, y, tmp_path):
    model = kind(n_estimators=4, max_depth=np.int64(2)).fit(X, y, eval_set=(X, y))
    loaded = load_model(model.save(tmp_path / "no suffix"))
    again = load_model(loaded.save(tmp_path / "again.npz"))
    assert (type(again), again.get_params()) == (kind, model.get_params())
    np.testing.assert_array_equal(again.predict(X), model.predict(X), strict=True)
    for name in ("feature_importances_", "validation_loss_", "feature_names_in_", "label_names_"):
        np.testing.assert_array_equal(getattr(again, name), getattr(model, name))


def test_format_1_still_opens(project, device):
    model = load_model(project / "tests/samples/boosting-model-v1.npz", device=device)
    rows = np.array([[0.5, -1], [np.nan, 1], [-2, 0.25]])
    assert (model.feature_names_, model.classes_.tolist()) == (["u", "v"], ["high", "low", "mid"])
    np.testing.assert_allclose(
        model.predict_proba(rows)[:, 0], [0.07110731, 0.27381484, 0.07500086], rtol=1e-6
    )


def test_format_2_still_opens(project, device):
    model = load_model(project / "tests/samples/boosting-model-v2.npz", device=device)
    rows = np.array([[0.5, -1], [np.nan, 1], [-2, 0.25]])
    assert (model.class_weight, model.validation_fraction) == ({10: 2.5}, 0.2)
    np.testing.assert_allclose(
        model.predict_proba(rows)[:, 0], [0.04901799, 0.90550064, 0.90550064], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("options", "version"),
    [({}, 1), ({"class_weight": {True: 2}}, 2), ({"validation_fraction": 0.2}, 2)],
)
def test_only_what_format_1_cannot_hold_is_saved_as_format_2(options, version, tmp_path):
    model = SketchBoostClassifier(n_estimators=2, device="cpu", **options).fit(X, SIGN)
    path = model.save(tmp_path / "model.npz")
    assert json.loads(np.load(path)["header"].tobytes())["version"] == version
    assert load_model(path, device="cpu").get_params() == model.get_params()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_estimators_pickled_by_the_first_release_still_predict(project, device):
    sample = project / "tests/samples/boosting-estimators-0.1.0.pkl"
    rows, fitted = pickle.loads(sample.read_bytes())
    assert [type(model) for model, _ in fitted] == [SketchBoostClassifier, SketchBoostRegressor]
    for model, expected in fitted:
        model.set_params(device=device)
        predict = getattr(model, "predict_proba", model.predict)
        np.testing.assert_allclose(predict(rows), expected, rtol=1e-6)


def test_no_flipped_bit_in_an_arrays_header_passes(tmp_path):
    model = SketchBoostRegressor(n_estimators=9, device="cpu").fit(X, np.tile(X[["b"]], 99))
    whole = model.save(tmp_path / "model.npz").read_bytes()
    start = whole.index(b"\x93NUMPY", whole.index(b"values.npy"))
    for bit in range(48, 128):
        spoilt = bytearray(whole)
        spoilt[start + bit // 8] ^= 1 << bit % 8
        (tmp_path / "model.npz").write_bytes(spoilt)
        with pytest.raises(ValueError, match="checksum"):
            load_model(tmp_path / "model.npz")


def test_other_files_are_refused(saved, tmp_path):
    (tmp_path / "cut.npz").write_bytes(saved.read_bytes()[:-40])
    np.savez(tmp_path / "data.npz", X=np.ones(3))
    pd.to_pickle(SIGN, tmp_path / "model.pkl")
    rewritten(saved, tmp_path / "later.npz", {"version": 3})
    rewritten(saved, tmp_path / "objects.npz", values=np.array([print]))
    for name, message in {
        "cut.npz": "no whole model",
        "data.npz": "no SketchBoost model",
        "model.pkl": "no whole model",
        "later.npz": "Upgrade gpunb",
        "objects.npz": "damaged",
    }.items():
        with pytest.raises(ValueError, match=message):
            load_model(tmp_path / name)


@given(
    st.sampled_from(["feature", "node_counts"]), st.integers(0, 99), st.integers(-2, 40), st.data()
)
def test_trees_that_load_can_be_walked(saved, tmp_path, name, place, value, data):
    array = np.load(saved)[name]
    if data.draw(st.booleans()):
        array[place % len(array)] = value
    else:
        array = np.roll(array, place)
    try:
        model = load_model(rewritten(saved, tmp_path / "odd.npz", **{name: array}), device="cpu")
    except ValueError as error:
        assert "damaged" in str(error)
    else:
        assert np.isfinite(model.predict_proba(X)).all()
