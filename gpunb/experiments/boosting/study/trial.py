"""A trial is one timed fit and prediction. This runs, scores and checks trials, and picks one."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import psutil
from sklearn.metrics import f1_score

from gpunb.comparison import Cost
from gpunb.device import Device, resolve_device
from gpunb.device.memory import peak_gpu_memory
from gpunb.errors import InputError, whole_number
from gpunb.experiments.boosting.data.dataset import MULTICLASS, MULTILABEL, REGRESSION, Dataset
from gpunb.experiments.boosting.estimators import SketchBoostRegressor
from gpunb.experiments.boosting.matrices import dense
from gpunb.experiments.boosting.settings import CAPPED, CONVERGED
from gpunb.experiments.boosting.study.contenders import ENGINE, Contender, Fitted, Options
from gpunb.experiments.boosting.study.workload import Workload
from gpunb.files import runs_folder

_CURVE_POINTS = 40
_PREDICTIONS = 5
# Sketches differ by 0.3% of the loss on Delicious, so the usual margin would hide a change of one.
_LOSS_MARGIN = 0.001

Result = TypeVar("Result")

_PROBABILITY_CLIP = 1e-7

_CHECK_ROWS, _CHECK_OUTPUTS = 600, 12
_TOLERANCE = 1e-4  # float32 scores, and two implementations of exp

STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Trial:
    """One timed fit: what was fitted, what was measured, and the model."""

    axes: dict[str, Any]  # what was fitted
    figures: dict[str, Any]
    fitted: Fitted
    validation_rows: np.ndarray  # the loss of each
    options: Options  # those that the fit used, which may not be those that it was given

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame([self.axes | self.figures])

    def settings(self) -> pd.DataFrame:
        """The estimator's parameters, as one row."""
        return pd.DataFrame([self.options]).drop(columns=["device", "progress"], errors="ignore")

    def curve(self) -> pd.DataFrame:
        """The validation loss after some of the trees, among them the last that was kept."""
        losses = self.fitted.losses
        spread = (np.geomspace(1, max(1, len(losses)), _CURVE_POINTS).round(), [self.fitted.kept])
        trees = np.unique(np.concatenate(spread)).astype(int)[: len(losses)]
        labels = {name: self.axes[name] for name in ("library", "sketch", "k", "limit", "fold")}
        return pd.DataFrame(labels | {"trees": trees, "loss": losses[trees - 1]})

    def costs(self) -> dict[str, Cost]:
        """What `gpunb compare` judges."""
        kinds: dict[str, tuple[str, dict[str, Any]]] = {
            "fit time": ("fit_seconds", {"unit": "s"}),
            "prediction time": ("predict_seconds", {"unit": "s"}),
            "GPU memory": ("gpu_bytes", {"unit": "B", "noise": 0}),
            "host memory": ("rss_bytes", {"unit": "B"}),
            "test loss": ("test_loss", {"noise": 0, "margin": _LOSS_MARGIN}),
        }
        return {
            name: Cost(self.figures[column], **options)
            for name, (column, options) in kinds.items()
            if self.figures[column] > 0
        }


def run_trial(
    contender: Contender,
    workload: Workload,
    options: Options,
    *,
    warmup_trees: int = 32,
    top_k: int = 5,
    memory_fit: bool = False,
) -> Trial:
    """Time one library's fit and prediction, and score it. Returns a `Trial`, for `run.add`.

    Args:
        contender: What `engine` gives, or one of `peers`.
        workload: The rows, from `load_workload`.
        options: The estimator's parameters, by name.
        warmup_trees: The most trees of an untimed fit that comes first. 0 leaves it out.
        top_k: The k of precision@k.
        memory_fit: Watch GPU memory in a second, untimed fit instead of in the timed one.
    """
    top_k = 1 if workload.task == MULTICLASS else whole_number("top_k", top_k, 1)
    device, limit = resolve_device(options["device"]), options["n_estimators"]
    fit = contender.prepare(workload, options)
    with device.use():
        if warmup := min(whole_number("warmup_trees", warmup_trees, 0), max(2, limit // 10)):
            warm = contender.prepare(workload, options | {"n_estimators": warmup})()
            warm.predict(workload.test.X)
            del warm
        watches = not (memory_fit or contender.allocates_often)
        (fitted, seconds), gpu_bytes = _watched(lambda: _timed(fit, device), device, watches)
        rss_bytes = psutil.Process().memory_info().rss
        used = options | fitted.options
        elsewhere = resolve_device(used["device"])
        if (elsewhere.kind, elsewhere.ordinal) != (device.kind, device.ordinal):
            raise InputError(
                f"The fit ran on {elsewhere}, but would be recorded for {device}. "
                "Set the parameter device, and leave it as it is in fit."
            )
        times = []
        for _ in range(_PREDICTIONS if device.is_gpu else 1):
            predictions, elapsed = _timed(lambda: fitted.predict(workload.test.X), device)
            times.append(elapsed)
        if memory_fit and device.is_gpu:
            _, gpu_bytes = _watched(fit, device, True)
        valid = workload.valid and Quality(
            workload, workload.valid, fitted.predict(workload.valid.X)
        )
    test, outputs = Quality(workload, workload.test, predictions), workload.axes["outputs"]
    k = outputs if used["sketch"] == "full" else min(used["sketch_outputs"], outputs)
    axes = {"library": contender.name, "sketch": used["sketch"], "k": k}
    axes["limit"] = used["n_estimators"]
    figures = {
        "status": CONVERGED if fitted.stopped_early else CAPPED,
        "executed": fitted.executed,
        "kept": fitted.kept,
        "fit_seconds": seconds,
        "predict_seconds": median(times),
        "gpu_bytes": gpu_bytes,
        "rss_bytes": rss_bytes,
        "test_loss": test.loss(),
        "valid_loss": valid.loss() if valid else np.nan,
        "valid_f1": valid.f1() if valid else np.nan,
        "valid_precision": valid.precision_at(top_k) if valid else np.nan,
        "precision_at": min(top_k, outputs),
    }
    rows = valid.row_losses if valid else np.empty(0)
    return Trial(axes | workload.axes, figures, fitted, rows, used)


def _timed(work: Callable[[], Result], device: Device) -> tuple[Result, float]:
    def now() -> float:
        device.synchronize()
        return time.perf_counter()

    began, result = now(), work()
    return result, now() - began


def _watched(work: Callable[[], Result], device: Device, watches: bool) -> tuple[Result, float]:
    if not (watches and device.is_gpu):
        return work(), np.nan
    results = []
    peak = peak_gpu_memory(lambda: results.append(work()), device.ordinal)
    return results[0], float(peak)


class Quality:
    """Scores predictions on the host in float64, in the same way for every library."""

    def __init__(self, workload: Workload, part: Dataset, predictions: np.ndarray) -> None:
        self._task = workload.task
        self._guesses = np.asarray(predictions, np.float64).reshape(len(predictions), -1)
        if self._task == MULTICLASS:
            self._truth = part.y[:, None] == np.unique(workload.train.y)
        else:
            self._truth = dense(part.y, np).reshape(self._guesses.shape)

    @functools.cached_property
    def row_losses(self) -> np.ndarray:
        """Log loss or squared error, as a mean over the outputs."""
        if self._task == REGRESSION:
            return np.square(self._guesses - self._truth).mean(axis=1)
        chances = self._guesses.clip(_PROBABILITY_CLIP, 1 - _PROBABILITY_CLIP)
        if self._task == MULTICLASS:
            return -np.log(chances[self._truth])
        return -np.log(np.where(self._truth, chances, 1 - chances)).mean(axis=1)

    def loss(self) -> float:
        """Log loss, or RMSE."""
        mean = float(self.row_losses.mean())
        return mean**0.5 if self._task == REGRESSION else mean

    def f1(self) -> float:
        """Macro F1 for classes. For labels, micro F1 at a threshold of ½."""
        if self._task == REGRESSION:
            return np.nan
        if self._task == MULTICLASS:
            pair = self._truth.argmax(axis=1), self._guesses.argmax(axis=1)
            return float(f1_score(*pair, average="macro", zero_division=0))
        chosen, truth = self._guesses > 0.5, self._truth > 0
        return float(2 * (chosen & truth).sum() / max(1, chosen.sum() + truth.sum()))

    def precision_at(self, k: int) -> float:
        """The share of each row's k likeliest labels that are right."""
        if self._task == REGRESSION:
            return np.nan
        k = min(k, self._truth.shape[1])
        likeliest = np.argpartition(-self._guesses, k - 1, axis=1)[:, :k]
        return float(np.take_along_axis(self._truth, likeliest, axis=1).mean())


def matches_reference(task: str, options: Options, contender: Contender = ENGINE) -> bool:
    """Whether the device grows the trees that NumPy grows, on a small problem of that `task`.

    Of the estimator's `options`, it uses `device`, `sketch` and `use_hess`. `contender` is what
    `engine` gives.
    """
    rng = np.random.default_rng(0)
    X = rng.normal(size=(_CHECK_ROWS, 8)).astype(np.float32)
    X[:, ::2] = X[:, ::2] > 0.5
    signal = X @ rng.normal(size=(8, _CHECK_OUTPUTS)) + rng.normal(
        size=(_CHECK_ROWS, _CHECK_OUTPUTS)
    )
    y = {MULTILABEL: signal > np.linspace(2, 4, _CHECK_OUTPUTS), MULTICLASS: signal.argmax(axis=1)}
    rows = Dataset(X, y.get(task, signal), [], [])
    small = Workload("check", "none", task, rows, rows, valid=rows)
    fixed = SketchBoostRegressor().get_params()  # An edited fit may read any of them.
    fixed |= {name: options[name] for name in ("sketch", "use_hess")}
    fixed |= {"n_estimators": 3, "max_depth": 3, "learning_rate": 0.3, "subsample": 0.8}
    ours, reference = (
        contender.prepare(small, fixed | {"device": device})()
        for device in (options["device"], "cpu")
    )
    has_same_splits = np.array_equal(ours.model.forest_.feature, reference.model.forest_.feature)
    return has_same_splits and bool(np.allclose(ours.losses, reference.losses, _TOLERANCE))


def loss_is_confirmed(trial: Trial) -> bool:
    """Whether the trial's model, given the raw features, has the validation loss it claimed."""
    reported = trial.fitted.losses[trial.fitted.kept - 1]
    return bool(np.isclose(trial.figures["valid_loss"], reported, rtol=10 * _TOLERANCE, atol=1e-6))


def constant_loss(workload: Workload) -> float:
    """The workload's test loss when every row is given the training rows' means or frequencies."""
    y = workload.train.y
    means = (
        np.unique(y, return_counts=True)[1] / len(y) if workload.task == MULTICLASS else y.mean(0)
    )
    guesses = np.tile(means, (workload.test.X.shape[0], 1))
    return Quality(workload, workload.test, guesses).loss()


@dataclass(frozen=True)
class Choice:
    table: pd.DataFrame
    chosen: Trial

    def save_model(self, workload: Workload, run_id: str) -> Path:
        """Save the chosen model beside the record, with the names that `like=model` needs."""
        file = runs_folder() / f"boosting-{self.chosen.axes['sketch']}-{run_id}.npz"
        names = {"feature_names": workload.train.feature_names, "label_names": workload.label_names}
        return self.chosen.fitted.model.save(file, **names)


def choose(trials: list[Trial]) -> Choice:
    """Pick the fastest of `trials` whose validation loss is within two standard errors of the best.

    Losses are paired by validation row, since rows differ in difficulty far more than sketches do.
    Returns a `Choice`, with a `table` of all the trials and the `chosen` one.
    """
    rows = np.array([trial.validation_rows for trial in trials])
    if len(trials) > 1 and rows.shape[1] < 2:
        raise InputError("Choosing a sketch takes validation rows. Set folds to 2 or more.")
    excess, error = np.zeros((2, len(trials)))
    if len(trials) > 1:
        differences = rows - rows[rows.mean(axis=1).argmin()]
        excess, error = differences.mean(1), differences.std(1, ddof=1) / rows.shape[1] ** 0.5
    shown = ["sketch", "status", "valid_loss", "valid_f1", "valid_precision", "fit_seconds"]
    table = pd.concat([trial.to_frame() for trial in trials], ignore_index=True)[shown]
    table = table.assign(excess=excess, standard_error=error)
    table["within_noise"] = excess <= STANDARD_ERRORS * error
    fastest = int(table.loc[table["within_noise"], "fit_seconds"].idxmin())
    return Choice(table.assign(chosen=table.index == fastest), trials[fastest])
