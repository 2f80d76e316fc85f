"""What an index is made with, checked."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from gpunb.errors import InputError, suggest, whole_number
from gpunb.experiments.retrieval.graph import PHASES
from gpunb.experiments.retrieval.layout import MOST_ROWS


@dataclass(frozen=True)
class Settings:
    dim: int
    capacity: int | None
    seed: int
    screen: bool
    links: tuple[str, ...]

    def with_capacity(self, capacity: Any, held: int) -> "Settings":
        changed = checked_settings(**asdict(self) | {"capacity": capacity})
        if changed.capacity and changed.capacity < held:
            raise InputError(
                f"The index holds {held:,} memories, so its capacity cannot be {capacity:,}. "
                f"First remove {held - changed.capacity:,} of them."
            )
        return changed


def checked_settings(dim: Any, capacity: Any, seed: Any, screen: Any, links: Any) -> Settings:
    if capacity is not None and (capacity := whole_number("capacity", capacity, 1)) > MOST_ROWS:
        raise InputError(f"An index holds {MOST_ROWS:,} memories. Use several.")
    if not isinstance(screen, bool | np.bool_):
        raise InputError(f"screen must be True or False, not {screen!r}.")
    if isinstance(links, str) or not isinstance(links, Iterable):
        raise InputError(f'links must be a list such as ["ring", "bridges"], not {links!r}.')
    links = list(links)
    for name in links:
        if name not in PHASES:
            raise InputError(f"Unknown kind of link {name!r}. {suggest(name, PHASES)}")
    return Settings(
        whole_number("dim", dim, 1),
        capacity,
        whole_number("seed", seed, 0),
        bool(screen),
        tuple(name for name in PHASES if name in links),
    )
