"""Comparisons on the GPU in hand, of pairs whose true ratio is known by other means."""

import math
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpunb.comparison import compare
from gpunb.comparison.verdict import AMBIGUOUS, MARGIN, Estimate
from gpunb.device import Device
from gpunb.device.monitor import LOCKED_CLOCKS
from gpunb.experiments.comparison_quality.baselines import Samples
from gpunb.experiments.comparison_quality.kernels import BUILDS, KERNELS, Bench
from gpunb.experiments.comparison_quality.methods import OURS, RULES, named
from gpunb.timing import measure
from gpunb.timing.gpu import GpuTimer, Work
from gpunb.timing.samplers import WallSampler

ALTERATIONS = {"dependent arithmetic": "arithmetic", "shared-memory traffic": "shared_traffic"}
_LARGE_DOSE = 4000
_BATCHES = 8
_BATCH_SECONDS = 0.015


@dataclass(frozen=True)
class Pair:
    kernel: str
    change: str
    base: Work
    new: Work
    effect: float  # the true new / base − 1; NaN if it is too near the margin to score


class Laboratory:
    """Makes pairs. Use it with the card current."""

    def __init__(self, card: Device) -> None:
        self._card = card
        self._bench = Bench()
        self._original = self._bench.load()
        self._builds = {}
        for build in BUILDS:
            # NVRTC 12.4 and 12.5 ignore the option that bypasses L1.
            if build != "placebo" and not self._bench.changes_the_code(build):
                warnings.warn(f"The {build} build is left out: it changes nothing.", stacklevel=2)
                continue
            try:
                self._builds[build] = self._bench.load(build)
            except RuntimeError as error:
                # A driver older than NVRTC runs its machine code, but cannot read its PTX.
                if "PTX" not in str(error):
                    raise
                warnings.warn(f"The {build} build is left out: {error}", stacklevel=2)
        self.linearity: list[dict[str, Any]] = []

    def kernels_are_right(self) -> bool:
        functions = {kernel.function for kernel in KERNELS.values()}
        modules = self._builds.values()
        return all(self._bench.matches_reference(m, name) for m in modules for name in functions)

    def unchanged(self) -> Iterator[Pair]:
        """The same machine code, loaded twice."""
        for name in KERNELS:
            yield Pair(name, "none", self._launch(name), self._launch(name, "placebo"), 0.0)

    def dosed(self, effects: Sequence[float]) -> Iterator[Pair]:
        """A longer chain in one binary. Two large doses give the cost of a step."""
        for name in KERNELS:
            plain = self._seconds(self._launch(name))
            for change, argument in ALTERATIONS.items():
                single, double = (
                    self._seconds(self._launch(name, **{argument: n * _LARGE_DOSE})) for n in (1, 2)
                )
                step = (double - plain) / (2 * _LARGE_DOSE)
                bend = (single - plain) / (step * _LARGE_DOSE) - 1
                self.linearity.append(
                    {"kernel": name, "change": change, "step": step, "bend": bend}
                )
                for effect in effects:
                    steps = max(round(effect * plain / step), 1)
                    altered = self._launch(name, **{argument: steps})
                    yield Pair(name, change, self._launch(name), altered, steps * step / plain)

    def rebuilt(self) -> Iterator[Pair]:
        """Other compiler options, on kernels long enough for the host's clock to tell the truth."""
        for name in (name for name in KERNELS if name.endswith("long")):
            for build in self._builds:
                base, new = self._launch(name), self._launch(name, build)
                truth = host_timed_change(base, new)
                effect = (
                    math.expm1(truth.centre)
                    if truth.verdict(MARGIN, 0.01) != AMBIGUOUS
                    else math.nan
                )
                yield Pair(name, build, base, new, effect)

    def _launch(self, name: str, build: str | None = None, /, **chains: int) -> Work:
        module = self._builds[build] if build else self._original
        return self._bench.launcher(module, KERNELS[name], **chains)

    def _seconds(self, fn: Work) -> float:
        return measure(fn, device=self._card, max_time=0.05).median


def host_timed_change(base: Work, new: Work) -> Estimate:
    """A second instrument: the host's clock around long batches, less the flushes in them."""
    timer = GpuTimer()

    def batch(fn: Work) -> WallSampler:
        sampler = WallSampler(lambda: (timer.flush_l2(), fn()), wait=timer.synchronize)
        sampler()
        sampler.calls = math.ceil(_BATCH_SECONDS / sampler())
        return sampler

    samplers = [batch(fn) for fn in (lambda: None, base, new)]
    flush, before, after = np.array([[take() for take in samplers] for _ in range(_BATCHES)]).T
    logs = np.log((after - np.median(flush)) / (before - np.median(flush)))
    return Estimate.of_repeats(logs)


def run_trials(
    pairs: Iterable[Pair], repeats: int, rules: Sequence[str], card: Device
) -> pd.DataFrame:
    """`compare` on each pair, in both orders by turns. The other rules judge the same samples."""
    rows = []
    for pair in pairs:
        for repeat in range(repeats):
            swapped = repeat % 2 == 1
            started = time.perf_counter()
            result = compare(*(pair.base, pair.new)[:: -1 if swapped else 1], device=card)
            facts = {
                "kernel": pair.kernel,
                "kernel_seconds": min(result.base.median, result.new.median),
                "change": pair.change,
                "effect": 1 / (1 + pair.effect) - 1 if swapped else pair.effect,
                "size": abs(pair.effect),
                "seconds": time.perf_counter() - started,
                "ratio": result.ratio,
                "clocks_locked": LOCKED_CLOCKS in result.new.throttle_reasons,
            }
            sides = [[Samples(side.samples, side.sm_clocks)] for side in (result.base, result.new)]
            for rule in rules:
                verdict, interval = result.verdict, result.interval
                if rule != OURS:
                    verdict, interval = (
                        named("rule", rule, RULES).decide(*sides)[0],
                        (math.nan, math.nan),
                    )
                rows.append(
                    facts
                    | {"rule": rule, "verdict": verdict, "low": interval[0], "high": interval[1]}
                )
    return pd.DataFrame(rows)
