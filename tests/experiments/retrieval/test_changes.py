"""Repeats, updates and eviction, case by case. `test_streaming.py` mixes them at random."""

import numpy as np
import pytest

from gpunb.experiments.retrieval import MemoryIndex

pytestmark = pytest.mark.filterwarnings("error")

DOOR, WINDOW, WALL = np.eye(3)


def test_novelty_within_an_episode_stores_what_only_another_has_seen(device):
    index = MemoryIndex(3, device=device)
    index.add([DOOR, WINDOW], episode=["a", None], importance=0)
    options = {"novelty_threshold": 0.95, "novelty_scope": "episode"}
    ids = index.add([DOOR, DOOR, DOOR, WINDOW], episode=["b", "b", "a", "a"], **options)
    assert ids.tolist() == [2, 2, 0, 3]
    assert index.search(DOOR, episode="b").ids.tolist() == [2]
    for vectors, episode in ((WALL, None), ([WALL, WALL], ["a", None])):
        with pytest.raises(ValueError, match="needs an episode"):
            index.add(vectors, episode=episode, **options)
    assert len(index) == 4


@pytest.mark.parametrize("first", ["a", None])
def test_the_default_warns_only_when_it_leaves_an_episode_without_its_vector(device, first):
    index = MemoryIndex(3, device=device)
    index.add(DOOR, episode=first)
    for quiet in ({"episode": first}, {}, {"episode": "b", "novelty_scope": "all"}):
        assert index.add(DOOR, novelty_threshold=0.95, **quiet).tolist() == [0]
    with pytest.warns(UserWarning, match='novelty_scope="episode"') as caught:
        ids = index.add([DOOR, WALL, DOOR], episode="b", novelty_threshold=0.95)
    assert ids.tolist() == [0, 1, 0]
    assert [warning.filename for warning in caught] == [__file__]


def test_a_repeat_makes_its_memory_younger_and_never_older(device):
    index = MemoryIndex(3, device=device)
    index.add([DOOR, WINDOW], timestamp=[0, 50], importance=[2, 1])
    for timestamp, refresh, stored in ((70, False, 0), (100, True, 100), (80, True, 100)):
        index.add(DOOR + WALL / 9, timestamp=timestamp, novelty_threshold=0.9, refresh=refresh)
        assert index.memories()["timestamp"].tolist() == [stored, 50]
    hits = index.search(DOOR, k=1, now=110, decay_per_second=0.1)
    assert hits.scores[0] == pytest.approx(2 * np.exp(-1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"refresh": True}, "need a novelty_threshold"),
        ({"novelty_scope": "episode"}, "need a novelty_threshold"),
        ({"novelty_threshold": 0.9, "novelty_scope": "episodes"}, "Did you mean 'episode'"),
        ({"novelty_threshold": 0.9, "refresh": "no"}, "True or False"),
    ],
)
def test_bad_options_for_repeats_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        MemoryIndex(3, device="cpu").add(DOOR, episode="a", **options)


@pytest.mark.parametrize("count", [1, 200])
def test_an_updated_index_answers_like_one_made_that_way(device, count):
    rng = np.random.default_rng(0)
    old, new = rng.standard_normal((2, 300, 64), np.float32)
    times, ids = np.arange(300.0), rng.permutation(300)[:count]
    updated, fresh = (MemoryIndex(64, device=device) for _ in range(2))
    updated.add(old, timestamp=times)
    updated.update(ids, new[ids], timestamp=500)
    old[ids], times[ids] = new[ids], 500
    fresh.add(old, timestamp=times)
    # On a GPU, the batch reads the int8 copy, which must have followed.
    queries, options = old[ids[[0, -1] * 4]], {"now": 600, "decay_per_second": 0.001}
    found, expected = (
        [hits.to_frame() for hits in each.search_batch(queries, **options)]
        for each in (updated, fresh)
    )
    assert all(one.equals(other) for one, other in zip(found, expected, strict=True))


@pytest.mark.parametrize(
    ("ids", "changes", "message"),
    [
        ([0, 1], {}, "nothing to update"),
        ([1, 0, 1], {"timestamp": 5}, "Memory 1 is listed twice"),
        ([0, 7], {"timestamp": 5}, "Memory 7 never existed"),
        ([0, 1], {"vectors": WALL, "timestamp": 5}, "2 ids and 1 vector"),
        ([0, 1], {"vectors": [WALL, 0 * WALL], "timestamp": 5}, "Row 1 of vectors is a zero"),
        ([0, 1], {"vectors": [WALL, WALL], "importance": [1, -1]}, "importance of row 1"),
    ],
)
def test_a_bad_update_changes_nothing(device, ids, changes, message):
    index = MemoryIndex(3, device=device)
    index.add([DOOR, WINDOW], timestamp=0)
    with pytest.raises(ValueError, match=message):
        index.update(ids, **changes)
    assert index.memories()[["timestamp", "importance"]].to_numpy().tolist() == [[0, 1]] * 2
    np.testing.assert_array_equal(index.vectors(), [DOOR, WINDOW])
