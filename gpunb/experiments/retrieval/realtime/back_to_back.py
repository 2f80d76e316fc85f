"""Each operation without pauses, host to host: the most that a contender can do."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from gpunb.device.arrays import to_host
from gpunb.experiments.retrieval.realtime import loop
from gpunb.experiments.retrieval.realtime.contenders import Contender, Ours, Peer
from gpunb.experiments.retrieval.realtime.judging import Answer, judge, noted, sample_of
from gpunb.experiments.retrieval.realtime.world import World
from gpunb.timing import Measurement
from gpunb.timing.sampling import without_collector

BATCH = 256
SEARCHES = {"all": "search", "episode": "episode search"}
BATCH_SEARCH, INSERT, BUILD = f"batch of {BATCH}", "insert and evict", "build"

_ROUNDS = 5


class Race:
    """Contenders take turns, so that drift of the machine falls on all alike."""

    def __init__(self, world: World, peers: list[type[Peer]]) -> None:
        self._world = world
        self._times: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._answers: dict[tuple[Contender, str], list[Answer]] = {}
        on_host = to_host(world.vectors[: world.n]).astype(np.float32)
        ours = self._timed(Ours.name, BUILD, lambda: Ours(world, vectors=on_host))
        self._contenders: list[Contender] = [ours, *(peer(world) for peer in peers)]

    def run(self) -> None:
        with without_collector():
            for _ in range(_ROUNDS):
                for contender in self._contenders:
                    for scope in self._world.workload.scopes:
                        self._search(contender, scope)
                    self._search_batch(contender)
            for contender in self._contenders:
                for arrival in loop.arrivals_of(self._world, self._world.workload.back_to_back):
                    self._timed(contender.name, INSERT, self._insert, contender, arrival)

    def measurements(self) -> Iterator[tuple[dict[str, str], Measurement]]:
        device = self._world.device
        for (name, operation), seconds in self._times.items():
            samples = np.round(seconds, 7)
            measurement = Measurement(samples, "wall", device.kind, device.name)
            yield {"contender": name, "operation": operation}, measurement

    def judgements(self) -> Iterator[tuple[dict[str, str], pd.DataFrame]]:
        for (contender, operation), answers in self._answers.items():
            axes = {"contender": contender.name, "operation": operation}
            yield axes, judge(contender, self._world, answers)

    def _search(self, contender: Contender, scope: str) -> None:
        world, operation = self._world, SEARCHES[scope]
        episodes = loop.episodes_asked(world, scope)
        # Nothing has been inserted yet, so episodes from later in the loop do not exist.
        newest = world.episode_of(world.n)
        known = [i for i, episode in enumerate(episodes) if episode is None or episode < newest]
        asked = np.resize(known, -(-world.workload.back_to_back // _ROUNDS)).tolist()
        for _ in range(loop.WARM_UP_QUERIES):
            contender.search(world.queries[0], 0.0, episodes[0])
        sampled = sample_of(len(asked), world.workload.checked)
        kept = []
        for turn, i in enumerate(asked):
            arguments = (world.queries[i], 0.0, episodes[i])
            found = self._timed(contender.name, operation, contender.search, *arguments)
            if turn in sampled:
                kept.append((found, i, 0.0, 0, episodes[i]))
        self._answers[contender, operation] = [noted(contender, world, *each) for each in kept]

    def _search_batch(self, contender: Contender) -> None:
        asked = np.arange(BATCH) % len(self._world.queries)
        queries = self._world.queries[asked]
        contender.search_batch(queries, 0.0)
        found = list(
            self._timed(contender.name, BATCH_SEARCH, contender.search_batch, queries, 0.0)
        )
        self._answers[contender, BATCH_SEARCH] = [
            noted(contender, self._world, found[i], asked[i], 0.0, 0, None)
            for i in sample_of(BATCH, self._world.workload.checked)
        ]

    def _insert(self, contender: Contender, arrival: tuple[int, np.ndarray, float, int]) -> None:
        contender.insert(*arrival)
        self._world.device.synchronize()

    def _timed(self, name: str, operation: str, call: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        result = call(*arguments)
        seconds = time.perf_counter() - began
        self._times[name, operation].append(seconds)
        return result
