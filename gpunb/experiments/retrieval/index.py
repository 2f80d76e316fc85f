"""`MemoryIndex`: exact search over a multimodal memory, with recency and a shortcut graph."""

import dataclasses
import os
import threading
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpunb import display
from gpunb.device import Device, resolve_device
from gpunb.device.memory import MemoryEstimate
from gpunb.errors import DeviceError, InputError, suggest, whole_number
from gpunb.experiments.retrieval import arguments, index_file, layout
from gpunb.experiments.retrieval.editor import Editor
from gpunb.experiments.retrieval.graph import PHASES
from gpunb.experiments.retrieval.metadata import Contents, Label, Metadata
from gpunb.experiments.retrieval.novelty import NoveltyGate
from gpunb.experiments.retrieval.reference import NumpySearch
from gpunb.experiments.retrieval.search import STAGES, Engine, Hits, Request, make_request, no_hits
from gpunb.experiments.retrieval.settings import Settings, checked_settings
from gpunb.experiments.retrieval.store import (
    ON_CARD,
    ON_HOST,
    Place,
    Store,
    checked_place,
    estimate_memory,
)
from gpunb.inputs.text import PathLike

_OWN_ATTRIBUTES = ("_settings", "_device", "_lock", "_store", "_engine", "_editor")


class MemoryIndex(display.Described):
    """An exact search over vectors that have a time, an importance, a modality and an episode.

    A stored vector with those attributes is a memory. A search ranks memories by
    cosine × importance × exp(−decay × age). The index may change between any two searches, and any
    thread may call any method. If a change is interrupted, each of its memories is either there or
    not, but those that it was evicting may be gone. `len(index)` and `id in index` work as usual.
    `copy` and `pickle` give an independent index, as saving and loading would, on the same device.

    Args:
        dim: The length of each vector.
        device: "auto" (a GPU if one works, else the CPU), "cpu", "gpu", "gpu:1" or "gpu:<UUID>".
        capacity: Allocate for this many memories at once. When full, the index evicts one for each
            that it adds. With None, a full index pauses to grow by half, and needs room for a copy
            of itself.
        seed: Seeds the graph's random links.
        screen: On a GPU, keep an int8 copy of the vectors, which makes large searches faster and
            takes a quarter more memory. The results are the same. A search uses it if `dim` is
            from 64 to 3,072, `k` is at most 128, the vectors take most of the L2 cache or more,
            and there are about a thousand memories for each match. An index with `dim` of 256 or
            more and an int8 copy twice the size of L2 also keeps a five-bit copy, if there is room.
        links: The kinds of edge to make in the graph that `search(hops=...)` walks. The default is
            MARS's five, which ignore content and are not replaced when a memory goes: "ring" links
            each memory to the next three, "skips" links at distances that are powers of two,
            "hubs" gives random links to every √N-th memory, "rewiring" replaces 15% of the ring
            with random links, and "bridges" links each memory to one of every other modality.
            Three more are kept up as memories come, change and go. "similar" links a memory to its
            eight nearest, which costs a search for each. "time" links it to those just before and
            after it, of its own and each other modality. "episode" does so within its episode.
        evict: Which memory a full index evicts: "first_added", whatever its timestamp, or
            "least_weight", by importance × exp(−eviction_decay × age) and then by timestamp.
        eviction_decay: For "least_weight", as `decay_per_second` is for a search.
        rows: Where a GPU's float32 vectors lie. With "host", only the int8 copy is on the card, and
            a search reads the few rows that it needs from pinned host memory. The results are the
            same. A search that cannot use the copy reads every row across the bus, and is slow.
            With a path, they lie in a working file there, on a CPU too. The index makes that file
            and deletes it, and refuses to replace any other kind. To keep an index, `save` it.

    Raises:
        ValueError: An argument is invalid, or `capacity` does not fit in the device's memory.

    Example:
        >>> index = MemoryIndex(3)
        >>> ids = index.add([[1, 0, 0], [0, 1, 0], [1, 1, 0]])
        >>> index.search([1, 0.1, 0], k=2).ids.tolist()
        [0, 2]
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
        evict: str = "first_added",
        eviction_decay: float = 0.0,
        rows: PathLike = ON_CARD,
    ) -> None:
        settings = checked_settings(dim, capacity, seed, screen, links, evict, eviction_decay)
        self._device, self._lock = resolve_device(device), threading.Lock()
        self._open(settings, checked_place(rows))

    @property
    def dim(self) -> int:
        """The length of each vector."""
        return self._settings.dim

    @property
    def device(self) -> Device:
        """The device that was chosen. To move the index, `save` it and `load` it on another."""
        return self._device

    @property
    def capacity(self) -> int | None:
        """The most memories that the index holds, or None if it grows.

        Setting it rebuilds the index, and needs room for a copy. It never evicts: a capacity below
        `len(index)` raises a ValueError.
        """
        return self._settings.capacity

    @capacity.setter
    def capacity(self, capacity: int | None) -> None:
        with self._lock:
            settings = self._settings.with_capacity(capacity, len(self._metadata()))
            if settings != self._settings:
                # Packing closes the gaps between rows, so that they fit in less room.
                _, contents, vectors = index_file.unpack(*self._packed(), "The index")
                self._open(settings, self._store.rows, (contents, vectors))

    def __getstate__(self) -> dict[str, Any]:
        others = {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}
        device = f"gpu:{self._device.uuid}" if self._device.is_gpu else "cpu"
        with self._lock:
            return {
                "packed": self._packed(),
                "device": device,
                "rows": self._store.rows,
                "attributes": others,
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        header, arrays = state["packed"]
        settings, contents, vectors = index_file.unpack(header, arrays, "the pickle")
        try:
            device = resolve_device(state["device"])
        except DeviceError:
            device = resolve_device("auto")
            warnings.warn(f"This index's GPU is not here, so it is on {device}.", stacklevel=2)
        vars(self).update(state["attributes"], _device=device, _lock=threading.Lock())
        rows = state.get("rows", ON_CARD)
        if isinstance(rows, Path) and not os.access(rows.parent, os.W_OK):
            warnings.warn(f"{rows} cannot be made, so rows are in memory.", stacklevel=2)
            rows = ON_HOST
        self._open(settings, rows, (contents, vectors))

    def __len__(self) -> int:
        with self._lock:
            return len(self._metadata())

    def __contains__(self, id_: object) -> bool:
        if not isinstance(id_, int | np.integer) or not 0 <= id_ < layout.MOST_IDS:
            return False
        with self._lock:
            return bool(self._metadata().find(np.array([id_]))[0] >= 0)

    def add(
        self,
        vectors: Any,
        *,
        timestamp: Any = None,
        modality: Any = None,
        importance: Any = None,
        episode: Any = None,
        novelty_threshold: float | None = None,
        novelty_scope: str | None = None,
        refresh: bool = False,
    ) -> np.ndarray:
        """Store vectors as float32 at unit length. The very next search sees them and their edges.

        Each attribute is one value for all the vectors, or one for each. Adding more than a 32nd
        of the index at once rebuilds its metadata, in time proportional to its size.

        Args:
            vectors: Real numbers of shape (n, dim) or (dim,), from NumPy, CuPy, PyTorch or pandas.
            timestamp: Unix seconds or a datetime, which is local time if it has no zone. None is
                the present.
            modality: "text", "audio", "image" (the codes 0 to 2), or a code up to 15. None is text.
            importance: A factor of at least 0 on the score. None is 1.
            episode: A whole number or a string that names a group of memories. None is no group.
            novelty_threshold: Skip a vector whose cosine with some memory reaches this, whatever
                that memory's weight. Each vector then costs a search. None stores them all.
            novelty_scope: "episode" compares a vector only with its own episode's memories, and
                "all" with every memory. None is "all", with a warning if a vector that has an
                episode is skipped for a memory outside it.
            refresh: Give the memory that a skipped vector repeats that vector's timestamp, if it
                is later.

        Returns:
            An int64 id for each vector; for a skipped one, that of its nearest memory. Ids never
            change, and an index never gives one to two memories. A copy or a loaded index counts
            on from where it was saved, so it gives out again the ids that came after that.

        Raises:
            ValueError: A vector is zero, not finite or of the wrong length, an attribute is
                invalid, or memory is short. The index is then unchanged.

        Example:
            >>> index = MemoryIndex(2)
            >>> index.add([[1, 0], [0, 1]], modality=["text", "image"], episode="walk").tolist()
            [0, 1]
            >>> index.add([0.01, 1], novelty_threshold=0.95).tolist()
            [1]
        """
        matrix = arguments.as_matrix(vectors, self._settings.dim)
        gate = None
        if novelty_threshold is not None or novelty_scope is not None or refresh:
            gate = NoveltyGate(novelty_threshold, novelty_scope, refresh)
        given = (timestamp, importance, modality, episode)
        if len(matrix) == 1 and (plain := arguments.plain_memory(*given)):
            vector = arguments.unit_vector(matrix[0])
            if gate:
                gate.check([plain])
            with self._lock:
                ids = [self._add_one(vector, plain, gate)]
        else:
            memories, labels = arguments.memories(len(matrix), *given)
            with self._lock:
                is_first_build = not self._metadata() and len(matrix) > 1
                if not gate and (is_first_build or not self._editor.is_few(len(matrix))):
                    return self._editor.add_many(matrix, memories, labels)
                arguments.check_rows(matrix, np)
                each = list(arguments.each(memories, labels))
                if gate:
                    gate.check(each)
                self._editor.prepare_for(len(matrix))
                ids = [
                    self._add_one(arguments.unit_vector(vector), facts, gate)
                    for vector, facts in zip(matrix, each, strict=True)
                ]
        if gate:
            gate.warn()
        return np.array(ids, np.int64)

    def update(
        self, ids: Any, vectors: Any = None, *, timestamp: Any = None, importance: Any = None
    ) -> None:
        """Change memories under the same ids. What is None stays as it is.

        The links "similar", "time" and "episode" follow the change, and so does eviction by
        weight. The order of adding, and MARS's links, do not.

        Args:
            ids: One id, or several distinct ones.
            vectors: A new vector for each id, as for `add`.
            timestamp: One time for them all, or one for each, as for `add`.
            importance: A number of at least 0, or one for each id.

        Raises:
            ValueError: An id is not in the index, or a value is invalid. Nothing then changes.

        Example:
            >>> index = MemoryIndex(2)
            >>> ids = index.add([[1, 0], [1, 1]])
            >>> index.update(0, [0, 1], importance=2)
            >>> index.search([0, 1], k=1).scores.tolist()
            [2.0]
        """
        ids = arguments.ids(ids)
        changes = arguments.changes(ids, self.dim, vectors, timestamp, importance)
        with self._lock:
            self._editor.update(self._rows_of(ids), *changes)

    def remove(self, ids: Any) -> None:
        """Forget memories and their edges. MARS's kinds of edge are not replaced.

        Searches still scan a removed memory's row until another takes it. Saving and loading the
        index closes such gaps.

        Args:
            ids: One id or several.

        Raises:
            ValueError: An id is not in the index. Nothing is then removed.

        Example:
            >>> index = MemoryIndex(3)
            >>> ids = index.add([[1, 0, 0], [0, 1, 0], [1, 1, 0]])
            >>> index.remove(ids[:2])
            >>> len(index), 0 in index
            (1, False)
        """
        ids = arguments.ids(ids)
        with self._lock:
            self._editor.remove(np.unique(self._rows_of(ids)))

    def set_importance(self, ids: Any, importance: Any) -> None:
        """Change the factor on these memories' scores.

        Args:
            ids: One id or several.
            importance: A number of at least 0, or one for each id.

        Raises:
            ValueError: An id is not in the index, or a number is invalid. Nothing then changes.

        Example:
            >>> index = MemoryIndex(3)
            >>> ids = index.add([[1, 0, 0], [0, 1, 0], [1, 1, 0]])
            >>> index.set_importance(2, 5.0)
            >>> index.search([1, 0, 0], k=1).ids.tolist()
            [2]
        """
        ids = arguments.ids(ids)
        importances = arguments.importances(importance, len(ids))
        with self._lock:
            self._editor.update(self._rows_of(ids), importances=importances)

    def search(
        self,
        query: Any,
        *,
        k: int = 10,
        now: Any = None,
        decay_per_second: float = 0.0,
        hops: int = 0,
        modality: Any = None,
        episode: Label | Iterable[Label] | None = None,
        hop_factor: float = 0.5,
        since: Any = None,
        until: Any = None,
        among: Any = None,
    ) -> Hits:
        """Find the `k` memories with the highest cosine × importance × exp(−decay × age).

        Importance and decay apply to positive cosines only, and ties go to the lower id. Cosines
        are float32, so two within about 10⁻⁶ may come out in either order. The ranking uses the
        score's logarithm, so it stays right when the scores themselves underflow to 0.

        Args:
            query: One vector of length `dim`. It need not have unit length.
            k: How many matches to find. There are fewer if fewer memories pass the filters.
            now: The time from which ages count, as Unix seconds or a datetime. None is the
                present. A memory from later than this has age 0.
            decay_per_second: How fast scores fade; ln(2) / half-life. With 0, age plays no part.
            hops: Also return every neighbour within this many edges of a match in the graph.
            modality: Admit only this modality, or these, as matches and neighbours. None admits
                all.
            episode: Admit only this episode's memories, or those of a list of episodes, and read no
                others. None admits all.
            hop_factor: Above 0 and at most 1. A neighbour scores the larger of this × its parent's
                score and 0.8 × its own. Its parent is the best memory one hop nearer that links to
                it, and of equals the one with the lower id.
            since: Admit only memories of this timestamp or later, given as for `now`.
            until: Admit only memories of this timestamp or earlier.
            among: Admit only these ids, and read no others. Any that are gone are passed over.

        Returns:
            `Hits`, with the matches in `.ids` and `.scores` and their neighbours in `.related`.

        Raises:
            ValueError: The query is zero, not finite or of the wrong length, or an option is
                invalid.

        Example:
            >>> index = MemoryIndex(2)
            >>> ids = index.add([[1, 0], [1, 1]], timestamp=[0, 100])
            >>> hits = index.search([1, 0], now=100, decay_per_second=0.01)
            >>> hits.ids.tolist(), hits.scores.round(2).tolist()
            ([1, 0], [0.71, 0.37])
        """
        with self._lock:
            request = make_request(
                self._metadata(), self._settings.dim,
                query, k, now, decay_per_second, hops, modality, episode, hop_factor,
                since, until, among,
            )  # fmt: skip
            return self._engine.search(request) if request.k else no_hits()

    def search_batch(self, queries: Any, **options: Any) -> list[Hits]:
        """Search for several queries at one moment.

        On a GPU, eight or more queries run on tensor cores, 256 at a time. That needs the int8
        copy, `k` up to 256, and no `hops`, `episode` or `among`; other batches run as single
        searches. The first such batch allocates 32 bytes for each memory.

        Args:
            queries: An array of shape (n, dim).
            options: Any keyword of `search`. They apply to every query.

        Returns:
            For each query, the `Hits` that `search` would give.

        Example:
            >>> index = MemoryIndex(3)
            >>> ids = index.add([[1, 0, 0], [0, 1, 0], [1, 1, 0]])
            >>> [hits.ids.tolist() for hits in index.search_batch([[0, 1, 0], [1, 0, 0]], k=1)]
            [[1], [0]]
        """
        vectors, inverse_norms = arguments.prepare_queries(queries, self.dim)
        with self._lock:
            request = self._request(vectors[0] if len(vectors) else np.ones(self.dim), **options)
            if not request.k:
                return [no_hits() for _ in vectors]
            return self._engine.search_batch(request, vectors, inverse_norms)

    def search_in_stages(self, query: Any, **options: Any) -> tuple[Hits, dict[str, float]]:
        """Search by a full float32 scan, one stage at a time, and time each stage.

        Args:
            query: One vector of length `dim`.
            options: Any keyword of `search`.

        Returns:
            The `Hits` that `search` would give, and the seconds of "similarity", "rerank", "top-K"
            and, with hops, "BFS". On a GPU they come from CUDA events and leave out the host,
            unless the vectors lie in a file.

        Example:
            >>> index = MemoryIndex(3)
            >>> ids = index.add([[1, 0, 0], [0, 1, 0], [1, 1, 0]])
            >>> hits, seconds = index.search_in_stages([1, 0, 0], hops=1)
            >>> list(seconds)
            ['similarity', 'rerank', 'top-K', 'BFS']
        """
        with self._lock:
            request = self._request(query, **options)
            if not request.k:
                return no_hits(), {}
            hits, seconds = self._engine.search_in_stages(request)
        return hits, dict(zip(STAGES, seconds, strict=False))

    def memories(self, ids: Any = None) -> pd.DataFrame:
        """The attributes of stored memories.

        Args:
            ids: One id or several. None is all, in order of id.

        Returns:
            A DataFrame indexed by id: timestamp (Unix seconds), importance, modality and episode.

        Example:
            >>> index = MemoryIndex(3)
            >>> ids = index.add([[1, 0, 0], [0, 1, 0], [1, 1, 0]])
            >>> index.memories([0, 2])["modality"].tolist()
            ['text', 'text']
        """
        ids = None if ids is None else arguments.ids(ids)
        with self._lock:
            metadata = self._metadata()
            found = metadata.rows[self._rows_of(ids)]
            return arguments.frame_of(found, metadata.labels_of(found["episode"]))

    def vectors(self, ids: Any = None) -> np.ndarray:
        """The vectors of stored memories.

        Args:
            ids: One id or several. None is all, in order of id.

        Returns:
            A float32 NumPy array of shape (n, dim), whose rows have unit length.

        Example:
            >>> index = MemoryIndex(3)
            >>> ids = index.add([[1, 0, 0], [0, 1, 0], [1, 1, 0]])
            >>> index.vectors(1).tolist()
            [[0.0, 1.0, 0.0]]
        """
        ids = None if ids is None else arguments.ids(ids)
        with self._lock:
            return self._store.read(self._rows_of(ids))

    def edges(self) -> np.ndarray:
        """The graph that `search(hops=...)` walks.

        Returns:
            A sorted array of shape (edges, 2), of ids, with the lower id first.

        Example:
            >>> index = MemoryIndex(3)
            >>> ids = index.add([[1, 0, 0], [0, 1, 0], [1, 1, 0]])
            >>> index.edges().tolist()
            [[0, 1], [0, 2], [1, 2]]
        """
        with self._lock:
            return self._metadata().edges()

    def save(self, path: PathLike) -> Path:
        """Write the index to one .npz file, which `load` opens on any device.

        Args:
            path: The file. An older one there stays whole until the new one is.

        Returns:
            The file's path.

        Example:
            >>> path = MemoryIndex(3).save("memories.npz")
        """
        with self._lock:
            packed = self._packed()
        return index_file.FORMAT.write(path, *packed)

    @classmethod
    def load(
        cls, path: PathLike, *, device: str | Device = "auto", rows: PathLike = ON_CARD
    ) -> "MemoryIndex":
        """Open a file that `save` wrote.

        Args:
            path: The file.
            device: Where to hold the index, as for `MemoryIndex`.
            rows: Where to hold its vectors, likewise.

        Returns:
            An index with the same settings, ids, memories and graph. It knows nothing of what was
            added after the save, and gives those ids out again.

        Raises:
            ValueError: The file is damaged, is no index or is from a newer gpunb, or it does not
                fit in memory.

        Example:
            >>> path = MemoryIndex(3).save("memories.npz")
            >>> MemoryIndex.load(path, device="cpu").dim
            3
        """
        settings, contents, vectors = index_file.unpack(*index_file.FORMAT.read(path), path)
        index = cls(device=device, rows=rows, **dataclasses.asdict(settings))
        index._editor.restore(contents, vectors)
        return index

    @staticmethod
    def estimate_memory(
        count: int,
        dim: int,
        *,
        device: str | Device = "auto",
        screen: bool = True,
        rows: PathLike = ON_CARD,
    ) -> MemoryEstimate:
        """Estimate, to within 10%, the memory that an index would hold on its device.

        Beside an index on a GPU, the host keeps about 200 bytes for each memory, and needs about
        1 kB for each while it builds the graph. This is for the default `links` and `evict`.

        Args:
            count: The index's capacity.
            dim: The length of each vector.
            device: As for `MemoryIndex`.
            screen: Whether a GPU would keep the rounded copies.
            rows: As for `MemoryIndex`. The host or the file then needs 4 bytes for each value.

        Returns:
            An estimate in bytes: `.total`, `.parts` by purpose, and `.available` on the device.

        Example:
            >>> MemoryIndex.estimate_memory(1000, 768).parts["vectors"]
            3072000
        """
        count, dim = whole_number("count", count, 0), whole_number("dim", dim, 1)
        return estimate_memory(count, dim, resolve_device(device), screen, checked_place(rows))

    def describe(self) -> tuple[str, dict[str, str]]:
        """The title and the rows that a notebook shows for this index."""
        rows = {"capacity": f"{self.capacity:,}"} if self.capacity else {}
        return f"MemoryIndex of {len(self):,} × {self.dim} on {self.device}", rows

    def _metadata(self) -> Metadata:
        """Every use of the store begins here, with the lock held."""
        if self._editor.was_interrupted:
            self._editor.mend()
        return self._store.metadata

    def _open(
        self, settings: Settings, rows: Place, held: tuple[Contents, np.ndarray] | None = None
    ) -> None:
        """Make a new store, which takes the place of any old one only once it is whole."""
        store, engine = _parts_for(settings, self._device, rows)
        editor = Editor(store, engine, settings)
        if held:
            editor.restore(*held)
        self._settings, self._store, self._engine, self._editor = settings, store, engine, editor

    def _packed(self) -> index_file.Packed:
        contents = self._metadata().contents()
        return index_file.pack(self._settings, contents, self._store.read(contents.rows))

    def _add_one(self, vector: np.ndarray, facts: arguments.Facts, gate: NoveltyGate | None) -> int:
        self._metadata()
        if gate:
            return gate.add(self._store, self._engine, self._editor, vector, facts)
        return self._editor.add_one(vector, *facts)

    def _rows_of(self, ids: np.ndarray | None) -> np.ndarray:
        metadata = self._metadata()
        if ids is None:
            return metadata.held_rows
        rows = metadata.find(ids)
        if (rows < 0).any():
            missing = ids[rows < 0][0]
            cause = "was removed or evicted" if 0 <= missing < metadata.next_id else "never existed"
            raise InputError(f"Memory {missing} {cause}. `id in index` says whether one is there.")
        return rows

    def _request(self, query: Any, **options: Any) -> Request:
        defaults = MemoryIndex.search.__kwdefaults__ or {}
        for name in options.keys() - defaults.keys():
            raise TypeError(f"A search has no option {name!r}. {suggest(name, defaults)}")
        return make_request(self._metadata(), self.dim, query, **defaults | options)


def _parts_for(settings: Settings, device: Device, rows: Place) -> tuple[Store, Engine]:
    if not device.is_gpu:
        store = Store(settings.dim, device, rows)
        return store, NumpySearch(store)
    from gpunb.experiments.retrieval.gpu.file_rows import FileSearch, FileStore
    from gpunb.experiments.retrieval.gpu.search import GpuSearch
    from gpunb.experiments.retrieval.gpu.store import GpuStore

    with device.use():
        if isinstance(rows, Path):
            in_file = FileStore(settings.dim, device, settings.screen, rows)
            return in_file, FileSearch(in_file)
        on_gpu = GpuStore(settings.dim, device, settings.screen, rows)
        return on_gpu, GpuSearch(on_gpu)
