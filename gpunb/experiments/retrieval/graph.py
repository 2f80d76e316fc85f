"""The five-phase shortcut graph of MARS. Embeddings play no part in it."""

import hashlib
import itertools
import math
from collections.abc import Collection

import numpy as np

from gpunb.experiments.retrieval.metadata import Metadata

PHASES = ("ring", "skips", "hubs", "rewiring", "bridges")
RING_REACH = 3
REWIRE_PROBABILITY = 0.15

_MOST_DRAWS = 40  # for one memory: six for its ring, and 15 each for a hub's links and bridges
_NO_EDGES = np.empty((0, 2), np.int64)


def shortcut_edges(
    modalities: np.ndarray, first: int, first_id: int, seed: int, phases: Collection[str] = PHASES
) -> np.ndarray:
    """The edges that join memories `first` and up to the graph, as distinct (low, high) positions.

    With `first` = 0 this is the bulk build. Later memories get the same five phases, except that
    nothing wraps around, so every edge has a new memory at one end and old edges stay as they are.
    """
    count = len(modalities)
    rng = np.random.default_rng([seed, first_id])
    new = np.arange(first, count)
    # In a full index every new memory has the same position, so ids say whose turn it is.
    ids_ahead = first_id - first if first else 0
    ring = _ring(new, count) if "ring" in phases else _NO_EDGES
    skips = _skips(first, count, ids_ahead) if "skips" in phases else _NO_EDGES
    hubs = _hubs(new, count, ids_ahead, rng) if "hubs" in phases else _NO_EDGES
    cut, replacements = _rewiring(ring if "rewiring" in phases else _NO_EDGES, count, rng)
    bridges = _bridges(new, modalities, rng) if "bridges" in phases else _NO_EDGES
    linked = _codes(np.concatenate([ring, skips, hubs]), count)
    kept = linked[~np.isin(linked, _codes(cut, count))]
    codes = np.sort(np.concatenate([kept, _codes(np.concatenate([replacements, bridges]), count)]))
    return np.column_stack(np.divmod(codes[np.diff(codes, prepend=-1) != 0], count))


def links_of_next(
    metadata: Metadata, modality: int, seed: int, phases: Collection[str]
) -> set[int]:
    """The rows that the next memory links to: the same phases, without NumPy's overhead."""
    count, id_ = len(metadata), metadata.next_id
    if not count:
        return set()
    noise = hashlib.shake_128(b"%d %d" % (seed, id_)).digest(4 * _MOST_DRAWS)
    draws = iter(memoryview(noise).cast("I"))
    positions = []
    if "ring" in phases:
        rewiring = REWIRE_PROBABILITY * 2**32 * (count >= 2 * RING_REACH and "rewiring" in phases)
        for position in range(max(count - RING_REACH, 0), count):
            positions.append(next(draws) % count if next(draws) < rewiring else position)
    step = 4 if "ring" in phases else 2  # The ring has had its say on the skip of 2.
    while id_ % step == 0 and step <= count and "skips" in phases:
        positions.append(count - step)
        step *= 2
    if id_ % math.isqrt(count + 1) == 0 and "hubs" in phases:
        positions += [next(draws) % count for _ in range(_hub_links(count + 1))]
    rows = set(map(metadata.row_at, positions))
    if "bridges" in phases:
        for other in itertools.compress(itertools.count(), metadata.modalities.lengths):
            if other != modality:
                members = metadata.modalities[other]
                rows.add(members[next(draws) % len(members)])
    return rows


def _codes(edges: np.ndarray, count: int) -> np.ndarray:
    """One number for each edge, the same in both directions. Loops are left out."""
    low, high = np.minimum(*edges.T), np.maximum(*edges.T)
    return (low * count + high)[low != high]


def _ring(new: np.ndarray, count: int) -> np.ndarray:
    sources = np.repeat(new, RING_REACH)
    steps = np.tile(np.arange(1, RING_REACH + 1), len(new))
    if len(new) == count:
        return np.column_stack([sources, (sources + steps) % count])
    return np.column_stack([sources, np.maximum(sources - steps, 0)])


def _rewiring(
    ring: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The ring edges to cut, and the random ones that replace them."""
    # MARS spares rows of degree 2 or less, which only a ring too small to be complete has.
    if count <= 2 * RING_REACH:
        return ring[:0], ring[:0]
    cut = ring[rng.random(len(ring)) < REWIRE_PROBABILITY]
    targets = (cut[:, 0] + rng.integers(1, count, len(cut))) % count
    return cut, np.column_stack([cut[:, 0], targets])


def _skips(first: int, count: int, ids_ahead: int) -> np.ndarray:
    pairs = [_NO_EDGES]
    for power in range(1, count.bit_length()):
        step = 2**power
        if first == 0:
            ends = np.arange(step, count + step, step)
        else:
            earliest = max(first, step)
            ends = np.arange(earliest + -(earliest + ids_ahead) % step, count, step)
        pairs.append(np.column_stack([ends - step, ends % count]))
    return np.concatenate(pairs)


def _hub_links(count: int) -> int:
    return max(2, (count.bit_length() - 1) // 2)


def _hubs(new: np.ndarray, count: int, ids_ahead: int, rng: np.random.Generator) -> np.ndarray:
    hubs = np.repeat(new[(new + ids_ahead) % math.isqrt(count) == 0], _hub_links(count))
    return np.column_stack([hubs, rng.integers(0, count, len(hubs))])


def _bridges(new: np.ndarray, modalities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    pairs = []
    for modality in np.flatnonzero(np.bincount(modalities)):
        outsiders = new[modalities[new] != modality]
        members = np.flatnonzero(modalities == modality)
        pairs.append(np.column_stack([outsiders, rng.choice(members, len(outsiders))]))
    return np.concatenate(pairs)
