"""What an index is made with, checked."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from gpunb.errors import InputError, real_number, suggest, whole_number
from gpunb.experiments.retrieval.graph import PHASES
from gpunb.experiments.retrieval.layout import MOST_ROWS

# Unlike MARS's links, these depend on what the memories are.
MEANINGFUL_LINKS = ("similar", "time", "episode")
FIRST_ADDED, LEAST_WEIGHT = EVICTIONS = ("first_added", "least_weight")

_LINKS = PHASES + MEANINGFUL_LINKS
_FASTEST_DECAY = 1e100  # Times any timestamp, it is still finite.


@dataclass(frozen=True)
class Settings:
    dim: int
    capacity: int | None
    seed: int
    screen: bool
    links: tuple[str, ...]
    evict: str
    eviction_decay: float

    @property
    def has_meaningful_links(self) -> bool:
        return any(kind in MEANINGFUL_LINKS for kind in self.links)

    def with_capacity(self, capacity: Any, held: int) -> "Settings":
        changed = checked_settings(**asdict(self) | {"capacity": capacity})
        if changed.capacity and changed.capacity < held:
            raise InputError(
                f"The index holds {held:,} memories, so its capacity cannot be {capacity:,}. "
                f"First remove {held - changed.capacity:,} of them."
            )
        return changed


def checked_settings(
    dim: Any,
    capacity: Any,
    seed: Any,
    screen: Any,
    links: Any,
    evict: Any = FIRST_ADDED,
    eviction_decay: Any = 0.0,
) -> Settings:
    if capacity is not None and (capacity := whole_number("capacity", capacity, 1)) > MOST_ROWS:
        raise InputError(f"An index holds {MOST_ROWS:,} memories. Use several.")
    if not isinstance(screen, bool | np.bool_):
        raise InputError(f"screen must be True or False, not {screen!r}.")
    if isinstance(links, str) or not isinstance(links, Iterable):
        raise InputError(f'links must be a list such as ["ring", "bridges"], not {links!r}.')
    links = list(links)
    for name in links:
        if name not in _LINKS:
            raise InputError(f"Unknown kind of link {name!r}. {suggest(name, _LINKS)}")
    if not isinstance(evict, str) or evict not in EVICTIONS:
        raise InputError(f"evict cannot be {evict!r}. {suggest(evict, EVICTIONS)}")
    eviction_decay = real_number("eviction_decay", eviction_decay, 0, _FASTEST_DECAY)
    if eviction_decay and evict != LEAST_WEIGHT:
        raise InputError(f'eviction_decay has no effect without evict="{LEAST_WEIGHT}". Pass both.')
    return Settings(
        whole_number("dim", dim, 1),
        capacity,
        whole_number("seed", seed, 0),
        bool(screen),
        tuple(name for name in _LINKS if name in links),
        str(evict),
        eviction_decay,
    )
