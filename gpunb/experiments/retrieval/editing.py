"""Changes to an index: a few memories one by one, many by making the ledger anew."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpunb.display import byte_size
from gpunb.errors import InputError
from gpunb.experiments.retrieval import footprint, layout
from gpunb.experiments.retrieval.graph import links_of_next, shortcut_edges
from gpunb.experiments.retrieval.ledger import Contents, Label, Ledger
from gpunb.experiments.retrieval.settings import Settings
from gpunb.experiments.retrieval.store import Store
from gpunb.experiments.retrieval.vectors import blocks_of, check_rows, unit_rows

# Changing one memory costs as much as making this many rows of a new ledger.
_ROWS_PER_CHANGE = 32
_HEADROOM = 1 / 32


class Editor:
    """Arguments must have been checked, except for the values in a matrix."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self.was_interrupted = False
        if settings.capacity:
            self._make_room(settings.capacity)
            self._adopt(Contents())

    def is_few(self, count: int) -> bool:
        return count <= 8 + self._store.room // _ROWS_PER_CHANGE

    def add_one(
        self,
        vector: np.ndarray,
        timestamp: float,
        importance: float,
        modality: int,
        label: Label | None,
    ) -> int:
        store, settings = self._store, self._settings
        ledger = store.ledger
        is_full = len(ledger) == ledger.room
        if (is_full and not settings.capacity) or ledger.next_id == layout.MOST_IDS:
            self.prepare_for(1)
            ledger, is_full = store.ledger, False
        self.was_interrupted = True
        if is_full:
            ledger.remove(ledger.row_at(0))
        links = links_of_next(ledger, modality, settings.seed, settings.links)
        store.write_one(ledger.next_row(), vector)
        id_ = ledger.add(timestamp, importance, modality, label, links)
        store.flush()
        self.was_interrupted = False
        return id_

    def prepare_for(self, count: int) -> None:
        """After this, so many calls of `add_one` cannot be refused."""
        self._make_room_for(count)
        if self._store.ledger.room < self._store.room:
            self._adopt(self._store.ledger.contents())

    def add_many(self, matrix: Any, memories: np.ndarray, labels: list[Label]) -> np.ndarray:
        """`memories` lack their tags, and their episode codes count `labels`."""
        store = self._store
        self._make_room_for(len(matrix))
        ids = store.ledger.next_id + np.arange(len(matrix))
        excess = max(0, len(store.ledger) + len(matrix) - store.room)
        evicted = layout.rows_of(store.ledger.tags[:excess])
        kept = slice(max(0, len(matrix) - store.room), None)
        # Whatever can be refused, and the slow work, comes before anything is evicted.
        with self._refusing_overflow(len(store.ledger) + len(matrix) - excess):
            if excess:
                with store.device.use():
                    check_rows(matrix, store.device.xp)
            contents = self._joined(
                store.ledger.contents(evicted), ids[kept], memories[kept], labels
            )
            ledger = Ledger(store.room, contents)
            self.remove(evicted)
            matrix = matrix[kept]
            rows = contents.rows[-len(matrix) :]
            with store.device.use():
                for block in blocks_of(*matrix.shape):
                    vectors = unit_rows(matrix[block], store.device.xp, "vectors", block.start)
                    store.write(rows[block], vectors)
            self._install(ledger)
        return ids

    def restore(self, contents: Contents, vectors: np.ndarray) -> None:
        """Into an empty store. The vectors are taken as they are, to the last bit."""
        self._make_room_for(len(vectors))
        rows = contents.rows
        with self._refusing_overflow(len(rows)), self._store.device.use():
            for block in blocks_of(*vectors.shape):
                self._store.write(rows[block], vectors[block])
        self._adopt(contents)

    def remove(self, rows: np.ndarray) -> None:
        store = self._store
        if not self.is_few(len(rows)):
            return self._adopt(store.ledger.contents(without=rows))
        self.was_interrupted = True
        for row in rows.tolist():
            store.ledger.remove(row)
            store.flush()
        self.was_interrupted = False

    def set_importance(self, rows: np.ndarray, importances: np.ndarray) -> None:
        self.was_interrupted = True
        self._store.ledger.set_importance(rows, importances)
        self._store.flush()
        self.was_interrupted = False

    def mend(self) -> None:
        """Each memory of an interrupted change is then either there or not."""
        self._adopt(self._store.ledger.contents())

    def _joined(
        self, old: Contents, ids: np.ndarray, memories: np.ndarray, labels: list[Label]
    ) -> Contents:
        """The new memories take the lowest vacant rows, and are linked into the graph."""
        is_vacant = np.ones(self._store.room, bool)
        is_vacant[old.rows] = False
        memories["tag"] = layout.tags_of(ids, np.flatnonzero(is_vacant)[: len(ids)])
        codes = self._store.ledger.codes
        recoded = [codes.get(label, len(old.labels) + i) for i, label in enumerate(labels)]
        memories["episode"] = np.array([*recoded, layout.NO_EPISODE])[memories["episode"]]
        both, settings = np.concatenate([old.memories, memories]), self._settings
        pairs = shortcut_edges(
            both["modality"], len(old.memories), int(ids[0]), settings.seed, settings.links
        )
        edges = np.concatenate([old.edges, layout.rows_of(both["tag"])[pairs]])
        newest = max(old.newest, float(memories["timestamp"].max()))
        return Contents(both, edges, old.labels + labels, int(ids[-1]) + 1, newest)

    def _adopt(self, contents: Contents) -> None:
        with self._refusing_overflow(len(contents.memories)):
            self._install(Ledger(self._store.room, contents))

    def _install(self, ledger: Ledger) -> None:
        self.was_interrupted = True
        self._store.adopt(ledger)
        self._store.flush()
        self.was_interrupted = False

    def _make_room_for(self, count: int) -> None:
        store = self._store
        if store.ledger.next_id + count > layout.MOST_IDS:
            raise InputError(
                f"An index gives out {layout.MOST_IDS:,} ids. Add its memories to a new one."
            )
        needed = len(store.ledger) + count
        if needed <= store.room or self._settings.capacity:
            return
        if needed > layout.MOST_ROWS:
            raise InputError(f"An index holds {layout.MOST_ROWS:,} memories. Use several.")
        for room in (store.room * 3 // 2, needed + int(needed * _HEADROOM)):
            if needed < room <= layout.MOST_ROWS:
                with contextlib.suppress(InputError):
                    return self._make_room(room)
        self._make_room(needed)

    def _make_room(self, room: int) -> None:
        store = self._store
        estimate = footprint.estimate(room, store.dim, store.device, self._settings.screen)
        if estimate.total > estimate.available:
            cause = f"{byte_size(estimate.total)} needed, {byte_size(estimate.available)} free"
            copy = estimate.parts.get(footprint.INT8_COPY)
            saving = f" screen=False would save {byte_size(copy)}." if copy else ""
            raise InputError(self._refusal(room, cause) + saving)
        with self._refusing_overflow(room):
            store.grow(room)

    @contextlib.contextmanager
    def _refusing_overflow(self, count: int) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            raise InputError(self._refusal(count, str(error))) from None

    def _refusal(self, count: int, cause: str) -> str:
        store = self._store
        growing = ", or set a capacity: growing needs room for a copy" if len(store.ledger) else ""
        return (
            f"{count:,} vectors of dimension {store.dim} do not fit on {store.device} ({cause}). "
            f"Keep fewer{growing}."
        )
