"""One paced loop: wait for each frame, then make its queries and its insertions."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psutil

from gpunb.cuda import probes
from gpunb.device import Device
from gpunb.errors import InputError
from gpunb.experiments.retrieval.realtime.checking import Answer, answer_of, sample_of
from gpunb.experiments.retrieval.realtime.contenders import Contender
from gpunb.experiments.retrieval.realtime.workload import LoopData, Point
from gpunb.timing.sampling import without_collector

WARM_UP_QUERIES = 20
_MEMORY_SAMPLES = 11
_REHEARSAL_MARGIN = 500e-6  # for a search that finds the caches cold

# MARS's figures: a sleep ends this early, and only a wait of some length begins with one.
_WAKE_EARLY, _SHORTEST_WAIT = 200e-6, 500e-6
_KEEPALIVE_INTERVAL = 2e-3


class Trace(NamedTuple):
    queries: pd.DataFrame  # a frame's lateness is on each of its rows, its insertions on the last
    memory: pd.DataFrame
    answers: list[Answer]


class Plan:
    """What a loop is to do, all made before its clock starts.

    Attributes:
        rate: Frames a second.
        wait_until: Returns once `time.perf_counter` has reached its argument.
        rehearses: Whether to repeat a query before each frame, and `lead` how many seconds before.
        queries: The number, the vector and the episode of each.
    """

    def __init__(self, data: LoopData, point: Point, seconds: float) -> None:
        workload, self._data = data.workload, data
        frames = workload.frames(seconds)
        self.rate, self.rehearses, self.lead = workload.rate, point.wait == "rehearse", 0.0
        self.firsts = np.searchsorted(data.frame_of_query, np.arange(frames + 1)).tolist()
        episodes = episodes_asked(data, point.scope)
        self.queries = [(i, data.queries[i], episodes[i]) for i in range(self.firsts[-1])]
        self.wait_until = waiter(point.wait, point.keepalive, data.device)
        self.memory: list[tuple[int, int, int]] = []
        self._arrivals = list(arrivals_of(data, frames * workload.inserts_per_frame))
        self._watched = sample_of(frames, _MEMORY_SAMPLES)

    def frames(self) -> Iterator[tuple[int, list, list]]:
        """Each frame's number, queries and new memories. After some, it notes the memory in use."""
        firsts, inserts = self.firsts, self._data.workload.inserts_per_frame
        for frame in range(len(firsts) - 1):
            queries = self.queries[firsts[frame] : firsts[frame + 1]]
            yield frame, queries, self._arrivals[frame * inserts : (frame + 1) * inserts]
            if frame in self._watched:
                self.memory.append((frame, *_memory_in_use(self._data)))


class Log:
    """Where a loop notes its times. The room is made beforehand, so as not to look like a leak."""

    def __init__(self, contender: Contender, data: LoopData, plan: Plan) -> None:
        self._contender, self._data, self._plan = contender, data, plan
        self._times = np.full((4, len(plan.queries)), np.nan)
        self._lateness, self._latency, self._gpu, self._insert = (row.data for row in self._times)
        self._sampled = sample_of(len(plan.queries), data.workload.checked)
        self._answers: list[Answer] = []
        self._oldest = 0

    def answer(self, i: int, found: Any, now: float, lateness: float, latency: float) -> None:
        """Query `i` found this, when asked `now` seconds into the loop."""
        self._lateness[i], self._latency[i] = lateness, latency
        self._gpu[i] = getattr(found, "gpu_seconds", None) or np.nan
        if i in self._sampled:
            asked = (i, now, self._oldest, self._plan.queries[i][2])
            self._answers.append(answer_of(self._contender, self._data, found, *asked))

    def insertions(self, frame: int, arrivals: list, seconds: float) -> None:
        """These memories went in during `frame`. Later answers are checked with them."""
        if arrivals and arrivals[0][0] != self._data.n + self._oldest:
            raise InputError(
                "The loop left out a memory or inserted one twice, so its answers cannot be "
                "checked. It may put insertions off, but must make them in order."
            )
        self._oldest += len(arrivals)
        self._insert[self._plan.firsts[frame + 1] - 1] = seconds

    def trace(self) -> Trace:
        if not (self._answers and self._plan.memory):
            raise InputError(
                "The loop left nothing to check. It must go through plan.frames(), and pass what "
                "it finds to log.answer."
            )
        # Tenths of a microsecond: more digits would only make the record larger.
        times = self._times.T.round(7)
        table = pd.DataFrame(times, columns=["lateness", "latency", "gpu", "insert"])
        return Trace(
            table.assign(frame=self._data.frame_of_query[: len(table)]),
            pd.DataFrame(self._plan.memory, columns=["frame", "host_bytes", "gpu_bytes"]),
            self._answers,
        )


Loop = Callable[[Contender, Plan, Log], None]


def paced_loop(contender: Contender, plan: Plan, log: Log) -> None:
    """The notebook has its own copy of this, and a test keeps the two the same."""
    clock, search, wait_until = time.perf_counter, contender.search, plan.wait_until
    _, query, episode = plan.queries[0]
    start = clock()
    for frame, queries, arrivals in plan.frames():
        due = start + frame / plan.rate
        if plan.rehearses and clock() < due - plan.lead:
            wait_until(due - plan.lead)
            search(query, due - start, episode)
        wait_until(due)
        lateness = clock() - due
        for i, query, episode in queries:
            began = clock()
            found = search(query, began - start, episode)
            latency = clock() - began
            log.answer(i, found, began - start, lateness, latency)
        if arrivals:
            began = clock()
            for arrival in arrivals:
                contender.insert(*arrival)
            inserting = clock() - began
            log.insertions(frame, arrivals, inserting)


def drive(
    contender: Contender, data: LoopData, point: Point, seconds: float, loop: Loop = paced_loop
) -> Trace:
    """Warm the contender up, and run `loop` with the collector off."""
    plan = Plan(data, point, seconds)
    log = Log(contender, data, plan)
    _, query, episode = plan.queries[0]
    with without_collector():
        _memory_in_use(data)
        plan.lead = _warm_up(lambda: contender.search(query, 0.0, episode)) + _REHEARSAL_MARGIN
        loop(contender, plan, log)
    return log.trace()


def empty_kernel(data: LoopData, point: Point, seconds: float) -> pd.DataFrame:
    """The least that any search could take after this kind of wait: a launch and a wait for it."""
    workload, clock = data.workload, time.perf_counter
    wait_until = waiter(point.wait, point.keepalive, data.device)
    latency = np.empty(workload.frames(seconds))
    probes.empty()
    with without_collector():
        start = clock()
        for frame in range(len(latency)):
            wait_until(start + frame / workload.rate)
            began = clock()
            probes.empty()
            data.device.synchronize()
            latency[frame] = clock() - began
    return pd.DataFrame({"latency": latency.round(7)})


def episodes_asked(data: LoopData, scope: str) -> list[int | None]:
    if scope == "all" or data.query_labels is None:
        return [None] * len(data.queries)
    return list(data.query_labels.tolist())


def arrivals_of(data: LoopData, count: int) -> Iterator[tuple[int, np.ndarray, float, int]]:
    new = slice(data.n, data.n + count)
    facts = data.timestamps[new].tolist(), data.modalities[new].tolist()
    return zip(range(new.start, new.stop), data.arrivals[:count], *facts, strict=True)


def _warm_up(search: Callable[[], object]) -> float:
    """The seconds that a search then takes."""
    for _ in range(WARM_UP_QUERIES):
        began = time.perf_counter()
        search()
    return time.perf_counter() - began


def _memory_in_use(data: LoopData) -> tuple[int, int]:
    """As the system and the driver see it, so that no leak can hide."""
    free, total = data.device.xp.cuda.runtime.memGetInfo() if data.device.is_gpu else (0, 0)
    return psutil.Process().memory_info().rss, total - free


def waiter(wait: str, keepalive: bool, device: Device) -> Callable[[float], None]:
    """A function that returns once `time.perf_counter` has reached its argument."""
    clock, sleeps = time.perf_counter, wait == "sleep"
    beat = probes.empty if keepalive and device.is_gpu else lambda: None
    beat()  # so that its kernel is compiled before the first frame

    def spin_until(due: float) -> None:
        while clock() < due:
            pass

    def wait_until(due: float) -> None:
        while keepalive and (next_beat := clock() + _KEEPALIVE_INTERVAL) < due - _SHORTEST_WAIT:
            if sleeps:
                time.sleep(_KEEPALIVE_INTERVAL)
            spin_until(next_beat)
            beat()
        if sleeps and (left := due - clock()) > _SHORTEST_WAIT:
            time.sleep(left - _WAKE_EARLY)
        spin_until(due)

    return wait_until
