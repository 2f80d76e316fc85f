"""What a kind of link is worth: how often the neighbours that it gives are the ones wanted."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gpunb.device import Device
from gpunb.device.arrays import to_host
from gpunb.errors import InputError, whole_number
from gpunb.experiments.retrieval.arguments import as_numbers
from gpunb.experiments.retrieval.index import MemoryIndex

_MATCHES, _NEIGHBOURS, _NEAR = 10, 10, 50
_MOST_QUERIES = 500
_PAIRS_PER_EPISODE = 5
_CALLS = 20


def score_links(
    vectors: Any,
    links: Iterable[str],
    *,
    topics: Any = None,
    hops: int = 1,
    device: str | Device = "auto",
    seed: int = 0,
) -> dict[str, float]:
    """Build an index with these links, and score the neighbours that its searches give.

    A tenth of the vectors, or at most 500, are held out as queries. The others are paired at
    random, as an image and an audio memory with one timestamp, and five pairs make an episode.
    They are added in random order, in 20 calls.

    Args:
        vectors: An array of shape (n, dim), with at least three rows.
        links: As for `MemoryIndex`.
        topics: A label for each vector, or None.
        hops: How many edges each search walks.
        device: As for `MemoryIndex`.
        seed: Seeds the queries, the pairs and the order.

    Returns:
        "edges", the mean number of neighbours that a memory has, and these shares. "near" is how
        many of the first ten neighbours of a query's ten matches are among its 50 nearest memories,
        and "topic", given `topics`, how many have its topic. "partner" is how often a memory that
        is the only match has the other of its pair among its neighbours.

    Example:
        >>> vectors = np.random.default_rng(0).normal(size=(200, 8))
        >>> score_links(vectors, ["time"])["partner"]
        1.0
    """
    vectors, hops = to_host(as_numbers("vectors", vectors)), whole_number("hops", hops, 1)
    if vectors.ndim != 2 or len(vectors) < 3:
        raise InputError(f"vectors have shape {vectors.shape}. Pass at least three rows.")
    if topics is not None and (topics := np.asarray(topics)).shape != (len(vectors),):
        raise InputError(f"topics have shape {topics.shape}. Pass one for each vector.")
    rng = np.random.default_rng(seed)
    query_count = np.clip(len(vectors) // 10, 1, _MOST_QUERIES)
    queries, stored = np.split(rng.permutation(len(vectors)), [query_count])
    index = MemoryIndex(vectors.shape[1], device=device, links=links)
    pairs, is_audio = np.divmod(rng.permutation(len(stored)), 2)  # by id, as `stored` is
    for ids in np.array_split(np.arange(len(stored)), _CALLS):
        index.add(
            vectors[stored[ids]],
            timestamp=pairs[ids],
            modality=np.where(is_audio[ids], "audio", "image"),
            episode=pairs[ids] // _PAIRS_PER_EPISODE,
        )

    near, on_topic, partnered = 0, 0, []
    for row in queries:
        neighbours = index.search(vectors[row], k=_MATCHES, hops=hops).related.ids[:_NEIGHBOURS]
        near += np.isin(neighbours, index.search(vectors[row], k=_NEAR).ids).sum()
        on_topic += 0 if topics is None else (topics[stored[neighbours]] == topics[row]).sum()
    for id_ in np.flatnonzero(pairs < len(stored) // 2)[:: max(len(stored) // _MOST_QUERIES, 1)]:
        hits = index.search(vectors[stored[id_]], k=1, hops=hops)
        partnered.append(pairs[hits.ids[0]] in pairs[hits.related.ids])
    places = _NEIGHBOURS * len(queries)  # An empty place counts as a miss.
    scores = {"edges": 2 * len(index.edges()) / len(index), "near": float(near / places)}
    scores |= {} if topics is None else {"topic": float(on_topic / places)}
    scores["partner"] = float(np.mean(partnered))
    return scores
