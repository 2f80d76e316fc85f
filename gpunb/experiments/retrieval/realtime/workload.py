"""What a loop is asked to do, the points at which it is measured, and its memories and queries."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from gpunb.device import Device
from gpunb.device.arrays import to_host
from gpunb.errors import InputError, real_number, suggest, whole_number
from gpunb.experiments.retrieval.arguments import blocks_of, unit_rows
from gpunb.experiments.retrieval.corpus import Corpus, from_file, path_of
from gpunb.experiments.retrieval.graph import PHASES
from gpunb.inputs.table_layout import TextFormat

CORPORA = ("clusters", "modalities", "random", "episodes")
WAITS = ("spin", "sleep", "rehearse")
GRAPHS = {
    "full": PHASES,
    "no bridges": tuple(phase for phase in PHASES if phase != "bridges"),
    "no hubs": tuple(phase for phase in PHASES if phase != "hubs"),
    "no graph": (),
}
# The modalities of an episode's memories: image, audio, audio, text and so on.
EPISODE = (2, 1, 1, 0, 2, 0, 1, 0, 2, 1)
MOST_VECTORS = 10**6  # queries or insertions in a loop; they are made beforehand

_MODALITY_SPREAD = 0.5
_SLOT_WEIGHT = 0.5
_HELD_OUT = 1000


class Point(NamedTuple):
    """The settings that tell one loop of a workload from another."""

    n: int
    scope: str
    wait: str
    keepalive: bool
    graph: str
    hops: int


@dataclass
class Workload:
    """The real-time notebook's parameters, checked. Its parameters cell describes each field."""

    corpus: str
    embeddings: str
    sizes: list[int]
    dim: int
    clusters: int
    noise: list[float]
    modality_shares: list[float]
    rate: float
    seconds: float
    budgets: list[float]
    queries_per_frame: list[int]
    inserts_per_frame: int
    k: int
    oldest_weight: float
    hop_factor: float
    hops: list[int]
    graphs: list[str]
    scopes: list[str]
    waits: list[str]
    keepalive: list[bool]
    peer_seconds: float
    back_to_back: int
    checked: int
    seed: int
    vector_columns: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        for name in ("dim", "clusters", "k", "checked"):
            whole_number(name, getattr(self, name), 1)
        for name in ("inserts_per_frame", "back_to_back", "seed"):
            whole_number(name, getattr(self, name), 0)
        for name in ("rate", "seconds"):
            real_number(name, getattr(self, name), 1e-3, 1e6)
        for name in ("oldest_weight", "hop_factor"):
            real_number(name, getattr(self, name), 1e-3, 1)
        real_number("peer_seconds", self.peer_seconds, 0)
        _choice("corpus", self.corpus, CORPORA)
        least_size = 2 * len(EPISODE) if self.has_episodes else 1
        self._listed("sizes", lambda name, size: whole_number(name, size, least_size))
        self._listed(
            "budgets", lambda name, value: real_number(name, value, 1e-9), 1, len(self.sizes)
        )
        self._listed("noise", lambda name, value: real_number(name, value, 0, 100), 2)
        self._listed("modality_shares", lambda name, value: real_number(name, value, 0), 3)
        self._listed("queries_per_frame", lambda name, value: whole_number(name, value, 1), 1, 2)
        self._listed("hops", lambda name, value: whole_number(name, value, 0))
        self._listed("graphs", lambda name, value: _choice(name, value, GRAPHS))
        self._listed("scopes", lambda name, value: _choice(name, value, ("all", "episode")))
        self._listed("waits", lambda name, value: _choice(name, value, WAITS))
        self._listed("keepalive", _switch)
        if not sum(self.modality_shares):
            raise InputError("modality_shares are all 0. Give text, audio or image a share.")
        if "episode" in self.scopes and not self.has_episodes:
            raise InputError('The scope "episode" needs corpus="episodes", and no embeddings file.')
        most = self.frames(self.seconds) * max(*self.queries_per_frame, self.inserts_per_frame)
        if max(most, self.back_to_back) > MOST_VECTORS:
            raise InputError(
                f"A loop may make {MOST_VECTORS:,} queries and as many insertions. "
                "Lower seconds, rate or back_to_back."
            )

    @classmethod
    def from_parameters(cls, values: Mapping[str, Any], **reading: Any) -> "Workload":
        """Take the fields from a mapping such as `globals()`, and ignore its other names.

        `reading` holds those that say how a file is written, as a notebook may reuse their names.
        """
        required = (field.name for field in fields(cls) if field.default is not None)
        return cls(**{name: values[name] for name in required}, **reading)

    @property
    def has_episodes(self) -> bool:
        return self.corpus == "episodes" and not self.embeddings

    @property
    def memory_interval(self) -> float:
        """Seconds between the timestamps of successive memories."""
        return 1 / (self.rate * max(self.inserts_per_frame, 1))

    def frames(self, seconds: float) -> int:
        return max(1, round(min(seconds, self.seconds) * self.rate))

    def budget(self, n: int) -> float:
        return self.budgets[self.sizes.index(n) % len(self.budgets)]

    def decay(self, n: int) -> float:
        return -math.log(self.oldest_weight) / (n * self.memory_interval)

    def points(self, n: int) -> Iterator[Point]:
        """Graphs and hops vary one at a time, from the first of each."""
        walks = [(self.graphs[0], hops) for hops in self.hops]
        walks += [(graph, self.hops[0]) for graph in self.graphs[1:]]
        every = itertools.product(self.scopes, self.waits, self.keepalive, walks)
        yield from dict.fromkeys(Point(n, *setting[:3], *setting[3]) for setting in every)

    def _listed(self, name: str, check: Callable[[str, Any], Any], *lengths: int) -> None:
        given = getattr(self, name)
        values = list(given) if isinstance(given, list | tuple) else [given]
        if not values or (lengths and len(values) not in lengths):
            wanted = " or ".join(map(str, dict.fromkeys(lengths))) or "one or more"
            raise InputError(f"{name} must list {wanted} values, not {len(values)}.")
        setattr(self, name, [check(f"Each of {name}", value) for value in values])


def _choice(name: str, value: Any, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise InputError(f"{name} cannot be {value!r}. {suggest(value, known)}")
    return value


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}.")
    return value


def users_corpus(workload: Workload) -> Corpus | None:
    if not workload.embeddings:
        return None
    told = TextFormat(workload.header, workload.delimiter, workload.decimal, workload.encoding)
    columns = workload.vector_columns or ""
    return from_file(path_of(workload.embeddings), _HELD_OUT, workload.seed, columns, told)


class LoopData:
    """The memories and queries of one size, all made before any clock starts.

    Memory `id` is row `id` here. An index starts with the first n, and each insertion evicts one.
    Make it with its device current.
    """

    def __init__(self, workload: Workload, n: int, device: Device, own: Corpus | None) -> None:
        self.workload, self.n, self.device = workload, n, device
        self.dim = own.dim if own else workload.dim
        self.k, self.decay = min(workload.k, n), workload.decay(n)
        self._rng = np.random.default_rng([workload.seed, n])
        frames = workload.frames(workload.seconds)
        ids = np.arange(n + max(frames * workload.inserts_per_frame, workload.back_to_back))
        self.timestamps = (ids - n) * workload.memory_interval

        limits = min(workload.queries_per_frame), max(workload.queries_per_frame)
        counts = self._rng.integers(*limits, frames, endpoint=True)
        self.frame_of_query = np.repeat(np.arange(frames), counts)
        # Each memory's cluster or episode, and each query's, where the corpus has such labels.
        self.labels: np.ndarray | None = None
        self.query_labels: np.ndarray | None = None
        queries = self._repeat(own, ids) if own else self._synthesize(ids)
        self.queries = unit_rows(queries, np, "queries", 0).astype(np.float32)
        self.arrivals = to_host(self.vectors[n:]).astype(np.float32)

    def episode_of(self, id_: Any) -> Any:
        return id_ // len(EPISODE) if self.workload.has_episodes else None

    def unit_blocks(self, count: int) -> Iterator[tuple[slice, Any]]:
        """The first memories, as float64 on the device."""
        for block in blocks_of(count, self.dim):
            rows = self.vectors[block].astype(np.float64)
            yield block, rows / self.device.xp.sqrt((rows * rows).sum(axis=1, keepdims=True))

    def _repeat(self, own: Corpus, ids: np.ndarray) -> np.ndarray:
        xp = self.device.xp
        self.modalities = own.modalities[ids % len(own)]
        self.vectors = xp.empty((len(ids), self.dim), np.float32)
        for block in blocks_of(len(ids), self.dim):
            self.vectors[block] = unit_rows(own.vectors[ids[block] % len(own)], xp, "vectors")
        return own.queries[np.arange(len(self.frame_of_query)) % len(own.queries)]

    def _synthesize(self, ids: np.ndarray) -> np.ndarray:
        workload, rng, count = self.workload, self._rng, len(self.frame_of_query)
        shares = np.divide(workload.modality_shares, sum(workload.modality_shares))
        self.modalities = rng.choice(len(shares), len(ids), p=shares).astype(np.uint8)
        stored_noise, query_noise = workload.noise
        queries = rng.standard_normal((count, self.dim), np.float32)
        if workload.corpus == "random":
            self._scatter(1.0)
        elif workload.corpus == "modalities":
            self._scatter(1.0, (rng.normal(0, _MODALITY_SPREAD, (3, self.dim)), self.modalities))
        elif workload.corpus == "clusters":
            centres = self._directions(workload.clusters)
            self.labels, self.query_labels = (
                rng.integers(0, workload.clusters, size) for size in (len(ids), count)
            )
            self._scatter(stored_noise, (centres, self.labels))
            queries = centres[self.query_labels] + query_noise * queries
        else:
            self.labels, slots = np.divmod(ids, len(EPISODE))
            self.modalities = np.array(EPISODE, np.uint8)[slots]
            prototypes = self._directions(ids[-1] // len(EPISODE) + 1)
            offsets = _SLOT_WEIGHT * self._directions(len(EPISODE))
            self._scatter(stored_noise, (prototypes, self.labels), (offsets, slots))
            # A query is a stored image, from an episode that is whole at that time.
            oldest = self.frame_of_query * workload.inserts_per_frame
            chosen = rng.integers(-(-oldest // len(EPISODE)), (oldest + self.n) // len(EPISODE))
            images = rng.choice(np.flatnonzero(np.equal(EPISODE, EPISODE[0])), count)
            self.query_labels = chosen
            queries = to_host(self.vectors[self.device.xp.asarray(chosen * len(EPISODE) + images)])
        return queries

    def _directions(self, count: int) -> np.ndarray:
        vectors = self._rng.standard_normal((count, self.dim), np.float32)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def _scatter(self, noise: float, *parts: tuple[np.ndarray, np.ndarray]) -> None:
        """Each vector is noise plus a row of each table, in float16 so that 10M fit."""
        xp = self.device.xp
        rng = xp.random.default_rng(int(self._rng.integers(2**32)))
        tables = [(xp.asarray(table, np.float32), chosen) for table, chosen in parts]
        self.vectors = xp.empty((len(self.modalities), self.dim), np.float16)
        for block in blocks_of(*self.vectors.shape):
            shape = (block.stop - block.start, self.dim)
            rows = noise * rng.standard_normal(shape, dtype=np.float32)
            for table, chosen in tables:
                rows += table[xp.asarray(chosen[block], np.int64)]
            self.vectors[block] = rows
