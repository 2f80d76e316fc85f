"""The arrays behind an index, on the CPU or the GPU, with room to grow."""

import math
from typing import Any

import numpy as np

from gpunb.device import Device
from gpunb.experiments.retrieval import adjacency
from gpunb.experiments.retrieval.layout import ROW, ids_of
from gpunb.experiments.retrieval.vectors import to_host, unit_rows

_VALUES_PER_BLOCK = 2**23


class Store:
    """Only the first `count` rows hold memories. Call its methods with its device current."""

    def __init__(self, dim: int, device: Device) -> None:
        self.dim = dim
        self.width = 4 * math.ceil(dim / 4)  # Kernels load four floats at a time.
        self.device = device
        self.count = 0
        xp = self._xp = device.xp
        self.vectors = xp.zeros((0, self.width), np.float32)
        self.rows = xp.zeros((0, ROW.itemsize), np.uint8)  # CuPy has no structured arrays.
        self.spans = xp.zeros((0, 2), np.int64)
        self.neighbours = xp.zeros(0, np.int32)
        self._pool_used = 0

    def stage(self, vectors: Any) -> None:
        """Check the vectors and write them past the last row, where no search looks yet."""
        needed = self.count + len(vectors)
        self.vectors = self._with_room(self.vectors, needed)
        self.rows = self._with_room(self.rows, needed)
        self.spans = self._with_room(self.spans, needed)
        staged = self.vectors[self.count : needed, : self.dim]
        step = max(1, _VALUES_PER_BLOCK // self.dim)
        for first in range(0, len(vectors), step):
            block = slice(first, first + step)
            staged[block] = unit_rows(vectors[block], self._xp, "vectors", first)

    def commit(self, rows: np.ndarray, edges: np.ndarray) -> None:
        """Make the staged vectors part of the index."""
        put = self._xp.asarray
        touched, gains, neighbours = adjacency.group_by_row(edges)
        touched = put(touched)
        patch = adjacency.plan_append(
            to_host(self.spans[touched]), gains, neighbours, self._pool_used
        )
        self.neighbours = self._with_room(self.neighbours, patch.pool_used)
        self.neighbours[put(patch.moved_to)] = self.neighbours[put(patch.moved_from)]
        self.neighbours[put(patch.slots)] = put(patch.neighbours)
        self.rows[self.count : self.count + len(rows)] = put(rows[:, None].view(np.uint8))
        # Up to here only unused space was written, so a failure has changed nothing.
        self.spans[touched] = put(patch.spans)
        self._pool_used = patch.pool_used
        self.count += len(rows)

    def host_rows(self) -> np.ndarray:
        return to_host(self.rows[: self.count]).view(ROW).ravel()

    def edges(self) -> np.ndarray:
        ids = ids_of(self.host_rows()["tag"])
        starts, degrees = to_host(self.spans[: self.count]).T
        targets = ids[to_host(self.neighbours)[adjacency.slots_of(starts, degrees)]]
        pairs = np.column_stack([np.repeat(ids, degrees), targets])
        return pairs[pairs[:, 0] < pairs[:, 1]]

    def _with_room(self, array: Any, length: int) -> Any:
        if length <= len(array):
            return array
        grown = self._xp.zeros((max(length, len(array) * 3 // 2), *array.shape[1:]), array.dtype)
        grown[: len(array)] = array
        return grown
