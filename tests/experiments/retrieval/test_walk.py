"""Related memories, on both engines, against a walk written with dicts."""

from collections import defaultdict

import numpy as np
import pytest

from gpunb.experiments.retrieval import MemoryIndex
from gpunb.experiments.retrieval.layout import KEYS


def plain_walk(edges, own_scores, matches, hops, hop_factor):
    """id → (score, hop, parent). `own_scores` holds only the ids that pass the filters."""
    neighbours = defaultdict(list)
    for a, b in edges.tolist():
        neighbours[a].append(b)
        neighbours[b].append(a)

    def weigh(score, factor):
        return score * factor if score > 0 else score

    level = {match: own_scores[match] for match in matches}
    seen, related = set(level), {}
    for hop in range(1, hops + 1):
        reached = {n for node in level for n in neighbours[node] if n in own_scores} - seen
        for node in reached:
            parent = max((n for n in neighbours[node] if n in level), key=lambda n: (level[n], -n))
            score = max(weigh(level[parent], hop_factor), weigh(own_scores[node], 0.8))
            related[node] = (score, hop, parent)
        seen |= reached
        level = {node: related[node][0] for node in reached}
    return related


def build(device, count, pieces=1, distinct=None):
    rng = np.random.default_rng(count)
    vectors = np.resize(rng.standard_normal((distinct or count, 24)), (count, 24))
    index = MemoryIndex(24, device=device)
    for piece in np.array_split(vectors, pieces):
        size = len(piece)
        index.add(piece, modality=rng.integers(0, 3, size), episode=rng.integers(0, 2, size))
    return index, rng.standard_normal(24)


def check_walk(index, query, k, hops, hop_factor=0.5, **filters):
    everything = index.search(query, k=len(index), **filters)
    own_scores = dict(zip(everything.ids.tolist(), everything.scores, strict=True))
    options = {"k": k, "hops": hops, "hop_factor": hop_factor, **filters}
    hits = index.search(query, **options)
    np.testing.assert_array_equal(hits.ids, everything.ids[:k])
    expected = plain_walk(index.edges(), own_scores, hits.ids.tolist(), hops, hop_factor)
    for related in (hits.related, index.search_in_stages(query, **options)[0].related):
        ids = related.ids.tolist()
        assert sorted(ids) == sorted(expected)
        # Not the plain walk's order: equal scores reached by two routes can round differently.
        ranks = list(zip(~related._table[KEYS].view(np.uint64), ids, strict=True))
        assert ranks == sorted(ranks)
        assert np.all(np.diff(related.scores) <= 0)
        np.testing.assert_allclose(related.scores, [expected[i][0] for i in ids], rtol=1e-12)
        assert list(zip(related.hops, related.parents, strict=True)) == [
            expected[i][1:] for i in ids
        ]
    return hits


@pytest.mark.parametrize(
    ("count", "k", "hops"),
    [(1, 1, 1), (2, 1, 3), (7, 7, 1), (300, 1, 1), (300, 3, 99), (5000, 10, 2), (5000, 1030, 1)],
)
def test_walk_matches_the_plain_one(device, count, k, hops):
    check_walk(*build(device, count), k, hops)


@pytest.mark.parametrize("related", [1023, 1024, 1025, 2047, 2048, 2049, 4095, 4096, 9000])
def test_a_long_walk_drops_nothing(device, related):
    assert len(check_walk(*build(device, related + 1), k=1, hops=50).related) == related


@pytest.mark.parametrize("filters", [{"modality": "audio"}, {"modality": [0, 2]}, {"episode": 1}])
def test_walk_honours_filters(device, filters):
    assert len(check_walk(*build(device, 2000), 10, 3, hop_factor=0.7, **filters).related) > 10


def test_equal_parents_lose_to_the_lower_id(device):
    index, query = build(device, 2000, distinct=2)
    for _ in range(3):
        check_walk(index, query, k=200, hops=2)


def test_walk_follows_edges_that_were_appended(device):
    check_walk(*build(device, 400, pieces=80), k=5, hops=2)


def test_merged_ranking_lets_a_neighbour_displace_a_match(device):
    index = MemoryIndex(3, device=device)
    index.add([[1, 0, 0], [1, 3, 0], [0, 1, 0], [-1, 0, 0]], timestamp=0)
    for now in (0, 1e9):  # At the later time every positive score underflows.
        hits = index.search([1, 0, 0], k=2, hops=1, now=now, decay_per_second=1)
        assert hits.ids.tolist() == [0, 1]
        assert hits.merged().ids.tolist() == [0, 2]
        assert hits.merged(limit=9).to_frame()["hops"].tolist() == [0, 1, 1, 0]
