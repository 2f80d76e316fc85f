"""Matches, on both engines, against the float64 brute force."""

import datetime
import threading
import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunb.experiments.retrieval import MemoryIndex
from gpunb.experiments.retrieval.study import NEAR_TIE, Truth, exact_cosines

NOW = 1.8e9


def check_against_brute_force(device, count, dim, ks, seed=0):
    rng = np.random.default_rng(seed)
    vectors = rng.standard_normal((count, dim), np.float32)
    ages, importance = rng.uniform(-10, 100, count), rng.uniform(0.5, 2, count)
    index = MemoryIndex(dim, device=device)
    index.add(vectors, timestamp=NOW - ages, importance=importance)
    weights = importance * np.exp(-0.01 * np.maximum(ages, 0))
    for k in ks:
        query = rng.standard_normal(dim)
        (cosines,) = exact_cosines(vectors, query[None])
        scores = np.where(cosines > 0, cosines * weights, cosines)
        hits = index.search(query, k=k, now=NOW, decay_per_second=0.01)
        assert len(set(hits.ids)) == len(hits) == min(k, count)
        # A float32 cosine's error, times a weight of at most 2.
        np.testing.assert_allclose(hits.scores, scores[hits.ids], rtol=0, atol=2 * NEAR_TIE)
        np.testing.assert_allclose(hits.scores, -np.sort(-scores)[:k], rtol=0, atol=2 * NEAR_TIE)
        staged, seconds = index.search_in_stages(query, k=k, now=NOW, decay_per_second=0.01)
        np.testing.assert_array_equal(staged.ids, hits.ids)
        np.testing.assert_array_equal(staged.scores, hits.scores)
        assert list(seconds) == ["similarity", "rerank", "top-K"]
        assert min(seconds.values()) > 0


@pytest.mark.parametrize(
    "count", [1, 2, 31, 32, 33, 63, 64, 65, 1023, 1024, 1025, 2047, 2048, 2049]
)
def test_sizes_around_each_boundary(device, count):
    check_against_brute_force(device, count, 24, ks=(1, 10, 31, 32, 33, 1023, 1024, 1025, 5000))


@pytest.mark.gpu
@pytest.mark.parametrize("rows_per_block", [32, 1024, 2048, 3072])
@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_sizes_around_a_whole_grid(rows_per_block, extra):
    import cupy

    blocks = cupy.cuda.Device().attributes["MultiProcessorCount"]
    ks = (1, 7, 8, blocks - 1, blocks, blocks + 1, 1024, 2049)
    check_against_brute_force("gpu", blocks * rows_per_block + extra, 24, ks)


@pytest.mark.parametrize(
    "dim", [1, 3, 5, 60, 61, 124, 129, 252, 257, 508, 513, 768, 960, 961, 4099, 20_001]
)
def test_any_dimension(device, dim):
    check_against_brute_force(device, 333, dim, ks=(1, 10, 400))


@given(st.integers(1, 3000), st.integers(1, 1500), st.integers(0, 2**32))
def test_any_size_and_k(device, count, k, seed):
    check_against_brute_force(device, count, 24, ks=(k,), seed=seed)


@pytest.mark.parametrize("dim", [24, 129])
@pytest.mark.parametrize("k", [1, 10, 1024, 1500])
def test_ties_go_to_the_lower_id(device, dim, k):
    distinct = np.random.default_rng(1).standard_normal((3, dim))
    index = MemoryIndex(dim, device=device)
    index.add(np.tile(distinct, (1667, 1)), timestamp=0)
    np.testing.assert_array_equal(index.search(distinct[1], k=k).ids, 1 + 3 * np.arange(k))


def test_ids_need_not_follow_rows(device):
    index = MemoryIndex(3, device=device, capacity=40)
    index._store.metadata.next_id = first = 2**34 - 45
    index.add(np.ones((40, 3)), timestamp=0)
    index.add(np.ones((5, 3)), timestamp=0)
    hits = index.search([1, 1, 1], k=3, hops=9)
    assert hits.ids.tolist() == [first + 5, first + 6, first + 7]
    assert hits.related.ids.max() == 2**34 - 1
    with pytest.raises(ValueError, match="gives out"):
        index.add([1, 1, 1])


def test_scores_that_rise_with_every_row(device):
    count = 300_000
    index = MemoryIndex(3, device=device)
    index.add(np.ones((count, 3)), timestamp=np.arange(count))
    hits = index.search([1, 1, 1], k=1024, now=count, decay_per_second=1e-3)
    np.testing.assert_array_equal(hits.ids, count - 1 - np.arange(1024))


def test_weights_leave_negative_cosines_alone(device):
    index = MemoryIndex(3, device=device)
    vectors = [[-1, 0, 0], [-1, 1, 0], [0, 1, 0], [1, 0, 0], [1, 1, 0]]
    index.add(vectors, timestamp=[0, 100, 100, 100, 0], importance=[1, 9, 1, 0, 2])
    hits = index.search([1, 0, 0], now=100, decay_per_second=0.1)
    assert hits.ids.tolist() == [4, 2, 3, 1, 0]
    np.testing.assert_allclose(hits.scores, [2**0.5 * np.exp(-10), 0, 0, -(0.5**0.5), -1], 1e-6)


def test_unix_times_a_millisecond_apart(device):
    index = MemoryIndex(3, device=device)
    index.add(np.ones((4, 3)), timestamp=NOW + np.array([0.001, 0.003, 0.0, 0.002]))
    hits = index.search([1, 1, 1], now=NOW + 0.003, decay_per_second=1.0)
    assert hits.ids.tolist() == [1, 3, 0, 2]
    np.testing.assert_allclose(hits.scores, np.exp([0, -0.001, -0.002, -0.003]), rtol=1e-6)


@pytest.mark.parametrize("decay", [1e-3, 1.0, 1e6])
def test_order_survives_weights_that_underflow(device, decay):
    rng = np.random.default_rng(2)
    vectors, query = rng.standard_normal((500, 24)), rng.standard_normal(24)
    timestamps = rng.integers(0, 3, 500)
    index = MemoryIndex(24, device=device)
    index.add(vectors, timestamp=timestamps)
    hits = index.search(query, k=500, now=NOW, decay_per_second=decay)
    truth = Truth(exact_cosines(vectors, query[None])[0], 500, decay * (timestamps - 2.0))
    np.testing.assert_array_equal(hits.ids, truth.ids)
    assert hits.scores.max() == 0


@pytest.fixture
def far_from_greenwich(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5")
        time.tzset()
        yield
    time.tzset()


def test_missing_times_mean_the_present(device, far_from_greenwich):
    index = MemoryIndex(3, device=device)
    index.add([1, 0, 0], timestamp=time.time() - 3600)
    index.add([1, 0, 0])
    index.add([1, 0, 0], timestamp=datetime.datetime.now() - datetime.timedelta(hours=2))
    index.add([1, 0, 0], timestamp=pd.Series([pd.Timestamp.now() - pd.Timedelta(hours=3)]))
    hits = index.search([1, 0, 0], decay_per_second=1 / 3600)
    assert hits.ids.tolist() == [1, 0, 2, 3]
    np.testing.assert_allclose(hits.scores, np.exp([0, -1, -2, -3]), rtol=0.05)


def test_filters_give_short_lists(device):
    index = MemoryIndex(3, device=device)
    assert len(index.search([1, 0, 0], hops=2).merged()) == 0
    index.add(np.ones((3000, 3)))
    index.add(np.eye(3), modality=["image", "audio", 2], episode=["walk", 2**40, None])

    def found(**filters):
        return index.search([3, 2, 1], k=2500, **filters).ids.tolist()

    assert found(modality="image") == found(modality=2) == [3000, 3002]
    assert found(modality=["audio", "image"]) == [3000, 3001, 3002]
    assert found(episode="walk") == [3000]
    assert found(episode=2**40) == [3001]
    assert found(episode="walk", modality="audio") == found(episode="never", hops=2) == []


def test_adding_in_pieces_matches_adding_at_once(device):
    vectors = np.random.default_rng(3).standard_normal((700, 24))
    whole, pieces = MemoryIndex(24, device=device), MemoryIndex(24, device=device)
    whole.add(vectors)
    ids = [pieces.add(piece) for piece in np.split(vectors, [1, 1, 2, 5, 300, 301])]
    np.testing.assert_array_equal(np.concatenate(ids), np.arange(700))
    for query in vectors[:5]:
        np.testing.assert_array_equal(pieces.search(query).ids, whole.search(query).ids)


def test_hits_outlive_the_next_search(device):
    index = MemoryIndex(3, device=device)
    index.add(np.eye(3))
    first = index.search([1, 0, 0], k=1, hops=1)
    index.search([0, 1, 0], k=1, hops=1)
    assert (first.ids.tolist(), first.related.ids.tolist()) == ([0], [1, 2])


def test_search_from_other_threads(device):
    vectors = np.random.default_rng(4).standard_normal((200, 24))
    index = MemoryIndex(24, device=device)
    index.add(vectors)
    found = {}

    def look_up(rows):
        found.update({row: index.search(vectors[row]).ids[0] for row in rows})

    threads = [threading.Thread(target=look_up, args=(range(i, 200, 2),)) for i in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {row: row for row in range(200)}


def test_real_embeddings(device, outside_data):
    with np.load(outside_data / "embeddings" / "wordnet-minilm.npz") as archive:
        vectors, queries = archive["vectors"], archive["queries"]
    index = MemoryIndex(vectors.shape[1], device=device)
    index.add(vectors)
    for query, cosines in zip(queries, exact_cosines(vectors, queries), strict=True):
        assert Truth(cosines, 10).recall(index.search(query).ids, NEAR_TIE) == 1
