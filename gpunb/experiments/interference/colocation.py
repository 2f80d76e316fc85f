"""`colocate` and its result: how two functions slow each other when they share a GPU."""

import contextlib
import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpunb import display
from gpunb.comparison.verdict import Estimate
from gpunb.device import Device
from gpunb.device.selection import require_gpu
from gpunb.display import byte_size, counted, quantity
from gpunb.errors import InputError, real_number, require_functions, suggest
from gpunb.experiments.interference import deployment
from gpunb.experiments.interference.deployment import MPS, PROCESS_MODES, Rates
from gpunb.experiments.interference.gpu import serving, streams
from gpunb.experiments.interference.gpu.mps import NoMps
from gpunb.experiments.interference.gpu.processes import Maker, Starter
from gpunb.experiments.interference.gpu.serving import InThreads, Jobs
from gpunb.experiments.interference.gpu.streams import HOST_BOUND, Calls, Lane, Tenant, keep_busy
from gpunb.experiments.interference.gpu.stress import Sizes

JOBS = ("a", "b")
SCOPE = "two streams of one process; separate processes take turns instead, unless MPS is on"
IN_TURNS, UNDER_MPS = "two processes that take turns", "two processes under MPS"
# A pair must get through this much more work than by taking turns, to be said to gain.
WORTHWHILE = 1.05
# The two launch orders' slowdowns are worth a remark if their ratio is above this.
ORDER_MATTERS = 1.1
PLACEMENTS = ("shared", "split")
LONGEST = 60.0
_ORDERS = "abbaab"
_SHARE_TOGETHER = 0.6
_CALLS_FOR_A_TAIL = 100
_LONGEST_FOR_REQUESTS = 3.0  # seconds that a run may be lengthened to, to get enough of them
_CONFINED = 1.05  # A job that half of the card slows by less may not have kept to it.


@dataclass(frozen=True)
class Round:
    """One measurement of both jobs, alone and together. Each list has a's calls, then b's."""

    first: str  # the job that was started first, or "" if both started at once
    alone: list[Calls]  # on the whole card
    together: list[Calls]
    confined: list[Calls] | None = None  # alone, on its own SMs

    def slowdown(self, job: int) -> float:
        return self.together[job].mean / self.alone[job].mean


@dataclass(frozen=True, repr=False)
class Colocation(display.Described):
    """What two functions, a and b, did to each other. `colocate` makes it.

    Attributes:
        rounds: The times of the calls in each round, alone and together.
        device: The name of the GPU.
        sms: How many SMs each function had, or None if they shared all. It is 0 for one that the
            split did not confine.
        working_bytes: For a and b, the most GPU memory that one call allocates, with the pools of
            the PyTorch graphs that it replays.
        held_bytes: The GPU memory that CuPy and PyTorch hold between calls, such as inputs and
            weights. It leaves out CUDA's context and what the memory pools cache.
        rates: Each one's requests a second, or None if it was kept busy.
        scope: How they ran: as two streams, as processes in turns, or under MPS.
        notes: What could not be done as it was asked. `warnings` includes these.

    Example:
        >>> import cupy
        >>> x, y = cupy.ones(2**26, "f4"), cupy.ones(2**28, "f4")
        >>> pair = colocate(lambda: x * 2, lambda: y.sum())
        >>> worth_sharing = pair.gain > 1.05 and not pair.warnings
    """

    rounds: list[Round]
    device: str
    sms: tuple[int, int] | None
    working_bytes: tuple[int, int]
    held_bytes: int
    rates: Rates = (None, None)
    scope: str = SCOPE
    notes: list[str] = field(default_factory=list)

    @property
    def slowdowns(self) -> tuple[float, float]:
        """For a and b, the mean time of a call beside the other, over that alone on the card."""
        return self._estimate(0)[0], self._estimate(1)[0]

    @property
    def intervals(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """The 95% interval of each slowdown, from Student's t over the rounds' log ratios."""
        return self._estimate(0)[1:], self._estimate(1)[1:]

    @property
    def gain(self) -> float:
        """The work done together, over that done by taking turns. Above 1, sharing pays."""
        return gain_of(self.slowdowns)

    @property
    def joint_memory_bytes(self) -> int:
        """The memory held, plus both calls' peaks, since streams do not reuse each other's."""
        return self.held_bytes + sum(self.working_bytes)

    @property
    def warnings(self) -> list[str]:
        """Whether the host set the pace, a job starved, order mattered or calls were too few."""
        rows = self.to_frame().to_dict("records")
        return self.notes + [text for row in rows for text in _doubts(row)]

    def to_frame(self) -> pd.DataFrame:
        """The result as a table, which is also what `run.add` stores.

        Returns:
            A row for each function. It holds the `slowdown` with its interval (`low`, `high`) and
            for each launch order (`when_first`, `when_second`); the mean, p50 and p99 seconds of a
            call, and the calls `per_second`, alone and together; and the calls counted and
            rejected. A job with a `rate` has its queueing in those seconds. With split SMs,
            `confined` is the slowdown from having half of the SMs, without the other function.

        Example:
            >>> import cupy
            >>> x, y = cupy.ones(2**26, "f4"), cupy.ones(2**28, "f4")
            >>> table = colocate(lambda: x * 2, lambda: y.sum()).to_frame()
            >>> tails = table[["job", "slowdown", "p99_seconds"]]
        """
        return pd.DataFrame([self._row(0), self._row(1)])

    def describe(self) -> tuple[str, dict[str, str]]:
        """The title and the rows of text that a notebook shows."""
        rows = {}
        for row in self.to_frame().to_dict("records"):
            job, times = row["job"], {key: _time(row[key]) for key in row if "seconds" in key}
            slowdown = f"{row['slowdown']:.2f}× ({row['low']:.2f} to {row['high']:.2f})"
            if self.rounds[0].first:
                first, second = row["when_first"], row["when_second"]
                slowdown += f"; {first:.2f}× when started first, {second:.2f}× second"
            rows[f"{job}: slowdown"] = slowdown
            if self.sms:
                rows[f"{job}: alone on its SMs"] = f"{row['confined']:.2f}×"
            for label in ("mean", "p50", "p99") if row["rate"] > 0 else ("mean", "p99"):
                rows[f"{job}: {label}"] = (
                    f"{times[f'{label}_seconds_alone']} alone, {times[f'{label}_seconds']} together"
                )
            rows[f"{job}: calls a second"] = (
                f"{row['per_second_alone']:,.1f} alone, {row['per_second']:,.1f} together"
            )
            rows[f"{job}: calls"] = (
                f"{row['calls']:,} beside the other throughout, {row['rejected']:,} rejected"
            )
        a, b = map(byte_size, self.working_bytes)
        rows |= {} if any(self.rates) else {"sharing": describe_gain(self.gain)}
        by = "events" if self.scope == SCOPE and not any(self.rates) else "the host's clock"
        rows |= {
            "joint memory": f"{byte_size(self.joint_memory_bytes)}: "
            f"{byte_size(self.held_bytes)} held, and {a} + {b} during calls",
            "premise": f"overlap is proved by {by}; placement is unverified",
            "describes": self.scope,
        }
        rows |= display.numbered("warning", self.warnings)
        where = "shared SMs"
        if self.sms:
            where = "{} + {} split SMs".format(*(count or "unconfined" for count in self.sms))
        return f"Colocated on {where} of {self.device}", rows

    def _estimate(
        self, job: int, first: tuple[str, ...] = (*JOBS, "")
    ) -> tuple[float, float, float]:
        return mean_ratio([each.slowdown(job) for each in self.rounds if each.first in first])

    def _row(self, job: int) -> dict[str, object]:
        alone = [each.alone[job] for each in self.rounds]
        together = [each.together[job] for each in self.rounds]
        confined = [r.confined[job].mean / r.alone[job].mean for r in self.rounds if r.confined]
        return {
            "job": JOBS[job],
            "sms": self.sms[job] if self.sms else 0,
            **dict(zip(("slowdown", "low", "high"), self._estimate(job), strict=True)),
            "when_first": self._estimate(job, (JOBS[job],))[0],
            "when_second": self._estimate(job, (JOBS[1 - job],))[0],
            "confined": mean_ratio(confined)[0],
            **{f"{name}_seconds_alone": value for name, value in _latency(alone).items()},
            **{f"{name}_seconds": value for name, value in _latency(together).items()},
            "rate": self.rates[job] or math.nan,
            "per_second_alone": float(np.mean([calls.per_second for calls in alone])),
            "per_second": float(np.mean([calls.per_second for calls in together])),
            "unserved": sum(calls.unserved for calls in together),
            "calls": sum(len(calls.seconds) for calls in together),
            "rejected": sum(calls.rejected for calls in together),
            "empty_rounds": sum(not len(calls.seconds) for calls in together),
            "ran_dry_alone": float(np.mean([calls.ran_dry for calls in alone])),
            "ran_dry": float(np.mean([calls.ran_dry for calls in together])),
            "working_bytes": self.working_bytes[job],
            "joint_memory_bytes": self.joint_memory_bytes,
        }


def colocate(
    fn_a: Maker,
    fn_b: Maker,
    *,
    sms: str = "shared",
    rates: Rates = (None, None),
    processes: str | None = None,
    max_time: float = 1.0,
    device: str | Device = "auto",
) -> Colocation:
    """Measure how two CuPy or PyTorch functions slow each other, as streams or as processes.

    Each function gets a stream, and a thread that calls it over and over, about 4 ms of work ahead
    of the GPU. There are six rounds, three in each launch order, and each measures both functions
    together and alone. A call counts only if the other function was running throughout.

    If a stream runs dry in over a fifth of its calls, the host sets the pace, and the result warns
    of it. Rarer stalls of the host are rejected, with the other function's calls that were alone
    for over a fifth of their time. To keep them rare, `gc.freeze` is in force meanwhile.

    With `rates` or `processes`, calls are timed by the host's clock instead, both jobs start at
    once, and each waits for one call before it makes the next. Each of the 18 runs then lasts
    for at least twelve calls of the slower job, and for 100 requests or 3 s.

    Args:
        fn_a: A function without arguments that launches on the current stream. Work on other
            streams is not timed. It must be safe to call from another thread. PyTorch's grad,
            inference and autocast modes follow it there; other settings of a thread, such as a
            `cupy.cuda.using_allocator` block, do not.
        fn_b: The other function, under the same rules.
        sms: "shared" lets both use every streaming multiprocessor (SM). "split" gives each half,
            as nearly as the card allows, which takes CUDA 12.5 (driver 555). L2, memory and power
            stay shared, and a CUDA graph captured elsewhere may not keep to its half.
        rates: Each job's requests a second, or None to keep it busy. Requests arrive at random,
            whether or not the job is ready, so its times include their queueing.
        processes: "turns" gives each job a process, and "mps" puts those under a private MPS
            daemon, or warns if there can be none. `fn_a` and `fn_b` are then functions that make
            the job and return it, or their names, such as "serve:make".
        max_time: About how many seconds to measure, up to 60. A round goes on until each function
            has had four calls, and gives up on one that is starved for 5 s more.
        device: The GPU: "auto", "gpu", "gpu:1", "gpu:UUID" or a `Device`.

    Returns:
        A `Colocation`, with the slowdown of each function.

    Raises:
        InputError: An argument is not valid.
        DeviceError: There is no usable GPU, or its SMs cannot be split, or the jobs hang
            together, which is said within about 25 s.
        RuntimeError: A job failed in its process. The message has its traceback.

    Example:
        >>> import cupy
        >>> m, x = cupy.ones((2048, 2048), "f4"), cupy.ones(2**26, "f4")
        >>> product_slowdown, sum_slowdown = colocate(lambda: m @ m, lambda: x.sum()).slowdowns
    """
    makers, rates = {"fn_a": fn_a, "fn_b": fn_b}, deployment.checked_rates(rates)
    if processes is None:
        require_functions(**makers)
    elif processes not in PROCESS_MODES:
        raise InputError(f"processes cannot be {processes!r}. {suggest(processes, PROCESS_MODES)}")
    deployment.require_makers(makers)
    if sms not in PLACEMENTS:
        raise InputError(f"sms cannot be {sms!r}. {suggest(sms, PLACEMENTS)}")
    if processes and sms == "split":
        raise InputError('sms="split" divides one process. `best_sharing` tries shares under MPS.')
    if any(rate < 1 for rate in filter(None, rates)):
        raise InputError("A rate below one request a second would take too long to measure.")
    total = real_number("max_time", max_time, 0, LONGEST)
    card, seconds, notes = require_gpu(device, "colocate"), total / len(_ORDERS), []
    if processes is None:
        with card.use():
            return _in_this_process(makers, card, sms == "split", rates, seconds)
    with contextlib.closing(Starter(card)) as starter:
        if processes == MPS:
            try:
                with deployment.under_mps(makers, starter) as jobs:
                    return _deployed(jobs, None, rates, seconds, card, scope=UNDER_MPS)
            except NoMps as obstacle:
                notes.append(f"MPS was not used, since {obstacle}. The processes took turns.")
        with deployment.taking_turns(makers, starter) as jobs:
            return _deployed(jobs, None, rates, seconds, card, scope=IN_TURNS, notes=notes)


def _in_this_process(
    fns: dict[str, Any], card: Device, splits: bool, rates: Rates, seconds: float
) -> Colocation:
    def move_in(lanes: tuple[Lane, ...]) -> list[Tenant]:
        return list(map(Tenant.move_in, fns, fns.values(), lanes))

    halves = move_in(streams.split_lanes(card, Sizes.of(card).sms // 2)) if splits else None
    whole = move_in(streams.shared_lanes(card))
    if any(rates):
        found = _deployed(
            InThreads(whole), InThreads(halves) if halves else None, rates, seconds, card
        )
    else:
        memory = InThreads(whole).memory()
        keep_busy(halves or whole, seconds / 3)  # Until the clocks have risen.
        rounds = [_round(first, whole, halves, seconds) for first in _ORDERS]
        found = Colocation(rounds, card.name, None, *memory)
    notes = [
        f"{each.name} returns a function, and what was timed is the making of it. Without "
        "`processes`, pass the job itself."
        for each in whole
        if each.returns_a_function
    ]
    if not halves:
        return replace(found, notes=notes)
    # A graph runs on the SMs of the stream on which it was captured.
    are_free = [
        confined < _CONFINED and serving.replays_a_graph(tenant)
        for tenant, confined in zip(halves, found.to_frame()["confined"], strict=True)
    ]
    a, b = (0 if is_free else each.lane.sms for each, is_free in zip(halves, are_free, strict=True))
    notes += [
        f"The split did not confine {name}: it replays a graph that was captured elsewhere, and "
        "ran as fast as on the whole card."
        for name in itertools.compress(fns, are_free)
    ]
    return replace(found, sms=(a, b), notes=notes)


def _deployed(
    jobs: Jobs, halves: Jobs | None, rates: Rates, seconds: float, card: Device, **facts: Any
) -> Colocation:
    """A job meets the same arrivals alone and together, so that their luck cancels."""
    serving.run_spell(halves or jobs, (0, 1), (None, None), seconds / 3, 0)  # Until clocks rise.
    for_requests = max((_CALLS_FOR_A_TAIL / rate for rate in rates if rate), default=0)
    least = max(seconds / (5 if halves else 3), min(for_requests, _LONGEST_FOR_REQUESTS))
    rounds, length = [], serving.long_enough(jobs, least)

    def alone(placed: Jobs, seed: int) -> list[Calls]:
        return [serving.run_spell(placed, [at], rates, length, seed)[0] for at in (0, 1)]

    for seed in range(len(_ORDERS)):
        together = serving.run_spell(halves or jobs, (0, 1), rates, length, seed)
        confined = alone(halves, seed) if halves else None
        rounds.append(Round("", alone(jobs, seed), together, confined))
    return Colocation(rounds, card.name, None, *jobs.memory(), rates=rates, **facts)


def _round(first: str, whole: list[Tenant], halves: list[Tenant] | None, seconds: float) -> Round:
    def alone(tenants: list[Tenant]) -> list[Calls]:
        share = (1 - _SHARE_TOGETHER) / (4 if halves else 2)
        return [keep_busy([tenant], share * seconds)[0] for tenant in tenants]

    step = 1 if first == JOBS[0] else -1
    together = keep_busy((halves or whole)[::step], _SHARE_TOGETHER * seconds)[::step]
    return Round(first, alone(whole), together, alone(halves) if halves else None)


def mean_ratio(ratios: ArrayLike) -> tuple[float, float, float]:
    """The geometric mean of those that are known, and the two ends of its 95% t interval."""
    logs = np.log(np.asarray(ratios, float))
    logs = logs[np.isfinite(logs)]
    if len(logs) < 2:
        return math.exp(logs[0]) if len(logs) else math.nan, math.nan, math.nan
    estimate = Estimate.of_repeats(logs)
    return math.exp(estimate.centre), *estimate.interval(0.05)


def gain_of(slowdowns: tuple[float, float]) -> float:
    """The work done together, over the work done by taking turns."""
    return 1 / slowdowns[0] + 1 / slowdowns[1]


def describe_gain(gain: float) -> str:
    if math.isnan(gain):
        return "unknown"
    if gain >= WORTHWHILE:
        return f"gains: {gain:.2f}× the work of taking turns"
    if gain <= 1 / WORTHWHILE:
        return f"loses: {gain:.2f}× the work of taking turns"
    return f"is much like taking turns ({gain:.2f}× the work)"


def _latency(spells: list[Calls]) -> dict[str, float]:
    seconds = np.concatenate([calls.seconds for calls in spells])
    if not len(seconds):
        return dict.fromkeys(("mean", "p50", "p99"), math.nan)
    p50, p99 = np.quantile(seconds, [0.5, 0.99], method="higher")
    return {"mean": float(seconds.mean()), "p50": float(p50), "p99": float(p99)}


def _time(seconds: float) -> str:
    return "unknown" if math.isnan(seconds) else quantity(seconds, "s")


def host_bound_warning(name: str, share: float) -> str:
    return (
        f"Python's launch rate limits {name}, not the GPU: its stream ran dry in {share:.0%} of "
        "its calls. Give a call more work, or replay a CUDA graph. The same happens if it waits "
        "for the GPU, or launches on a stream other than the current one."
    )


def _doubts(row: dict) -> list[str]:
    name, ran_dry = f"fn_{row['job']}", max(row["ran_dry"], row["ran_dry_alone"])
    orders = sorted([row["when_first"], row["when_second"]])
    doubts = {
        host_bound_warning(name, ran_dry): ran_dry > HOST_BOUND,
        f"In {counted(row['empty_rounds'], 'round')}, {name} finished no call beside the other. "
        "It is starved, and any slowdown shown is too low.": row["empty_rounds"] > 0,
        f"The slowdown of {name} depends on which starts first: {orders[0]:.2f}× or "
        f"{orders[1]:.2f}×.": orders[1] > ORDER_MATTERS * orders[0],
        f"{name} cannot keep up with its rate: {row['unserved']:,} requests were never answered, "
        "so its times would go on growing.": serving.is_overloaded(row["unserved"], row["calls"]),
        f"With {counted(row['calls'], 'call')} of {name}, its p99 is just its slowest. "
        "Raise max_time.": 0 < row["calls"] < _CALLS_FOR_A_TAIL,
    }
    return [text for text, applies in doubts.items() if applies]
