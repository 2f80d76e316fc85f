"""Launches searches. A single one allocates nothing on the GPU and, as a rule, copies nothing."""

import functools
import itertools
import math
import struct
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from gpunb.cuda.driver import mapped_zeros
from gpunb.cuda.structs import struct_packer
from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.gpu.launcher import (
    MOST_STAMPS,
    Arguments,
    address_of,
    l2_bytes,
    least_sifted_rows,
    most_blocks,
    shortlist_bytes,
    zero_bytes,
)
from gpunb.experiments.retrieval.gpu.store import GpuStore
from gpunb.experiments.retrieval.layout import THREADS
from gpunb.experiments.retrieval.search import (
    Hits,
    HitsInBatch,
    Request,
    one_by_one,
    pack_request,
    sorted_table,
)
from gpunb.experiments.retrieval.store import ON_HOST
from gpunb.timing.gpu import GpuTimer

_LEAST_ROWS_PER_BLOCK = 32
_FIRST_TABLE_ROWS = 4096
_MOST_SCREENED_MATCHES = 128
# Screening pays once the float32 rows leave L2, and if a block has many more of them than the K
# that it must read anyway.
_SCREENED_SHARE_OF_L2 = 0.75
_SCREENED_ROWS_PER_MATCH = 8
# If more of the rows survive a sift, it has cost more than it saved, and some searches go without.
_MOST_SURVIVORS, _UNSIFTED_SEARCHES = 0.3, 32

_BATCH = struct_packer("Batch", layout.KERNELS / "batch.cu")
_LEAST_QUERIES, _MOST_QUERIES = 8, 256
_MOST_BATCH_MATCHES = 256
_TILE = 64
_QUERIES_PER_UPLOAD = 128  # The card reads these while the host stages the next.
_GROUPS_PER_BLOCK = 4
# A smaller sample sets a lower bar, and more rows are then read in float32.
_SAMPLED_ROWS_PER_MATCH, _LONGEST_STRIDE = 25_000, 4


class GpuSearch:
    """Launches `search.cu` and `screen.cu`. Make it with the store's device current."""

    def __init__(self, store: GpuStore) -> None:
        self._store, self._launcher = store, store.launcher
        self._launcher.finish_before_freeing(self)
        self._fused, self._similarity, self._rerank, self._top_k, self._walk = (
            self._launcher.kernels("search.cu", "fused", "similarity", "rerank", "top_k", "walk")
        )
        # Now, or the search that first needs it would wait for the compiler.
        self._screened = self._sift = self._sifted = None
        if store.code_width:
            names = ("screened", "sift", "sifted")
            self._screened, self._sift, self._sifted = self._launcher.kernels("screen.cu", *names)
        self._least_sifted, self._unsifted_searches = least_sifted_rows(store.dim, store.device), 0
        self._most_blocks = most_blocks(store.device)
        l2 = l2_bytes(store.device)
        self._vectors_in_l2 = 0 if store.rows == ON_HOST else l2 // (4 * store.width)
        self._most_unscreened = int(_SCREENED_SHARE_OF_L2 * self._vectors_in_l2)
        self._codes_in_l2 = l2 // max(store.code_width, 1)

        self._request = bytearray(layout.REQUEST.size)
        self._padded_query = mapped_zeros(store.width, np.float32)
        self._query = self._padded_query[: store.dim]
        self._arguments = Arguments(self._launcher.memory, self._request, self._padded_query.data)
        self._log_heaviest = bytearray(4)
        self._sift_arguments = Arguments(*self._arguments.buffers, self._log_heaviest)
        self._uploads_query = store.width > layout.LONGEST_ARGUMENT_QUERY
        self._device_query = cupy.zeros(store.width, np.float32)
        self._listed, self._listed_from, self._listed_at = zero_bytes(0), np.empty(0), 0
        self._shortlists = zero_bytes(shortlist_bytes(store.device))
        self._nominees = cupy.zeros(THREADS, np.uint32)
        self._counters = cupy.zeros(3, np.int64)
        self._header = mapped_zeros(len(layout.HEADER), np.int64).data
        self._stamp = 0
        cupy.cuda.get_current_stream().synchronize()
        self._make_table(_FIRST_TABLE_ROWS)

    def search(self, request: Request) -> Hits:
        if not self.screens(request):
            return self._run(self._launch if request.k <= THREADS else self._scan, request)
        if not self.sifts(request):
            self._unsifted_searches -= 1
            return self._run(self._launch_screened, request)
        hits = self._run(self._launch_sifted, request)
        has_failed = self._header[layout.SURVIVORS] > _MOST_SURVIVORS * request.size
        self._unsifted_searches = _UNSIFTED_SEARCHES * has_failed
        return hits

    def screens(self, request: Request) -> bool:
        return (
            request.size > self._most_unscreened
            and request.size >= _SCREENED_ROWS_PER_MATCH * request.k * self._most_blocks
            and request.k <= _MOST_SCREENED_MATCHES
            and self._store.code_width > 0
        )

    def sifts(self, request: Request) -> bool:
        """Of a request that is screened."""
        return (
            self._store.can_sift
            and request.size >= self._least_sifted
            and request.episode == layout.NO_EPISODE
            and self._unsifted_searches <= 0
        )

    def search_batch(self, request: Request, queries: np.ndarray, norms: np.ndarray) -> list[Hits]:
        if self._store.code_width and _suits_a_batch(request, len(queries)):
            return self._batches.search(request, queries, norms)
        return [self.search(each) for each in one_by_one(request, queries, norms)]

    def search_in_stages(self, request: Request) -> tuple[Hits, list[float]]:
        seconds: list[float] = []

        def launch_stages(request: Request) -> None:
            with self._store.device.use(), self._launcher.stream:
                seconds[:] = self._timer.time_steps(self._stages(request))

        return self._run(launch_stages, request), seconds

    @functools.cached_property
    def _timer(self) -> GpuTimer:
        return GpuTimer()

    @functools.cached_property
    def _batches(self) -> "BatchSearch":
        return BatchSearch(self._store)

    def _stages(self, request: Request) -> list[Callable[[], None]]:
        stages: list[Callable[[], None]] = [
            lambda: self._launch(request, self._similarity, finish=False),
            lambda: self._launch(request, self._rerank, finish=False),
            lambda: self._scan(request, self._top_k, finish=not request.hops),
        ]
        if request.hops:
            stages.append(lambda: self._launch(request, self._walk))
        return stages

    def _run(self, launch: Callable[[Request], None], request: Request) -> Hits:
        self._query[...] = request.query
        if self._uploads_query:
            with self._store.device.use():
                self._device_query.set(self._padded_query, self._launcher.stream)
        if request.listed is not None and request.listed is not self._listed_from:
            self._upload_listed(request.listed)
        header, needed = self._header, request.k
        while True:
            if needed > self._table_rows:
                self._make_table(2 * needed)
            self._stamp = self._stamp % MOST_STAMPS + 1
            launch(request)
            # While the card works, make the result that a search without hops usually has.
            usual = None if request.hops else request.k
            best = self._table[:, : request.k]
            hits = Hits(table := np.empty(best.shape, np.int64), request.k)
            self._launcher.wait_for(self._stamp, header)
            if (matches := header[layout.MATCHES]) == usual:
                table[...], hits._nanoseconds = best, header[layout.NANOSECONDS]
                return hits
            needed = matches + header[layout.RELATED] if request.hops else matches
            if needed <= self._table_rows:
                break
        table = self._table[:, :needed].copy()
        if needed - matches > layout.MOST_SORTED_NEIGHBOURS:
            table[:, matches:] = sorted_table(table[:, matches:])
        return Hits(table, matches, header[layout.NANOSECONDS])

    def _upload_listed(self, rows: np.ndarray) -> None:
        self._launcher.finish()  # An interrupted search may still be reading the old ones.
        self._listed_from = np.empty(0)
        with self._store.device.use():
            if len(self._listed) < len(rows):
                self._listed = cupy.empty(2 * len(rows), np.int32)
            self._listed[: len(rows)].set(rows)
            cupy.cuda.get_current_stream().synchronize()
        self._listed_from, self._listed_at = rows, self._listed.data.ptr

    def _launch_screened(self, request: Request) -> None:
        self._launch(request, self._screened)

    def _launch_sifted(self, request: Request) -> None:
        heaviest = self._store.metadata.heaviest if request.weighs_importance else 1
        struct.pack_into("f", self._log_heaviest, 0, math.log(heaviest or 1))
        pack_request(self._request, request, 0, request.hops, True, self._stamp)
        self._launcher.launch(self._sift, self._most_blocks, THREADS, self._sift_arguments)
        self._launcher.launch(self._sifted, self._most_blocks, THREADS, self._arguments)

    def _scan(self, request: Request, kernel: Any = None, finish: bool = True) -> None:
        """A launch finds up to THREADS matches. Later pages select from the keys it stored."""
        offset = 0
        while offset + THREADS < request.k:
            self._launch(request, kernel, offset, finish=False)
            kernel, offset = self._top_k, offset + THREADS
        self._launch(request, kernel, offset, finish)

    def _launch(
        self, request: Request, kernel: Any = None, offset: int = 0, finish: bool = True
    ) -> None:
        """The launch that finishes a search also walks the graph and stamps the result."""
        kernel, size = kernel or self._fused, request.size
        in_l2 = self._codes_in_l2 if kernel is self._screened else self._vectors_in_l2
        hops, stamp = (request.hops, self._stamp) if finish else (0, 0)
        pack_request(self._request, request, offset, hops, size > in_l2, stamp, self._listed_at)
        blocks = 1 if kernel is self._walk else -(-size // _LEAST_ROWS_PER_BLOCK)
        most = self._most_blocks
        self._launcher.launch(kernel, blocks if blocks < most else most, THREADS, self._arguments)

    def _make_table(self, rows: int) -> None:
        self._launcher.finish()  # An interrupted search may still be writing to the old one.
        with self._store.device.use():
            table = mapped_zeros(len(layout.COLUMNS) * rows, np.int64).reshape(-1, rows)
        on_device = (self._device_query, self._shortlists, self._nominees, self._counters)
        pointers = (*(array.data.ptr for array in on_device), address_of(self._header))
        part = (layout.STORE_PART.size, *pointers, table.ctypes.data, rows)
        self._table, self._table_rows = table, rows
        layout.SEARCH_PART.pack_into(self._launcher.memory, *part)


def _suits_a_batch(request: Request, queries: int) -> bool:
    return (
        queries >= _LEAST_QUERIES
        and request.k <= _MOST_BATCH_MATCHES
        and not request.hops
        and request.episode == layout.NO_EPISODE
    )


class BatchSearch:
    """Launches `batch.cu`. Its buffers are allocated by the first batch, and kept."""

    def __init__(self, store: GpuStore) -> None:
        self._store, self._launcher = store, store.launcher
        self._launcher.finish_before_freeing(self)
        names = ("encode_queries", "lower_bounds", "set_bars", "mark", "finish")
        self._encode, *self._kernels = self._launcher.kernels("batch.cu", *names)
        self._request, self._batch = bytearray(layout.REQUEST.size), bytearray(_BATCH.size)
        self._arguments = Arguments(self._launcher.memory, self._request, self._batch)
        with store.device.use():
            staged = mapped_zeros(_MOST_QUERIES * store.width, np.float32)
            self._inverse_norms = mapped_zeros(_MOST_QUERIES, np.float32)
            self._tables = mapped_zeros(
                _MOST_QUERIES * len(layout.COLUMNS) * _MOST_BATCH_MATCHES, np.int64
            )
            self._matches = mapped_zeros(_MOST_QUERIES, np.int32)
            # For each query: its values, inverse norm, codes, rounding, groups' maxima, and bar.
            sizes = (4 * store.width, 4, store.code_width, layout.ROUNDING_BYTES, 4 * THREADS, 4)
            self._scratch = [zero_bytes(_MOST_QUERIES * size) for size in sizes]
            self._marks = zero_bytes(0)
        self._staged = staged.reshape(_MOST_QUERIES, -1)[:, : store.dim]
        on_host = (staged, self._inverse_norms, self._tables, self._matches)
        self._addresses = [a.ctypes.data for a in on_host] + [a.data.ptr for a in self._scratch]
        self._is_running = False

    def search(self, request: Request, queries: np.ndarray, norms: np.ndarray) -> list[Hits]:
        if self._is_running:  # An interrupted batch may still be using the buffers.
            self._launcher.finish()
        marks_bytes = _MOST_QUERIES * 8 * -(-self._store.room // _TILE)
        if len(self._marks) < marks_bytes:
            with self._store.device.use():
                self._marks = zero_bytes(marks_bytes)
                cupy.cuda.get_current_stream().synchronize()
        pack_request(self._request, request, offset=0, hops=0, exceeds_l2=False, stamp=0)
        hits: list[Hits] = []
        for first in range(0, len(queries), _MOST_QUERIES):
            part = slice(first, first + _MOST_QUERIES)
            hits += self._search_part(queries[part], norms[part], request.k, request.size)
        return hits

    def _search_part(self, queries: np.ndarray, norms: np.ndarray, k: int, size: int) -> list[Hits]:
        count, launch = len(queries), self._launcher.launch
        blocks = min(-(-size // _TILE), THREADS // _GROUPS_PER_BLOCK)
        longest = 1 if self._store.rows == ON_HOST else _LONGEST_STRIDE
        stride = min(max(size // (k * _SAMPLED_ROWS_PER_MATCH), 1), longest)
        self._is_running = True
        self._inverse_norms[:count] = norms
        for first in range(0, count, _QUERIES_PER_UPLOAD):
            part = queries[first : first + _QUERIES_PER_UPLOAD]
            self._staged[first : first + len(part)] = part
            _BATCH.pack_into(
                self._batch, 0, *self._addresses, self._marks.data.ptr,
                first, count, _GROUPS_PER_BLOCK * blocks, stride,
            )  # fmt: skip
            launch(self._encode, len(part), 32, self._arguments)
        by_tile, by_query = (blocks, _MOST_QUERIES), (count, THREADS)
        for kernel, shape in zip(self._kernels, (by_tile, by_query) * 2, strict=True):
            launch(kernel, *shape, self._arguments)
        tables, matches = np.empty((count, len(layout.COLUMNS), k), np.int64), list[int]()
        hits = list[Hits](map(HitsInBatch, itertools.repeat((tables, matches)), range(count)))
        self._launcher.finish()
        self._is_running = False
        tables.ravel()[:] = self._tables[: tables.size]
        matches += self._matches[:count].tolist()
        return hits
