import numpy as np
import pytest

from gpunb.experiments.retrieval.graph import PHASES
from gpunb.experiments.retrieval.study import score_links

TOPICS = np.arange(300) % 6
CLUSTERS = np.eye(8)[TOPICS] + np.random.default_rng(0).normal(0, 0.1, (300, 8))


def test_each_kind_of_link_finds_its_own_kind_of_neighbour(device):
    kinds = [PHASES, ["similar"], ["time"], ["episode"]]
    mars, similar, time, episode = (
        score_links(CLUSTERS, links, topics=TOPICS, device=device) for links in kinds
    )
    assert min(similar["topic"], similar["near"]) > 0.9
    assert time["partner"] == episode["partner"] == 1
    assert max(mars["partner"], similar["partner"]) < 0.1


def test_without_links_every_place_is_a_miss():
    assert score_links(CLUSTERS[:3], [], device="cpu") == {"edges": 0, "near": 0, "partner": 0}


def test_what_cannot_be_scored_is_refused():
    with pytest.raises(ValueError, match="three rows"):
        score_links(CLUSTERS[:2], ["time"])
    with pytest.raises(ValueError, match="one for each vector"):
        score_links(CLUSTERS, ["time"], topics=TOPICS[1:])
