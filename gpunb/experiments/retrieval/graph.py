"""The five-phase shortcut graph of MARS. Embeddings play no part in it."""

import math

import numpy as np

RING_REACH = 3
REWIRE_PROBABILITY = 0.15


def shortcut_edges(modalities: np.ndarray, first: int, seed: int) -> np.ndarray:
    """The edges that join rows `first` and up to the graph, as distinct (low, high) pairs.

    With `first` = 0 this is the bulk build. Later rows get the same five phases, except that
    nothing wraps around, so every edge has a new row at one end and old edges stay as they are.
    """
    count = len(modalities)
    rng = np.random.default_rng([seed, first])
    new = np.arange(first, count)
    ring = _ring(new, count)
    linked = _codes(np.concatenate([ring, _skips(first, count), _hubs(new, count, rng)]), count)
    cut, replacements = _rewiring(ring, count, rng)
    kept = linked[~np.isin(linked, _codes(cut, count))]
    added = _codes(np.concatenate([replacements, _bridges(new, modalities, rng)]), count)
    codes = np.sort(np.concatenate([kept, added]))
    return np.column_stack(np.divmod(codes[np.diff(codes, prepend=-1) != 0], count))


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


def _skips(first: int, count: int) -> np.ndarray:
    pairs = [np.empty((0, 2), np.int64)]
    for power in range(1, count.bit_length()):
        step = 2**power
        if first == 0:
            ends = np.arange(step, count + step, step)
        else:
            ends = np.arange(math.ceil(first / step) * step, count, step)
        pairs.append(np.column_stack([ends - step, ends % count]))
    return np.concatenate(pairs)


def _hubs(new: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    links = max(2, (count.bit_length() - 1) // 2)
    hubs = np.repeat(new[new % math.isqrt(count) == 0], links)
    return np.column_stack([hubs, rng.integers(0, count, len(hubs))])


def _bridges(new: np.ndarray, modalities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    pairs = []
    for modality in np.flatnonzero(np.bincount(modalities)):
        outsiders = new[modalities[new] != modality]
        members = np.flatnonzero(modalities == modality)
        pairs.append(np.column_stack([outsiders, rng.choice(members, len(outsiders))]))
    return np.concatenate(pairs)
