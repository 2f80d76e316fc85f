"""Searches through the rounded copies, single and in batches, against the full float32 scan."""

import copy
import pickle

import numpy as np
import pytest

from gpunb.experiments.retrieval import MemoryIndex, reference
from gpunb.experiments.retrieval.search import Hits, HitsInBatch
from gpunb.experiments.retrieval.study import NEAR_TIE, Truth, exact_cosines


def one_outlier_dimension(rng, shape):
    vectors = rng.standard_normal(shape)
    vectors[:, 5] += 300
    return vectors


def about(centres, spread):
    def draw(rng, shape):
        middles = rng.standard_normal((centres, shape[1]))[rng.integers(0, centres, shape[0])]
        return middles + spread * rng.standard_normal(shape)

    return draw


KINDS = {
    "random": lambda rng, shape: rng.standard_normal(shape),
    "tight clusters": about(5, 0.02),
    "near-duplicates": about(2, 1e-6),
    "duplicates": about(3, 0),
    "one outlier dimension": one_outlier_dimension,
    "sparse": lambda rng, shape: np.eye(shape[1])[rng.integers(0, shape[1], shape[0])],
}
OPTIONS = [
    {},
    {"k": 1, "hops": 2, "decay_per_second": 0.005},
    {"k": 33, "modality": "audio", "decay_per_second": 0.005},
    {"k": 128, "hops": 1, "hop_factor": 0.1},
    {"episode": 1, "hops": 2, "hop_factor": 0.1},
    {"decay_per_second": 1e4},
]


def build(device, kind, count, dim, queries=2, rows="card"):
    """The last query points away from the memories, so that its best cosines may be negative."""
    rng = np.random.default_rng(count)
    vectors = KINDS[kind](rng, (count + queries, dim))
    vectors[-1] *= -1
    facts = {
        "timestamp": rng.integers(0, 100, count),
        "importance": rng.choice([0, 1, 1, 1, 1.1], count),
        "modality": rng.integers(0, 3, count),
        "episode": rng.integers(0, 2, count),
    }
    index = MemoryIndex(dim, device=device, rows=rows)
    for part in (slice(-3), slice(-3, None)):
        index.add(vectors[:count][part], **{name: facts[name][part] for name in facts})
    index.remove(range(1, count, 500))
    return index, 3 * vectors[count:]


def assert_as_full_scan(hits, index, query, options):
    expected = index.search_in_stages(query, **options)[0]
    assert len(hits) == len(expected)
    np.testing.assert_array_equal(hits._table, expected._table)


@pytest.fixture
def always_screen(monkeypatch):
    from gpunb.experiments.retrieval.gpu.search import GpuSearch

    monkeypatch.setattr(GpuSearch, "screens", lambda *_: True)


@pytest.fixture
def always_sift(always_screen, monkeypatch):
    monkeypatch.setattr("gpunb.experiments.retrieval.gpu.launcher._SIFTED_MULTIPLE_OF_L2", 0)
    monkeypatch.setattr("gpunb.experiments.retrieval.gpu.search._UNSIFTED_SEARCHES", 0)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.mark.parametrize("kind", KINDS)
def test_five_bits_bound_every_cosine_about_any_centre(kind):
    query, stray, *vectors = unit(KINDS[kind](np.random.default_rng(0), (500, 256)))
    vectors = np.array(vectors)
    for centre in (0 * stray, stray, unit(vectors.mean(axis=0))):
        assert (reference.highest_cosines(vectors, centre, query) >= vectors @ query - 1e-12).all()


def test_a_common_direction_spoils_five_bits_unless_it_is_the_centre():
    vectors = unit(about(1, 0.6)(np.random.default_rng(0), (5000, 384)))
    query, vectors = vectors[0], vectors[1:]
    tenth, mean = np.sort(vectors @ query)[-10], unit(vectors.mean(axis=0))
    plain, centred = (reference.highest_cosines(vectors, c, query) for c in (0 * mean, mean))
    assert (plain >= tenth).mean() > 0.5
    assert (centred >= tenth).mean() < 0.1


@pytest.mark.parametrize("kind", KINDS)
def test_the_bounds_keep_every_match(kind):
    index, queries = build("cpu", kind, 2000, 96)
    vectors, rows = index._store.vectors[:2000].copy(), index._store.metadata.rows[:2000]
    vectors[~vectors.any(axis=1)] = 1
    for query in queries:
        request = index._request(query, now=100, decay_per_second=0.005)
        kept = reference.rows_to_rescore(vectors, rows, request)
        hits = index.search(query, now=100, decay_per_second=0.005)
        assert set(hits.ids) <= set(kept)
        assert kind != "random" or len(kept) < 30


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("dim", [65, 768])
def test_the_cards_codes_match_numpy(dim):
    index, _ = build("gpu", "random", 99, dim)
    store = index._store
    store.launcher.finish()
    expected, scales, errors = reference.encode(store.vectors[:99].get())
    found, (found_scales, found_errors) = store.codes[:99].get(), store.roundings[:99].get().T
    np.testing.assert_array_equal(found[:, : store.width], expected)
    assert not found[:, dim:].any()
    np.testing.assert_allclose(found_scales, scales, rtol=1e-6)
    np.testing.assert_allclose(found_errors, errors * 1.001, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_rows_in_a_file_change_no_bit(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("gpunb.experiments.retrieval.gpu.file_rows._STAGED_BYTES", 10**5)
    (on_card, queries), (in_file, _) = (
        build("gpu", kind, 4501, 65, rows=rows) for rows in ("card", tmp_path / "rows")
    )
    for options in OPTIONS:
        options = {"now": 100, **options}
        for query in queries:
            assert_as_full_scan(in_file.search(query, **options), on_card, query, options)


@pytest.mark.gpu
@pytest.mark.sanitize
def test_a_search_reads_the_rows_of_a_file_that_numpy_would(tmp_path, monkeypatch):
    index, (query, _) = build("gpu", "random", 9001, 768, rows=tmp_path / "rows")
    store, read = index._store, []
    monkeypatch.setattr(store, "staging", lambda rows: read.extend(rows) or [])
    index.search(query)
    vectors = np.where(store.vectors[:9001].any(axis=1)[:, None], store.vectors[:9001], 1)
    needed = reference.rows_to_rescore(vectors, store.metadata.rows[:9001], index._request(query))
    assert set(needed) <= set(read) and len(read) < 2 * len(needed)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "count", "dim"),
    [
        pytest.param("random", 4, 65, marks=pytest.mark.sanitize),
        pytest.param("random", 9001, 65, marks=pytest.mark.sanitize),
        pytest.param("tight clusters", 4500, 961, marks=pytest.mark.sanitize),
        ("random", 7001, 3072),
        *((kind, 20_001, 768) for kind in KINDS),
        ("random", 700_001, 65),
        ("near-duplicates", 700_001, 65),
    ],
)
def test_screening_changes_no_bit(always_screen, kind, count, dim):
    index, queries = build("gpu", kind, count, dim)
    for options in OPTIONS:
        options = {"now": 100, **options}
        for query in queries:
            assert_as_full_scan(index.search(query, **options), index, query, options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "count", "dim"),
    [
        pytest.param("random", 1025, 257, marks=pytest.mark.sanitize),
        ("tight clusters", 4500, 961),
        ("random", 2001, 3072),
        *((kind, 9001, 768) for kind in KINDS),
        ("random", 300_001, 257),
        ("near-duplicates", 300_001, 257),
    ],
)
def test_sifting_changes_no_bit(always_sift, kind, count, dim):
    index, queries = build("gpu", kind, count, dim)
    index.update(0, queries[0])
    assert index._engine.sifts(index._request(queries[0]))
    for options in OPTIONS:
        options = {"now": 100, **options}
        for query in queries:
            assert_as_full_scan(index.search(query, **options), index, query, options)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [257, 768, 961])
def test_the_cards_five_bit_bounds_match_numpy(always_sift, dim):
    vectors = unit(about(1, 0.6)(np.random.default_rng(0), (1101, dim)))
    query, vectors = vectors[0], vectors[1:]
    index = MemoryIndex(dim, device="gpu", capacity=1100, links=[])
    index.add(vectors[:1000])
    for vector in vectors[1000:]:  # The centre is found on the way.
        index.add(vector)
    index.search(query)
    store, request = index._store, index._request(query)
    centre, shortened = store.centre.get()[:dim], store._scratch[0].get().view(np.uint32)
    np.testing.assert_allclose(centre, unit(vectors[:1024].sum(axis=0)), atol=1e-5)
    found = reference.scores_of(shortened.astype(np.uint64) << np.uint64(33), request)
    # The card's scales are rounded up, so its codes differ, and its doubt is a little larger.
    assert (found > vectors @ query).all()
    excess = found - reference.highest_cosines(vectors, centre, query)
    assert 0 < excess.mean() < 0.002 and np.abs(excess).max() < 0.008


@pytest.mark.gpu
def test_a_sift_follows_an_index_through_its_changes(always_sift):
    query, *vectors = np.random.default_rng(0).standard_normal((7001, 256))
    index, away = MemoryIndex(256, device="gpu", links=[]), 0.01 * query + vectors[0]
    away -= 0.5 * query * (away @ query) / (query @ query)
    away *= np.sign(away @ query)

    def assert_exact(index):
        assert index._engine.sifts(index._request(query))
        assert_as_full_scan(index.search(query, now=0), index, query, {"now": 0})

    for part in (vectors[:2000], vectors[2000:]):  # It grows.
        index.add(part)
        assert_exact(index)
    (heavy,) = index.add(away, importance=1e6)
    assert index.search(query).ids[0] == heavy
    index.set_importance(heavy, 0)
    index.remove(index.search(query).ids)
    assert_exact(index)
    index.capacity = len(index)
    index.add(query)
    assert_exact(copy.deepcopy(index))


@pytest.mark.gpu
def test_a_sift_that_rules_out_little_is_left_out_for_a_while(always_sift, monkeypatch):
    monkeypatch.setattr("gpunb.experiments.retrieval.gpu.search._UNSIFTED_SEARCHES", 2)
    for kind, expected in (("random", [True] * 4), ("duplicates", [False, False, True, False])):
        index = MemoryIndex(256, device="gpu")
        index.add(vectors := KINDS[kind](np.random.default_rng(0), (9000, 256)))
        vector = max(vectors[:20], key=lambda each: (vectors @ each).sum())
        request, sifts = index._request(vector), []
        for _ in expected:
            index.search(vector)
            sifts.append(index._engine.sifts(request))
        assert sifts == expected


@pytest.mark.gpu
def test_a_batch_may_take_its_bar_from_a_sample(monkeypatch):
    monkeypatch.setattr("gpunb.experiments.retrieval.gpu.search._SAMPLED_ROWS_PER_MATCH", 1)
    index, queries = build("gpu", "random", 5001, 65, 9)
    for options in [*OPTIONS, {"since": 99, "modality": "audio"}]:
        options = {"now": 100, **options}
        for hits, query in zip(index.search_batch(queries, **options), queries, strict=True):
            assert_as_full_scan(hits, index, query, options)


@pytest.mark.parametrize(
    ("kind", "count", "dim", "queries"),
    [
        pytest.param("random", 4, 65, 9, marks=pytest.mark.sanitize),
        pytest.param("random", 1001, 65, 33, marks=pytest.mark.sanitize),
        ("random", 300, 65, 257),
        ("random", 300, 24, 9),
        ("random", 1500, 961, 9),
        *((kind, 2001, 768, 9) for kind in KINDS),
        ("random", 70_001, 65, 9),
    ],
)
def test_a_batch_answers_as_single_searches_do(device, kind, count, dim, queries):
    index, queries = build(device, kind, count, dim, queries)
    for options in OPTIONS:
        options = {"now": 100, **options}
        batch = index.search_batch(queries, **options)
        for hits, query in zip(batch, queries, strict=True):
            assert_as_full_scan(hits, index, query, options)


def test_the_hits_of_a_gpus_batch_act_as_any_others():
    index, (query, _) = build("cpu", "random", 9, 4)
    plain = index.search(query)
    tables = np.full((2, len(plain._table), 10), -7)
    tables[1, :, : len(plain)] = plain._table
    in_batch = HitsInBatch((tables, [10, len(plain)]), 1)
    for hits in (in_batch, copy.copy(in_batch), pickle.loads(pickle.dumps(in_batch))):
        assert isinstance(hits, Hits) and repr(hits) == repr(plain) == repr(hits.merged())
        assert (len(hits), len(hits.related), hits.gpu_seconds) == (8, 0, None)


def test_empty_batches_and_empty_indexes(device):
    index = MemoryIndex(3, device=device)
    assert [len(hits) for hits in index.search_batch(np.eye(3))] == [0, 0, 0]
    index.add(np.eye(3))
    assert index.search_batch([]) == []


@pytest.mark.gpu
def test_real_embeddings(always_screen, outside_data):
    with np.load(outside_data / "embeddings" / "wordnet-minilm.npz") as archive:
        vectors, queries = archive["vectors"], archive["queries"]
    index = MemoryIndex(vectors.shape[1], device="gpu")
    index.add(vectors, timestamp=0)
    batch, cosines = index.search_batch(queries), exact_cosines(vectors, queries)
    for query, in_batch, true_cosines in zip(queries, batch, cosines, strict=True):
        for hits in (index.search(query), in_batch):
            assert Truth(true_cosines, 10).recall(hits.ids, NEAR_TIE) == 1
