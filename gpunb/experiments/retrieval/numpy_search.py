"""The four stages in NumPy: the CPU engine, and the reference for `gpu/search.cu`."""

import time

import numpy as np

from gpunb.experiments.retrieval.hits import Hits, sorted_table, table_of
from gpunb.experiments.retrieval.keys import best_first, keys_of, scaled, scores_of
from gpunb.experiments.retrieval.layout import NO_EPISODE, NO_PARENT, ids_of
from gpunb.experiments.retrieval.lists import Lists, slots_of
from gpunb.experiments.retrieval.request import LOG_OWN_FACTOR, Request, one_by_one
from gpunb.experiments.retrieval.store import Store


class NumpySearch:
    def __init__(self, store: Store) -> None:
        self._store = store

    def search(self, request: Request) -> Hits:
        return self.search_in_stages(request)[0]

    def search_batch(self, request: Request, queries: np.ndarray, norms: np.ndarray) -> list[Hits]:
        return [self.search(each) for each in one_by_one(request, queries, norms)]

    def search_in_stages(self, request: Request) -> tuple[Hits, list[float]]:
        """A row's place is its position in the scope: all the rows, or those of the episode."""
        store, ledger = self._store, self._store.ledger
        members = None
        if request.episode != NO_EPISODE:
            members = np.sort(ledger.episodes[request.episode])
        scope = slice(request.size) if members is None else members
        rows = ledger.rows[scope]
        marks = [time.perf_counter()]
        cosines = similarity(store.vectors[scope, : store.dim], request)
        marks.append(time.perf_counter())
        keys = keys_of(cosines, rows, request)
        marks.append(time.perf_counter())
        best = top_k(keys, rows["tag"], request.k)
        scores = scores_of(keys[best], request)
        table = table_of(ids_of(rows["tag"][best]), scores, keys[best], 0, NO_PARENT)
        marks.append(time.perf_counter())
        if request.hops:
            related = walk(ledger.links, members, rows["tag"], keys, best, request)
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
        found.append(table_of(ids_of(tags[reached]), scores, level_keys, hop, parent_ids))
        level = reached
        if not len(level):
            break
    return sorted_table(np.hstack(found))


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
