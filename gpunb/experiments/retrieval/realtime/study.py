"""Measures a workload at each of its sizes, and stores what it sees in a run."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from gpunb.device import Device, resolve_device
from gpunb.device.memory import MemoryEstimate, release_memory
from gpunb.experiments.retrieval.fitting import GRAPH_BUILDING_BYTES, Need, fit
from gpunb.experiments.retrieval.index import MemoryIndex
from gpunb.experiments.retrieval.realtime.back_to_back import BATCH, Race
from gpunb.experiments.retrieval.realtime.contenders import Contender, Ours, installed_peers
from gpunb.experiments.retrieval.realtime.judging import judge, walk_is_right
from gpunb.experiments.retrieval.realtime.loop import drive, empty_kernel
from gpunb.experiments.retrieval.realtime.workload import Point, Workload
from gpunb.experiments.retrieval.realtime.world import World, users_corpus
from gpunb.record import Run

_EMPTY_KERNEL_SECONDS = 2


class Study:
    def __init__(self, workload: Workload, device: str | Device) -> None:
        self.workload, self.device = workload, resolve_device(device)
        self.own = users_corpus(workload)
        self.dim = self.own.dim if self.own else workload.dim
        self._peers = installed_peers(self.device) if workload.peer_seconds else []
        estimates = {
            n: MemoryIndex.estimate_memory(n, self.dim, device=self.device)
            for n in sorted(set(workload.sizes))
        }
        self.fit = fit({n: self._need(n, each) for n, each in estimates.items()}, self.device)
        self.sizes = self.fit.sizes
        self.footprints = pd.DataFrame(
            {"n": n, **estimate.parts, "fits": n in self.sizes} for n, estimate in estimates.items()
        )

    def pace(self, run: Run) -> None:
        """Adds the tables "queries", "memory" and "answers", and perhaps "empty_kernel"."""
        workload = self.workload
        for world in self._worlds():
            if self.device.is_gpu and world.n == self.sizes[-1]:
                self._time_empty_kernel(run, world)
            for point in workload.points(world.n):
                self._loop(
                    run, Ours(world, point.graph, point.hops), world, point, workload.seconds
                )
                release_memory(self.device)
                if (point.graph, point.hops) != (workload.graphs[0], workload.hops[0]):
                    continue
                plain = point._replace(graph="no graph", hops=0)
                for peer in self._peers:
                    self._loop(run, peer(world), world, plain, workload.peer_seconds)
                    release_memory(self.device)

    def race(self, run: Run) -> None:
        """Adds the tables "back_to_back" and "raced_answers"."""
        for world in self._worlds():
            race = Race(world, self._peers)
            race.run()
            for axes, measurement in race.measurements():
                run.add("back_to_back", measurement, **self._axes(world), **axes)
            for axes, judgement in race.judgements():
                run.add("raced_answers", judgement, **self._axes(world), **axes)
            del race

    def _loop(
        self, run: Run, contender: Contender, world: World, point: Point, seconds: float
    ) -> None:
        trace = drive(contender, world, point, seconds)
        axes = self._axes(world) | point._asdict() | {"contender": contender.name}
        schedule = {"rate": self.workload.rate, "budget": self.workload.budget(world.n)}
        run.add("queries", trace.queries, **axes, **schedule)
        run.add("memory", trace.memory, **axes)
        walk = (
            walk_is_right(contender, world, point.hops) if isinstance(contender, Ours) else math.nan
        )
        run.add("answers", judge(contender, world, trace.answers).assign(walk=walk), **axes)

    def _time_empty_kernel(self, run: Run, world: World) -> None:
        points = {(p.wait, p.keepalive): p for p in self.workload.points(world.n)}
        for (wait, keepalive), point in points.items():
            if len(points) > 1 and wait != "rehearse":
                times = empty_kernel(world, point, _EMPTY_KERNEL_SECONDS)
                run.add("empty_kernel", times, wait=wait, keepalive=keepalive)

    def _worlds(self) -> Iterator[World]:
        with self.device.use():
            for n in self.sizes:
                release_memory(self.device)
                yield World(self.workload, n, self.device, self.own)

    def _axes(self, world: World) -> dict[str, Any]:
        corpus = self.own.name if self.own else self.workload.corpus
        return {"corpus": corpus, "dim": world.dim, "k": self.workload.k, "n": world.n}

    def _need(self, n: int, index: MemoryEstimate) -> Need:
        """Beside the index lie the vectors that it is made from, and in a race its peers."""
        matrix = index.parts["vectors"]
        on_device = index.total + (matrix if self.own else matrix // 2)
        on_host = n * GRAPH_BUILDING_BYTES
        if self.workload.back_to_back:
            on_device += (len(self._peers) + 1) * matrix + self._peers_bytes_per_score() * BATCH * n
            on_host += matrix * 3 // 2
        return Need(on_device, on_host)

    def _peers_bytes_per_score(self) -> int:
        return max((peer.bytes_per_score for peer in self._peers), default=0)
