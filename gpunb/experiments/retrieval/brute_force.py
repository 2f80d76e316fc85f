"""The answer to a search, in plain float64. It shares no code with the index."""

import numpy as np

# A float32 cosine is good to about 1e-7; two this close may come out in either order.
NEAR_TIE = 1e-6
_VALUES_PER_BLOCK = 2**24


def exact_cosines(vectors: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Shape (queries, vectors)."""
    directions = unit_length(queries)
    step = max(1, _VALUES_PER_BLOCK // vectors.shape[1])
    blocks = (vectors[first : first + step] for first in range(0, len(vectors), step))
    return np.hstack([directions @ unit_length(block).T for block in blocks])


class Truth:
    """The best `k` for one query, from its cosines and the logarithms of the memories' weights."""

    def __init__(self, cosines: np.ndarray, k: int, log_weights: np.ndarray | float = 0.0) -> None:
        self._cosines = cosines
        self._log_weights = np.broadcast_to(log_weights, cosines.shape)
        logs, rest = self._standing(slice(None))
        k = min(k, len(logs))
        contenders = np.flatnonzero(logs >= np.partition(logs, -k)[-k])
        # The sort is stable, so ties go to the lower id.
        self.ids = contenders[np.lexsort((-rest[contenders], -logs[contenders]))[:k]]

    def recall(self, ids: np.ndarray, tolerance: float = 0.0) -> float:
        """The share of the best that are in `ids`.

        With a tolerance, another counts too if that much more cosine would lift it to the k-th.
        """
        found = np.unique(ids[: len(self.ids)])
        counted = np.isin(found, self.ids)
        if tolerance:
            logs, rest = self._standing(found, tolerance)
            (kth_log,), (kth_rest,) = self._standing(self.ids[-1:])
            counted |= (logs > kth_log) | ((logs == kth_log) & (rest >= kth_rest))
        return float(counted.sum() / len(self.ids))

    def _standing(self, ids: np.ndarray | slice, lift: float = 0) -> tuple[np.ndarray, np.ndarray]:
        """Positive scores rank by their logarithm; the others, below them, by their cosine."""
        cosines = self._cosines[ids] + lift
        with np.errstate(divide="ignore"):
            return np.log(np.maximum(cosines, 0)) + self._log_weights[ids], np.minimum(cosines, 0)


def unit_length(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float64)
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)
