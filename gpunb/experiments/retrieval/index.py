"""`MemoryIndex`: exact search over a multimodal memory, with recency and a shortcut graph."""

import math
import threading
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from gpunb import display
from gpunb.device import Device, resolve_device
from gpunb.errors import InputError, real_number, whole_number
from gpunb.experiments.retrieval import attributes, layout
from gpunb.experiments.retrieval.graph import shortcut_edges
from gpunb.experiments.retrieval.hits import Hits, no_hits
from gpunb.experiments.retrieval.numpy_search import NumpySearch
from gpunb.experiments.retrieval.request import STAGES, Request
from gpunb.experiments.retrieval.store import Store
from gpunb.experiments.retrieval.vectors import as_matrix, prepare_query

if TYPE_CHECKING:
    from gpunb.experiments.retrieval.gpu_search import GpuSearch


class MemoryIndex(display.Described):
    """Ranks memories by cosine × importance × exp(−decay × age); ties go to the lower id.

    The weight applies to positive cosines only. `seed` fixes the graph's random links.
    """

    def __init__(self, dim: int, *, device: str | Device = "auto", seed: int = 7) -> None:
        self.dim = whole_number("dim", dim, 1)
        self.device = resolve_device(device)
        self._seed = whole_number("seed", seed, 0)
        self._next_id = 0
        self._newest = -math.inf
        self._modalities = np.empty(0, np.uint8)
        self._episodes: attributes.Episodes = {}
        self._lock = threading.Lock()
        with self.device.use():
            self._store = Store(self.dim, self.device)
            self._engine = _engine_for(self._store)

    def __len__(self) -> int:
        return self._store.count

    def add(
        self,
        vectors: Any,
        *,
        timestamp: Any = None,
        modality: Any = None,
        importance: Any = None,
        episode: Any = None,
    ) -> np.ndarray:
        """Store vectors and return their ids. After an error the index is as it was.

        Each option is one value or one per vector. The defaults are the present Unix time,
        "text", 1 and no episode.
        """
        matrix = as_matrix(vectors, self.dim)
        count = len(matrix)
        rows = np.empty(count, layout.ROW)
        rows["timestamp"] = attributes.timestamps(timestamp, count)
        rows["importance"] = attributes.importances(importance, count)
        rows["modality"] = modalities = attributes.modalities(modality, count)
        with self._lock:
            rows["episode"], new_episodes = attributes.episodes(episode, count, self._episodes)
            first = len(self)
            if first + count > layout.MOST_ROWS or self._next_id + count > layout.MOST_IDS:
                raise InputError(f"An index holds {layout.MOST_ROWS:,} memories. Use several.")
            ids = self._next_id + np.arange(count)
            if count:
                rows["tag"] = layout.tags_of(ids, first + np.arange(count))
                modalities = np.concatenate([self._modalities, modalities])
                self._append(matrix, rows, shortcut_edges(modalities, first, self._seed))
                self._next_id += count
                self._newest = max(self._newest, float(rows["timestamp"].max()))
                self._modalities = modalities
                self._episodes |= new_episodes
        return ids

    def search(
        self,
        query: Any,
        *,
        k: int = 10,
        now: Any = None,
        decay_per_second: float = 0.0,
        hops: int = 0,
        modality: Any = None,
        episode: int | str | None = None,
        hop_factor: float = 0.5,
    ) -> Hits:
        """The best `k` memories, or as many as pass the filters, and those within `hops` of them.

        A neighbour scores the larger of `hop_factor` × its best parent's score and 0.8 × its own.
        `modality` (one or several) and `episode` restrict matches and neighbours alike.
        """
        with self._lock:
            request = self._request(
                query, k, now, decay_per_second, hops, modality, episode, hop_factor
            )
            return self._engine.search(request) if request.k else no_hits()

    def search_in_stages(self, query: Any, **options: Any) -> tuple[Hits, dict[str, float]]:
        """The same search run one stage at a time, and the seconds that each stage took.

        On a GPU the times come from CUDA events and leave out the host's share.
        """
        with self._lock:
            request = self._request(query, **(MemoryIndex.search.__kwdefaults__ or {}) | options)
            if not request.k:
                return no_hits(), {}
            hits, seconds = self._engine.search_in_stages(request)
        return hits, dict(zip(STAGES, seconds, strict=False))

    def edges(self) -> np.ndarray:
        """The graph, as an (edges, 2) array of ids with the lower id first."""
        with self._lock, self.device.use():
            return self._store.edges()

    def describe(self) -> tuple[str, dict[str, str]]:
        return f"MemoryIndex of {len(self):,} × {self.dim} on {self.device}", {}

    def _append(self, matrix: Any, rows: np.ndarray, edges: np.ndarray) -> None:
        with self.device.use():
            try:
                self._store.stage(matrix)
                self._engine.reserve()
                self._store.commit(rows, edges)
            except MemoryError as error:
                raise InputError(
                    f"{len(rows):,} more vectors do not fit on {self.device} ({error}). "
                    "Add fewer, or add them all in one call: growing needs room for a copy."
                ) from None
            finally:
                self._engine.refresh()

    def _request(
        self,
        query: Any,
        k: int,
        now: Any,
        decay_per_second: float,
        hops: int,
        modality: Any,
        episode: int | str | None,
        hop_factor: float,
    ) -> Request:
        # Plain values skip the general checks, which would cost a tenth of a small search.
        if type(k) is not int or k < 1:
            k = whole_number("k", k, 1)
        if type(hops) is not int or hops < 0:
            hops = whole_number("hops", hops, 0)
        if type(decay_per_second) is not float or not 0 <= decay_per_second < math.inf:
            decay_per_second = real_number("decay_per_second", decay_per_second, 0)
        if type(hop_factor) is not float or not 0 < hop_factor <= 1:
            hop_factor = real_number("hop_factor", hop_factor, 1e-300, 1)
        if now is None:
            now = time.time()
        elif type(now) is not float or not abs(now) <= attributes.LATEST_TIME:
            now = attributes.moment(now)
        vector, inverse_norm = prepare_query(query, self.dim)
        mask = attributes.ANY_MODALITY if modality is None else attributes.modality_mask(modality)
        code = layout.NO_EPISODE
        if episode is not None:
            code = self._episodes.get(attributes.episode_label(episode), len(self._episodes))
        count, latest = self._store.count, min(now, self._newest)
        return Request(
            vector,
            min(k, count),
            min(hops, count),
            latest,
            decay_per_second,
            decay_per_second * (latest - now),
            math.log(hop_factor),
            inverse_norm,
            mask,
            code,
        )


def _engine_for(store: Store) -> "NumpySearch | GpuSearch":
    if not store.device.is_gpu:
        return NumpySearch(store)
    from gpunb.experiments.retrieval.gpu_search import GpuSearch

    return GpuSearch(store)
