"""Verdicts on stored samples. The unit of replication is the process, not the sample.

Samples within a process share its memory placement and its moment, so they agree with each other
far better than with a rerun's. A test that counts samples takes that for a change.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

import numpy as np

from gpunb.comparison.cost import HOST_NOISE
from gpunb.comparison.verdict import (
    CONFIDENCE,
    FAST,
    MARGIN,
    SLOW,
    Comparison,
    Estimate,
    checked_rule,
    tail_note,
)
from gpunb.errors import InputError, real_number
from gpunb.timing import Measurement
from gpunb.timing.gpu import RESOLUTION

SUITE_CONFIDENCE = 0.95
# How much a time varies between processes. docs/comparing.md says where each figure comes from.
RERUN_NOISE = 0.002
RERUN_NOISE_SECONDS = 60e-9
_UNKNOWN_CLOCK_NOISE = 0.01
_TRIM = 0.1
_STRETCHES = 8


@dataclass(frozen=True)
class Process:
    """What one process found for one benchmark."""

    seconds: float
    error: float  # relative, from within the process; infinite for a single sample
    varied: bool = True
    clock: float | None = None  # the mean SM clock
    on_host: bool = False  # timed by the host's clock
    tail: float = 1.0  # the plain mean over the trimmed one

    @classmethod
    def of(cls, samples: np.ndarray, clock: float | None = None) -> "Process":
        """Neighbouring samples are correlated, so the error comes from whole stretches of them."""
        ordered = np.sort(samples)
        cut = int(_TRIM * len(ordered))
        kept = ordered[cut : len(ordered) - cut]
        centre = float(kept.mean())
        if len(samples) == 1:
            return cls(centre, math.inf, False, clock)
        clipped = np.clip(samples, kept[0], kept[-1]) / centre
        count = min(_STRETCHES, len(samples))
        means = clipped[: len(samples) // count * count].reshape(count, -1).mean(axis=1)
        # Clipped samples vary less than the trimmed mean does.
        error = means.std(ddof=1) / math.sqrt(count) * len(samples) / len(kept)
        tail = float(samples.mean()) / centre
        return cls(centre, float(error), bool(kept[0] < kept[-1]), clock, tail=tail)

    @classmethod
    def of_measurement(cls, measurement: Measurement) -> "Process":
        if measurement.source == "cpu" or measurement.mode == "wall":
            return dataclasses.replace(cls.of(measurement.samples), on_host=True)
        return cls.of(measurement.samples, mean_clock(measurement.sm_clocks))

    @property
    def usual_noise(self) -> float:
        """The relative standard deviation to expect between reruns."""
        steady = math.hypot(RERUN_NOISE, RERUN_NOISE_SECONDS / self.seconds)
        if self.on_host:
            return HOST_NOISE
        return steady if self.clock else max(steady, _UNKNOWN_CLOCK_NOISE)


def mean_clock(clocks: np.ndarray) -> float | None:
    """The mean SM clock of a run, or None unless it is known for every sample."""
    return float(clocks.mean()) if len(clocks) and (clocks > 0).all() else None


def estimate_change(
    base: Sequence[Process], new: Sequence[Process], noise: float | None = None
) -> Estimate:
    """Welch's estimate over processes. A side with only one is given the usual noise of a rerun."""
    logs = [np.log([process.seconds for process in side]) for side in (base, new)]
    seen = [float(side.var(ddof=1)) for side in logs if len(side) > 1]
    variances, degrees = [], []
    for side, values in zip((base, new), logs, strict=True):
        if len(side) > 1:
            # Processes that agree better than their own samples allow do so by luck.
            within = median(p.error**2 if math.isfinite(p.error) else 0 for p in side)
            variances.append(max(float(values.var(ddof=1)), within) / len(side))
            degrees.append(len(side) - 1.0)
        else:
            assumed = (side[0].usual_noise if noise is None else noise) ** 2
            variances.append(max([assumed, *seen]) + side[0].error ** 2)
            degrees.append(math.inf)
    total = sum(variances)
    shares = 0.0
    if 0 < total < math.inf:
        shares = sum((part / total) ** 2 / n for part, n in zip(variances, degrees, strict=True))
    everything = [*base, *new]
    # Samples that never vary all fell within one tick of the timer, which says no more than that.
    resolution = 1e-9 if any(process.varied for process in everything) else RESOLUTION
    clock_change = 0.0
    if all(process.clock for process in everything):
        before, after = (fmean(process.clock or 0 for process in side) for side in (base, new))
        clock_change = math.log(after / before)
    return Estimate(
        float(logs[1].mean() - logs[0].mean()),
        math.sqrt(total),
        1 / shares if shares else math.inf,
        resolution / math.exp(max(side.mean() for side in logs)),
        clock_change,
    )


def suite_alphas(
    estimates: Sequence[Estimate], margin: float | Sequence[float], alpha: float, suite_alpha: float
) -> list[float]:
    """Holm's steps: the alpha at which to judge each, so that any false alarm stays unlikely."""
    margins = margin if isinstance(margin, Sequence) else [margin] * len(estimates)
    alphas: dict[int, float] = {}
    while undecided := [place for place in range(len(estimates)) if place not in alphas]:
        step = min(alpha, suite_alpha / len(undecided))
        changed = [p for p in undecided if estimates[p].verdict(margins[p], step) in (FAST, SLOW)]
        alphas |= dict.fromkeys(changed or undecided, step)
    return [alphas[place] for place in range(len(estimates))]


def tails_note(base: Sequence[Process], new: Sequence[Process], estimate: Estimate) -> list[str]:
    before, after = (median(process.tail for process in side) for side in (base, new))
    ratio = math.exp(estimate.centre)
    return tail_note(ratio, ratio * after / before)


def one_run_note(base_runs: int, new_runs: int) -> list[str]:
    if min(base_runs, new_runs) > 1:
        return []
    return [
        "One run cannot show how reruns vary, so the interval allows for the usual noise between "
        "runs. Eight runs a side would measure it."
    ]


def checked_samples(samples: Any, name: str) -> np.ndarray:
    try:
        values = np.asarray(getattr(samples, "samples", samples), float)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 1 or not len(values):
        raise InputError(
            f"{name} must be a 1-D array of seconds, with at least one. Each side is a list of "
            "such arrays, one for each process: write [samples] for a single run."
        )
    bad = ~(np.isfinite(values) & (values > 0))
    if bad.any():
        raise InputError(
            f"Sample {bad.argmax()} of {name} is {values[bad][0]}. Times must be finite and above "
            "zero; remove it or measure again."
        )
    return values


def compare_samples(
    base_runs: Sequence[Any],
    new_runs: Sequence[Any],
    *,
    margin: float = MARGIN,
    confidence: float = CONFIDENCE,
    noise: float | None = None,
) -> Comparison:
    """Give a verdict on times that were taken earlier, in one or more processes for each side.

    Each process counts as one observation, its 10% trimmed mean, since samples from one process
    agree with each other far better than with a rerun's. Eight processes a side is a good number.

    Args:
        base_runs: A list with a 1-D array of seconds, or a `Measurement`, for each process.
        new_runs: The same for the changed version.
        margin: A change smaller than this fraction counts as none.
        confidence: Of the interval.
        noise: The relative standard deviation between reruns, assumed for a side that has only
            one. None takes 0.2% combined with 60 ns for GPU times whose SM clock is known, at
            least 1% for other GPU times and bare arrays, and 5% for host times.

    Returns:
        A `Comparison`. Its `base` and `new` hold each side's samples, joined.

    Raises:
        InputError: If a side is empty, or a time is not finite and above 0.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> base = [rng.normal(100e-6, 1e-6, 50) for _ in range(8)]
        >>> new = [rng.normal(105e-6, 1e-6, 50) for _ in range(8)]
        >>> compare_samples(base, new).verdict
        'SLOW'
    """
    rule = checked_rule(margin, confidence)
    noise = None if noise is None else real_number("noise", noise, 0, 1)
    processes, pooled = [], []
    for name, runs in (("base_runs", base_runs), ("new_runs", new_runs)):
        if not hasattr(runs, "__len__") or not len(runs):
            raise InputError(f"{name} must be a list with the samples of at least one process.")
        samples = [checked_samples(run, f"{name}[{place}]") for place, run in enumerate(runs)]
        processes.append(
            [
                Process.of_measurement(run) if isinstance(run, Measurement) else Process.of(values)
                for run, values in zip(runs, samples, strict=True)
            ]
        )
        pooled.append(Measurement(np.concatenate(samples), "stored", "recorded", "samples"))
    base, new = processes
    estimate = estimate_change(base, new, noise)
    result = Comparison.of(
        estimate,
        rule,
        (min(len(base), len(new)), "runs a side"),
        (pooled[0], pooled[1]),
        one_run_note(len(base), len(new)) + tails_note(base, new, estimate),
    )
    return dataclasses.replace(result, reason=" ".join([result.reason, *result.warnings]))
