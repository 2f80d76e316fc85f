"""An index's storage: its arrays, and the memory that they take."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from gpunb.device import Device
from gpunb.device.arrays import to_host
from gpunb.device.memory import MemoryEstimate, free_bytes
from gpunb.errors import InputError
from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.arguments import blocks_of
from gpunb.experiments.retrieval.lists import Groups
from gpunb.experiments.retrieval.metadata import Contents, Metadata
from gpunb.experiments.retrieval.row_file import RowFile

INT8_COPY, FIVE_BIT_COPY = "int8 copy", "five-bit copy"
ON_CARD, ON_HOST = PLACES = ("card", "host")  # of a GPU's float32 vectors
Place = str | Path  # one of those, or a file

_FULLEST_WITH_FIVE_BITS = 0.8  # of the free memory. The copy only saves time, so it gives way.
_SLOT, _SPAN = np.dtype(np.int32).itemsize, 2 * np.dtype(np.int64).itemsize
_GROUP_SLOTS = _SLOT * Groups.SLOTS_PER_ROW
# What only the host keeps: the window of tags, the episodes' spans, rooms, positions, modalities.
_BOOKKEEPING = 16 + _SPAN + 2 * 4 + 2 * 4 + _GROUP_SLOTS


class Store:
    """An index's vectors and metadata on the CPU. `GpuStore` keeps them on a card."""

    def __init__(self, dim: int, device: Device, rows: Place = ON_CARD) -> None:
        self.dim = dim
        self.width = layout.width_of(dim)
        self.device, self.rows = device, rows
        self.vectors = (device.xp if rows == ON_CARD else np).zeros((0, self.width), np.float32)
        self._file = RowFile(rows) if isinstance(rows, Path) else None
        self.metadata = Metadata(0, Contents())

    @property
    def room(self) -> int:
        return len(self.vectors)

    def grow(self, room: int) -> None:
        """Make room for this many rows. If memory runs out, nothing has changed."""
        self.vectors = self._longer_vectors(room)

    def write(self, rows: np.ndarray, vectors: Any) -> None:
        """Unit vectors, into distinct rows."""
        self.vectors[rows, : self.dim] = vectors

    def write_one(self, row: int, vector: np.ndarray) -> None:
        """Store a unit vector. It takes effect by the next `flush`."""
        self.vectors[row, : self.dim] = vector

    def read(self, rows: np.ndarray) -> np.ndarray:
        vectors = np.empty((len(rows), self.dim), np.float32)
        with self.device.use():
            for block in blocks_of(*vectors.shape):
                taken = self.vectors[self.device.xp.asarray(rows[block])]
                vectors[block] = to_host(taken)[:, : self.dim]
        return vectors

    def adopt(self, metadata: Metadata) -> None:
        """Replace the metadata. If memory runs out, nothing has changed."""
        self.metadata = metadata

    def flush(self) -> None:
        """Make every change so far visible to the next search."""
        self.metadata.forget_changes()

    def _longer_vectors(self, room: int) -> Any:
        if self._file:
            return self._file.mapped(room, self.width)
        return self._longer(self.vectors, room)

    def _longer(self, array: Any, length: int) -> Any:
        longer = self.device.xp.zeros((length, *array.shape[1:]), array.dtype)
        longer[: len(array)] = array
        return longer


def checked_place(rows: object) -> Place:
    if isinstance(rows, str) and rows in PLACES:
        return rows
    if isinstance(rows, str) and rows.endswith(os.sep):
        raise InputError(f"rows names a folder. Name a file in it, such as {rows + 'rows'!r}.")
    # A bare word is more likely a mistyped place than a file.
    if isinstance(rows, os.PathLike) or (isinstance(rows, str) and {".", os.sep} & set(rows)):
        return Path(rows).expanduser().resolve()
    raise InputError(f'rows must be "card", "host" or a path such as "./rows", not {rows!r}.')


def estimate_memory(
    room: int, dim: int, device: Device, screen: bool, rows: Place = ON_CARD
) -> MemoryEstimate:
    """The bytes that an index with `room` rows holds on its device.

    That is for up to three modalities. Each further one adds about 12 bytes to a memory.
    """
    parts = {
        "vectors": room * 4 * layout.width_of(dim),
        "attributes": room * (layout.ROW.itemsize + _GROUP_SLOTS),
        "graph": room * (_SPAN + _SLOT * layout.LINK_SLOTS_PER_ROW),
    }
    if isinstance(rows, Path) or (device.is_gpu and rows == ON_HOST):
        del parts["vectors"]
    free = free_bytes(device)
    if device.is_gpu:
        from gpunb.experiments.retrieval.gpu.launcher import least_sifted_rows, shortlist_bytes

        if screen and layout.code_width_of(dim):
            parts[INT8_COPY] = room * (layout.code_width_of(dim) + layout.ROUNDING_BYTES)
        parts["scratch"] = room * sum(layout.SCRATCH_BYTES) + shortlist_bytes(device)
        tiles = -(-room // layout.TILE_ROWS) * layout.tile_bytes_of(dim)
        fits = sum(parts.values()) + tiles <= _FULLEST_WITH_FIVE_BITS * free
        if screen and rows == ON_CARD and room >= least_sifted_rows(dim, device) and fits:
            parts[FIVE_BIT_COPY] = tiles
    else:
        parts["attributes"] += room * _BOOKKEEPING
    return MemoryEstimate(str(device), parts, free)
