"""What the host and the kernels agree on. `layout.cuh` describes the same structures."""

import struct

import numpy as np

THREADS = 1024
LONGEST_ARGUMENT_QUERY = 960  # floats
SORTED_PAGE = 2 * THREADS

ROW_BITS = 30
MOST_ROWS = 2**ROW_BITS
MOST_IDS = 2 ** (64 - ROW_BITS)
NO_EPISODE = -1
NO_PARENT = -1

ROW = np.dtype(
    [
        ("timestamp", np.float64),
        ("importance", np.float64),
        ("tag", np.uint64),
        ("episode", np.int32),
        ("modality", np.int32),
    ]
)
ITEM_BYTES = 16
VISIT_BYTES = 32

MEMORY = struct.Struct("13Q3q")
REQUEST = struct.Struct("5df7i")

IDS, SCORES, KEYS, HOPS, PARENTS = COLUMNS = range(5)
STAMP, MATCHES, RELATED = HEADER = range(3)


def tags_of(ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return ids.astype(np.uint64) << ROW_BITS | rows.astype(np.uint64)


def ids_of(tags: np.ndarray) -> np.ndarray:
    return (tags >> ROW_BITS).astype(np.int64)
