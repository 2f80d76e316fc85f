"""An index's vectors and its ledger, on the CPU. `GpuStore` keeps them on a card."""

from typing import Any

import numpy as np

from gpunb.device import Device
from gpunb.device.arrays import to_host
from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.ledger import Contents, Ledger
from gpunb.experiments.retrieval.vectors import blocks_of


class Store:
    def __init__(self, dim: int, device: Device) -> None:
        self.dim = dim
        self.width = layout.width_of(dim)
        self.device = device
        self.vectors = device.xp.zeros((0, self.width), np.float32)
        self.ledger = Ledger(0, Contents())

    @property
    def room(self) -> int:
        return len(self.vectors)

    def grow(self, room: int) -> None:
        """If memory runs out, nothing has changed."""
        self.vectors = self._longer(self.vectors, room)

    def write(self, rows: np.ndarray, vectors: Any) -> None:
        """Unit vectors, into rows that are vacant."""
        self.vectors[rows, : self.dim] = vectors

    def write_one(self, row: int, vector: np.ndarray) -> None:
        """It takes effect by the next `flush`."""
        self.vectors[row, : self.dim] = vector

    def read(self, rows: np.ndarray) -> np.ndarray:
        vectors = np.empty((len(rows), self.dim), np.float32)
        with self.device.use():
            for block in blocks_of(*vectors.shape):
                taken = self.vectors[self.device.xp.asarray(rows[block])]
                vectors[block] = to_host(taken)[:, : self.dim]
        return vectors

    def adopt(self, ledger: Ledger) -> None:
        """If memory runs out, nothing has changed."""
        self.ledger = ledger

    def flush(self) -> None:
        """Make every change so far visible to the next search."""
        self.ledger.forget_changes()

    def _longer(self, array: Any, length: int) -> Any:
        longer = self.device.xp.zeros((length, *array.shape[1:]), array.dtype)
        longer[: len(array)] = array
        return longer
