"""Which memory has the least weight, importance × exp(−decay × age).

Time lowers all the weights by one factor, so their order never depends on the present. Of equal
weights the earlier timestamp goes first, and then the lower id.
"""

import numpy as np

from gpunb.experiments.retrieval.layout import ids_of


def lightest_first(memories: np.ndarray, decay: float) -> np.ndarray:
    """Positions in `memories`, an array of `layout.ROW`."""
    return np.lexsort(_standings(memories, decay).T[::-1])


class Tournament:
    """A tree in which each node holds the lightest row below it, so a change takes log N steps.

    It is asked only when the index is full, so it need not hear of removals.
    """

    def __init__(self, rows: np.ndarray, decay: float) -> None:
        """`rows` is the metadata's own array. Call `reweigh` after changing it."""
        self._rows, self._decay = rows, decay
        self._standings = _standings(rows, decay)
        order, end = lightest_first(rows, decay), len(rows)
        # Node n has the children 2n and 2n + 1. The second half are the leaves, one for each row.
        ranks = np.zeros(2 * end, np.int64)
        ranks[end + order] = np.arange(end)
        while end > 1:
            first = (end + 1) // 2
            ranks[first:end] = ranks[2 * first : 2 * end].reshape(-1, 2).min(axis=1)
            end = first
        self._winners = order[ranks].astype(np.int32).data

    @property
    def lightest(self) -> int:
        return self._winners[1]

    def reweigh(self, rows: list[int]) -> None:
        standings, winners = self._standings, self._winners
        for row, standing in zip(rows, _standings(self._rows[rows], self._decay), strict=True):
            standings[row] = standing
            node, winner, least = len(standings) + row, row, standing.tolist()
            while node > 1:
                rival = winners[node ^ 1]
                if (rivals := standings[rival].tolist()) < least:
                    winner, least = rival, rivals
                node //= 2
                winners[node] = winner


def _standings(memories: np.ndarray, decay: float) -> np.ndarray:
    """For each: the logarithm of its weight at time 0, its timestamp and its id."""
    with np.errstate(divide="ignore"):
        # Contiguous, so that NumPy rounds the logarithm of one row as it does that of many.
        logs = np.log(np.ascontiguousarray(memories["importance"]))
    times = memories["timestamp"]
    return np.column_stack([logs + decay * times, times, ids_of(memories["tag"])])
