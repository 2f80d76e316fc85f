import dataclasses

import numpy as np
import pytest

from gpunb.device import resolve_device
from gpunb.device.arrays import to_host
from gpunb.experiments.retrieval.benchmark import Benchmark
from gpunb.experiments.retrieval.corpus import synthetic
from gpunb.experiments.retrieval.peers import places_of_highest


def benchmark(device):
    importances = np.random.default_rng(0).uniform(0.5, 2, 500)
    corpus = dataclasses.replace(synthetic(500, 24, 20, seed=1), importances=importances)
    return Benchmark(corpus, device=device, k=5, hops=2, decay_per_second=1e-7, peers=True)


def test_every_peer_does_the_same_work(device):
    recall = benchmark(device).recall()
    assert len(recall) >= 3
    assert (recall["recall"] == 1).all()
    assert (recall["cosine_overlap"] < 0.8).all()


@pytest.mark.parametrize(("shape", "k"), [((1,), 1), ((7,), 7), ((1025,), 10), ((3, 301), 5)])
def test_the_array_peers_pick_the_highest_scores_of_each_query(device, shape, k):
    scores = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    places = to_host(places_of_highest(resolve_device(device).xp.asarray(scores), k))
    picked = np.take_along_axis(scores, places, axis=-1)
    assert np.array_equal(np.sort(picked), np.sort(scores)[..., -k:])


def test_a_search_that_ignores_age_fails_the_recall_check():
    ageless = benchmark("cpu")
    ageless.contenders = {"ageless": lambda query: (ageless.index.search(query, k=5).ids, None)}
    assert ageless.recall()["recall"].item() < 0.9
