"""Launches `search.cu`. A query allocates nothing on the GPU and, as a rule, copies nothing."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from cupy_backends.cuda.api.driver import ctxGetCurrent, ctxSetCurrent, launchKernel

from gpunb.cuda.compiler import load_module
from gpunb.cuda.driver import mapped_zeros
from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.hits import Hits, sorted_table
from gpunb.experiments.retrieval.layout import THREADS
from gpunb.experiments.retrieval.request import LOG_OWN_FACTOR, Request
from gpunb.experiments.retrieval.store import Store
from gpunb.timing.gpu import GpuTimer

SOURCE = Path(__file__).with_name("search.cu")
_LEAST_ROWS_PER_BLOCK = 32
_FIRST_TABLE_ROWS = 4096
# About 100 µs of watching for the result. A longer search waits in the driver, without the GIL.
_POLLS = range(4000)


class GpuSearch:
    """Call `__init__`, `reserve` and `refresh` with the store's device current."""

    def __init__(self, store: Store) -> None:
        self._store = store
        module = load_module(SOURCE, QUADS=store.width // 4)
        names = ("fused", "similarity", "rerank", "top_k", "walk")
        self._kernels = {name: module.get_function(name).kernel for name in names}
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._context = ctxGetCurrent()
        attributes = cupy.cuda.Device().attributes
        self._l2_bytes = attributes["L2CacheSize"]
        # The merge needs two ranks of every block's shortlist in one pass.
        self._most_blocks = min(attributes["MultiProcessorCount"], THREADS // 2)

        # The kernels' three arguments live in fixed buffers, so a launch converts nothing.
        self._memory = bytearray(layout.MEMORY.size)
        self._request = bytearray(layout.REQUEST.size)
        self._padded_query = mapped_zeros(store.width, np.float32)
        self._query = self._padded_query[: store.dim]
        buffers = (self._memory, self._request, self._padded_query.data)
        self._arguments = np.array([_address(buffer) for buffer in buffers], np.uint64)
        self._arguments_address = self._arguments.ctypes.data

        self._uploads_query = store.width > layout.LONGEST_ARGUMENT_QUERY
        self._device_query = cupy.zeros(store.width, np.float32)
        self._shortlists = _bytes(self._most_blocks * THREADS * layout.ITEM_BYTES)
        self._counters = cupy.zeros(2, np.int32)
        self._header = mapped_zeros(len(layout.HEADER), np.int64).data
        self._scratch: list[Any] = []
        self._scratch_rows = -1
        self._stamp = 0
        self._make_table(_FIRST_TABLE_ROWS)
        self.reserve()
        self.refresh()

    def reserve(self) -> None:
        """Allocate scratch space for as many rows as the store has room for."""
        self._stream.synchronize()
        capacity = len(self._store.vectors)
        if capacity > self._scratch_rows:
            sizes = (4, 8, layout.ITEM_BYTES, layout.VISIT_BYTES)
            self._scratch = [_bytes(capacity * size) for size in sizes]
            self._scratch_rows = capacity

    def refresh(self) -> None:
        """Catch up with a store that has grown or moved."""
        cupy.cuda.get_current_stream().synchronize()
        self._describe_memory()

    def search(self, request: Request) -> Hits:
        return self._run(self._launch_pages, request)

    def search_in_stages(self, request: Request) -> tuple[Hits, list[float]]:
        seconds: list[float] = []

        def launch_stages(request: Request) -> None:
            stages: list[Callable[[], None]] = [
                lambda: self._launch("similarity", request),
                lambda: self._launch("rerank", request),
                lambda: self._launch_pages(request, "top_k", finish=not request.hops),
            ]
            if request.hops:
                stages.append(lambda: self._launch("walk", request, finish=True))
            with self._store.device.use(), self._stream:
                seconds[:] = self._timer.time_steps(stages)

        return self._run(launch_stages, request), seconds

    @functools.cached_property
    def _timer(self) -> GpuTimer:
        return GpuTimer()

    def _run(self, launch: Callable[[Request], None], request: Request) -> Hits:
        callers_context = ctxGetCurrent()
        if callers_context != self._context:  # another card is current, or this is a new thread
            ctxSetCurrent(self._context)
            try:
                return self._run(launch, request)
            finally:
                ctxSetCurrent(callers_context)
        self._query[:] = request.query
        if self._uploads_query:
            self._device_query.set(self._padded_query, self._stream)
        needed = request.k
        while True:
            if needed > self._table_rows:
                self._make_table(2 * needed)
                self._describe_memory()
            self._stamp = self._stamp % 2**30 + 1
            launch(request)
            self._wait()
            matches = self._header[layout.MATCHES]
            needed = matches + self._header[layout.RELATED] if request.hops else matches
            if needed <= self._table_rows:
                return self._collect(matches, needed)

    def _launch_pages(self, request: Request, kernel: str = "fused", finish: bool = True) -> None:
        """A launch finds up to THREADS matches. Later pages select from the keys it stored."""
        offset = 0
        while offset + THREADS < request.k:
            self._launch(kernel, request, offset)
            kernel, offset = "top_k", offset + THREADS
        self._launch(kernel, request, offset, finish)

    def _launch(self, kernel: str, request: Request, offset: int = 0, finish: bool = False) -> None:
        """The launch that finishes a search also walks the graph and stamps the result."""
        _, k, hops, now, decay, log_weight, log_hop, inverse_norm, mask, episode = request
        layout.REQUEST.pack_into(
            self._request, 0,
            now, decay, log_weight, log_hop, LOG_OWN_FACTOR, inverse_norm, mask, episode,
            hops * finish, min(k - offset, THREADS), offset, hops > 0 or k > THREADS,
            self._stamp * finish,
        )  # fmt: skip
        launchKernel(
            self._kernels[kernel].ptr, 1 if kernel == "walk" else self._blocks, 1, 1, THREADS, 1, 1,
            0, self._stream.ptr, self._arguments_address, 0,
        )  # fmt: skip

    def _wait(self) -> None:
        header, stamp = self._header, self._stamp
        for _ in _POLLS:
            if header[layout.STAMP] == stamp:
                return
        self._stream.synchronize()

    def _collect(self, matches: int, total: int) -> Hits:
        table = self._table[:, :total].copy()
        if total - matches > layout.SORTED_PAGE:
            table[:, matches:] = sorted_table(table[:, matches:])
        return Hits(table, matches)

    def _make_table(self, rows: int) -> None:
        self._stream.synchronize()  # An interrupted search may still be writing to the old one.
        self._table = mapped_zeros(len(layout.COLUMNS) * rows, np.int64).reshape(-1, rows)
        self._table_rows = rows

    def _describe_memory(self) -> None:
        store = self._store
        cosines, keys, queue, visits = self._scratch
        on_device = (
            *(store.vectors, store.rows, store.spans, store.neighbours, self._device_query),
            *(cosines, keys, self._shortlists, queue, visits, self._counters),
        )
        layout.MEMORY.pack_into(
            self._memory,
            0,
            *(array.data.ptr for array in on_device),
            _address(self._header),
            self._table.ctypes.data,
            self._table_rows,
            store.count,
            4 * store.count * store.width > self._l2_bytes,
        )
        self._blocks = min(self._most_blocks, math.ceil(store.count / _LEAST_ROWS_PER_BLOCK))


def _address(buffer: bytearray | memoryview) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)


def _bytes(count: int) -> Any:
    return cupy.zeros(count, np.uint8)
