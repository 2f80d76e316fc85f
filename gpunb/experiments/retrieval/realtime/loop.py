"""One paced loop: wait for each frame, then make its queries and its insertions."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil

from gpunb.cuda import probes
from gpunb.device import Device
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


def drive(contender: Contender, data: LoopData, point: Point, seconds: float) -> Trace:
    """Frame f is due at f / rate, whatever came before. A late one runs at once."""
    workload, clock, search = data.workload, time.perf_counter, contender.search
    frames, inserts = workload.frames(seconds), workload.inserts_per_frame
    firsts = np.searchsorted(data.frame_of_query, np.arange(frames + 1)).tolist()
    count = firsts[-1]
    queries, episodes = list(data.queries[:count]), episodes_asked(data, point.scope)
    arrivals = list(arrivals_of(data, frames * inserts))
    sampled, watched = sample_of(count, workload.checked), sample_of(frames, _MEMORY_SAMPLES)
    times = np.full((4, count), np.nan)
    lateness, latency, on_gpu, inserting = (row.data for row in times)
    answers, memory = [], []
    wait_until = waiter(point.wait, point.keepalive, data.device)
    with without_collector():
        _memory_in_use(data)
        lead = _warm_up(lambda: search(queries[0], 0.0, episodes[0])) + _REHEARSAL_MARGIN
        start = clock()
        for frame in range(frames):
            due = start + frame / workload.rate
            if point.wait == "rehearse" and clock() < due - lead:
                wait_until(due - lead)
                search(queries[firsts[frame] - 1], due - start, episodes[firsts[frame] - 1])
            wait_until(due)
            late = clock() - due
            for i in range(firsts[frame], firsts[frame + 1]):
                began = clock()
                found = search(queries[i], began - start, episodes[i])
                latency[i], lateness[i] = clock() - began, late
                on_gpu[i] = getattr(found, "gpu_seconds", None) or np.nan
                if i in sampled:
                    asked = (i, began - start, data.oldest_at(frame), episodes[i])
                    answers.append(answer_of(contender, data, found, *asked))
            if inserts:
                began = clock()
                for arrival in arrivals[frame * inserts : (frame + 1) * inserts]:
                    contender.insert(*arrival)
                inserting[i] = clock() - began
            if frame in watched:
                memory.append((frame, *_memory_in_use(data)))
    # Tenths of a microsecond: more digits would only make the record larger.
    table = pd.DataFrame(times.T.round(7), columns=["lateness", "latency", "gpu", "insert"])
    return Trace(
        table.assign(frame=data.frame_of_query[:count]),
        pd.DataFrame(memory, columns=["frame", "host_bytes", "gpu_bytes"]),
        answers,
    )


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
