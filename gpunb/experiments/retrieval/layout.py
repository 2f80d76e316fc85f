"""What the host and the kernels agree on. The structs are read from `gpu/layout.cuh`."""

import struct
from pathlib import Path

import numpy as np

from gpunb.cuda.structs import struct_packer, struct_type

KERNELS = Path(__file__).with_name("gpu")
_STRUCTS = KERNELS / "layout.cuh"

THREADS = 1024
LONGEST_ARGUMENT_QUERY = 944  # floats
MOST_SORTED_NEIGHBOURS = 16 * 2 * THREADS  # the pages that the kernel merges, and their length

ROW_BITS = 30
MOST_ROWS = 2**ROW_BITS
ROW_MASK = MOST_ROWS - 1
MOST_IDS = 2 ** (64 - ROW_BITS)
NO_EPISODE = -1
LISTED = 2**31 - 1  # in an episode's place, for a search of some rows
NO_PARENT = -1
MOST_MODALITIES = 16
VACANT = MOST_MODALITIES  # the modality of a row that holds no memory
TILE_ROWS = 32  # of the five-bit copy
LINK_SLOTS_PER_ROW = 20  # the room first made for the graph's edges

ROW = struct_type("Row", _STRUCTS)
ROW_FIELDS = struct_packer("Row", _STRUCTS)
ITEM_BYTES = struct_type("Item", _STRUCTS).itemsize
ROUNDING_BYTES = struct_type("Rounding", _STRUCTS).itemsize
SCRATCH_BYTES = (4, 8, ITEM_BYTES, 32)  # for each row: its cosine, key, place in a queue, and visit

# `Memory` is these two, one after the other.
STORE_PART = struct.Struct("13Q")
SEARCH_PART = struct.Struct("6Qq")
REQUEST = struct_packer("Request", _STRUCTS)

IDS, SCORES, KEYS, HOPS, PARENTS = COLUMNS = range(5)
STAMP, MATCHES, RELATED, NANOSECONDS, SURVIVORS = HEADER = range(5)


def width_of(dim: int) -> int:
    """The floats in a stored vector. Kernels load four floats at a time."""
    return -(-dim // 4) * 4


def code_width_of(dim: int) -> int:
    """The bytes in its int8 copy; 0 if that would save too little or be too long for kernels."""
    return -(-dim // 64) * 64 if 64 <= dim <= 3072 else 0


def tile_bytes_of(dim: int) -> int:
    """Of the five-bit copies of `TILE_ROWS` vectors, which are padded to slices of 128 values."""
    return TILE_ROWS * (-(-dim // 128) * 80 + 8)


def tags_of(ids: np.ndarray, rows: np.ndarray | int) -> np.ndarray:
    """A tag holds a memory's id above its row, so tags sort as ids do."""
    return ids.astype(np.uint64) << ROW_BITS | np.asarray(rows, np.uint64)


def ids_of(tags: np.ndarray) -> np.ndarray:
    return (tags >> ROW_BITS).astype(np.int64)


def rows_of(tags: np.ndarray) -> np.ndarray:
    return (tags & ROW_MASK).astype(np.int64)
