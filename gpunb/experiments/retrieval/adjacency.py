"""Neighbour lists that can be appended to, in one pool that NumPy or the GPU holds.

A row's span is the (start, degree) of its list. Each list has room up to the next power of two;
one that outgrows its room moves to the end of the pool.
"""

from dataclasses import dataclass

import numpy as np

LEAST_ROOM = 16


@dataclass(frozen=True)
class Patch:
    """Changes to spans and pool, worked out before anything is touched."""

    spans: np.ndarray
    moved_from: np.ndarray
    moved_to: np.ndarray
    slots: np.ndarray
    neighbours: np.ndarray
    pool_used: int


def group_by_row(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Undirected edges as: the rows they touch, how many each gains, and those neighbours."""
    low, high = edges.T
    sources, targets = np.divmod(
        np.sort(np.concatenate([low << 32 | high, high << 32 | low])), 2**32
    )
    firsts = np.flatnonzero(np.diff(sources, prepend=-1))
    return sources[firsts], np.diff(firsts, append=len(sources)), targets.astype(np.int32)


def plan_append(
    spans: np.ndarray, gains: np.ndarray, neighbours: np.ndarray, pool_used: int
) -> Patch:
    """Where the gained neighbours go, given the present spans of the rows that gain them."""
    starts, degrees = spans.T
    room = _room(degrees + gains)
    moves = room > _room(degrees)
    new_starts = starts.copy()
    new_starts[moves] = pool_used + np.cumsum(room[moves]) - room[moves]
    return Patch(
        spans=np.column_stack([new_starts, degrees + gains]),
        moved_from=slots_of(starts[moves], degrees[moves]),
        moved_to=slots_of(new_starts[moves], degrees[moves]),
        slots=slots_of(new_starts + degrees, gains),
        neighbours=neighbours,
        pool_used=pool_used + int(room[moves].sum()),
    )


def slots_of(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `range(start, start + length)` for each pair."""
    before = np.cumsum(lengths) - lengths
    return np.repeat(starts - before, lengths) + np.arange(lengths.sum())


def _room(degrees: np.ndarray) -> np.ndarray:
    powers = 2 ** np.ceil(np.log2(np.maximum(degrees, LEAST_ROOM))).astype(np.int64)
    return np.where(degrees > 0, powers, 0)
