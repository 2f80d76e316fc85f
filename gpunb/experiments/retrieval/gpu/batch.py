"""Launches `batch.cu`. Its buffers are allocated by the first batch, and kept."""

import struct

import cupy
import numpy as np

from gpunb.cuda.driver import mapped_zeros
from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.gpu.launcher import Arguments, pack_request, zero_bytes
from gpunb.experiments.retrieval.gpu.store import GpuStore
from gpunb.experiments.retrieval.hits import Hits
from gpunb.experiments.retrieval.layout import THREADS
from gpunb.experiments.retrieval.request import Request

_BATCH = struct.Struct("9Q2i")
_LEAST_QUERIES, _MOST_QUERIES = 8, 256
_MOST_MATCHES = 256
_TILE = 64
_GROUPS_PER_BLOCK = 4


def suits(request: Request, queries: int) -> bool:
    return (
        queries >= _LEAST_QUERIES
        and request.k <= _MOST_MATCHES
        and not request.hops
        and request.episode == layout.NO_EPISODE
    )


class BatchSearch:
    def __init__(self, store: GpuStore) -> None:
        self._store, self._launcher = store, store.launcher
        self._launcher.finish_before_freeing(self)
        names = ("encode_queries", "lower_bounds", "set_bars", "mark", "finish")
        self._kernels = self._launcher.kernels("batch.cu", *names)
        self._request, self._batch = bytearray(layout.REQUEST.size), bytearray(_BATCH.size)
        self._arguments = Arguments(self._launcher.memory, self._request, self._batch)
        with store.device.use():
            self._staged = mapped_zeros(_MOST_QUERIES * store.width, np.float32)
            self._inverse_norms = mapped_zeros(_MOST_QUERIES, np.float32)
            self._tables = mapped_zeros(
                _MOST_QUERIES * len(layout.COLUMNS) * _MOST_MATCHES, np.int64
            )
            self._matches = mapped_zeros(_MOST_QUERIES, np.int32)
            self._queries = cupy.zeros(self._staged.shape, np.float32)
            # For each query: its codes, their rounding, the groups' maxima, and its bar.
            sizes = (store.code_width, layout.ROUNDING_BYTES, 4 * THREADS, 4)
            self._scratch = [zero_bytes(_MOST_QUERIES * size) for size in sizes]
            self._marks = zero_bytes(0)

    def search(self, request: Request, queries: np.ndarray, norms: np.ndarray) -> list[Hits]:
        pack_request(self._request, request, offset=0, hops=0, exceeds_l2=False, stamp=0)
        hits: list[Hits] = []
        with self._store.device.use():
            self._launcher.finish()  # An interrupted batch may still be using the buffers.
            marks_bytes = _MOST_QUERIES * 8 * -(-self._store.room // _TILE)
            if len(self._marks) < marks_bytes:
                self._marks = zero_bytes(marks_bytes)
                cupy.cuda.get_current_stream().synchronize()
            for first in range(0, len(queries), _MOST_QUERIES):
                part = slice(first, first + _MOST_QUERIES)
                hits += self._search_part(queries[part], norms[part], request.k, request.size)
        return hits

    def _search_part(self, queries: np.ndarray, norms: np.ndarray, k: int, size: int) -> list[Hits]:
        count, dim = queries.shape
        staged = self._staged[: count * self._store.width]
        staged.reshape(count, -1)[:, :dim] = queries
        self._inverse_norms[:count] = norms
        self._queries[: len(staged)].set(staged, self._launcher.stream)
        blocks = min(-(-size // _TILE), THREADS // _GROUPS_PER_BLOCK)
        _BATCH.pack_into(
            self._batch, 0,
            self._queries.data.ptr, self._inverse_norms.ctypes.data,
            *(array.data.ptr for array in (*self._scratch, self._marks)),
            self._tables.ctypes.data, self._matches.ctypes.data, count, _GROUPS_PER_BLOCK * blocks,
        )  # fmt: skip
        by_tile, by_query = (blocks, _MOST_QUERIES), (count, THREADS)
        shapes = ((count, 32), by_tile, by_query, by_tile, by_query)
        for kernel, shape in zip(self._kernels, shapes, strict=True):
            self._launcher.launch(kernel, *shape, self._arguments)
        self._launcher.finish()
        tables = self._tables[: count * len(layout.COLUMNS) * k].reshape(count, -1, k).copy()
        matches = self._matches[:count].tolist()
        return [Hits(table[:, :n], n) for table, n in zip(tables, matches, strict=True)]
