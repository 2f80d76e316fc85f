"""Makes the links "similar", by exact searches on the index's own engine."""

from collections.abc import Iterator

import numpy as np

from gpunb.experiments.retrieval.arguments import prepare_queries
from gpunb.experiments.retrieval.linked_metadata import LinkedMetadata
from gpunb.experiments.retrieval.search import Engine, Hits, cosine_request
from gpunb.experiments.retrieval.store import Store

NEAREST = 8
# A memory with so many is passed over. Else equal vectors would all link to the first few of them,
# and evicting those would send every one searching again.
MOST_SIMILAR = 64

_FIRST_MATCHES = 2 * NEAREST
_BATCH = 256


def link_lonely(metadata: LinkedMetadata, store: Store, engine: Engine) -> None:
    """Link each lonely memory to its nearest. The store must be flushed, and is again after."""
    rows = np.array(sorted(metadata.lonely), np.int64)
    is_many = len(rows) >= _BATCH
    for row, vector, hits in _searches(rows, store, engine, is_many):
        while True:
            found = metadata.find(hits.ids)
            nearest = found[(found != row) & (metadata.similar.spans[found, 1] < MOST_SIMILAR)]
            if len(nearest) >= NEAREST or len(found) == len(metadata):
                break
            hits = engine.search(cosine_request(metadata, vector, 8 * len(found)))
        metadata.link_similar(row, nearest[:NEAREST].tolist())
        if is_many:
            metadata.forget_changes()  # These searches read no links, so one copy at the end does.
    if is_many:
        store.adopt(metadata)
    store.flush()


def _searches(
    rows: np.ndarray, store: Store, engine: Engine, is_many: bool
) -> Iterator[tuple[int, np.ndarray, Hits]]:
    metadata = store.metadata
    # A GPU's batch always weighs by importance, so it gives cosines only where that is 1.
    may_batch = is_many and (metadata.rows["importance"][metadata.held_rows] == 1).all()
    for first in range(0, len(rows), _BATCH):
        block = rows[first : first + _BATCH]
        vectors = store.read(block)
        requests = (cosine_request(metadata, vector, _FIRST_MATCHES) for vector in vectors)
        if may_batch:
            found = engine.search_batch(next(requests), *prepare_queries(vectors, store.dim))
        else:
            found = [engine.search(request) for request in requests]
        yield from zip(block.tolist(), vectors, found, strict=True)
