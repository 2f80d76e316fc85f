"""The memories and queries of one size, all made before any clock starts.

Memory `id` is row `id` here. An index starts with the first n, and each insertion evicts one.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpunb.device import Device
from gpunb.device.arrays import to_host
from gpunb.experiments.retrieval.corpus import Corpus, from_file, path_of
from gpunb.experiments.retrieval.realtime.workload import EPISODE, Workload
from gpunb.experiments.retrieval.vectors import blocks_of, unit_rows

_MODALITY_SPREAD = 0.5
_SLOT_WEIGHT = 0.5
_HELD_OUT = 1000


def users_corpus(workload: Workload) -> Corpus | None:
    if not workload.embeddings:
        return None
    return from_file(path_of(workload.embeddings), _HELD_OUT, workload.seed)


class World:
    """Make it with its device current."""

    def __init__(self, workload: Workload, n: int, device: Device, own: Corpus | None) -> None:
        self.workload, self.n, self.device = workload, n, device
        self.dim = own.dim if own else workload.dim
        self.k, self.decay = min(workload.k, n), workload.decay(n)
        self._rng = np.random.default_rng([workload.seed, n])
        frames = workload.frames(workload.seconds)
        ids = np.arange(n + max(frames * workload.inserts_per_frame, workload.back_to_back))
        self.timestamps = (ids - n) * workload.memory_interval

        limits = min(workload.queries_per_frame), max(workload.queries_per_frame)
        counts = self._rng.integers(*limits, frames, endpoint=True)
        self.frame_of_query = np.repeat(np.arange(frames), counts)
        # Each memory's cluster or episode, and each query's, where the corpus has such labels.
        self.labels: np.ndarray | None = None
        self.query_labels: np.ndarray | None = None
        queries = self._repeat(own, ids) if own else self._invent(ids)
        self.queries = unit_rows(queries, np, "queries", 0).astype(np.float32)
        self.arrivals = to_host(self.vectors[n:]).astype(np.float32)

    def oldest_at(self, frame: int) -> int:
        return frame * self.workload.inserts_per_frame

    def episode_of(self, id_: Any) -> Any:
        return id_ // len(EPISODE) if self.workload.has_episodes else None

    def unit_blocks(self, count: int) -> Iterator[tuple[slice, Any]]:
        """The first memories, as float64 on the device."""
        for block in blocks_of(count, self.dim):
            rows = self.vectors[block].astype(np.float64)
            yield block, rows / self.device.xp.sqrt((rows * rows).sum(axis=1, keepdims=True))

    def _repeat(self, own: Corpus, ids: np.ndarray) -> np.ndarray:
        xp = self.device.xp
        self.modalities = own.modalities[ids % len(own)]
        self.vectors = xp.empty((len(ids), self.dim), np.float32)
        for block in blocks_of(len(ids), self.dim):
            self.vectors[block] = unit_rows(own.vectors[ids[block] % len(own)], xp, "vectors")
        return own.queries[np.arange(len(self.frame_of_query)) % len(own.queries)]

    def _invent(self, ids: np.ndarray) -> np.ndarray:
        workload, rng, count = self.workload, self._rng, len(self.frame_of_query)
        shares = np.divide(workload.modality_shares, sum(workload.modality_shares))
        self.modalities = rng.choice(len(shares), len(ids), p=shares).astype(np.uint8)
        stored_noise, query_noise = workload.noise
        queries = rng.standard_normal((count, self.dim), np.float32)
        if workload.corpus == "random":
            self._scatter(1.0)
        elif workload.corpus == "modalities":
            self._scatter(1.0, (rng.normal(0, _MODALITY_SPREAD, (3, self.dim)), self.modalities))
        elif workload.corpus == "clusters":
            centres = self._directions(workload.clusters)
            self.labels, self.query_labels = (
                rng.integers(0, workload.clusters, size) for size in (len(ids), count)
            )
            self._scatter(stored_noise, (centres, self.labels))
            queries = centres[self.query_labels] + query_noise * queries
        else:
            self.labels, slots = np.divmod(ids, len(EPISODE))
            self.modalities = np.array(EPISODE, np.uint8)[slots]
            prototypes = self._directions(ids[-1] // len(EPISODE) + 1)
            offsets = _SLOT_WEIGHT * self._directions(len(EPISODE))
            self._scatter(stored_noise, (prototypes, self.labels), (offsets, slots))
            # A query is a stored image, from an episode that is whole at that time.
            oldest = self.frame_of_query * workload.inserts_per_frame
            chosen = rng.integers(-(-oldest // len(EPISODE)), (oldest + self.n) // len(EPISODE))
            images = rng.choice(np.flatnonzero(np.equal(EPISODE, EPISODE[0])), count)
            self.query_labels = chosen
            queries = to_host(self.vectors[self.device.xp.asarray(chosen * len(EPISODE) + images)])
        return queries

    def _directions(self, count: int) -> np.ndarray:
        vectors = self._rng.standard_normal((count, self.dim), np.float32)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def _scatter(self, noise: float, *parts: tuple[np.ndarray, np.ndarray]) -> None:
        """Noise plus a row of each table. float16, so that 10M fit beside their index."""
        xp = self.device.xp
        rng = xp.random.default_rng(int(self._rng.integers(2**32)))
        tables = [(xp.asarray(table, np.float32), chosen) for table, chosen in parts]
        self.vectors = xp.empty((len(self.modalities), self.dim), np.float16)
        for block in blocks_of(*self.vectors.shape):
            shape = (block.stop - block.start, self.dim)
            rows = noise * rng.standard_normal(shape, dtype=np.float32)
            for table, chosen in tables:
                rows += table[xp.asarray(chosen[block], np.int64)]
            self.vectors[block] = rows
