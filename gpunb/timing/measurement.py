"""`measure` and its result, and the two measurements of what a card can do at best."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from gpunb import display
from gpunb.cuda.probes import Reader
from gpunb.device import Device, resolve_device
from gpunb.device.info import monitor_for
from gpunb.device.limits import Limits
from gpunb.device.memory import peak_with_graphs
from gpunb.device.selection import require_gpu
from gpunb.display import quantity
from gpunb.errors import InputError, real_number, require_finished, require_functions, suggest
from gpunb.timing import doubts, sampling
from gpunb.timing.gpu import GpuTimer, Work
from gpunb.timing.inputs import Call, restoring
from gpunb.timing.resolution import Calibration
from gpunb.timing.sampling import EventSampler, WallSampler, nothing

MODES = ("cold", "batch", "wall")
_WARM_UP_SHARE = 0.4
_CALIBRATION_SHARE = 0.25
_NAME = "the function"

_BUFFER_BYTES = 2**32
_MATRIX_SIZE = 4096


def _no_values() -> np.ndarray:
    return np.empty(0)


@dataclass(frozen=True, eq=False, repr=False)
class Measurement(display.Described):
    """The times of one function, as `measure` took them. All times are seconds per call.

    It stores observations only. The statistics are worked out when they are asked for.

    Attributes:
        samples: The times in the order taken, each less `overhead`.
        mode: "cold", "batch" or "wall". If it is not the mode asked for, the function ran on the
            CPU or `warnings` says why.
        source: "gpu" or "cpu": where the work ran.
        device: That device's name.
        warnings: Reasons to doubt the result, each with a remedy.
        calls_per_sample: How many calls ran back to back in each sample.
        overhead: The time of an empty kernel, which was subtracted. It is 0 for the host's clock.
        warmup_samples: How many samples were taken and discarded first.
        stopped_by: What ended the sampling: "precision", "time budget", "sample limit", or
            "timer step" if the interval was as narrow as the timer allows.
        host_seconds: The host's time to queue one call, where GPU time was measured.
        sm_clocks: The SM clock in Hz after each sample. It is empty if the clock is unknown.
        throttle_reasons: What the driver said was holding the clocks down.
        throttled_samples: The times that were set aside because the SM clock was low.
        peak_memory_bytes: The most GPU memory that one call took, if `memory=True` was passed.
        bytes_moved: The bytes that one call reads and writes, as given to `measure`.
        flops: The floating-point operations of one call, as given to `measure`.
        timer_step: The step by which the GPU's timer moves. None if it is unknown, or the host's
            clock was used.
        overhead_error: How far `overhead` may be off, where that step is longer than 32 ns.
        loop_seconds: The time per call that a caller's loop sees. `compare` finds it if the host
            sets the pace for either side.

    Example:
        >>> Measurement(np.array([0.002, 0.003, 0.007]), "wall", "cpu", "my laptop").median
        0.003
    """

    samples: np.ndarray
    mode: str
    source: str
    device: str
    warnings: list[str] = field(default_factory=list)
    calls_per_sample: int = 1
    overhead: float = 0.0
    warmup_samples: int = 0
    stopped_by: str | None = None
    host_seconds: float | None = None
    sm_clocks: np.ndarray = field(default_factory=_no_values)
    throttle_reasons: list[str] = field(default_factory=list)
    throttled_samples: np.ndarray = field(default_factory=_no_values)
    peak_memory_bytes: int | None = None
    bytes_moved: float | None = None
    flops: float | None = None
    timer_step: float | None = None
    overhead_error: float = 0.0
    loop_seconds: float | None = None

    @property
    def _calibration(self) -> Calibration:
        calls = self.calls_per_sample
        return Calibration(self.timer_step, calls, self.overhead, self.overhead_error)

    @property
    def median(self) -> float:
        """The median of the samples, in seconds. A coarse timer's is found between its steps."""
        return self._calibration.median(self.samples)

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% interval for the median in this process. Another process can differ by more."""
        return self._calibration.interval(self.samples)

    @property
    def bytes_per_second(self) -> float | None:
        """The bandwidth at the median time, or None if `bytes_moved` was not given."""
        return None if self.bytes_moved is None else self.bytes_moved / self.median

    @property
    def flops_per_second(self) -> float | None:
        """The arithmetic rate at the median time, or None if `flops` was not given."""
        return None if self.flops is None else self.flops / self.median

    def summary(self) -> dict[str, Any]:
        """The statistics as one table row.

        Returns:
            A dict of mode, median, low and high (the interval), mean, p99, count, overhead, the
            two rates, peak_memory_bytes, warnings and samples. p99 is NaN below 100 samples.
        """
        count = len(self.samples)
        low, high = self.interval
        return {
            "mode": self.mode,
            "median": self.median,
            "low": low,
            "high": high,
            "mean": float(self.samples.mean()),
            "p99": float(np.percentile(self.samples, 99)) if count >= 100 else np.nan,
            "count": count,
            "overhead": self.overhead,
            "bytes_per_second": self.bytes_per_second or np.nan,
            "flops_per_second": self.flops_per_second or np.nan,
            "peak_memory_bytes": self.peak_memory_bytes,
            "warnings": " ".join(self.warnings),
            "samples": self.samples,
        }

    def to_frame(self) -> pd.DataFrame:
        """`summary()` and the source, as a DataFrame of one row."""
        return pd.DataFrame([{"source": self.source, **self.summary()}])

    def describe(self) -> tuple[str, dict[str, str]]:
        """The title and the rows of text that a notebook displays."""
        low, high = (quantity(bound, "s") for bound in self.interval)
        calls = f" of {self.calls_per_sample:,} calls" if self.calls_per_sample > 1 else ""
        ending = f", ended by {self.stopped_by}" if self.stopped_by else ""
        rows = {
            "95% interval": f"{low} to {high}",
            "samples": f"{len(self.samples):,}{calls}{ending}",
        }
        for label, value, unit in (
            ("overhead subtracted", self.overhead, "s"),
            ("timer step", self._calibration.coarse_step and self.timer_step, "s"),
            ("host time per call", self.host_seconds, "s"),
            ("per call in a loop", self.loop_seconds, "s"),
            ("SM clock", np.median(self.sm_clocks) if len(self.sm_clocks) else None, "Hz"),
            ("bandwidth", self.bytes_per_second, "B/s"),
            ("arithmetic", self.flops_per_second, "FLOP/s"),
        ):
            if value:
                rows[label] = quantity(float(value), unit)
        if self.peak_memory_bytes is not None:
            rows["peak GPU memory"] = display.byte_size(self.peak_memory_bytes)
        if self.throttle_reasons:
            rows["throttled by"] = ", ".join(self.throttle_reasons)
        rows |= display.numbered("warning", self.warnings)
        where = f"{self.source.upper()}: {self.device}"
        return f"{quantity(self.median, 's')} median, {self.mode} mode, on {where}", rows


@dataclass(frozen=True)
class _Job:
    fn: Work
    setup: Work
    mode: str
    precision: float
    max_time: float
    throttle_threshold: float

    @property
    def batches(self) -> bool:
        """Calls that each need a setup cannot run back to back."""
        return self.mode == "batch" and self.setup is nothing


def measure(
    fn: Callable[..., Any],
    *,
    mode: str = "cold",
    setup: Work | None = None,
    device: str | Device = "auto",
    precision: float = 0.005,
    max_time: float = 1.0,
    throttle_threshold: float = sampling.THROTTLE_THRESHOLD,
    bytes_moved: float | None = None,
    flops: float | None = None,
    memory: bool = False,
    inputs: Sequence[Any] | None = None,
    backward: bool = False,
) -> Measurement:
    """Time `fn()`, in seconds per call.

    A function that waits for the GPU is timed by the wall clock, and one that launches nothing is
    timed as CPU work. The result's `mode`, `source` and `warnings` say what was done.

    Args:
        fn: CuPy, PyTorch, Triton or plain Python, taking `inputs` or nothing. It is called many
            times. A first call, which may compile and allocate, is not timed.
        mode: "cold" is the GPU time of one call after the L2 cache is flushed. "batch" is the GPU
            time per call of up to 100 calls back to back, with a warm cache. "wall" is the host's
            time from an idle GPU until it is idle again. On a CPU, "cold" is the same as "wall".
        setup: Runs untimed before every call and its flush, to restore what `fn` changes in place.
            With it, a batch is a single call.
        device: "auto" (a GPU if one is usable, otherwise the CPU), "cpu", "gpu", "gpu:1",
            "gpu:<UUID>" or a `Device`.
        precision: Sampling stops once the median's 95% interval is within this fraction of it,
            or is one step of the timer. With 0 it goes on until `max_time`, or 5,000 samples.
        max_time: The seconds allowed for warm-up and sampling. A slow function overruns this by
            about four calls.
        throttle_threshold: Samples taken below this fraction of the run's own top SM clock are
            moved to `throttled_samples`, unless they are the majority or under 10 would remain.
        bytes_moved: The bytes that one call reads and writes. It gives `bytes_per_second`.
        flops: The floating-point operations of one call. It gives `flops_per_second`.
        memory: Whether to make one more call to find `peak_memory_bytes`, on a GPU. That counts
            what CuPy's and PyTorch's allocators hand out, and the pool of a PyTorch graph that the
            call replays. It resets PyTorch's peak statistic.
        inputs: A tuple of arguments. `fn` gets copies of the arrays among them, which are restored,
            untimed, if it changes them. A batch is then a single call.
        backward: Whether to time PyTorch's backward pass with the forward one, as for `compare`.

    Returns:
        A `Measurement`, with `median`, `interval`, `samples` and `warnings`.

    Raises:
        InputError: If an option is out of range, or `fn` or `setup` returns something that has
            yet to run, such as a generator or a coroutine.
        DeviceError: If the GPU asked for cannot be used.

    Example:
        >>> x = np.ones(100_000)
        >>> result = measure(lambda: x + x, device="cpu", bytes_moved=3 * x.nbytes)
        >>> result.median > 0, result.mode
        (True, 'wall')
    """
    require_functions(setup=nothing if setup is None else setup)
    require_mode(mode)
    job = _Job(
        fn,
        nothing if setup is None else setup,
        mode,
        real_number("precision", precision, 0, 1),
        real_number("max_time", max_time, 0),
        real_number("throttle_threshold", throttle_threshold, 0),
    )
    bytes_moved = None if bytes_moved is None else real_number("bytes_moved", bytes_moved, 0)
    flops = None if flops is None else real_number("flops", flops, 0)
    chosen = resolve_device(device)
    peak = None
    with chosen.use():
        call = Call("fn", fn, inputs, backward)
        job = dataclasses.replace(job, fn=call.work, setup=restoring([call], setup) or nothing)
        handed_over = first_call(job.fn, job.setup, "fn")
        result = _on_gpu(job, chosen, handed_over) if chosen.is_gpu else _on_cpu(job, *handed_over)
        if memory and chosen.is_gpu:
            job.setup()
            peak, notes = peak_with_graphs(job.fn, chosen.ordinal)
            result.warnings.extend(notes)
            chosen.synchronize()
        if result.source == "gpu" and (bytes_moved or flops):
            limits, median, is_cold = Limits.of(chosen), result.median, mode == "cold"
            result.warnings.extend(limits.bandwidth_note(bytes_moved or 0, median, is_cold))
            result.warnings.extend(limits.arithmetic_note(flops or 0, median))
    return dataclasses.replace(result, bytes_moved=bytes_moved, flops=flops, peak_memory_bytes=peak)


def require_mode(mode: str) -> None:
    if mode not in MODES:
        raise InputError(f"Unknown mode {mode!r}. {suggest(mode, MODES)}")


def first_call(fn: Work, setup: Work, name: str) -> list[str]:
    """Lets `fn` compile, load and allocate. Refuses work that never runs; warns if it runs on."""
    require_finished("setup", setup())
    returned = fn()
    require_finished(name, returned)
    return doubts.unfinished(returned, name)


def read_bandwidth(*, device: str | Device = "gpu") -> Measurement:
    """Measure how fast the card can read its memory.

    A kernel that only reads is timed over 4 GiB, or a quarter of the free memory if that is less.

    Args:
        device: "gpu" for the current card, or "gpu:1", "gpu:<UUID>" or a `Device`.

    Returns:
        A `Measurement`, whose `bytes_per_second` is the bandwidth.

    Raises:
        DeviceError: If there is no usable GPU.

    Example:
        >>> terabytes_per_second = read_bandwidth().bytes_per_second / 1e12
    """
    card = require_gpu(device, "Measuring a card's limits")
    with card.use():
        reader = Reader(min(_BUFFER_BYTES, card.xp.cuda.runtime.memGetInfo()[0] // 4))
        return measure(reader, device=card, bytes_moved=reader.words.nbytes)


def float32_rate(*, device: str | Device = "gpu") -> Measurement:
    """Measure how fast the card can do float32 arithmetic, on a 4096 × 4096 cuBLAS product.

    Args:
        device: "gpu" for the current card, or "gpu:1", "gpu:<UUID>" or a `Device`.

    Returns:
        A `Measurement`, whose `flops_per_second` is the rate.

    Raises:
        DeviceError: If there is no usable GPU.

    Example:
        >>> teraflops = float32_rate().flops_per_second / 1e12
    """
    card = require_gpu(device, "Measuring a card's limits")
    with card.use():
        values = np.random.default_rng(0).standard_normal((_MATRIX_SIZE, _MATRIX_SIZE), np.float32)
        matrix = card.xp.asarray(values)
        return measure(lambda: matrix @ matrix, device=card, flops=2 * _MATRIX_SIZE**3)


def _on_cpu(job: _Job, *notes: str) -> Measurement:
    sampler = WallSampler(job.fn, job.setup)
    if job.batches:
        sampler.fill_batch()
    result = _sample(job, sampler, resolve_device("cpu"), "batch" if job.batches else "wall", notes)
    if result.median * sampler.calls < 1e-6:
        result.warnings.append(
            'Under 1 µs, reading the clock is much of the time. Use mode="batch".'
        )
    return result


def _on_gpu(job: _Job, card: Device, handed_over: list[str]) -> Measurement:
    timer = GpuTimer()
    flush = timer.flush_l2 if job.mode == "cold" else nothing
    events = EventSampler(job.fn, timer, job.setup, flush)
    wall = WallSampler(job.fn, job.setup, flush, timer.synchronize)
    sampler: EventSampler | WallSampler = wall if job.mode == "wall" else events
    try:
        result = (
            _sample(job, wall, card, "wall") if sampler is wall else _by_events(job, card, events)
        )
    except sampling.NoGpuWork:
        result = _on_cpu(
            job,
            f"The function launched nothing on {card.name}, so this is host time. "
            'Pass device="cpu", or the card that it uses.',
        )
    except sampling.Unholdable as reason:
        note = f"The function was timed by the wall clock, host time included, because {reason}."
        sampler, result = wall, _sample(job, wall, card, "wall", (note,))
    seconds = max(result.median, result.host_seconds or 0)
    result.warnings.extend(doubts.late_work(sampler, timer, seconds, _NAME) or handed_over)
    return result


def _by_events(job: _Job, card: Device, sampler: EventSampler) -> Measurement:
    sampler.try_out(job.batches, patience=job.max_time / 10)
    result = _sample(job, sampler, card, job.mode)
    host = statistics.median(sampler.host_seconds)
    notes = {
        "The time is too close to an empty kernel's to tell them apart. Give the kernel more "
        "work.": sampling.near_empty(result.median, result.overhead),
        f"Each call also keeps the host for {quantity(host, 's')}, which GPU time leaves out. "
        'Use mode="wall" to include it.': host > max(2 * result.median, 250e-6),
        f"{sampler.expired} samples were dropped because the function waited for the GPU or "
        'stalled. Use mode="wall" to include such calls.': sampler.expired > 0,
        "Only the current stream was timed: following other streams takes a driver for CUDA "
        '12.5. If the function uses any, use mode="wall".': not sampler.timer.covers_all_streams,
    }
    result.warnings.extend(text for text, applies in notes.items() if applies)
    return dataclasses.replace(result, host_seconds=host)


def _sample(
    job: _Job,
    take: WallSampler | EventSampler,
    device: Device,
    mode: str,
    notes: tuple[str, ...] = (),
) -> Measurement:
    deadline = time.perf_counter() + job.max_time
    early = sampling.ClockLog(take, None)
    warmup_samples, levelled = sampling.warm_up(early, _WARM_UP_SHARE * job.max_time)
    monitor = monitor_for(device) if device.is_gpu else None
    log, began = sampling.ClockLog(take, monitor), time.perf_counter()

    @functools.cache  # Put off until it is needed, when the clocks are as for the samples.
    def calibration() -> Calibration:
        return take.calibrate(statistics.median(log.samples), _CALIBRATION_SHARE * job.max_time)

    raw, stopped_by = sampling.collect(
        log, job.precision, deadline - began, calibration=calibration
    )
    duty = sum(raw) * take.calls / (time.perf_counter() - began)
    reading = calibration()
    samples = reading.net(raw)
    set_aside, throttle_notes = log.throttled(job.throttle_threshold)
    kept = samples[~set_aside]
    warnings = [*notes, *throttle_notes, *_sample_doubts(kept, reading, job, levelled)]
    warnings += doubts.occasional_work(early.samples, kept, reading.overhead, _NAME)
    if monitor and doubts.may_reach_power_limit(monitor, duty):
        typical, left = reading.median(kept) + reading.overhead, deadline - time.perf_counter()
        warnings += doubts.unsustained(take, monitor, typical, left, _NAME)
    return Measurement(
        samples=kept,
        mode=mode,
        source=device.kind,
        device=device.name,
        warnings=warnings,
        calls_per_sample=take.calls,
        overhead=reading.overhead,
        warmup_samples=warmup_samples,
        stopped_by=stopped_by,
        sm_clocks=sampling.known_clocks(np.array(log.clocks)[~set_aside]),
        throttle_reasons=sorted(log.reasons),
        throttled_samples=samples[set_aside],
        timer_step=reading.step,
        overhead_error=reading.overhead_error,
    )


def _sample_doubts(
    samples: np.ndarray, reading: Calibration, job: _Job, levelled: bool
) -> list[str]:
    if len(samples) < sampling.LEAST_SAMPLES:
        return [f"Only {len(samples)} sample(s) fitted in the time budget. Raise max_time."]
    found = []
    earlier, later = np.array_split(samples + reading.overhead, 2)
    if sampling.differ(earlier, later, 0.05, reading):
        change = reading.median(later) / reading.median(earlier) - 1
        found.append(f"The time drifted by {change:+.0%} while sampling. Look at .samples.")
    elif not levelled:
        found.append("The times had not levelled off when warm-up ended. Raise max_time.")
    error = reading.relative_error(samples)
    if job.precision and error > 2 * job.precision and not reading.is_within(samples, steps=2):
        advice = "Raise max_time."
        if reading.coarse_step > error * reading.median(samples):
            step = quantity(reading.step or 0, "s")
            advice = f'The timer moves in steps of {step}: use mode="batch", or time more work.'
        found.append(f"The median is known only to ±{error:.1%}. {advice}")
    return found
