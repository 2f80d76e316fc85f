import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpunb.experiments.retrieval import MemoryIndex
from gpunb.experiments.retrieval.brute_force import NEAR_TIE, Truth
from gpunb.experiments.retrieval.graph import shortcut_edges


def test_the_bulk_graph_has_the_size_of_mars():
    edges = shortcut_edges(np.repeat([0, 0, 1, 2], 4000), 0, seed=7)
    # MARS's generator gives 88,756. Ours draws other random numbers, worth about ±50 edges.
    assert abs(len(edges) - 88_756) < 200
    gaps = edges[:, 1] - edges[:, 0]
    assert 0.83 < (gaps == 3).sum() / 16_000 < 0.87
    assert (gaps == 1024).sum() >= 15


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=40), min_size=1, max_size=12))
def test_appended_lists_hold_exactly_the_edges_made(batches):
    index = MemoryIndex(1, device="cpu")
    modalities, expected = np.empty(0, int), []
    for batch in batches:
        first, modalities = len(modalities), np.append(modalities, batch)
        index.add(np.ones((len(batch), 1)), modality=batch)
        made = shortcut_edges(modalities, first, seed=7)
        expected += made.tolist()
        for row in range(first, len(modalities)):
            assert {modalities[row], *modalities[made[(made == row).any(axis=1)]].ravel()} == set(
                modalities
            )
    assert sorted(index.edges().tolist()) == sorted(expected)
    assert len({tuple(edge) for edge in expected}) == len(expected)


def test_recall_forgives_near_ties_and_nothing_else():
    truth = Truth(np.array([0.9, 0.5, 0.5 - 1e-7, 0.49, -0.1]), 2)
    assert [
        truth.recall(np.array(ids), NEAR_TIE) for ids in ([0, 1], [0, 2], [0, 3], [0, 0], [4])
    ] == [1, 1, 0.5, 0.5, 0]
    assert truth.recall(np.array([0, 2])) == 0.5
