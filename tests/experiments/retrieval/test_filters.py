"""`since`, `until`, `among` and several episodes, and vectors that lie on the host or in a file."""

import copy
import datetime
import errno
import gc
import os
import pickle

import numpy as np
import pytest

from gpunb.experiments.retrieval import MemoryIndex, arguments

CHOSEN = [*range(0, 3000, 7), 7, -1, 10**6]
FILTERS = [
    ({"since": 40, "until": 40}, "timestamp == 40"),
    ({"since": datetime.datetime.fromtimestamp(90, datetime.UTC)}, "timestamp >= 90"),
    ({"until": 9.5, "episode": 2}, "timestamp < 10 and episode == 2"),
    ({"episode": [1, 3, "never"]}, "episode in [1, 3]"),
    ({"episode": np.array([2, 2]), "among": set(CHOSEN)}, "episode == 2 and id in @CHOSEN"),
    ({"episode": 2, "among": CHOSEN}, "episode == 2 and id in @CHOSEN"),
    ({"among": CHOSEN, "since": 50}, "timestamp >= 50 and id in @CHOSEN"),
    ({"among": 7}, "id == 7"),
    ({"among": []}, "id < 0"),
    ({"episode": ()}, "id < 0"),
]


def filled(device, count=3000, dim=64, **options):
    rng = np.random.default_rng(0)
    index = MemoryIndex(dim, device=device, **options)
    facts = {"timestamp": rng.integers(0, 100, count), "episode": rng.integers(0, 5, count)}
    index.add(rng.standard_normal((count, dim), np.float32), **facts)
    index.remove([14, 15])
    return index, rng.standard_normal((8, dim), np.float32)


def assert_same(hits, wanted):
    for ours, theirs in ((hits, wanted), (hits.related, wanted.related)):
        assert ours.to_frame().equals(theirs.to_frame())


@pytest.mark.sanitize
def test_a_filter_acts_inside_the_search(device):
    index, queries = filled(device)
    everything, edges = index.search(queries[0], k=len(index)).ids, index.edges()
    for options, condition in FILTERS:
        admitted = index.memories().query(condition).index
        hits = index.search(queries[0], hops=1, **options)
        assert hits.ids.tolist() == everything[np.isin(everything, admitted)][:10].tolist()
        linked = set(edges[np.isin(edges, hits.ids).any(axis=1)].ravel()) - set(hits.ids)
        assert set(hits.related.ids) == linked & set(admitted), options
        for query, found in zip(queries, index.search_batch(queries, **options), strict=True):
            assert_same(found, index.search(query, **options))


@pytest.fixture(params=["host", "file"])
def off_card(request, tmp_path):
    return "host" if request.param == "host" else tmp_path / "rows"


@pytest.mark.gpu
def test_filters_and_rows_off_the_card_agree_with_a_full_scan(off_card):
    (on_card, queries), (other, _) = (
        filled("gpu", 60_000, 256, rows=r) for r in ("card", off_card)
    )
    wide = [{}, {"k": 200}, {"k": 1025}, {"among": range(3, 60_000)}, {"since": 101}]
    for options in [*wide, *(each for each, _ in FILTERS)]:
        scanned, _ = on_card.search_in_stages(queries[0], hops=2, **options)
        for index in (on_card, other):
            assert_same(index.search(queries[0], hops=2, **options), scanned)
            assert_same(
                index.search_batch(queries, **options)[1], on_card.search(queries[1], **options)
            )


@pytest.mark.sanitize
@pytest.mark.parametrize("dim", [5, 70, 961])
def test_rows_off_the_card_follow_every_change(device, off_card, dim, tmp_path):
    (usual, queries), (index, _) = (filled(device, 50, dim, rows=r) for r in ("card", off_card))
    for each in (usual, index):
        for query in queries:  # It grows on the way.
            each.add(query, timestamp=0)
        each.update(3, queries[0])
        each.capacity = 60
    loaded = MemoryIndex.load(index.save(tmp_path / "index.npz"), device=device, rows=off_card)
    (twin := copy.deepcopy(index)).update(3, queries[1])
    for each in (index, copy.deepcopy(index), loaded):
        np.testing.assert_array_equal(each.vectors(), usual.vectors())
        assert_same(each.search(queries[0], hops=1), usual.search(queries[0], hops=1))
    assert twin.search(queries[1], k=1).ids == [3]


def test_a_row_file_holds_the_vectors_and_goes_with_its_index(device, tmp_path):
    path = tmp_path / "rows"
    path.touch()
    first, _ = filled(device, rows=path)
    assert first.vectors(9).tobytes() in path.read_bytes()
    assert "vectors" not in MemoryIndex.estimate_memory(10, 8, device=device, rows=path).parts
    second, queries = filled(device, 20, rows=str(path))  # as when a cell is run again
    assert_same(first.search(queries[0]), filled(device)[0].search(queries[0]))
    del first
    gc.collect()
    assert second.vectors(9).tobytes() in path.read_bytes()
    del second
    gc.collect()
    assert not path.exists()


def test_no_other_file_is_taken_for_rows(tmp_path):
    np.save(mine := tmp_path / "mine.npy", np.eye(3))
    os.mkfifo(pipe := tmp_path / "pipe")
    refusals = dict.fromkeys([mine, pipe, tmp_path], "already exists")
    refusals |= {tmp_path / "no/rows": "No such file", "hots": "a path such as", 3: "a path such"}
    refusals[f"{tmp_path}/new/"] = "names a folder"
    for rows, message in refusals.items():
        with pytest.raises(ValueError, match=message):
            MemoryIndex(3, device="cpu", rows=rows)
    assert (np.load(mine) == np.eye(3)).all() and pipe.is_fifo()


def test_a_pickle_opens_where_its_row_files_folder_is_missing(device, tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    index, queries = filled(device, 50, rows=folder / "rows")
    folder.rename(tmp_path / "elsewhere")
    with pytest.warns(UserWarning, match="rows are in memory"):
        assert_same(pickle.loads(pickle.dumps(index)).search(queries[0]), index.search(queries[0]))


def test_a_full_disk_loses_nothing(device, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    index, queries = filled(device, 50, rows=tmp_path / "rows")
    before = index.search(queries[0])
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(ValueError, match="No space left"):
        index.add(np.ones((100, 64)))
    assert_same(index.search(queries[0]), before)


@pytest.mark.gpu
def test_a_row_files_codes_are_mended_after_an_interrupt(tmp_path, monkeypatch):
    def interrupted(rows):
        if len(rows):
            raise KeyboardInterrupt
        return []

    index, queries = filled("gpu", rows=tmp_path / "rows")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(index._store, "staging", interrupted)
        index.update(7, queries[0])
    assert index.search(queries[0], k=1).ids == [7]


@pytest.mark.gpu
def test_rows_on_the_host_leave_the_card_a_quarter():
    on_card, on_host = (MemoryIndex.estimate_memory(10**7, 768, rows=r) for r in ("card", "host"))
    five_bits = on_card.parts.get("five-bit copy", 0)  # which a small card goes without
    assert on_card.total - on_host.total == 4 * 768 * 10**7 + five_bits


@pytest.mark.parametrize("dim", [1, 3, 64, 771, 4099])
def test_a_batchs_norms_are_the_single_searches_to_the_bit(dim):
    queries = np.random.default_rng(dim).standard_normal((40, dim), np.float32)
    singly = [arguments.prepare_query(query, dim)[1] for query in queries]
    assert arguments.prepare_queries(queries, dim)[1].tolist() == singly


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"since": 2, "until": 1}, "later than until"),
        ({"until": "today"}, "until"),
        ({"among": [True, False]}, "whole number"),
        ({"episode": [1.5]}, "An episode must be"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        MemoryIndex(2, device="cpu").search([1, 0], **options)
