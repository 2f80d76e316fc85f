import dataclasses

import numpy as np
import pytest
from sklearn import metrics

from gpunb.app.comparing import compare_runs
from gpunb.experiments.boosting import load_dataset, load_model
from gpunb.experiments.boosting.settings import CAPPED, CONVERGED, SKETCHES
from gpunb.experiments.boosting.study import constant_loss, loss_is_confirmed, matches_reference
from gpunb.experiments.boosting.study.contenders import ENGINE, sketches_in
from gpunb.experiments.boosting.study.trial import Quality, choose, run_trial
from gpunb.experiments.boosting.study.workload import load_workload

OPTIONS = {"sketch": "proj", "sketch_outputs": 2, "n_estimators": 3, "device": "cpu"}


def test_folds_divide_the_rows_and_never_see_the_test_rows(tagged):
    folds = [load_workload(str(tagged), fold=fold) for fold in range(5)]
    validated = [value for fold in folds for value in fold.valid.X[:, 0]]
    assert len(set(validated) | set(folds[0].test.X[:, 0])) == len(validated) + 30 == 150
    for fold in folds:
        assert set(fold.train.X[:, 0]) == set(validated) - set(fold.valid.X[:, 0])


def test_a_rare_class_is_always_learnt(tmp_path):
    y = np.r_[np.zeros(30, int), 1:11]
    np.savez(tmp_path / "rare.npz", X=np.arange(40.0)[:, None], y=y)
    assert len(load_workload(str(tmp_path / "rare.npz")).label_names) == 11


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ("digit", {}, "'digits'"),
        ("digits", {"fold": 5}, "below"),
        ("digits", {"task": "x"}, "task"),
    ],
)
def test_bad_workloads(dataset, options, message):
    with pytest.raises(ValueError, match=message):
        load_workload(dataset, **options)


def test_quality_agrees_with_scikit_learn(tagged):
    rng = np.random.default_rng(0)
    labels, digits = load_workload(str(tagged)), load_workload("digits")
    truth, guesses = labels.test.y, rng.random(labels.test.y.shape)
    quality = Quality(labels, labels.test, guesses)
    assert quality.loss() == pytest.approx(metrics.log_loss(truth.ravel(), guesses.ravel()))
    assert quality.f1() == pytest.approx(metrics.f1_score(truth, guesses > 0.5, average="micro"))
    assert quality.precision_at(1) == truth[np.arange(30), guesses.argmax(axis=1)].mean()
    guesses = rng.dirichlet(np.ones(10), len(digits.test.y))
    loss = metrics.log_loss(digits.test.y, guesses)
    assert Quality(digits, digits.test, guesses).loss() == pytest.approx(loss)


def test_a_trial_says_whether_it_converged(tagged, device, altered):
    workload, options = load_workload(str(tagged)), OPTIONS | {"device": device}
    capped = run_trial(ENGINE, workload, options, memory_fit=True)
    options |= {"learning_rate": 0, "early_stopping_rounds": 2, "n_estimators": 16}
    still = run_trial(ENGINE, workload, options)
    assert (capped.figures["status"], still.figures["status"]) == (CAPPED, CONVERGED)
    assert still.figures["test_loss"] == pytest.approx(constant_loss(workload))
    assert [each.figures["gpu_bytes"] > 0 for each in (capped, still)] == [device == "gpu"] * 2
    assert loss_is_confirmed(capped)
    assert not loss_is_confirmed(altered(capped, valid_loss=still.figures["valid_loss"]))


@pytest.mark.gpu
@pytest.mark.parametrize("task", ["multilabel", "multiclass", "regression"])
def test_the_notebooks_check_passes(task):
    for sketch in SKETCHES:
        for use_hess in (False, True):
            options = {"sketch": sketch, "use_hess": use_hess, "device": "gpu"}
            assert matches_reference(task, options)


def test_the_fastest_within_noise_is_chosen_and_its_model_reads_new_files(trial, tagged, altered):
    rng = np.random.default_rng(0)
    difficulty, noise = rng.uniform(1, 9, 400), rng.normal(size=400)
    losses = {"full": 0, "proj": 0.001 + 0.1 * (noise - noise.mean()), "topk": 0.05 + noise / 100}
    trials = [
        dataclasses.replace(
            altered(trial, {"sketch": name}, fit_seconds=seconds),
            validation_rows=difficulty + extra,
        )
        for (name, extra), seconds in zip(losses.items(), (9, 2, 1), strict=True)
    ]
    choice = choose(trials)
    assert choice.table["within_noise"].tolist() == [True, True, False]
    assert choice.chosen.axes["sketch"] == "proj"

    model = load_model(choice.save_model(load_workload(str(tagged)), "run"))
    (new := tagged.with_name("new.csv")).write_text("kind,w,v,u\nq,3,-3,3\nr,-3,3,-3\n")
    chances = model.predict_proba(load_dataset(new, like=model).X)
    assert model.label_names_ == ["a", "b", "c"]
    assert np.sign(chances[0] - chances[1]).tolist() == [1, -1, 1]


def test_compare_covers_time_memory_and_loss(trial, altered, record):
    base = altered(trial, fit_seconds=2.0, gpu_bytes=2**30, test_loss=0.0620)
    new = altered(base, fit_seconds=1.0, test_loss=0.0622)
    table = compare_runs(record(base), record(new))
    verdicts = {row.name[10:-1]: row.verdict for row in table.rows}
    assert [verdicts[n] for n in ("fit time", "GPU memory", "test loss")] == [
        "FAST",
        "SAME",
        "SLOW",
    ]
    assert all(text in table.to_text() for text in ("1.0 GiB", "0.0622", "SLOW: higher"))


def test_sketches_may_be_listed():
    assert (sketches_in("All"), sketches_in("proj, full")) == (list(SKETCHES), ["proj", "full"])
