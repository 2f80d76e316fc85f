"""`compare`: times two functions in turn, in this process, until there is a verdict.

Taking turns makes any drift of the machine fall on both functions alike.
"""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpunb.comparison.outputs import Check
from gpunb.comparison.tolerance import ATOL, RTOL, Tolerance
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
from gpunb.display import quantity
from gpunb.errors import real_number, require_functions
from gpunb.timing import Measurement, doubts, sampling
from gpunb.timing.gpu import RESOLUTION, GpuTimer, Work
from gpunb.timing.inputs import Call, restoring
from gpunb.timing.measurement import first_call, require_mode
from gpunb.timing.resolution import COARSEST_STEP, Calibration, between_steps, raised_by
from gpunb.timing.sampling import THROTTLE_THRESHOLD, EventSampler, WallSampler, nothing

_HOST_RESOLUTION = 1e-9
_PILOT_SECONDS = 0.005
_WALL_BLOCKS = 12
_WALL_SECONDS = 0.05
_LOOP_ROUNDS = 5
# Any small kernel takes longer to launch than to run. A warning is for more than that.
_NOTABLE_HOST_SECONDS = 100e-6
_NAMES = ("base_fn", "new_fn")

Sampler = Callable[[], float]
_Samplers = Sequence[EventSampler | WallSampler]

FIRST_LOOK = 16
_LEAST_BLOCKS = 3
MOST_BLOCKS = 4096
_OUTLIER_DEVIATIONS = 3
_LEAST_TO_CLIP = 10
_ORDERS = ((0, 1, 1, 0), (1, 0, 0, 1))


def compare(
    base_fn: Callable[..., Any],
    new_fn: Callable[..., Any],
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
    inputs: Sequence[Any] | None = None,
    backward: bool = False,
) -> Comparison:
    """Find out whether `new_fn` is faster or slower than `base_fn`.

    The two are timed in turn until the verdict is clear. If either has to be timed by the wall
    clock, both are. The verdict holds for this process and these buffers.

    Samples come in blocks of ABBA or BAAB. The blocks' log ratios are clipped at three robust
    deviations, but never at less than 1.024 µs, the step of some cards' timers. A t interval of
    their mean is checked after 16 blocks and each time they double, up to 4,096, and is widened by
    the timer's resolution. A warning says if wall time gives the opposite verdict, as it can for
    a kernel that is costly to launch. If the host takes longer to launch either function than the
    GPU takes to run it, `reason` and `loop_ratio` also give what a caller's loop would see.

    Args:
        base_fn: The version to compare against, as a function of `inputs`, or of no arguments.
        new_fn: The changed version.
        mode: "cold", "batch" or "wall", as for `measure`. A kernel under about 4 µs is too short
            to be found SAME in "cold" mode; use "batch" or a wider margin.
        setup: Runs untimed before every call of either function.
        device: "auto" (a GPU if one is usable, otherwise the CPU), "cpu", "gpu", "gpu:1",
            "gpu:<UUID>" or a `Device`.
        margin: A change smaller than this fraction counts as none.
        confidence: Of the interval. It allows for every look that was taken at the data.
        max_time: The seconds to sample for, before giving up with AMBIGUOUS.
        check: Whether to require equal outputs, before and after the timing. True compares what
            the functions return: arrays, tensors and None, alone or in tuples, lists and dicts.
            With `inputs`, it also compares those that base writes to, and tries other values. A
            function, such as `lambda: y`, is called after each of them to fetch the outputs.
        rtol: The check's relative tolerance. If neither this nor `atol` is given, both follow the
            reference's type and magnitude. Otherwise they are as for `numpy.isclose`. NaN never
            passes, and integers must be equal.
        atol: The check's absolute tolerance.
        inputs: A tuple of arguments for both functions. They get copies of the arrays, which are
            restored, untimed, if a call changes them, so neither sees what the other did. Each is
            checked on copies of its own, but both are timed at the same addresses.
        backward: Whether to time, and to check, PyTorch's backward pass with the forward one. It
            covers the weights that are used, and the inputs that require a gradient, or all the
            floating ones if none does.

    Returns:
        A `Comparison`, whose `verdict` is "FAST", "SLOW", "SAME" or "AMBIGUOUS".

    Raises:
        CheckFailed: If the outputs differ. There is no verdict then.
        InputError: If an option is out of range, or there are no arrays to check.

    Example:
        >>> x = np.arange(10_000)
        >>> compare(sum, np.sum, inputs=(x,), check=True, device="cpu").verdict
        'FAST'
    """
    rule = checked_rule(margin, confidence)
    seconds = real_number("max_time", max_time, 0)
    chosen = resolve_device(device)
    require_functions(setup=nothing if setup is None else setup)
    require_mode(mode)
    with chosen.use():
        base, checker = Call("base_fn", base_fn, inputs, backward), None
        # Where an array lies can change a short kernel's time by 4%, so both are timed on one copy.
        new = base.with_function("new_fn", new_fn)
        if check is not False and check is not None:
            apart = base, Call("new_fn", new_fn, inputs, backward)
            checker = Check(apart, setup, chosen, check, Tolerance(rtol, atol))
            checker.before_timing()
        functions, before = (base.work, new.work), restoring((base, new), setup) or nothing
        result = _Pair(functions, before, chosen, mode, rule, seconds).compare()
    if checker:
        checker.after_timing()
        result.warnings.extend(checker.warnings)
    return result


@dataclasses.dataclass
class Contest:
    """Functions that take turns, and the two clocks by which they can be timed."""

    functions: Sequence[Work]
    setup: Work
    device: Device
    mode: str

    def __post_init__(self) -> None:
        self._wait: Work = nothing
        self._flush: Work = nothing
        self.monitor = monitor_for(self.device) if self.device.is_gpu else None
        if self.device.is_gpu:
            self._timer = GpuTimer()
            self._wait = self._timer.synchronize
            self._flush = self._timer.flush_l2 if self.mode == "cold" else nothing

    @property
    def _batches(self) -> bool:
        return self.mode == "batch" and self.setup is nothing

    def wall_samplers(self) -> list[WallSampler]:
        samplers = [WallSampler(fn, self.setup, self._flush, self._wait) for fn in self.functions]
        for sampler in samplers if self._batches and not self.device.is_gpu else ():
            sampler.fill_batch()
        return samplers

    def event_samplers(
        self, names: Sequence[str]
    ) -> tuple[list[EventSampler], dict[int, Exception]]:
        """Also gives what keeps events from timing any of them, by its place."""
        samplers = [
            EventSampler(fn, self._timer, self.setup, self._flush, name=name)
            for fn, name in zip(self.functions, names, strict=True)
        ]
        obstacles: dict[int, Exception] = {}
        for place, sampler in enumerate(samplers):
            try:
                sampler.try_out(self._batches, _PILOT_SECONDS)
            except (sampling.NoGpuWork, sampling.Unholdable) as obstacle:
                obstacles[place] = obstacle
        return samplers, obstacles

    def blank(self, sampler: EventSampler | WallSampler, reading: Calibration) -> Measurement:
        """A measurement that lacks only its samples."""
        mode = "wall" if isinstance(sampler, WallSampler) and sampler.calls == 1 else self.mode
        return Measurement(
            np.empty(0), mode, self.device.kind, self.device.name,
            calls_per_sample=sampler.calls, overhead=reading.overhead,
            timer_step=reading.step, overhead_error=reading.overhead_error,
        )  # fmt: skip


@dataclasses.dataclass
class _Pair(Contest):
    rule: tuple[float, float]  # the margin, and the chance of a false alarm
    seconds: float

    def compare(self) -> Comparison:
        named = zip(self.functions, _NAMES, strict=True)
        handed_over = [first_call(fn, self.setup, name) for fn, name in named]
        if not self.device.is_gpu:
            result = self._on_cpu()
            result.warnings.extend(handed_over[0] + handed_over[1])
            return result
        result, samplers, notes = self._on_gpu()
        for sampler, side, name, known in zip(
            samplers, (result.base, result.new), _NAMES, handed_over, strict=True
        ):
            seconds = max(side.median, side.host_seconds or 0)
            result.warnings.extend(doubts.late_work(sampler, self._timer, seconds, name) or known)
        result.warnings.extend(notes)
        return result

    def _on_cpu(self) -> Comparison:
        return self._decide(self.wall_samplers())

    def _on_gpu(self) -> tuple[Comparison, _Samplers, list[str]]:
        """The verdict, what took its samples, and a note if that was not as asked."""
        wall = self.wall_samplers()
        if self.mode == "wall":
            return self._decide(wall), wall, []
        events, found = self.event_samplers(_NAMES)
        obstacles = list(found.values())
        if sum(isinstance(obstacle, sampling.NoGpuWork) for obstacle in obstacles) == 2:
            note = (
                f"Neither function launched anything on {self.device.name}, so these are host "
                'times. Pass device="cpu", or the card that they use.'
            )
            return dataclasses.replace(self, device=resolve_device("cpu"))._on_cpu(), events, [note]
        if not obstacles:
            try:
                return self._by_events(events), events, []
            except sampling.Unholdable as obstacle:
                obstacles.append(obstacle)
        reasons = ". Also, ".join(map(str, obstacles))
        note = f"Both were timed by the wall clock, host time included, because {reasons}."
        return self._decide(wall), wall, [note]

    def _by_events(self, samplers: list[EventSampler]) -> Comparison:
        result = self._with_loop_times(self._decide(samplers), samplers)
        if result.verdict in (FAST, SLOW):
            result.warnings.extend(self._wall_time_objection(result.verdict))
        if not self._timer.covers_all_streams:
            result.warnings.append("This driver can time the current stream only.")
        return result

    def _decide(self, samplers: _Samplers) -> Comparison:
        margin, alpha = self.rule
        first, second = samplers
        first.calls = second.calls = min(first.calls, second.calls)
        deadline, monitor = time.perf_counter() + self.seconds, self.monitor
        early = [sampling.ClockLog(sampler, None) for sampler in samplers]
        warmup_samples, _ = sampling.warm_up(lambda: early[0]() + early[1](), self.seconds / 4)
        shortest = min(early[0].samples + early[1].samples, default=0.0)
        reading = first.calibrate(shortest, self.seconds / 8)
        overhead = reading.overhead
        logs = [sampling.ClockLog(less_overhead(each, reading), monitor) for each in samplers]
        blocks = Blocks.read_by(logs[0], logs[1], reading)
        began = time.perf_counter()
        estimate, spent = blocks.until_decided(margin, alpha, deadline - began)
        sampled = time.perf_counter() - began
        template = dataclasses.replace(self.blank(first, reading), warmup_samples=warmup_samples)
        base, new = (
            dataclasses.replace(
                template,
                samples=np.array(log.samples),
                sm_clocks=sampling.known_clocks(log.clocks),
                throttle_reasons=sorted(log.reasons),
            )
            for log in logs
        )
        warnings = tail_note(math.exp(estimate.centre), new.samples.mean() / base.samples.mean())
        for log, side, name in zip(early, (base, new), _NAMES, strict=True):
            warnings += doubts.occasional_work(log.samples, side.samples, overhead, name)
        if sampling.near_empty(max(base.median, new.median), overhead):
            warnings.append("Both are too close to an empty kernel to tell. Give them more work.")
        if any(log.throttled(THROTTLE_THRESHOLD)[1] for log in logs):
            warnings.append(
                "The SM clock was held down for some or all of the samples. Both functions shared "
                "that, even if only one caused it; time each alone with measure."
            )
        duty = sum(map(sum, blocks.samples)) * first.calls / sampled
        if monitor and doubts.may_reach_power_limit(monitor, duty):
            left = (deadline - time.perf_counter()) / 2
            for sampler, side, name in zip(samplers, (base, new), _NAMES, strict=True):
                warnings += doubts.unsustained(sampler, monitor, side.median + overhead, left, name)
        data = sampled, "s of sampling (max_time)"
        return Comparison.of(estimate, (margin, spent), data, (base, new), warnings)

    def _with_loop_times(self, result: Comparison, samplers: list[EventSampler]) -> Comparison:
        """Adds what a caller would see, if the host sets the pace for either side."""
        sides = [
            dataclasses.replace(side, host_seconds=statistics.median(sampler.host_seconds))
            for side, sampler in zip((result.base, result.new), samplers, strict=True)
        ]
        paced = {
            name: side.host_seconds
            for name, side in zip(_NAMES, sides, strict=True)
            if side.host_seconds and side.host_seconds > side.median + side.overhead
        }
        if not paced:
            return dataclasses.replace(result, base=sides[0], new=sides[1])
        before, after = self._loop_seconds(sides)
        seen = (
            f"The host sets the pace for {' and '.join(paced)}: in a loop, a caller sees "
            f"{quantity(before, 's')} a call become {quantity(after, 's')} "
            f"({after / before - 1:+.0%})."
        )
        is_misleading = abs(math.log(after / before / result.ratio)) > 0.1
        if is_misleading and max(paced.values()) > _NOTABLE_HOST_SECONDS:
            result.warnings.append(
                f'{seen} The verdict is about GPU time alone. Use mode="wall" to judge both.'
            )
        return dataclasses.replace(
            result,
            reason=f"{result.reason} {seen}",
            base=dataclasses.replace(sides[0], loop_seconds=before),
            new=dataclasses.replace(sides[1], loop_seconds=after),
        )

    def _loop_seconds(self, sides: list[Measurement]) -> list[float]:
        loops = [WallSampler(fn, self.setup, wait=self._wait) for fn in self.functions]
        if self.setup is nothing:
            for loop, side in zip(loops, sides, strict=True):
                pace = max(side.median + side.overhead, side.host_seconds or 0)
                # With several calls, the host launches one while the GPU runs the one before.
                loop.calls = max(math.ceil(1e-3 / pace), min(math.ceil(0.01 / pace), 8))
        rounds = [[loop() for loop in loops] for _ in range(_LOOP_ROUNDS)]
        return np.median(rounds, axis=0).tolist()

    def _wall_time_objection(self, verdict: str) -> list[str]:
        """A warning if a few wall-clock samples give the opposite verdict to GPU time."""
        base, new = self.wall_samplers()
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


def _resolution(reading: Calibration) -> float:
    return RESOLUTION if reading.overhead else _HOST_RESOLUTION / reading.calls


def less_overhead(take: Sampler, reading: Calibration) -> Sampler:
    overhead, least = reading.overhead, _resolution(reading)
    return lambda: max(take() - overhead, least)


def _clipped(ratios: np.ndarray, least_fence: float) -> tuple[np.ndarray, float, int]:
    """The ratios with outliers clipped, their mean's standard error, and its degrees of freedom."""
    clipped = ratios
    if len(ratios) >= _LEAST_TO_CLIP:
        middle = np.median(ratios)
        deviation = 1.4826 * np.median(np.abs(ratios - middle))
        fence = max(_OUTLIER_DEVIATIONS * deviation, least_fence)
        clipped = np.clip(ratios, middle - fence, middle + fence)
    inside = int((clipped == ratios).sum())
    return clipped, float(clipped.std(ddof=1)) * math.sqrt(len(ratios)) / inside, inside - 1


class Blocks:
    """Samples in blocks of ABBA or BAAB, chosen at random. A steady drift cancels in each."""

    def __init__(
        self,
        base: Sampler,
        new: Sampler,
        resolution: float,
        coarsest_step: float = 0.0,
        seed: int | None = None,
        reading: Calibration | None = None,
    ) -> None:
        """The timer steps by `resolution` at the finest, and on some cards by `coarsest_step`."""
        self.samples: tuple[list[float], list[float]] = ([], [])
        self._samplers = (base, new)
        self._resolution, self._coarsest_step = resolution, coarsest_step
        self._reading = reading or Calibration()
        self._rng = np.random.default_rng(seed)

    @classmethod
    def read_by(cls, base: Sampler, new: Sampler, reading: Calibration) -> "Blocks":
        coarsest_step = COARSEST_STEP if reading.overhead else 0
        return cls(base, new, _resolution(reading), coarsest_step, reading=reading)

    def __len__(self) -> int:
        return len(self.samples[0]) // 2

    def take(self) -> None:
        for side in _ORDERS[self._rng.integers(2)]:
            self.samples[side].append(self._samplers[side]())

    def estimate(self) -> Estimate:
        """The mean of the blocks' log ratios, after outliers are clipped as in Huber's method."""
        base, new = (np.reshape(side, (-1, 2)).mean(axis=1) for side in self.samples)
        if self._reading.coarse_step:
            return self._between_steps(base, new, self._reading.coarse_step)
        ratios, seconds = np.log(new / base), float(max(np.median(base), np.median(new)))
        # A timer with steps shows a small change as a rare whole step, which is no outlier.
        clipped, error, degrees = _clipped(ratios, self._coarsest_step / seconds)
        # Noise lets a mean see between the timer's steps. Times that never vary cannot.
        floor = self._resolution / seconds / (2 if np.ptp(clipped) else 1)
        return Estimate(float(clipped.mean()), error, degrees, floor)

    def _between_steps(self, base: np.ndarray, new: np.ndarray, step: float) -> Estimate:
        """The logarithm of a few steps is biased, so it is taken only of whole sides' times."""
        before, after = (between_steps(side, step)[1] for side in self.samples)
        ratios = math.log(after / before) + new / after - base / before
        share = step / min(before, after)
        clipped, error, degrees = _clipped(ratios, 2 * share)
        # Samples that all agree so far may not do so for ever.
        error = math.hypot(error, share / len(ratios))
        floor = self._resolution / max(before, after) / 2
        floor += self._reading.overhead_error * abs(1 / before - 1 / after)
        floor += max(raised_by(side, share) for side in self.samples)
        return Estimate(float(clipped.mean()), error, degrees, floor)

    def until_decided(
        self,
        margin: float,
        alpha: float,
        seconds: float,
        clock: sampling.Clock = sampling.now,
    ) -> tuple[Estimate, float]:
        """Look each time the blocks double. Returns the last estimate and that look's alpha.

        The looks spend 1/2, 1/6, 1/12, ... of `alpha`, so all together they cannot exceed it.
        """
        deadline = clock() + seconds
        look = 0
        while True:
            while len(self) < _LEAST_BLOCKS or (
                len(self) < FIRST_LOOK << look and clock() < deadline
            ):
                self.take()
            look += 1
            estimate, spent = self.estimate(), alpha / (look * (look + 1))
            # Near the margin, a timer's resolution can leave no room for any amount of data.
            hopeless = estimate.reach(spent) < 1.2 * estimate.floor
            ended = hopeless or clock() >= deadline or len(self) >= MOST_BLOCKS
            if ended or estimate.verdict(margin, spent) != AMBIGUOUS:
                return estimate, spent
