"""One paced loop: in each frame, its queries and then its insertions."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil

from gpunb.cuda import probes
from gpunb.experiments.retrieval.realtime.contenders import Contender
from gpunb.experiments.retrieval.realtime.judging import Answer, noted, sample_of
from gpunb.experiments.retrieval.realtime.pacing import waiter
from gpunb.experiments.retrieval.realtime.workload import Point
from gpunb.experiments.retrieval.realtime.world import World
from gpunb.timing.sampling import without_collector

WARM_UP_QUERIES = 20
_MEMORY_SAMPLES = 11
_REHEARSAL_MARGIN = 500e-6  # for a search that finds the caches cold


class Trace(NamedTuple):
    queries: pd.DataFrame  # a frame's lateness is on each of its rows, its insertions on the last
    memory: pd.DataFrame
    answers: list[Answer]


def drive(contender: Contender, world: World, point: Point, seconds: float) -> Trace:
    """Frame f is due at f / rate, whatever came before. A late one runs at once."""
    workload, clock, search = world.workload, time.perf_counter, contender.search
    frames, inserts = workload.frames(seconds), workload.inserts_per_frame
    firsts = np.searchsorted(world.frame_of_query, np.arange(frames + 1)).tolist()
    count = firsts[-1]
    queries, episodes = list(world.queries[:count]), episodes_asked(world, point.scope)
    arrivals = list(arrivals_of(world, frames * inserts))
    sampled, watched = sample_of(count, workload.checked), sample_of(frames, _MEMORY_SAMPLES)
    times = np.full((4, count), np.nan)
    lateness, latency, on_gpu, inserting = (row.data for row in times)
    answers, memory = [], []
    wait_until = waiter(point.wait, point.keepalive, world.device)
    with without_collector():
        _memory_in_use(world)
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
                    asked = (i, began - start, world.oldest_at(frame), episodes[i])
                    answers.append(noted(contender, world, found, *asked))
            if inserts:
                began = clock()
                for arrival in arrivals[frame * inserts : (frame + 1) * inserts]:
                    contender.insert(*arrival)
                inserting[i] = clock() - began
            if frame in watched:
                memory.append((frame, *_memory_in_use(world)))
    # Tenths of a microsecond: more digits would only make the record larger.
    table = pd.DataFrame(times.T.round(7), columns=["lateness", "latency", "gpu", "insert"])
    return Trace(
        table.assign(frame=world.frame_of_query[:count]),
        pd.DataFrame(memory, columns=["frame", "host_bytes", "gpu_bytes"]),
        answers,
    )


def empty_kernel(world: World, point: Point, seconds: float) -> pd.DataFrame:
    """The least that any search could take after this kind of wait: a launch and a wait for it."""
    workload, clock = world.workload, time.perf_counter
    wait_until = waiter(point.wait, point.keepalive, world.device)
    latency = np.empty(workload.frames(seconds))
    probes.empty()
    with without_collector():
        start = clock()
        for frame in range(len(latency)):
            wait_until(start + frame / workload.rate)
            began = clock()
            probes.empty()
            world.device.synchronize()
            latency[frame] = clock() - began
    return pd.DataFrame({"latency": latency.round(7)})


def episodes_asked(world: World, scope: str) -> list[int | None]:
    if scope == "all" or world.query_labels is None:
        return [None] * len(world.queries)
    return list(world.query_labels.tolist())


def arrivals_of(world: World, count: int) -> Iterator[tuple[int, np.ndarray, float, int]]:
    new = slice(world.n, world.n + count)
    facts = world.timestamps[new].tolist(), world.modalities[new].tolist()
    return zip(range(new.start, new.stop), world.arrivals[:count], *facts, strict=True)


def _warm_up(search: Callable[[], object]) -> float:
    """The seconds that a search then takes."""
    for _ in range(WARM_UP_QUERIES):
        began = time.perf_counter()
        search()
    return time.perf_counter() - began


def _memory_in_use(world: World) -> tuple[int, int]:
    """As the system and the driver see it, so that no leak can hide."""
    free, total = world.device.xp.cuda.runtime.memGetInfo() if world.device.is_gpu else (0, 0)
    return psutil.Process().memory_info().rss, total - free
