"""Keeps a card's copy of an index up to date, through `write.cu`."""

import struct
from typing import Any

import cupy
import numpy as np

from gpunb.cuda import differences
from gpunb.cuda.driver import mapped_zeros
from gpunb.cuda.structs import struct_packer
from gpunb.device import Device
from gpunb.device.host_memory import host_memory
from gpunb.display import byte_size
from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.gpu.launcher import (
    MOST_STAMPS,
    Arguments,
    Launcher,
    address_of,
    zero_bytes,
)
from gpunb.experiments.retrieval.metadata import Metadata
from gpunb.experiments.retrieval.store import (
    FIVE_BIT_COPY,
    ON_CARD,
    ON_HOST,
    Place,
    Store,
    estimate_memory,
)

_CHANGE = struct_packer("Change", layout.KERNELS / "write.cu")
_BLOCK = struct_packer("Block", layout.KERNELS / "write.cu")
_MOST_CHANGES = 8192  # in a journal; after more, the metadata is copied whole
_NO_ROW = -1
_WARPS = 8
_LEAST_CENTRED_ROWS = 1024


class GpuStore(Store):
    """A small change is one launch, which the host does not wait for: searches queue behind it."""

    def __init__(self, dim: int, device: Device, screen: bool, rows: Place) -> None:
        super().__init__(dim, device, rows)
        self.code_width = layout.code_width_of(dim) if screen else 0
        self.codes = cupy.zeros((0, self.code_width), np.int8)
        self.roundings = cupy.zeros((0, 2 if self.code_width else 0), np.float32)
        self.tiles, self.centre = zero_bytes(0), cupy.zeros(self.width, np.float32)
        self.can_sift = False  # until the tiles have been made about a centre
        self._written = 0  # No later row has ever held a vector.
        self._scratch = [zero_bytes(0) for _ in layout.SCRATCH_BYTES]
        self._copies = [cupy.zeros(array.shape, array.dtype) for array in self.metadata.arrays]
        self._pool_sizes = (0, 0)

        self.launcher = launcher = Launcher(device, self.width)
        launcher.finish_before_freeing(self)
        self._apply, self._place, self._find_centre, self._encode_about_centre = launcher.kernels(
            "write.cu", "apply", "place", "find_centre", "encode_about_centre"
        )
        self._journal = mapped_zeros(2 * _MOST_CHANGES, np.int64).data
        self._vector = mapped_zeros(self.width, np.float32)[:dim]
        self._done = mapped_zeros(1, np.int64).data
        self._addresses = tuple(map(address_of, (self._journal, self._vector.data, self._done)))
        self._change = bytearray(_CHANGE.size)
        self._change_arguments = Arguments(launcher.memory, self._change)
        self._waiting_row, self._stamp = _NO_ROW, 0

    @property
    def keys(self) -> Any:
        """Those that the last search left on the card."""
        return self._scratch[1].view(np.uint64)

    def grow(self, room: int) -> None:
        self.launcher.finish()
        parts = estimate_memory(room, self.dim, self.device, self.code_width > 0, self.rows).parts
        with self.device.use():
            tiles = zero_bytes(parts.get(FIVE_BIT_COPY, 0))
            codes, roundings = (self._longer(old, room) for old in (self.codes, self.roundings))
            vectors = self._longer_vectors(room)
            scratch = [zero_bytes(room * size) for size in layout.SCRATCH_BYTES]
            cupy.cuda.get_current_stream().synchronize()
        self.can_sift = False
        self._describe(vectors, codes, roundings, tiles, self._copies, scratch)

    def write(self, rows: np.ndarray, vectors: Any) -> None:
        self._written = max(self._written, int(rows.max()) + 1)
        with self.device.use():
            values = cupy.ascontiguousarray(cupy.asarray(vectors), np.float32)
            listed = cupy.asarray(rows, np.int64)
            cupy.cuda.get_current_stream().synchronize()
        block = bytearray(_BLOCK.pack(values.data.ptr, listed.data.ptr, len(rows), self.dim))
        arguments = Arguments(self.launcher.memory, block)
        self.launcher.launch(self._place, -(-len(rows) // _WARPS), 32 * _WARPS, arguments)
        self.launcher.finish()

    def write_one(self, row: int, vector: np.ndarray) -> None:
        self.launcher.wait_for(self._stamp, self._done)
        self._vector[:] = vector
        self._waiting_row, self._written = row, max(self._written, row + 1)

    def adopt(self, metadata: Metadata) -> None:
        self.launcher.finish()
        with self.device.use():
            copies = [
                copy if copy.shape == array.shape else cupy.empty(array.shape, array.dtype)
                for copy, array in zip(self._copies, metadata.arrays, strict=True)
            ]
            self.metadata = metadata
            for copy, array in zip(copies, metadata.arrays, strict=True):
                copy.set(array)
            cupy.cuda.get_current_stream().synchronize()
        self._describe(self.vectors, self.codes, self.roundings, self.tiles, copies, self._scratch)
        self._pool_sizes = (len(metadata.links.pool), len(metadata.episodes.pool))
        metadata.forget_changes()

    def flush(self) -> None:
        metadata = self.metadata
        rows, spans, neighbours, members = metadata.changes
        if (
            len(rows) + len(spans) + len(neighbours) + len(members) > _MOST_CHANGES
            or (len(metadata.links.pool), len(metadata.episodes.pool)) != self._pool_sizes
        ):
            self.adopt(metadata)
        spans_end = len(rows) + len(spans)
        neighbours_end = spans_end + len(neighbours)
        members_end = neighbours_end + len(members)
        self.launcher.wait_for(self._stamp, self._done)
        struct.pack_into(
            f"{2 * members_end}q", self._journal, 0,
            *rows, *spans, *neighbours, *members,
            *rows.values(), *spans.values(), *neighbours.values(), *members.values(),
        )  # fmt: skip
        self._stamp = self._stamp % MOST_STAMPS + 1
        _CHANGE.pack_into(
            self._change, 0, *self._addresses,
            len(rows), spans_end, neighbours_end, members_end, self._waiting_row, self._stamp,
        )  # fmt: skip
        self.launcher.launch(self._apply, 1, layout.THREADS, self._change_arguments)
        self._waiting_row = _NO_ROW
        metadata.forget_changes()
        if self.tiles.size and not self.can_sift and self._written >= _LEAST_CENTRED_ROWS:
            self._centre_tiles()

    def read(self, rows: np.ndarray) -> np.ndarray:
        self.launcher.finish()
        return super().read(rows) if self.rows == ON_CARD else self.vectors[rows, : self.dim]

    def _centre_tiles(self) -> None:
        """Once for each size of the store. Any centre gives true bounds, and a good one tight."""
        arguments = Arguments(self.launcher.memory, bytearray(struct.pack("i", self._written)))
        self.launcher.launch(self._find_centre, 1, layout.THREADS, arguments)
        blocks = -(-self._written // _WARPS)
        self.launcher.launch(self._encode_about_centre, blocks, 32 * _WARPS, arguments)
        self.can_sift = True

    def _for_kernels(self, vectors: Any) -> Any:
        return vectors

    def _longer_vectors(self, room: int) -> Any:
        if self.rows == ON_HOST:
            return self._longer_on_host(self.vectors, room)
        return super()._longer_vectors(room)

    def _longer_on_host(self, array: np.ndarray, length: int) -> np.ndarray:
        """Pinned, so that kernels read and write it in place."""
        size, free = 4 * length * self.width, host_memory().available
        if size > free:
            raise MemoryError(f"the host needs {byte_size(size)}, and has {byte_size(free)} free")
        try:
            longer = mapped_zeros(length * self.width, np.float32).reshape(length, -1)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise MemoryError(f"the host cannot pin {byte_size(size)}: {error}") from None
        longer[: len(array)] = array
        return longer

    def _describe(
        self, vectors: Any, codes: Any, roundings: Any, tiles: Any, copies: list, scratch: list
    ) -> None:
        """An empty array is a null pointer."""
        arrays = (self._for_kernels(vectors), codes, roundings, tiles, self.centre, *copies)
        pointers = [differences.address_of(a) if a.size else 0 for a in (*arrays, *scratch)]
        self.vectors, self.codes, self.roundings, self.tiles = vectors, codes, roundings, tiles
        self._copies, self._scratch = copies, scratch
        layout.STORE_PART.pack_into(self.launcher.memory, 0, *pointers)
