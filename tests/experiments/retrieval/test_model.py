"""Every kind of change in any order, beside a plain model that shares no code with the index."""

import copy
import itertools
import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest

from gpunb.experiments.retrieval import MemoryIndex
from gpunb.experiments.retrieval import index as index_module
from gpunb.experiments.retrieval.graph import PHASES
from gpunb.experiments.retrieval.store import Store
from gpunb.experiments.retrieval.study import NEAR_TIE

DIM = 12
LABELS = [0, 1, "1", None]


@dataclass
class Memory:
    vector: np.ndarray
    timestamp: float
    importance: float
    modality: int
    episode: object


class Model:
    def __init__(self, capacity, evict="first_added", eviction_decay=0.0):
        self.held, self.next_id = {}, 0
        self.capacity, self._evict, self._decay = capacity, evict, eviction_decay

    def add(self, new, novelty_threshold=None, novelty_scope=None, refresh=False):
        cosines = self.cosines(new.vector, new.episode if novelty_scope == "episode" else None)
        if novelty_threshold and cosines and max(cosines.values()) >= novelty_threshold:
            nearest = max(cosines, key=cosines.get)
            if refresh:
                self.held[nearest].timestamp = max(self.held[nearest].timestamp, new.timestamp)
            return nearest
        if len(self.held) == self.capacity:
            del self.held[min(self.held, key=self._standing)]
        self.held[self.next_id] = new
        self.next_id += 1
        return self.next_id - 1

    def cosines(self, query, episode=None):
        held = self.held.items()
        return {id_: m.vector @ query for id_, m in held if episode in (None, m.episode)}

    def scores(self, query, episode):
        return {
            id_: cosine * self._weight(id_, 0.1) if cosine > 0 else cosine
            for id_, cosine in self.cosines(query, episode).items()
        }

    def timeline_edges(self, episode=None):
        order = sorted(
            (m.timestamp, "" if m.episode is None else repr(m.episode), id_, m.modality)
            for id_, m in self.held.items()
            if episode in (None, m.episode)
        )
        edges = set()
        for pair in itertools.combinations_with_replacement({each[3] for each in order}, 2):
            line = [each[2:] for each in order if each[3] in pair]
            for place, (one, kind) in enumerate(line):
                for other, other_kind in line[place + 1 :][: 1 if pair[0] == pair[1] else 3]:
                    if {kind, other_kind} == set(pair):
                        edges.add((min(one, other), max(one, other)))
        return edges

    def nearest_edges(self, id_):
        cosines = self.cosines(self.held[id_].vector)
        del cosines[id_]
        return {tuple(sorted((id_, other))) for other in sorted(cosines, key=cosines.get)[-8:]}

    def _weight(self, id_, decay):
        return self.held[id_].importance * math.exp(-decay * (100 - self.held[id_].timestamp))

    def _standing(self, id_):
        if self._evict == "first_added":
            return id_
        return self._weight(id_, self._decay), self.held[id_].timestamp, id_


class Pair:
    """An index and its model. Each step returns the ids whose vectors are new."""

    STEPS = ("add", "add", "add", "add_repeats", "remove", "update", "update", "reopen", "resize")

    def __init__(self, device, folder, seed, links, capacity, eviction):
        self.index = MemoryIndex(DIM, device=device, links=links, capacity=capacity, **eviction)
        self.model = Model(capacity, **eviction)
        self.rng, self._links, self._path = np.random.default_rng(seed), links, folder / "index.npz"

    def add(self, count):
        return self._add(self._memories(count, LABELS))

    def add_repeats(self, count):
        memories = self._memories(count, LABELS[:-1])
        for new, id_ in zip(memories[::2], self._some(count), strict=False):
            new.vector = self._units(self.model.held[id_].vector + new.vector / 9)
        scope, refresh = self.rng.choice(["all", "episode"]), self.rng.random() < 0.7
        self._add(memories, novelty_threshold=0.95, novelty_scope=scope, refresh=refresh)

    def remove(self, count):
        ids = self._some(count)
        self.index.remove(ids)
        for id_ in ids:
            del self.model.held[id_]

    def update(self, count):
        ids = self._some(count)
        memories = self._memories(len(ids), LABELS)
        names = self.rng.permutation(["vector", "timestamp", "importance"])[
            : self.rng.integers(1, 4)
        ]
        columns = {name: [getattr(each, name) for each in memories] for name in names.tolist()}
        self.index.update(ids, columns.pop("vector", None), **columns)
        for (id_, new), name in itertools.product(zip(ids, memories, strict=True), names):
            setattr(self.model.held[id_], name, getattr(new, name))
        return ids if "vector" in names else None

    def reopen(self, count):
        edges = self.index.edges()
        if count == 1:
            self.index = copy.deepcopy(self.index)
        else:
            self.index = MemoryIndex.load(self.index.save(self._path), device=self.index.device)
        np.testing.assert_array_equal(self.index.edges(), edges)

    def resize(self, count):
        capacity = None if count > 3 else max(len(self.model.held), 1) + count - 1
        self.index.capacity = self.model.capacity = capacity

    def check_memories(self):
        held, memories = self.model.held, self.index.memories()
        assert memories.index.tolist() == list(held)
        facts = [[m.timestamp, m.importance, m.modality, m.episode] for m in held.values()]
        assert memories.to_numpy().tolist() == facts
        vectors = np.reshape([m.vector for m in held.values()], (-1, DIM))
        np.testing.assert_allclose(self.index.vectors(), vectors, atol=1e-7)

    def check_search(self):
        query, episode = self._units(self.rng.standard_normal(DIM)), LABELS[self.rng.integers(4)]
        scores, edges = self.model.scores(query, episode), self.index.edges()
        hits = self.index.search(query, k=3, now=100, decay_per_second=0.1, episode=episode, hops=1)
        for expected in (sorted(scores.values())[::-1][:3], [scores[id_] for id_ in hits.ids]):
            np.testing.assert_allclose(hits.scores, expected, atol=3 * NEAR_TIE)
        touched = set(edges[np.isin(edges, hits.ids).any(axis=1)].ravel()) & scores.keys()
        assert sorted(hits.related.ids) == sorted(touched - set(hits.ids))

    def check_links(self, renewed):
        model, edges, owed = self.model, set(map(tuple, self.index.edges().tolist())), set()
        if "time" in self._links:
            owed |= model.timeline_edges()
        if "episode" in self._links:
            owed = owed.union(*map(model.timeline_edges, LABELS[:-1]))
        if "similar" in self._links:
            owed = owed.union(*map(model.nearest_edges, renewed))
            degrees = Counter(itertools.chain(*edges))
            assert all(degrees[id_] >= min(4, len(model.held) - 1) for id_ in model.held)
        assert edges == owed if set(self._links) <= {"time", "episode"} else edges >= owed
        assert set(itertools.chain(*edges)) <= model.held.keys()

    def _add(self, memories, **novelty):
        columns = {name: [vars(each)[name] for each in memories] for name in vars(memories[0])}
        if len(memories) == 1:
            columns = {name: values[0] for name, values in columns.items()}
        ids = self.index.add(columns.pop("vector"), **columns, **novelty).tolist()
        assert ids == [self.model.add(each, **novelty) for each in memories]
        return ids[-1:]

    def _memories(self, count, labels):
        """Few times and importances, so that ties are common."""
        rng = self.rng
        return [
            Memory(
                self._units(rng.standard_normal(DIM)),
                float(rng.integers(80, 100)),
                float(rng.integers(0, 4)),
                int(rng.integers(3, 6)),
                labels[rng.integers(len(labels))],
            )
            for _ in range(count)
        ]

    def _some(self, count):
        return self.rng.permutation(list(self.model.held))[:count].astype(int).tolist()

    def _units(self, vector):
        return vector / np.linalg.norm(vector)


class JournalledStore(Store):
    """Keeps a copy as `GpuStore` does, so that a CPU too shows a change that a card would miss."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._waiting = None
        self.adopt(self.metadata)

    def write_one(self, row, vector):
        self._waiting = row, vector

    def adopt(self, metadata):
        self.metadata, self.copies = metadata, [array.flatten() for array in metadata.arrays]
        metadata.forget_changes()

    def flush(self):
        if [*map(np.size, self.copies)] != [*map(np.size, self.metadata.arrays)]:
            self.adopt(self.metadata)
        for mirror, changes in zip(self.copies, self.metadata.changes, strict=True):
            mirror[list(changes)] = list(changes.values())
        if self._waiting:
            super().write_one(*self._waiting)
        self._waiting = None
        super().flush()


class CheckedSearch(index_module.NumpySearch):
    def search(self, request):
        rows, spans, neighbours, members = zip(
            self._store.copies, self._store.metadata.arrays, strict=True
        )
        for mirror, array in (rows, members, *((spans, neighbours) if request.hops else ())):
            assert np.array_equal(mirror, array.ravel())
        return super().search(request)

    def search_batch(self, request, queries, norms):
        return super().search_batch(request._replace(weighs_importance=True), queries, norms)


@pytest.fixture(autouse=True)
def rules_of_a_gpu(monkeypatch):
    monkeypatch.setattr(index_module, "Store", JournalledStore)
    monkeypatch.setattr(index_module, "NumpySearch", CheckedSearch)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("links", "capacity", "eviction"),
    [
        (PHASES, 25, {"evict": "least_weight"}),
        (["time"], None, {}),
        (["episode"], 1, {"evict": "least_weight"}),
        (["time", "episode"], 30, {}),
        (["similar"], 30, {"evict": "least_weight", "eviction_decay": 0.07}),
        ([*PHASES, "similar", "time", "episode"], 2, {}),
    ],
)
def test_any_sequence_of_steps(device, tmp_path, links, capacity, eviction):
    pair = Pair(device, tmp_path, 0, links, capacity, eviction)
    for _ in range(100):
        # A change of 30 makes the metadata anew, and smaller ones edit it.
        step, count = pair.rng.choice(Pair.STEPS), pair.rng.choice([1, 1, 1, 3, 3, 30])
        renewed = getattr(pair, step)(int(count))
        pair.check_memories()
        pair.check_search()
        pair.check_links(renewed or [])


@pytest.mark.parametrize("importance", [1, np.arange(300) % 7])
def test_a_large_add_links_the_nearest_whatever_their_weight(device, importance):
    vectors = np.random.default_rng(0).standard_normal((300, DIM))
    index, model = MemoryIndex(DIM, device=device, links=["similar"]), Model(None)
    index.add(vectors, importance=importance)
    for vector in vectors:
        model.add(Memory(vector / np.linalg.norm(vector), 0, 1, 0, None))
    expected = set().union(*map(model.nearest_edges, model.held))
    assert set(map(tuple, index.edges().tolist())) == expected
    hits = index.search(vectors[1], k=1, hops=1)
    touched = {id_ for edge in expected if hits.ids[0] in edge for id_ in edge}
    assert {*hits.ids, *hits.related.ids} == touched
