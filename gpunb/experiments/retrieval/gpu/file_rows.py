"""An index on a GPU whose float32 vectors lie in a file, through `file_rows.cu`.

The card bounds every score from the int8 copy. The host copies the rows that could be among the
best into a pinned buffer, and the card scores those as it would its own, so no bit changes.
"""

import itertools
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from gpunb.cuda.driver import mapped_zeros
from gpunb.device import Device
from gpunb.device.arrays import to_host
from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.gpu.launcher import Arguments
from gpunb.experiments.retrieval.gpu.search import GpuSearch
from gpunb.experiments.retrieval.gpu.store import GpuStore
from gpunb.experiments.retrieval.lists import Lists, slots_of
from gpunb.experiments.retrieval.search import Hits, Request, no_hits, one_by_one

SOURCE = "file_rows.cu"
_STAGED_BYTES = 2**25
_NO_ROWS = np.empty(0, np.int64)


class FileStore(GpuStore):
    def __init__(self, dim: int, device: Device, screen: bool, rows: Path) -> None:
        super().__init__(dim, device, screen, rows)
        count = -(-_STAGED_BYTES // (4 * self.width))
        self._staged = mapped_zeros(count * self.width, np.float32).reshape(count, -1)
        self._staged_rows = mapped_zeros(count, np.int64)
        self._encode = self.code_width and self.launcher.kernels(SOURCE, "encode_staged")[0]
        pointer = bytearray(struct.pack("Q", self._staged_rows.ctypes.data))
        self._encode_arguments = Arguments(self.launcher.memory, pointer)
        self._unencoded = _NO_ROWS

    def write(self, rows: np.ndarray, vectors: Any) -> None:
        self._unencoded = rows  # After an interrupt, the next flush mends their codes.
        self.vectors[rows, : self.dim] = to_host(vectors)
        self._encode_written()

    def write_one(self, row: int, vector: np.ndarray) -> None:
        self.write(np.array([row]), vector[None])

    def flush(self) -> None:
        self._encode_written()
        super().flush()

    def staging(self, rows: np.ndarray) -> Iterator[tuple[int, int]]:
        """Puts these rows in the buffer, a part at a time, and gives each part's start and size."""
        for first in range(0, len(rows), len(self._staged)):
            part = rows[first : first + len(self._staged)]
            self.launcher.finish()
            self._staged_rows[: len(part)] = part
            self.vectors.take(part, axis=0, out=self._staged[: len(part)], mode="clip")
            yield first, len(part)

    def _encode_written(self) -> None:
        for _, count in self.staging(self._unencoded if self._encode else _NO_ROWS):
            self.launcher.launch(self._encode, count, 32, self._encode_arguments)
        self._unencoded = _NO_ROWS

    def _for_kernels(self, vectors: Any) -> Any:
        return self._staged


class FileSearch(GpuSearch):
    _store: FileStore

    def __init__(self, store: FileStore) -> None:
        super().__init__(store)
        (self._staged_similarity,) = self._launcher.kernels(SOURCE, "staged_similarity")
        self._bound = store.code_width and self._launcher.kernels(SOURCE, "bound")[0]

    def search(self, request: Request) -> Hits:
        if not self.screens(request):
            return self.search_in_stages(request)[0]
        plain, scope = request._replace(hops=0), self._scope(request)
        places = self._contending_places(plain)
        hits = self._among(plain, places if scope is None else scope[places])
        if not (request.hops and len(hits)):
            return hits
        metadata = self._store.metadata
        near = _within_hops(metadata.find(hits.ids), request.hops, metadata.links, scope)
        return self._among(request, near)

    def screens(self, request: Request) -> bool:
        return bool(self._bound) and request.k <= layout.THREADS

    def search_batch(self, request: Request, queries: np.ndarray, norms: np.ndarray) -> list[Hits]:
        return [self.search(each) for each in one_by_one(request, queries, norms)]

    def search_in_stages(self, request: Request) -> tuple[Hits, list[float]]:
        """The times are by the host's clock, since it is the host that reads the file."""
        marks: list[float] = []

        def launch_stages(request: Request) -> None:
            marks[:] = [time.perf_counter()]
            for stage in self._stages(request):
                stage()
                self._launcher.finish()
                marks.append(time.perf_counter())

        hits = self._run(launch_stages, request)
        return Hits(hits._table, len(hits)), [b - a for a, b in itertools.pairwise(marks)]

    def _stages(self, request: Request) -> list[Callable[[], None]]:
        def similarity() -> None:
            scope = self._scope(request)
            rows = np.arange(request.size) if scope is None else scope
            for first, count in self._store.staging(rows):
                self._launch(request._replace(size=count), self._staged_similarity, first, False)

        return [similarity, *super()._stages(request)[1:]]

    def _scope(self, request: Request) -> np.ndarray | None:
        """The row at each of its places, unless those are all the rows."""
        if request.episode in (layout.NO_EPISODE, layout.LISTED):
            return request.listed
        return np.asarray(self._store.metadata.episodes[request.episode])

    def _contending_places(self, request: Request) -> np.ndarray:
        """Those whose upper bound reaches the k-th lower bound."""
        lower = self._run(lambda each: self._launch(each, self._bound), request)
        bar = lower._table[layout.KEYS].view(np.uint64)[-1] if len(lower) == request.k else 1
        with self._store.device.use(), self._launcher.stream:
            return to_host(cupy.flatnonzero(self._store.keys[: request.size] >= np.uint64(bar)))

    def _among(self, request: Request, rows: np.ndarray) -> Hits:
        if not len(rows):
            return no_hits()
        listed, k = np.sort(rows).astype(np.int32), min(request.k, len(rows))
        narrowed = request._replace(episode=layout.LISTED, listed=listed, size=len(rows), k=k)
        return self.search_in_stages(narrowed)[0]


def _within_hops(rows: np.ndarray, hops: int, links: Lists, scope: np.ndarray | None) -> np.ndarray:
    """Every row that a walk from these could reach, whatever its time and modality."""
    reached = level = rows
    for _ in range(hops):
        level = np.setdiff1d(links.pool[slots_of(*links.spans[level].T)], reached)
        level = level if scope is None else level[np.isin(level, scope)]
        if not len(level):
            break
        reached = np.concatenate([reached, level])
    return reached
