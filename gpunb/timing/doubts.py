"""Ways in which a true median can still mislead. Each check gives a warning, or none."""

import concurrent.futures
import contextlib
import math
import statistics
import threading
import time

import numpy as np

from gpunb.cuda import probes
from gpunb.device.info import POWER_CAP, Monitor
from gpunb.display import quantity
from gpunb.timing.gpu import GpuTimer, HoldExpired, Work
from gpunb.timing.sampling import EventSampler, Unholdable, WallSampler

_LEAST_RETURNS = 2
_MISLEADING_MEAN = 1.25
# The host's own stalls are rarer than this, and keep to no beat.
_COMMON_SHARE = 0.08

_NAP = 3e-3
_LONGEST_CALL_TO_REPEAT = 0.05
_WAIT_ADVICE = "Wait for that thread within the function, as `future.result()` does."

_LEAST_DUTY = 0.2
# Shares of the power limit: what the flushes between samples draw, and what is worth a second look.
_FLUSH_POWER, _HIGH_POWER = 0.4, 0.7
_STRETCH = 0.02
_SECONDS_TO_REACH_LIMIT = 0.3
_LONGEST_LOAD = 1.0
_NOTABLE_SLOWDOWN = 1.05


def occasional_work(warm_up: list[float], net: np.ndarray, overhead: float, name: str) -> list[str]:
    """Whether some calls do far more than the rest. The host's clock has no `overhead`.

    The raw times of warm-up count too, since sampling can end before a rare call has come round.
    """
    samples = np.concatenate([np.array(warm_up) - overhead, net])
    mean, median = float(samples.mean()), float(np.median(net))
    if median / _MISLEADING_MEAN < mean < median * _MISLEADING_MEAN:
        return []
    quick = np.percentile(samples, 25) + overhead
    slow = np.flatnonzero(samples + overhead > (2 * quick if overhead else max(3 * quick, mean)))
    gaps = np.diff(slow)
    gaps = gaps[gaps > 1]  # Neighbours are one slow spell, such as a clock that is still rising.
    if len(gaps) < _LEAST_RETURNS:
        return []
    is_regular = np.bincount(gaps).max() > max(_LEAST_RETURNS, len(gaps) / 2)
    is_common = len(gaps) > max(_COMMON_SHARE * len(samples), 3 * _LEAST_RETURNS)
    if not (overhead or is_regular or is_common):
        return []
    return [
        f"{len(slow):,} of {len(samples):,} calls of {name} took far longer than the rest, so the "
        f"mean is {quantity(mean, 's')}. If it does its work only now and then, time a whole "
        "cycle of calls as one."
    ]


def unfinished(returned: object, name: str) -> list[str]:
    """Whether a call handed back a future or a thread that is still at work."""
    is_pending = isinstance(returned, concurrent.futures.Future) and not returned.done()
    if is_pending or (isinstance(returned, threading.Thread) and returned.is_alive()):
        return [
            f"Another thread was still at work when {name} returned, and the time leaves that "
            f"out. {_WAIT_ADVICE}"
        ]
    return []


def late_work(
    sampler: EventSampler | WallSampler, timer: GpuTimer, seconds: float, name: str
) -> list[str]:
    """Whether launches still arrive once a call, which takes `seconds`, has returned."""

    def after_a_call() -> float:
        steps: list[Work] = [lambda: time.sleep(_NAP), probes.empty]
        sampler.setup()
        if isinstance(sampler, EventSampler):
            steps.insert(0, sampler.fn)
        else:  # It may wait for the GPU, so it cannot run behind the blocker.
            sampler.fn()
        timer.synchronize()
        try:
            *_, late, empty = timer.intervals(steps)
        except HoldExpired:
            return 0.0
        return late - empty if late > 2 * empty + 0.02 * seconds else 0.0

    if seconds > _LONGEST_CALL_TO_REPEAT or not (after_a_call() or after_a_call()):
        return []
    # Once may have been another process's turn on the card.
    found = [late for _ in range(8) if (late := after_a_call())]
    if len(found) < 3:
        return []
    return [
        f"Another thread launched {quantity(statistics.median(found), 's')} of GPU work after "
        f"{name} had returned, and the time leaves that out. {_WAIT_ADVICE}"
    ]


def may_reach_power_limit(monitor: Monitor, duty: float) -> bool:
    """Whether work that has just kept the card busy for this share of the time would, in a loop."""
    if duty < _LEAST_DUTY or not (limit := monitor.power_limit()):
        return False
    share = (monitor.power() or 0) / limit
    in_a_loop = _FLUSH_POWER + (share - _FLUSH_POWER) / duty
    return share > 0.9 or (share > _HIGH_POWER and in_a_loop > 1.05)


def unsustained(
    sampler: EventSampler | WallSampler, monitor: Monitor, raw: float, seconds: float, name: str
) -> list[str]:
    """Whether calls that were sampled at `raw` slow down in a loop of at most `seconds`."""
    if seconds < _SECONDS_TO_REACH_LIMIT:
        return []
    started, times, is_capped = time.perf_counter(), [], False
    with contextlib.suppress(Unholdable):
        while time.perf_counter() - started < (
            min(seconds, _LONGEST_LOAD) if is_capped else _SECONDS_TO_REACH_LIMIT
        ):
            pause = time.perf_counter() + _STRETCH
            for _ in range(math.ceil(_STRETCH / raw)):
                sampler.setup()
                sampler.fn()
                if time.perf_counter() > pause:
                    break
            is_capped = is_capped or POWER_CAP in (monitor.throttle_reasons() or ())
            times.append(sampler())
    slowdown = statistics.median(times[len(times) // 2 :]) / raw if times else 1
    if not is_capped or slowdown < _NOTABLE_SLOWDOWN:
        return []
    return [
        f"The time of {name} is that of a short burst. Called without pause, it reached the card's "
        f"power limit and took {slowdown - 1:.0%} longer. For the sustained time, measure it with "
        'mode="batch", precision=0 and max_time=5.'
    ]
