"""The gate that keeps `MemoryIndex.add` from storing what the index already holds."""

import warnings
from typing import Any

import numpy as np

from gpunb.errors import InputError, real_number, suggest
from gpunb.experiments.retrieval.arguments import Facts
from gpunb.experiments.retrieval.editor import Editor
from gpunb.experiments.retrieval.search import Engine, cosine_request
from gpunb.experiments.retrieval.store import Store

_SCOPES = ("all", "episode")
# Of a float32 cosine, so that a threshold of 1 still catches exact copies.
_COSINE_ERROR = 1e-6


class NoveltyGate:
    """It serves one call of `add`, whose arguments it checks."""

    def __init__(self, threshold: Any, scope: Any, refresh: Any) -> None:
        if threshold is None:
            raise InputError(
                "novelty_scope and refresh apply to repeats, so they need a novelty_threshold, "
                "such as 0.95."
            )
        if scope is not None and not (isinstance(scope, str) and scope in _SCOPES):
            raise InputError(f"novelty_scope cannot be {scope!r}. {suggest(scope, _SCOPES)}")
        if not isinstance(refresh, bool | np.bool_):
            raise InputError(f"refresh must be True or False, not {refresh!r}.")
        self._least_cosine = real_number("novelty_threshold", threshold, -1, 1) - _COSINE_ERROR
        self._scope, self._refreshes = scope, refresh
        self._has_crossed_episodes = False

    def check(self, memories: list[Facts]) -> None:
        if self._scope == "episode" and any(label is None for *_, label in memories):
            raise InputError(
                'novelty_scope="episode" needs an episode for every vector. Give each one, or '
                'pass novelty_scope="all".'
            )

    def add(
        self, store: Store, engine: Engine, editor: Editor, vector: np.ndarray, facts: Facts
    ) -> int:
        """The id of the new memory, or of the one that it repeats."""
        metadata, (timestamp, _, _, label) = store.metadata, facts
        request = cosine_request(metadata, vector, 1, label if self._scope == "episode" else None)
        nearest = engine.search(request) if len(metadata) and request.k else None
        if nearest is None or nearest.scores[0] < self._least_cosine:
            return editor.add_one(vector, *facts)
        may_cross = self._scope is None and label is not None
        if may_cross or self._refreshes:
            rows = metadata.find(nearest.ids)
            seen = metadata.rows[rows[0]]
            if may_cross and int(seen["episode"]) != metadata.codes.get(label):
                self._has_crossed_episodes = True
            if self._refreshes and timestamp > seen["timestamp"]:
                editor.update(rows, timestamps=np.array([timestamp]))
        return int(nearest.ids[0])

    def warn(self) -> None:
        """The text names no id, so that Python shows it once for a whole loop."""
        if self._has_crossed_episodes:
            warnings.warn(
                "A vector was not stored because it repeats a memory outside its episode, so a "
                'search of its episode will not find it. Pass novelty_scope="episode" to store '
                'such vectors, or novelty_scope="all" to go on without this warning.',
                stacklevel=3,
            )
