"""`compare`: times two functions in turn, in this process, until there is a verdict.

Taking turns makes any drift of the machine fall on both functions alike.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from gpunb.comparison.outputs import ATOL, RTOL, check_outputs
from gpunb.comparison.verdict import (
    AMBIGUOUS,
    CONFIDENCE,
    FAST,
    MARGIN,
    SLOW,
    Comparison,
    Estimate,
    checked_rule,
    tail_note,
)
from gpunb.device import Device, resolve_device
from gpunb.device.info import monitor_for
from gpunb.errors import real_number, require_functions
from gpunb.timing import Measurement, measure, sampling
from gpunb.timing.gpu import COARSEST_STEP, RESOLUTION, GpuTimer, Work
from gpunb.timing.sampling import THROTTLE_THRESHOLD, EventSampler, WallSampler, nothing

_HOST_RESOLUTION = 1e-9
_PILOT_SECONDS = 0.005
_WALL_BLOCKS = 12
_WALL_SECONDS = 0.05

Sampler = Callable[[], float]

_FIRST_LOOK = 16
_LEAST_BLOCKS = 3
_MOST_BLOCKS = 4096
_OUTLIER_DEVIATIONS = 3
_LEAST_TO_CLIP = 10
_ORDERS = ((0, 1, 1, 0), (1, 0, 0, 1))


def compare(
    base_fn: Work,
    new_fn: Work,
    *,
    mode: str = "cold",
    setup: Work | None = None,
    device: str | Device = "auto",
    margin: float = MARGIN,
    confidence: float = CONFIDENCE,
    max_time: float = 2.0,
    check: bool | Callable[[], Any] = False,
    rtol: float = RTOL,
    atol: float = ATOL,
) -> Comparison:
    """Find out whether `new_fn` is faster or slower than `base_fn`.

    The two are timed in turn until the verdict is clear. If either has to be timed by the wall
    clock, both are. The verdict holds for this process and these buffers.

    Samples come in blocks of ABBA or BAAB. The blocks' log ratios are clipped at three robust
    deviations, but never at less than 1.024 µs, the step of some cards' timers. A t interval of
    their mean is checked after 16 blocks and each time they double, up to 4,096, and is widened by
    the timer's resolution. A warning says if wall time gives the opposite verdict, as it can for
    a kernel that is costly to launch.

    Args:
        base_fn: The version to compare against, as a function of no arguments.
        new_fn: The changed version.
        mode: "cold", "batch" or "wall", as for `measure`. A kernel under about 4 µs is too short
            to be found SAME in "cold" mode; use "batch" or a wider margin.
        setup: Runs untimed before every call of either function.
        device: "auto" (a GPU if one is usable, otherwise the CPU), "cpu", "gpu", "gpu:1",
            "gpu:<UUID>" or a `Device`.
        margin: A change smaller than this fraction counts as none.
        confidence: Of the interval. It allows for every look that was taken at the data.
        max_time: The seconds to sample for, before giving up with AMBIGUOUS.
        check: Whether to require equal outputs first. True compares what the functions return:
            arrays or tensors, alone or in tuples, lists and dicts. A function, such as `lambda: y`,
            is called after each of them to fetch the outputs. If both write to one buffer, clear
            it in `setup`, or values left by an earlier call can pass.
        rtol: The check's relative tolerance. NaN never passes, and integers must be equal.
        atol: The check's absolute tolerance.

    Returns:
        A `Comparison`, whose `verdict` is "FAST", "SLOW", "SAME" or "AMBIGUOUS".

    Raises:
        CheckFailed: If the outputs differ. Nothing is timed then.
        InputError: If an option is out of range, or there are no arrays to check.

    Example:
        >>> x = np.arange(10_000)
        >>> compare(lambda: sum(x), lambda: x.sum(), check=True, device="cpu").verdict
        'FAST'
    """
    rule = checked_rule(margin, confidence)
    seconds = real_number("max_time", max_time, 0)
    chosen = resolve_device(device)
    functions = (base_fn, new_fn)
    require_functions(base_fn=base_fn, new_fn=new_fn, setup=nothing if setup is None else setup)
    with chosen.use():
        notes = check_outputs(functions, setup, chosen, check, (rtol, atol))
    # These find out how each function can be timed.
    pilots = [
        measure(fn, mode=mode, setup=setup, device=chosen, max_time=_PILOT_SECONDS)
        for fn in functions
    ]
    if chosen.is_gpu and all(pilot.source == "cpu" for pilot in pilots):
        notes.append(
            f"Neither function launched anything on {chosen.name}, so these are host times. "
            'Pass device="cpu", or the card that they use.'
        )
        chosen = resolve_device("cpu")
    with chosen.use():
        pair, result = _Pair(functions, setup or nothing, chosen, mode, rule, seconds), None
        calls = min(pilot.calls_per_sample for pilot in pilots)
        if chosen.is_gpu and all(p.source == "gpu" and p.mode != "wall" for p in pilots):
            with contextlib.suppress(sampling.NoGpuWork, sampling.Unholdable):
                result = pair.by_events(calls)
        result = result or pair.by_wall_clock(1 if chosen.is_gpu else calls)
    result.warnings.extend(notes)
    return result


@dataclasses.dataclass
class _Pair:
    """The two functions, and the two clocks by which they can be compared."""

    functions: tuple[Work, Work]
    setup: Work
    device: Device
    mode: str
    rule: tuple[float, float]  # the margin, and the chance of a false alarm
    seconds: float

    def __post_init__(self) -> None:
        self._wait: Work = nothing
        self._flush: Work = nothing
        if self.device.is_gpu:
            self._timer = GpuTimer()
            self._wait = self._timer.synchronize
            self._flush = self._timer.flush_l2 if self.mode == "cold" else nothing

    def by_events(self, calls: int) -> Comparison:
        samplers = [EventSampler(fn, self._timer, self.setup, self._flush) for fn in self.functions]
        for sampler in samplers:
            sampler.try_out(batch=False, patience=_PILOT_SECONDS)
            sampler.calls = calls
        result = self._decide(samplers, self.mode)
        if result.verdict in (FAST, SLOW):
            result.warnings.extend(self._wall_time_objection(result.verdict))
        if not self._timer.covers_all_streams:
            result.warnings.append("This driver can time the current stream only.")
        return result

    def by_wall_clock(self, calls: int) -> Comparison:
        result = self._decide(self._wall_samplers(calls), "batch" if calls > 1 else "wall")
        if self.device.is_gpu and self.mode != "wall":
            result.warnings.append(
                "Both were timed by the wall clock, host time included, because one of them waits "
                "for the GPU or does not use it."
            )
        return result

    def _wall_samplers(self, calls: int) -> list[WallSampler]:
        return [
            WallSampler(fn, self.setup, self._flush, self._wait, calls) for fn in self.functions
        ]

    def _decide(self, samplers: list[EventSampler] | list[WallSampler], mode: str) -> Comparison:
        margin, alpha = self.rule
        first, second = samplers
        started = time.perf_counter()
        warmup_samples, _ = sampling.warm_up(lambda: first() + second(), self.seconds / 4)
        overhead = first.overhead()
        resolution = RESOLUTION if overhead else _HOST_RESOLUTION / first.calls
        monitor = monitor_for(self.device) if self.device.is_gpu else None
        logs = [
            sampling.ClockLog(_less_overhead(sampler, overhead, resolution), monitor)
            for sampler in samplers
        ]
        blocks = Blocks(logs[0], logs[1], resolution, COARSEST_STEP if overhead else 0)
        began = time.perf_counter()
        estimate, spent = blocks.until_decided(margin, alpha, self.seconds - (began - started))
        sampled = time.perf_counter() - began
        template = Measurement(
            np.empty(0), mode, self.device.kind, self.device.name,
            calls_per_sample=first.calls, overhead=overhead, warmup_samples=warmup_samples,
        )  # fmt: skip
        base, new = (
            dataclasses.replace(
                template,
                samples=np.array(samples),
                sm_clocks=sampling.known_clocks(log.clocks),
                throttle_reasons=sorted(log.reasons),
            )
            for samples, log in zip(blocks.samples, logs, strict=True)
        )
        doubts = tail_note(math.exp(estimate.centre), new.samples.mean() / base.samples.mean())
        if sampling.near_empty(max(base.median, new.median), overhead):
            doubts.append("Both are too close to an empty kernel to tell. Give them more work.")
        if any(log.throttled(THROTTLE_THRESHOLD)[1] for log in logs):
            doubts.append(
                f"Some samples ran below {THROTTLE_THRESHOLD:.0%} of the top SM clock. Both "
                "functions shared that, even if only one caused it; time each alone with measure."
            )
        data = sampled, "s of sampling (max_time)"
        return Comparison.of(estimate, (margin, spent), data, (base, new), doubts)

    def _wall_time_objection(self, verdict: str) -> list[str]:
        """A warning if a few wall-clock samples give the opposite verdict to GPU time."""
        base, new = self._wall_samplers(1)
        blocks = Blocks(base, new, _HOST_RESOLUTION)
        deadline = time.perf_counter() + _WALL_SECONDS
        while len(blocks) < (_WALL_BLOCKS if time.perf_counter() < deadline else _LEAST_BLOCKS):
            blocks.take()
        wall = blocks.estimate()
        if {wall.verdict(self.rule[0], 0.01), verdict} != {FAST, SLOW}:
            return []
        return [
            f"Wall time says the opposite: with launching counted, the time changed by "
            f'{math.expm1(wall.centre):+.1%}. If callers wait for each call, use mode="wall".'
        ]


def _less_overhead(take: Sampler, overhead: float, least: float) -> Sampler:
    return lambda: max(take() - overhead, least)


class Blocks:
    """Samples in blocks of ABBA or BAAB, chosen at random. A steady drift cancels in each."""

    def __init__(
        self,
        base: Sampler,
        new: Sampler,
        resolution: float,
        coarsest_step: float = 0.0,
        seed: int | None = None,
    ) -> None:
        """The timer steps by `resolution` at the finest, and on some cards by `coarsest_step`."""
        self.samples: tuple[list[float], list[float]] = ([], [])
        self._samplers = (base, new)
        self._resolution, self._coarsest_step = resolution, coarsest_step
        self._rng = np.random.default_rng(seed)

    def __len__(self) -> int:
        return len(self.samples[0]) // 2

    def take(self) -> None:
        for side in _ORDERS[self._rng.integers(2)]:
            self.samples[side].append(self._samplers[side]())

    def estimate(self) -> Estimate:
        """The mean of the blocks' log ratios, after outliers are clipped as in Huber's method."""
        base, new = (np.reshape(side, (-1, 2)).mean(axis=1) for side in self.samples)
        ratios, seconds = np.log(new / base), float(max(np.median(base), np.median(new)))
        clipped = ratios
        if len(ratios) >= _LEAST_TO_CLIP:
            middle = np.median(ratios)
            deviation = 1.4826 * np.median(np.abs(ratios - middle))
            # A coarse timer shows a small change as a rare whole step, which is no outlier.
            fence = max(_OUTLIER_DEVIATIONS * deviation, self._coarsest_step / seconds)
            clipped = np.clip(ratios, middle - fence, middle + fence)
        inside = int((clipped == ratios).sum())
        error = float(clipped.std(ddof=1)) * math.sqrt(len(ratios)) / inside
        # Noise lets a mean see between the timer's steps. Times that never vary cannot.
        floor = self._resolution / seconds / (2 if np.ptp(clipped) else 1)
        return Estimate(float(clipped.mean()), error, inside - 1, floor)

    def until_decided(
        self,
        margin: float,
        alpha: float,
        seconds: float,
        clock: Callable[[], float] = time.perf_counter,
    ) -> tuple[Estimate, float]:
        """Look each time the blocks double. Returns the last estimate and that look's alpha.

        The looks spend 1/2, 1/6, 1/12, ... of `alpha`, so all together they cannot exceed it.
        """
        deadline = clock() + seconds
        look = 0
        while True:
            while len(self) < _LEAST_BLOCKS or (
                len(self) < _FIRST_LOOK << look and clock() < deadline
            ):
                self.take()
            look += 1
            estimate, spent = self.estimate(), alpha / (look * (look + 1))
            # Near the margin, a timer's resolution can leave no room for any amount of data.
            hopeless = estimate.reach(spent) < 1.2 * estimate.floor
            ended = hopeless or clock() >= deadline or len(self) >= _MOST_BLOCKS
            if ended or estimate.verdict(margin, spent) != AMBIGUOUS:
                return estimate, spent
