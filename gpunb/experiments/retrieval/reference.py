"""A search in NumPy: the CPU engine, and the reference for the kernels in `gpu/`.

It has the four stages of `search.cu`, the sortable keys of `score.cuh`, the int8 bounds of
`screen.cu` and `batch.cu`, and the five-bit bounds of `sift.cuh`.
"""

import time

import numpy as np

from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.layout import NO_EPISODE, NO_PARENT, ids_of
from gpunb.experiments.retrieval.lists import Lists, slots_of
from gpunb.experiments.retrieval.search import (
    LOG_OWN_FACTOR,
    Hits,
    Request,
    best_first,
    one_by_one,
    sorted_table,
)
from gpunb.experiments.retrieval.store import Store

ZERO_KEY = np.uint64(2**32 - 1)
_SIGN = np.uint64(2**63)
_LOWEST_LOG = -1e300
_FIVE_BIT_STEPS = 15.49


class NumpySearch:
    def __init__(self, store: Store) -> None:
        self._store = store

    def search(self, request: Request) -> Hits:
        return self.search_in_stages(request)[0]

    def search_batch(self, request: Request, queries: np.ndarray, norms: np.ndarray) -> list[Hits]:
        return [self.search(each) for each in one_by_one(request, queries, norms)]

    def search_in_stages(self, request: Request) -> tuple[Hits, list[float]]:
        """A row's place is its position in the scope: all the rows, or those that were named."""
        store, metadata = self._store, self._store.metadata
        members = request.listed
        if members is None and request.episode != NO_EPISODE:
            members = np.sort(metadata.episodes[request.episode])
        scope = slice(request.size) if members is None else members
        rows = metadata.rows[scope]
        marks = [time.perf_counter()]
        cosines = similarity(store.vectors[scope, : store.dim], request)
        marks.append(time.perf_counter())
        keys = keys_of(cosines, rows, request)
        marks.append(time.perf_counter())
        best = top_k(keys, rows["tag"], request.k)
        scores = scores_of(keys[best], request)
        table = _table_of(ids_of(rows["tag"][best]), scores, keys[best], 0, NO_PARENT)
        marks.append(time.perf_counter())
        if request.hops:
            related = walk(metadata.links, members, rows["tag"], keys, best, request)
            table = np.hstack([table, related])
            marks.append(time.perf_counter())
        return Hits(table, len(best)), np.diff(marks).tolist()


def similarity(vectors: np.ndarray, request: Request) -> np.ndarray:
    # Not `@`: BLAS sums leftover rows in another order, so equal vectors would not always tie.
    dots = np.einsum("ij,j->i", vectors, np.ascontiguousarray(request.query))
    return np.clip(dots * np.float32(request.inverse_norm), -1, 1)


def top_k(keys: np.ndarray, tags: np.ndarray, k: int) -> np.ndarray:
    kth_key = np.partition(keys, len(keys) - k)[len(keys) - k]
    contenders = np.flatnonzero(keys >= max(kth_key, 1))
    return contenders[best_first(keys[contenders], tags[contenders])[:k]]


def walk(
    links: Lists,
    members: np.ndarray | None,
    tags: np.ndarray,
    keys: np.ndarray,
    matches: np.ndarray,
    request: Request,
) -> np.ndarray:
    """The table of the neighbours within `request.hops` of the matches, best first."""
    is_open = keys > 0
    level, level_keys = matches, keys[matches]
    found = []
    for hop in range(1, request.hops + 1):
        is_open[level] = False
        # With the best parents first, the first edge to reach a row is the one that wins.
        order = best_first(level_keys, tags[level])
        sources, targets = _edges_from(level[order], links, members)
        sources, targets = sources[is_open[targets]], targets[is_open[targets]]
        reached, first_edge = np.unique(targets, return_index=True)
        parents = order[sources[first_edge]]
        level_keys = np.maximum(
            scaled(level_keys[parents], request.log_hop_factor),
            scaled(keys[reached], LOG_OWN_FACTOR),
        )
        scores, parent_ids = scores_of(level_keys, request), ids_of(tags[level[parents]])
        found.append(_table_of(ids_of(tags[reached]), scores, level_keys, hop, parent_ids))
        level = reached
        if not len(level):
            break
    return sorted_table(np.hstack(found))


def _table_of(
    ids: np.ndarray, scores: np.ndarray, keys: np.ndarray, hop: int, parents: np.ndarray | int
) -> np.ndarray:
    table = np.empty((len(layout.COLUMNS), len(ids)), np.int64)
    table[layout.IDS], table[layout.HOPS], table[layout.PARENTS] = ids, hop, parents
    table[layout.SCORES], table[layout.KEYS] = scores.view(np.int64), keys.view(np.int64)
    return table


def _edges_from(
    places: np.ndarray, links: Lists, members: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """For each edge that stays in the scope: which of `places` it leaves, and where it goes."""
    starts, degrees = links.spans[places if members is None else members[places]].T
    sources = np.repeat(np.arange(len(places)), degrees)
    rows = links.pool[slots_of(starts, degrees)]
    if members is None:
        return sources, rows
    targets = np.searchsorted(members, rows)
    stays = members.take(targets, mode="clip") == rows
    return sources[stays], targets[stays]


def keys_of(cosines: np.ndarray, rows: np.ndarray, request: Request) -> np.ndarray:
    """Scores as 64-bit keys that sort as the scores do.

    A vacant row, or one whose modality or time the request filters out, gets 0.
    """
    weighted = cosines * (rows["importance"] if request.weighs_importance else np.ones(len(rows)))
    with np.errstate(all="ignore"):
        logs = np.log(weighted) - request.decay * np.maximum(request.now - rows["timestamp"], 0)
    unweighted = ZERO_KEY - np.abs(np.minimum(cosines, 0)).view(np.uint32)
    keys = np.where(weighted > 0, _keys_of_logs(logs), unweighted)
    keys[request.modality_mask >> rows["modality"] & 1 == 0] = 0
    keys[(rows["timestamp"] < request.since) | (rows["timestamp"] > request.until)] = 0
    return keys


def scaled(keys: np.ndarray, log_factor: float) -> np.ndarray:
    """The keys of scores times a factor. Like every weight, it applies to positive scores only."""
    return np.where(keys > ZERO_KEY, _keys_of_logs(_logs_of_keys(keys) + log_factor), keys)


def scores_of(keys: np.ndarray, request: Request) -> np.ndarray:
    magnitudes = (ZERO_KEY - np.minimum(keys, ZERO_KEY)).astype(np.uint32).view(np.float32)
    with np.errstate(under="ignore"):
        positive = np.exp(_logs_of_keys(keys) + request.log_common_weight)
    return np.where(keys > ZERO_KEY, positive, 0.0 - magnitudes)


def _keys_of_logs(logs: np.ndarray) -> np.ndarray:
    bits = (np.fmax(logs, _LOWEST_LOG) + 0.0).view(np.uint64)
    return np.where(bits & _SIGN, ~bits, bits | _SIGN)


def _logs_of_keys(keys: np.ndarray) -> np.ndarray:
    bits = np.where(keys & _SIGN, keys ^ _SIGN, ~keys)
    return np.where(keys > ZERO_KEY, bits, 0).view(np.float64)


def encode(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Codes, scales and errors: each vector lies within its error of scale × codes."""
    largest = np.abs(vectors).max(axis=1, keepdims=True)
    codes, scales = np.rint(vectors * (np.float32(127) / largest)), largest / np.float32(127)
    errors = np.linalg.norm(vectors - codes * scales.astype(np.float64), axis=1)
    return codes.astype(np.int8), scales.ravel(), errors


def cosine_bounds(vectors: np.ndarray, unit_query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By Cauchy and Schwarz, a vector's error moves its cosine by no more than its length."""
    codes, scales, errors = encode(vectors)
    estimates = codes @ unit_query.astype(np.float64) * scales
    return np.maximum(estimates - errors, -1), np.minimum(estimates + errors, 1)


def rows_to_rescore(vectors: np.ndarray, rows: np.ndarray, request: Request) -> np.ndarray:
    """The rows whose upper bound reaches the k-th lower bound. Every match is among them."""
    lower, upper = (
        keys_of(bound.astype(np.float32), rows, request)
        for bound in cosine_bounds(vectors, request.query * np.float64(request.inverse_norm))
    )
    return np.flatnonzero(upper >= max(np.sort(lower)[-request.k], 1))


def highest_cosines(vectors: np.ndarray, centre: np.ndarray, unit_query: np.ndarray) -> np.ndarray:
    """Upper bounds from five bits a value. Only what lies across `centre` is rounded.

    `centre` is a unit vector or zero. The kernels round their scales and errors up to 8 bits.
    """
    along, query_along = vectors @ centre.astype(np.float64), unit_query @ centre
    rests, query_rest = vectors - along[:, None] * centre, unit_query - query_along * centre
    scales = np.maximum(np.abs(rests).max(axis=1, keepdims=True) / _FIVE_BIT_STEPS, 1e-20)
    rounded = np.rint(rests / scales) * scales
    doubts = np.linalg.norm(rests - rounded, axis=1) * np.linalg.norm(query_rest)
    return np.minimum(along * query_along + rounded @ query_rest + doubts, 1)
