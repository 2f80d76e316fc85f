"""The measurements of the retrieval notebook, for one corpus."""

import time

import numpy as np
import pandas as pd

from gpunb.device import resolve_device
from gpunb.device.memory import count_gpu_allocations
from gpunb.errors import real_number, whole_number
from gpunb.experiments.retrieval.brute_force import NEAR_TIE, Truth, exact_cosines
from gpunb.experiments.retrieval.corpus import Corpus, checked_sizes
from gpunb.experiments.retrieval.fitting import GRAPH_BUILDING_BYTES, Fit, Need, fit
from gpunb.experiments.retrieval.hits import Hits
from gpunb.experiments.retrieval.index import MemoryIndex
from gpunb.experiments.retrieval.peers import Search, has_faiss, has_pytorch, installed_peers
from gpunb.experiments.retrieval.vectors import unit_rows
from gpunb.timing import Measurement

OURS = "gpunb"
_WARM_UP_QUERIES = 10


def with_hops(hops: int) -> str:
    return f"{OURS}, {hops} hop{'s' * (hops > 1)}" if hops else OURS


def sizes_that_fit(sizes: list[int], *, dim: int, n_queries: int, device: str, peers: bool) -> Fit:
    """The benchmarks are all held at once, so each size counts the smaller ones too."""
    chosen, n_queries = resolve_device(device), whole_number("n_queries", n_queries, 1)
    copies = 1 + has_pytorch(chosen) + has_faiss(chosen) if peers else 0
    needs, on_device, on_host = {}, 0, 0
    for n in checked_sizes(sizes):
        index = MemoryIndex.estimate_memory(n, dim, device=chosen)
        matrix = index.parts["vectors"]
        on_device, on_host = on_device + index.total + copies * matrix, on_host + matrix
        # The host first builds the graph, then the peers' rows, and then the true cosines.
        passing = max(n * GRAPH_BUILDING_BYTES, matrix * bool(peers), 2 * 8 * n * n_queries)
        needs[n] = Need(on_device, on_host + passing)
    return fit(needs, chosen)


class Benchmark:
    """An index over a corpus, and the peers that answer the same queries."""

    def __init__(
        self,
        corpus: Corpus,
        *,
        device: str,
        k: int,
        hops: int,
        decay_per_second: float,
        peers: bool,
    ) -> None:
        self.corpus = corpus
        self.k = whole_number("k", k, 1)
        self.hops = whole_number("hops", hops, 0)
        self.decay = real_number("decay_per_second", decay_per_second, 0)
        self.queries = unit_rows(corpus.queries, np, "queries", 0).astype(np.float32)
        self.index = corpus.index(device)
        self.axes = {"dataset": corpus.name, "n": len(corpus), "dim": corpus.dim, "k": self.k}
        self.contenders = {OURS: self._ours(0), with_hops(self.hops): self._ours(self.hops)}
        if peers:
            self.contenders |= installed_peers(corpus, self.index.device, self.k, self.decay)

    def search(self, query: np.ndarray, hops: int) -> Hits:
        now, decay = self.corpus.now, self.decay
        return self.index.search(query, k=self.k, now=now, decay_per_second=decay, hops=hops)

    def recall(self) -> pd.DataFrame:
        """Each contender's mean over all the queries, against the float64 brute force."""
        log_weights = self.corpus.log_weights(self.decay)
        rows = []
        cosines_by_query = exact_cosines(self.corpus.vectors, self.queries)
        for query, cosines in zip(self.queries, cosines_by_query, strict=True):
            truth, plain = Truth(cosines, self.k, log_weights), Truth(cosines, self.k)
            for name, search in self.contenders.items():
                ids, _ = search(query)
                rows.append(
                    (name, truth.recall(ids, NEAR_TIE), truth.recall(ids), plain.recall(ids))
                )
        columns = ["contender", "recall", "strict_recall", "cosine_overlap"]
        means = pd.DataFrame(rows, columns=columns).groupby("contender", sort=False).mean()
        return means.assign(queries=len(self.queries)).reset_index()

    def paths_agree(self) -> bool:
        """Whether the staged and the fused path give identical matches and neighbours."""
        everything = len(self.corpus)
        for query in self.queries:
            fused, staged = self.search(query, self.hops), self._in_stages(query)[0]
            frames = [hits.merged(limit=everything).to_frame() for hits in (fused, staged)]
            if not frames[0].equals(frames[1]):
                return False
        return True

    def gpu_allocations(self) -> int:
        """How many the queries make."""
        return count_gpu_allocations(lambda: [self.search(q, self.hops) for q in self.queries])

    def stage_times(self) -> dict[str, Measurement]:
        times = pd.DataFrame([self._in_stages(query)[1] for query in self.queries])
        mode = "events" if self.index.device.is_gpu else "wall"
        return {stage: self._measurement(times[stage].tolist(), mode) for stage in times}

    def latencies(self, rounds: int) -> dict[str, Measurement]:
        """Host to host. Contenders take turns, so that drift of the machine falls on all alike."""
        times: dict[str, list[float]] = {name: [] for name in self.contenders}
        queries = list(self.queries)
        for _ in range(whole_number("rounds", rounds, 1)):
            for name, search in self.contenders.items():
                for query in queries[-_WARM_UP_QUERIES:]:
                    search(query)
                for query in queries:
                    started = time.perf_counter()
                    search(query)
                    times[name].append(time.perf_counter() - started)
        return {name: self._measurement(samples, "wall") for name, samples in times.items()}

    def _ours(self, hops: int) -> Search:
        search, k, now, decay = self.index.search, self.k, self.corpus.now, self.decay

        def ids_and_scores(query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            hits = search(query, k=k, now=now, decay_per_second=decay, hops=hops)
            return hits.ids, hits.scores

        return ids_and_scores

    def _in_stages(self, query: np.ndarray) -> tuple[Hits, dict[str, float]]:
        return self.index.search_in_stages(
            query, k=self.k, now=self.corpus.now, decay_per_second=self.decay, hops=self.hops
        )

    def _measurement(self, seconds: list[float], mode: str) -> Measurement:
        device = self.index.device
        matrix_bytes = 4 * len(self.corpus) * self.corpus.dim if mode == "wall" else None
        samples = np.round(seconds, 9)  # The clocks count nanoseconds; more digits are only bulk.
        return Measurement(samples, mode, device.kind, device.name, bytes_moved=matrix_bytes)
