import copy
import json
import pickle

import numpy as np
import pytest

from gpunb.experiments.retrieval import MemoryIndex, store


def lived_in(device, dim=65):
    rng = np.random.default_rng(0)
    index = MemoryIndex(dim, device=device, capacity=40, seed=3, links=["ring", "bridges"])
    labels = np.array([None, 7, "7", "café \ud800", 2**70, "gone"], object)
    index.add(
        rng.standard_normal((36, dim)),
        timestamp=1.8e9 + np.arange(36) / 1000,
        modality=rng.choice([0, 1, 2, 15], 36),
        episode=np.resize(labels, 36),
    )
    for vector in rng.standard_normal((9, dim)):
        index.add(vector, timestamp=1.8e9 + 1, importance=0.3)
    index.remove([*range(5, 36, 6), 44])
    index.set_importance(20, 5)
    return index


def assert_same(loaded, index):
    assert loaded._settings == index._settings
    assert loaded.memories().equals(index.memories())
    np.testing.assert_array_equal(loaded.vectors(), index.vectors())
    np.testing.assert_array_equal(loaded.edges(), index.edges())


@pytest.mark.parametrize("other", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_everything_comes_back_on_either_device(device, other, tmp_path):
    index = lived_in(device)
    loaded = MemoryIndex.load(index.save(tmp_path / "new" / "memories"), device=other)
    assert_same(loaded, index)
    query = np.ones(index.dim)
    for filters in ({}, {"episode": "7"}, {"episode": "gone"}):
        options = {"k": 3, "hops": 2, "now": 1.8e9 + 2, "decay_per_second": 1, **filters}
        expected, found = (
            each.search(query, **options).merged(limit=40) for each in (index, loaded)
        )
        np.testing.assert_array_equal(found.ids, expected.ids)
        np.testing.assert_allclose(found.scores, expected.scores, atol=1e-6)
    assert loaded.add(np.ones((9, index.dim))).tolist() == list(range(45, 54))
    assert len(loaded) == 40


def through_pickle(index):
    return pickle.loads(pickle.dumps(index))


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, through_pickle])
def test_a_copy_is_whole_and_independent(device, clone):
    index = lived_in(device)
    index.owner = "robot"
    twin = clone(index)
    assert_same(twin, index)
    assert (twin.device, twin.owner) == (index.device, "robot")
    twin.update(20, np.ones(index.dim), importance=1)
    assert twin.add(np.ones(index.dim)).tolist() == [45]
    assert_same(index, lived_in(device))


def test_a_pickle_whose_gpu_is_gone_says_where_it_went():
    state = lived_in("cpu").__getstate__() | {"device": "gpu:GPU-00000000"}
    index = MemoryIndex.__new__(MemoryIndex)
    with pytest.warns(UserWarning, match="GPU is not here"):
        index.__setstate__(state)
    assert_same(index, lived_in("cpu"))


def test_the_capacity_can_change_but_never_evicts(device, monkeypatch):
    index = lived_in(device)
    held = index.memories().index.tolist()
    monkeypatch.setattr(store, "free_bytes", lambda _: 10**8)
    for capacity, message in ((32, "holds 33 .* remove 1 "), (1.5, "whole"), (10**6, "not fit")):
        with pytest.raises(ValueError, match=message):
            index.capacity = capacity
    assert_same(index, lived_in(device))
    index.capacity = 33
    np.testing.assert_array_equal(index.edges(), lived_in(device).edges())
    index.add(np.ones(index.dim))
    assert index.memories().index.tolist() == [*held[1:], 45]
    for capacity, count in ((50, 50), (None, 80)):
        index.capacity = capacity
        index.add(np.ones((30, index.dim)))
        assert (index.capacity, len(index)) == (capacity, count)
    for name in ("dim", "device"):
        with pytest.raises(AttributeError, match=name):
            setattr(index, name, 3)


def test_an_empty_index_comes_back(device, tmp_path):
    loaded = MemoryIndex.load(MemoryIndex(3, device=device).save(tmp_path / "x"), device=device)
    assert (len(loaded), loaded.add([1, 0, 0]).tolist()) == (0, [0])


def test_format_1_opens_whole(project):
    loaded = MemoryIndex.load(project / "tests/samples/index-v1.npz", device="cpu")
    memories = loaded.memories()
    assert (loaded.dim, loaded.capacity, len(loaded), len(loaded.edges())) == (4, 40, 33, 133)
    assert memories.loc[20].tolist() == [1800000000.02, 5.0, 15, "7"]
    assert set(memories["episode"]) == {None, 7, "7", "café \ud800", 2**70}
    assert loaded.search([1, 2, 3, 4], k=3).ids.tolist() == [16, 8, 33]
    assert loaded.add([1, 0, 0, 0]).tolist() == [45]


def test_format_2_opens_whole(project):
    loaded = MemoryIndex.load(project / "tests/samples/index-v2.npz", device="cpu")
    hits = loaded.search([1, 2, 3, 4], k=1, hops=1)
    assert (len(loaded), len(loaded.edges()), hits.ids.tolist()) == (20, 145, [0])
    assert sorted(hits.related.ids) == [5, 6, 7, 8, 9, 10, 11, 12, 15, 16, 17, 18, 21, 22, 23]
    assert loaded.add([1, 0, 0, 0], timestamp=1.8e9 + 99).tolist() == [24]
    assert loaded.memories().index[:2].tolist() == [0, 6]  # The oldest is too important to evict.


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    index = lived_in("cpu")
    path = index.save(tmp_path / "index.npz")

    def fill_the_disk(file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        MemoryIndex(3, device="cpu").save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert_same(MemoryIndex.load(path, device="cpu"), index)


def test_damage_is_refused_or_harmless(tmp_path):
    index = lived_in("cpu", dim=4)
    path = index.save(tmp_path / "index.npz")
    whole, refused = path.read_bytes(), 0
    for place in range(0, len(whole), 23):
        flipped = whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :]
        for content in (flipped, whole[:place]):
            path.write_bytes(content)
            try:
                loaded = MemoryIndex.load(path, device="cpu")
            except ValueError as error:
                refused += str(path) in str(error)
            else:
                assert_same(loaded, index)
    assert refused > 1.8 * len(whole) / 23


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("header", lambda header: header | {"version": 3}, "Upgrade gpunb"),
        ("header", lambda header: header | {"format": "gpunb.boosting"}, "no MemoryIndex"),
        ("header", lambda header: header | {"next_id": 9}, "wrong id"),
        ("header", lambda header: header | {"episodes": [1, 1, 2, 3]}, "wrong episodes"),
        ("header", lambda header: header | {"settings": {}}, "damaged"),
        ("edges", lambda edges: edges + 9, "wrong edges"),
        ("id", lambda ids: ids[::-1], "wrong id"),
        ("modality", lambda codes: codes + 1, "wrong modality"),
        ("timestamp", lambda times: times * np.nan, "wrong timestamp"),
        ("vectors", lambda vectors: vectors * 2, "wrong vectors"),
        ("vectors", lambda vectors: vectors[1:], "wrong vectors"),
    ],
)
def test_a_file_with_wrong_contents_is_refused(tmp_path, name, change, message):
    path = lived_in("cpu").save(tmp_path / "index.npz")
    with np.load(path) as archive:
        arrays = dict(archive)
    if name == "header":
        text = json.dumps(change(json.loads(arrays[name].tobytes())))
        arrays[name] = np.frombuffer(text.encode(), np.uint8)
    else:
        arrays[name] = change(arrays[name])
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match=message):
        MemoryIndex.load(path, device="cpu")
