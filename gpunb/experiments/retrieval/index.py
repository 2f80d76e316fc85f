"""`MemoryIndex`: exact search over a multimodal memory, with recency and a shortcut graph."""

import dataclasses
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gpunb import display
from gpunb.device import Device, resolve_device
from gpunb.device.memory import MemoryEstimate
from gpunb.errors import InputError, real_number, suggest, whole_number
from gpunb.experiments.retrieval import attributes, footprint, index_file, layout
from gpunb.experiments.retrieval.editing import Editor
from gpunb.experiments.retrieval.graph import PHASES
from gpunb.experiments.retrieval.hits import Hits, no_hits
from gpunb.experiments.retrieval.ledger import Label, Ledger
from gpunb.experiments.retrieval.numpy_search import NumpySearch
from gpunb.experiments.retrieval.request import STAGES, Request, make_request
from gpunb.experiments.retrieval.settings import Settings, checked_settings
from gpunb.experiments.retrieval.store import Store
from gpunb.experiments.retrieval.vectors import as_matrix, check_rows, prepare_queries, unit_vector
from gpunb.inputs.text import PathLike

if TYPE_CHECKING:
    from gpunb.experiments.retrieval.gpu.search import GpuSearch

# Of a float32 cosine, so that a threshold of 1 still catches exact copies.
_COSINE_ERROR = 1e-6


class MemoryIndex(display.Described):
    """Ranks memories by cosine × importance × exp(−decay × age); ties go to the lower id.

    Any thread may call any method. The weight applies to positive cosines only.

    capacity: allocate for so many at once, and make room for more by evicting the first added.
    seed, links: the graph's random links, and which of its five kinds to make.
    screen: on a GPU, keep an int8 copy that makes large searches faster. Results are the same.
    """

    def __init__(
        self,
        dim: int,
        *,
        device: str | Device = "auto",
        capacity: int | None = None,
        seed: int = 7,
        screen: bool = True,
        links: Iterable[str] = PHASES,
    ) -> None:
        self._settings = checked_settings(dim, capacity, seed, screen, links)
        self.dim, self.capacity = self._settings.dim, self._settings.capacity
        self.device = resolve_device(device)
        self._lock = threading.Lock()
        self._store, self._engine = _parts_for(self._settings, self.device)
        self._editor = Editor(self._store, self._settings)

    def __len__(self) -> int:
        with self._lock:
            return len(self._ledger())

    def __contains__(self, id_: object) -> bool:
        if not isinstance(id_, int | np.integer) or not 0 <= id_ < layout.MOST_IDS:
            return False
        with self._lock:
            return bool(self._ledger().find(np.array([id_]))[0] >= 0)

    def add(
        self,
        vectors: Any,
        *,
        timestamp: Any = None,
        modality: Any = None,
        importance: Any = None,
        episode: Any = None,
        novelty_threshold: float | None = None,
    ) -> np.ndarray:
        """Store vectors and return their ids. Input that is refused changes nothing.

        Each attribute is one value or one per vector. The defaults are the present Unix time,
        "text", 1 and no episode. A vector whose cosine with some memory reaches
        `novelty_threshold` is not stored, and gets the id of the nearest.
        """
        matrix = as_matrix(vectors, self.dim)
        if novelty_threshold is not None:
            novelty_threshold = real_number("novelty_threshold", novelty_threshold, -1, 1)
        given = (timestamp, importance, modality, episode)
        if len(matrix) == 1 and (plain := attributes.plain_memory(*given)):
            vector = unit_vector(matrix[0])
            with self._lock:
                return np.array([self._add_one(vector, plain, novelty_threshold)])

        memories, labels = attributes.memories(len(matrix), *given)
        with self._lock:
            is_first_build = not self._ledger() and len(matrix) > 1
            is_many = is_first_build or not self._editor.is_few(len(matrix))
            if is_many and novelty_threshold is None:
                return self._editor.add_many(matrix, memories, labels)
            check_rows(matrix, np)
            self._editor.prepare_for(len(matrix))
            ids = [
                self._add_one(unit_vector(vector), facts, novelty_threshold)
                for vector, facts in zip(matrix, attributes.each(memories, labels), strict=True)
            ]
        return np.array(ids, np.int64)

    def remove(self, ids: Any) -> None:
        """Forget these memories and their edges. Ids are never given out again."""
        ids = attributes.ids(ids)
        with self._lock:
            self._editor.remove(np.unique(self._rows_of(ids)))

    def set_importance(self, ids: Any, importance: Any) -> None:
        """One value, or one for each id."""
        ids = attributes.ids(ids)
        importances = attributes.importances(importance, len(ids))
        with self._lock:
            self._editor.set_importance(self._rows_of(ids), importances)

    def search(
        self,
        query: Any,
        *,
        k: int = 10,
        now: Any = None,
        decay_per_second: float = 0.0,
        hops: int = 0,
        modality: Any = None,
        episode: Label | None = None,
        hop_factor: float = 0.5,
    ) -> Hits:
        """The best `k` memories, or as many as pass the filters, and those within `hops` of them.

        A neighbour scores the larger of `hop_factor` × its best parent's score and 0.8 × its own.
        `modality` (one or several) and `episode` restrict matches and neighbours alike.
        """
        with self._lock:
            request = make_request(
                self._ledger(), self.dim,
                query, k, now, decay_per_second, hops, modality, episode, hop_factor,
            )  # fmt: skip
            return self._engine.search(request) if request.k else no_hits()

    def search_batch(self, queries: Any, **options: Any) -> list[Hits]:
        """What `search` would give for each row of `queries`, all at one moment."""
        vectors, inverse_norms = prepare_queries(queries, self.dim)
        with self._lock:
            request = self._request(np.ones(self.dim), **options)
            if not request.k:
                return [no_hits() for _ in vectors]
            return self._engine.search_batch(request, vectors, inverse_norms)

    def search_in_stages(self, query: Any, **options: Any) -> tuple[Hits, dict[str, float]]:
        """The same search as a full float32 scan, one stage at a time, and each stage's seconds.

        On a GPU the times come from CUDA events and leave out the host's share.
        """
        with self._lock:
            request = self._request(query, **options)
            if not request.k:
                return no_hits(), {}
            hits, seconds = self._engine.search_in_stages(request)
        return hits, dict(zip(STAGES, seconds, strict=False))

    def memories(self, ids: Any = None) -> pd.DataFrame:
        """The attributes of these memories, or of all, by id."""
        ids = None if ids is None else attributes.ids(ids)
        with self._lock:
            ledger = self._ledger()
            found = ledger.rows[self._rows_of(ids)]
            return attributes.frame_of(found, ledger.labels_of(found["episode"]))

    def vectors(self, ids: Any = None) -> np.ndarray:
        """These memories, or all, as they are stored: float32 at unit length."""
        ids = None if ids is None else attributes.ids(ids)
        with self._lock:
            return self._store.read(self._rows_of(ids))

    def edges(self) -> np.ndarray:
        """The graph, as a sorted (edges, 2) array of ids with the lower id first."""
        with self._lock:
            ledger = self._ledger()
            pairs = np.sort(layout.ids_of(ledger.rows["tag"])[ledger.contents().edges], axis=1)
        return pairs[np.lexsort(pairs.T[::-1])]

    def save(self, path: PathLike) -> Path:
        """Write everything to one file. An older one stays whole until the new one is."""
        with self._lock:
            contents = self._ledger().contents()
            vectors = self._store.read(contents.rows)
        return index_file.save(path, self._settings, contents, vectors)

    @classmethod
    def load(cls, path: PathLike, *, device: str | Device = "auto") -> "MemoryIndex":
        settings, contents, vectors = index_file.load(path)
        index = cls(device=device, **dataclasses.asdict(settings))
        index._editor.restore(contents, vectors)
        return index

    @staticmethod
    def estimate_memory(
        count: int, dim: int, *, device: str | Device = "auto", screen: bool = True
    ) -> MemoryEstimate:
        """What an index of this capacity holds on the device, and what is free there."""
        count, dim = whole_number("count", count, 0), whole_number("dim", dim, 1)
        return footprint.estimate(count, dim, resolve_device(device), screen)

    def describe(self) -> tuple[str, dict[str, str]]:
        rows = {"capacity": f"{self.capacity:,}"} if self.capacity else {}
        return f"MemoryIndex of {len(self):,} × {self.dim} on {self.device}", rows

    def _ledger(self) -> Ledger:
        """Every use of the store begins here, with the lock held."""
        if self._editor.was_interrupted:
            self._editor.mend()
        return self._store.ledger

    def _add_one(self, vector: np.ndarray, facts: attributes.Facts, threshold: float | None) -> int:
        if self._ledger() and threshold is not None:
            request = self._request(vector, k=1)._replace(weighs_importance=False)
            nearest = self._engine.search(request)
            if nearest.scores[0] >= threshold - _COSINE_ERROR:
                return int(nearest.ids[0])
        return self._editor.add_one(vector, *facts)

    def _rows_of(self, ids: np.ndarray | None) -> np.ndarray:
        ledger = self._ledger()
        if ids is None:
            return layout.rows_of(ledger.tags)
        rows = ledger.find(ids)
        if (rows < 0).any():
            missing = ids[rows < 0][0]
            cause = "was removed or evicted" if 0 <= missing < ledger.next_id else "never existed"
            raise InputError(f"Memory {missing} {cause}. `id in index` says whether one is there.")
        return rows

    def _request(self, query: Any, **options: Any) -> Request:
        defaults = MemoryIndex.search.__kwdefaults__ or {}
        for name in options.keys() - defaults.keys():
            raise TypeError(f"A search has no option {name!r}. {suggest(name, defaults)}")
        return make_request(self._ledger(), self.dim, query, **defaults | options)


def _parts_for(settings: Settings, device: Device) -> tuple[Store, "NumpySearch | GpuSearch"]:
    if not device.is_gpu:
        store = Store(settings.dim, device)
        return store, NumpySearch(store)
    from gpunb.experiments.retrieval.gpu.search import GpuSearch
    from gpunb.experiments.retrieval.gpu.store import GpuStore

    with device.use():
        on_gpu = GpuStore(settings.dim, device, settings.screen)
        return on_gpu, GpuSearch(on_gpu)
