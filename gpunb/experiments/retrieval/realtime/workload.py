"""What a loop is asked to do, checked, and the points at which it is measured."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from gpunb.errors import InputError, real_number, suggest, whole_number
from gpunb.experiments.retrieval.graph import PHASES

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


class Point(NamedTuple):
    n: int
    scope: str
    wait: str
    keepalive: bool
    graph: str
    hops: int


@dataclass
class Workload:
    """The notebook's parameters cell describes the fields."""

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
    def from_parameters(cls, values: Mapping[str, Any]) -> "Workload":
        return cls(**{field.name: values[field.name] for field in fields(cls)})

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
