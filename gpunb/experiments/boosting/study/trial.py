"""One contender's timed fit and prediction, and what is recorded of it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import psutil

from gpunb.comparison import Cost
from gpunb.device import Device, resolve_device
from gpunb.device.memory import peak_gpu_memory
from gpunb.errors import whole_number
from gpunb.experiments.boosting.data.dataset import MULTICLASS
from gpunb.experiments.boosting.study.contenders import Contender, Fitted, Options
from gpunb.experiments.boosting.study.quality import Quality
from gpunb.experiments.boosting.study.workload import Workload

CONVERGED, CAPPED = "converged", "capped: a diagnostic"
_CURVE_POINTS = 40
_PREDICTIONS = 5
# Sketches differ by 0.3% of the loss on Delicious, so the usual margin would hide a change of one.
_LOSS_MARGIN = 0.001

Result = TypeVar("Result")


@dataclass(frozen=True)
class Trial:
    axes: dict[str, Any]  # what was fitted
    figures: dict[str, Any]
    fitted: Fitted
    validation_rows: np.ndarray  # the loss of each

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame([self.axes | self.figures])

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
    """memory_fit: watch GPU memory in a second, untimed fit instead of the timed one."""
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
    k = outputs if options["sketch"] == "full" else min(options["sketch_outputs"], outputs)
    axes = {"library": contender.name, "sketch": options["sketch"], "k": k, "limit": limit}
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
    return Trial(axes | workload.axes, figures, fitted, rows)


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
