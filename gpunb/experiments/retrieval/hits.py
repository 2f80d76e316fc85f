"""What a search returns: views of one table, laid out as the kernels write it."""

import numpy as np
import pandas as pd

from gpunb.errors import whole_number
from gpunb.experiments.retrieval.keys import best_first
from gpunb.experiments.retrieval.layout import COLUMNS, HOPS, IDS, KEYS, PARENTS, SCORES


def table_of(
    ids: np.ndarray, scores: np.ndarray, keys: np.ndarray, hop: int, parents: np.ndarray | int
) -> np.ndarray:
    table = np.empty((len(COLUMNS), len(ids)), np.int64)
    table[IDS], table[HOPS], table[PARENTS] = ids, hop, parents
    table[SCORES], table[KEYS] = scores.view(np.int64), keys.view(np.int64)
    return table


def sorted_table(table: np.ndarray) -> np.ndarray:
    # By key, which keeps the order where even float64 scores underflow.
    return table.take(best_first(table[KEYS].view(np.uint64), table[IDS]), axis=1)


class Ranking:
    """Memories, best first."""

    __slots__ = ("_count", "_table")

    def __init__(self, table: np.ndarray, count: int) -> None:
        self._table = table
        self._count = count

    @property
    def ids(self) -> np.ndarray:
        return self._table[IDS, : self._count]

    @property
    def scores(self) -> np.ndarray:
        return self._table[SCORES, : self._count].view(np.float64)

    @property
    def hops(self) -> np.ndarray:
        """Each memory's distance from the nearest match."""
        return self._table[HOPS, : self._count]

    @property
    def parents(self) -> np.ndarray:
        """The id through which each was reached; −1 for a match."""
        return self._table[PARENTS, : self._count]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"id": self.ids, "score": self.scores, "hops": self.hops, "parent": self.parents}
        )

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return self.to_frame().to_string(max_rows=20) if len(self) else "no memories"

    def _repr_html_(self) -> str:
        return self.to_frame().to_html(max_rows=20)


class Hits(Ranking):
    """The matches, best first. Their neighbours in the graph are kept apart, in `related`."""

    __slots__ = ("_nanoseconds",)

    def __init__(self, table: np.ndarray, count: int, nanoseconds: int | None = None) -> None:
        self._table = table
        self._count = count
        self._nanoseconds = nanoseconds

    @property
    def gpu_seconds(self) -> float | None:
        """By the card's own clock, from the kernel's start to its result. None if not known."""
        return None if self._nanoseconds is None else self._nanoseconds / 1e9

    @property
    def related(self) -> Ranking:
        rest = self._table[:, self._count :]
        return Ranking(rest, rest.shape[1])

    def merged(self, *, limit: int | None = None) -> Ranking:
        """Matches and neighbours in one ranking, as MARS gives it; by default as many as match."""
        limit = len(self) if limit is None else whole_number("limit", limit, 1)
        return Ranking(sorted_table(self._table), min(limit, self._table.shape[1]))


def no_hits() -> Hits:
    return Hits(np.empty((len(COLUMNS), 0), np.int64), 0)
