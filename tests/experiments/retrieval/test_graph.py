import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunb.experiments.retrieval import MemoryIndex
from gpunb.experiments.retrieval.graph import shortcut_edges


def test_the_bulk_graph_has_the_size_of_mars():
    edges = shortcut_edges(np.repeat([0, 0, 1, 2], 4000), 0, 0, seed=7)
    # MARS's generator gives 88,756. Ours draws other random numbers, worth about ±50 edges.
    assert abs(len(edges) - 88_756) < 200
    gaps = edges[:, 1] - edges[:, 0]
    assert 0.83 < (gaps == 3).sum() / 16_000 < 0.87
    assert (gaps == 1024).sum() >= 15


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=40), min_size=1, max_size=12))
def test_adding_keeps_old_edges_and_bridges_to_every_modality(batches):
    index = MemoryIndex(1, device="cpu")
    modalities, before = np.empty(0, int), set()
    for batch in batches:
        first, modalities = len(modalities), np.append(modalities, batch)
        index.add(np.ones((len(batch), 1)), modality=batch)
        edges = index.edges()
        after = set(map(tuple, edges.tolist()))
        assert len(after) == len(edges)
        assert {edge for edge in after if edge[1] < first} == before
        for id_ in range(first, len(modalities)):
            met = modalities[edges[(edges == id_).any(axis=1)]].ravel()
            assert {modalities[id_], *met} >= set(modalities[:id_])
        before = after


@pytest.mark.parametrize("piece", [1, 500])
def test_a_streamed_graph_is_like_one_built_at_once(piece):
    modalities = np.random.default_rng(0).integers(0, 3, 4000)
    whole, streamed = MemoryIndex(1, device="cpu"), MemoryIndex(1, device="cpu", capacity=4000)
    whole.add(np.ones((4000, 1)), modality=modalities)
    for part in modalities.reshape(-1, piece):
        streamed.add(np.ones((piece, 1)), modality=part)
    expected, found = (np.diff(index.edges()).ravel() for index in (whole, streamed))
    assert len(found) == pytest.approx(len(expected), rel=0.02)
    for gap in (1, 2, 3, 4, 8):
        assert (found == gap).sum() == pytest.approx((expected == gap).sum(), rel=0.06)


@pytest.mark.parametrize("piece", [1, 30])
def test_skips_go_by_id_in_a_full_index(piece):
    index = MemoryIndex(1, device="cpu", capacity=100, links=["skips"])
    for _ in range(300 // piece):
        index.add(np.ones((piece, 1)))
    steps = [2**power for power in range(1, 7)]
    expected = [[i - s, i] for i in range(300) for s in steps if i % s == 0 and i - s >= 200]
    assert index.edges().tolist() == sorted(expected)


@pytest.mark.parametrize("piece", [1, 60])
def test_links_choose_the_phases(piece):
    def edges(*links):
        index = MemoryIndex(1, device="cpu", links=links)
        for part in (np.arange(60) % 2).reshape(-1, piece):
            index.add(np.ones((piece, 1)), modality=part)
        return index.edges()

    assert len(edges()) == len(edges("rewiring")) == 0
    assert set(np.diff(edges("ring")).ravel()) - {57, 58, 59} == {1, 2, 3}
    assert (edges("bridges").sum(axis=1) % 2 == 1).all()
    assert len(edges("bridges")) > 55
    assert len(edges("hubs")) > 10
