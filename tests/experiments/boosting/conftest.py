import dataclasses

import numpy as np
import pandas as pd
import pytest

import gpunb
from gpunb.experiments.boosting import SketchBoostClassifier, SketchBoostRegressor
from gpunb.experiments.boosting.study import ENGINE, load_workload, run_trial


@pytest.fixture(scope="session")
def make_task():
    """Returns an estimator class, X and y. X mixes every kind of feature, unless told not to."""

    def make(task, rows, features, outputs, *, seed=0, kinds="dense binary levels gaps"):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(rows, features)).astype(np.float32)
        for column, kind in zip(X.T, kinds.split() * features, strict=False):
            if kind == "binary":
                column[:] = column > 0.8
            elif kind == "levels":
                column[:] = (column * 4).round()
        signal = np.tanh(X @ rng.normal(size=(features, outputs)) / features**0.5 * 2)
        signal += rng.normal(size=signal.shape) / 3
        for column, kind in zip(X.T, kinds.split() * features, strict=False):
            if kind == "gaps":
                column[rng.random(rows) < 0.2 + 0.3 * (signal[:, 0] > 0.5)] = np.nan
        if task == "regression":
            return SketchBoostRegressor, X, signal * rng.uniform(0.5, 3, outputs)
        if task == "multiclass":
            return SketchBoostClassifier, X, np.r_[:outputs, signal.argmax(axis=1)[outputs:]]
        return SketchBoostClassifier, X, (signal > rng.uniform(-0.2, 0.8, outputs)).squeeze() * 1

    return make


@pytest.fixture(scope="session")
def tagged(tmp_path_factory):
    values = np.random.default_rng(0).normal(size=(150, 3))
    tags = ["|".join(np.array(["a", "b", "c"])[row > 0]) for row in values]
    table = pd.DataFrame(values, columns=list("uvw")).assign(kind=["p", "q"] * 75, tags=tags)
    table.to_csv(file := tmp_path_factory.mktemp("tagged") / "mine.csv", index_label="id")
    return file


@pytest.fixture(scope="session")
def trial(tagged):
    options = {"sketch": "proj", "sketch_outputs": 2, "n_estimators": 3, "device": "cpu"}
    return run_trial(ENGINE, load_workload(str(tagged)), options)


@pytest.fixture
def altered():
    """Returns a copy of a trial with other axes or figures."""

    def alter(trial, axes=None, **figures):
        changes = {"axes": trial.axes | (axes or {}), "figures": trial.figures | figures}
        return dataclasses.replace(trial, **changes)

    return alter


@pytest.fixture
def record():
    """Records trials as the notebook does, and returns the record's path."""

    def write(*trials, parameters=None):
        run = gpunb.start_run("boosting", parameters=parameters or {}, device="cpu")
        for trial in trials:
            run.add("fits", trial)
            if len(trial.validation_rows):
                run.add("curves", trial.curve())
            for name, cost in trial.costs().items():
                run.add("costs", cost, of=name)
        return run.finish().path

    return write
