"""An index that changes between searches, against a dict that does the same."""

import itertools
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpunb.experiments.retrieval import MemoryIndex, editor
from gpunb.experiments.retrieval.study import NEAR_TIE, exact_cosines

DIM = 24
LABELS = [None, 0, 1, "1", "walk", 2**70]
CHANGING = ("metadata", "lists", "store", "editor", "eviction", "timelines", "similar")


def assert_sound(index, rng):
    """Searches agree with what the index says that it holds, and walks with its edges."""
    memories, edges = index.memories(), index.edges()
    assert len(index) == len(memories)
    assert memories.index.is_monotonic_increasing
    assert np.isin(edges, memories.index).all()
    query = rng.standard_normal(DIM)
    if not len(index):
        assert not index.search(query)
        return
    (cosines,) = exact_cosines(index.vectors(), query[None])
    scores = memories["importance"].where(cosines > 0, 1) * cosines
    for label in LABELS:
        wanted = scores if label is None else scores[memories["episode"] == label]
        hits = index.search(query, k=len(index) + 1, episode=label)
        assert sorted(hits.ids) == wanted.index.tolist()
        np.testing.assert_allclose(hits.scores, wanted[hits.ids], rtol=0, atol=2 * NEAR_TIE)
    hits = index.search(query, k=5, hops=1)
    touched = edges[np.isin(edges, hits.ids).any(axis=1)]
    assert set(hits.related.ids) == set(touched.ravel()) - set(hits.ids)


@pytest.mark.sanitize
@settings(max_examples=12)
@given(
    st.sampled_from([None, 1, 2, 30, 200]),
    st.lists(
        st.tuples(st.sampled_from(["add", "add", "remove", "weigh"]), st.sampled_from([1, 3, 60])),
        min_size=6,
        max_size=12,
    ),
)
def test_any_sequence_of_changes(device, capacity, steps):
    rng = np.random.default_rng(len(steps))
    index, held, next_id = MemoryIndex(DIM, device=device, capacity=capacity), {}, 0
    for action, count in steps:
        chosen = rng.permutation(list(held))[:count].astype(int).tolist()
        if action == "add":
            vectors, kinds = rng.standard_normal((count, DIM)), rng.integers(3, 6, count).tolist()
            labels = [LABELS[i] for i in rng.integers(0, len(LABELS), count)]
            given = (kinds[0], labels[0]) if count == 1 else (kinds, np.array(labels, object))
            ids = index.add(vectors, timestamp=next_id, modality=given[0], episode=given[1])
            assert ids.tolist() == list(range(next_id, next_id + count))
            for id_, vector, kind, label in zip(ids.tolist(), vectors, kinds, labels, strict=True):
                held[id_] = (vector / np.linalg.norm(vector), [next_id, 1, kind, label])
            held, next_id = dict(list(held.items())[-(capacity or 0) :]), next_id + count
        elif action == "remove":
            index.remove(chosen)
            held = {id_: memory for id_, memory in held.items() if id_ not in chosen}
        else:
            weights = rng.uniform(0, 2, len(chosen))
            index.set_importance(chosen, weights)
            for id_, weight in zip(chosen, weights, strict=True):
                held[id_][1][1] = weight
        assert [id_ for id_ in range(-1, next_id + 1) if id_ in index] == list(held)
        assert index.memories().to_numpy().tolist() == [facts for _, facts in held.values()]
        expected = np.reshape([vector for vector, _ in held.values()], (-1, DIM))
        np.testing.assert_allclose(index.vectors(), expected, atol=1e-7)
        assert_sound(index, rng)


def test_a_new_memory_and_its_bridges_are_in_the_very_next_search(device):
    rng = np.random.default_rng(0)
    index = MemoryIndex(DIM, device=device, capacity=100)
    index.add(rng.standard_normal((100, DIM)), modality=np.arange(100) % 3)
    for step, vector in enumerate(rng.standard_normal((150, DIM))):
        (id_,) = index.add(vector, modality=step % 3)
        hits = index.search(vector, k=1, hops=1)
        assert hits.ids.tolist() == [id_]
        assert index.memories([id_, *hits.related.ids])["modality"].nunique() == 3
    assert index.memories().index.tolist() == list(range(150, 250))


def test_a_long_stream_needs_no_more_memory(device):
    rng = np.random.default_rng(0)
    index = MemoryIndex(DIM, device=device, capacity=300)
    metadata = index._store.metadata
    sizes = [array.size for array in metadata.arrays]
    for step, vector in enumerate(rng.standard_normal((6000, DIM))):
        index.add(vector, modality=step % 3, episode=step // 7)
    assert index._store.metadata is metadata
    assert [array.size for array in metadata.arrays] == sizes
    assert len(metadata.codes) == len(index.memories()["episode"].unique())
    assert len(metadata._labels) < 50
    assert_sound(index, rng)


def test_lists_that_outgrow_their_pool_and_the_journal(device):
    rng = np.random.default_rng(0)
    index = MemoryIndex(DIM, device=device, capacity=8300)
    index.add(rng.standard_normal((8192, DIM)), episode="walk")
    index.add(rng.standard_normal(DIM), episode="walk", modality="image")
    index.set_importance(np.arange(8193), rng.uniform(0, 2, 8193))
    assert_sound(index, rng)
    # With sixteen modalities a memory has three times the edges that the pool was made for.
    index = MemoryIndex(DIM, device=device, capacity=200)
    pool = index._store.metadata.links.pool
    for step, vector in enumerate(rng.standard_normal((400, DIM))):
        index.add(vector, modality=step % 16 if step > 150 else int(step == 0))
    assert len(index._store.metadata.links.pool) > len(pool)
    assert_sound(index, rng)


def test_a_vector_is_stored_alike_alone_and_among_many(device):
    vectors = np.random.default_rng(0).standard_normal((50, DIM), np.float32)
    index = MemoryIndex(DIM, device=device)
    together = index.add(vectors)
    alone = np.concatenate([index.add(vector) for vector in vectors])
    np.testing.assert_array_equal(index.vectors(alone), index.vectors(together))


def test_novelty_skips_near_duplicates_whatever_their_weight(device):
    index = MemoryIndex(3, device=device)
    index.add([[1, 0, 0], [1, 1, 0]], importance=[0, 9], timestamp=[0, 1e9], episode="old")
    vectors = [[1, 0.1, 0], [0, 0, 1], [0, 0.1, 1], [0, 1, 0]]
    assert index.add(vectors, novelty_threshold=0.99).tolist() == [0, 2, 2, 3]
    assert index.add([2, 2, 0], novelty_threshold=1).tolist() == [1]
    assert len(index) == 4
    assert MemoryIndex(3, device=device).add([1, 0, 0], novelty_threshold=-1).tolist() == [0]


def test_an_episode_search_reads_only_its_members(device):
    index = MemoryIndex(DIM, device=device)
    vectors = np.random.default_rng(0).standard_normal((5000, DIM))
    index.add(vectors, episode=np.arange(5000) % 500)
    assert index._request(vectors[0], episode=7).size == 10
    assert sorted(index.search(vectors[0], k=99, episode=7).ids) == list(range(7, 5000, 500))


def test_adding_and_searching_from_two_threads(device):
    vectors = np.random.default_rng(0).standard_normal((400, DIM))
    index = MemoryIndex(DIM, device=device)
    index.add(vectors[0])
    adder = threading.Thread(target=lambda: [index.add(vector) for vector in vectors[1:]])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        adder.start()
        while (newest := len(index) - 1) < 399 and adder.is_alive():
            assert index.search(vectors[newest], k=1, hops=1).ids[0] == newest
    finally:
        adder.join()
        sys.setswitchinterval(interval)
    assert [hits.ids[0] for hits in index.search_batch(vectors[::9])] == list(range(0, 400, 9))


def interrupt_at(line, change):
    """Whether `change` got as far as its n-th line of the index's code."""
    lines = itertools.count()

    def trace(frame, event, _):
        # Those of `index.py` include the one that releases the lock, where no signal is handled.
        if not frame.f_globals["__name__"].endswith(CHANGING):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        change()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize(("count", "stride"), [(1, 5), (15, 11)])
def test_an_interrupted_add_leaves_a_sound_index(device, count, stride):
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((20 + count, DIM))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for line in itertools.count(0, stride):
        index = MemoryIndex(DIM, device=device, capacity=20)
        index.add(vectors[:20], modality=np.arange(20) % 3, episode=np.sign(np.arange(20)))
        if not interrupt_at(line, lambda index=index: index.add(vectors[20:], episode="walk")):
            break
        ids = index.memories().index
        assert set(ids) >= set(range(count, 20))
        np.testing.assert_allclose(index.vectors(), vectors[ids], atol=1e-7)
        assert index.add(vectors[0])[0] > ids.max()
        assert_sound(index, rng)
    assert line > 100


def test_nothing_is_evicted_before_the_new_graph_is_made(monkeypatch):
    index = MemoryIndex(DIM, device="cpu", capacity=100)
    index.add(np.ones((100, DIM)))

    def run_out(*_):
        raise MemoryError

    monkeypatch.setattr(editor, "Metadata", run_out)
    with pytest.raises(ValueError, match="do not fit"):
        index.add(np.ones((100, DIM)))
    assert index.memories().index.tolist() == list(range(100))
