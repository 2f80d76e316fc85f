"""What a search takes and gives on either device: the checked `Request`, and its `Hits`."""

import functools
import math
import time
from collections.abc import Iterator, Set
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from gpunb.errors import InputError, real_number, whole_number
from gpunb.experiments.retrieval import arguments, layout
from gpunb.experiments.retrieval.layout import IDS, KEYS, LISTED, NO_EPISODE, SCORES, THREADS
from gpunb.experiments.retrieval.metadata import Metadata

STAGES = ("similarity", "rerank", "top-K", "BFS")
LOG_OWN_FACTOR = math.log(0.8)
_FLOAT64 = np.dtype(np.float64)
_SEVERAL = (list, tuple, range, np.ndarray, pd.Series, pd.Index, Set)


class Request(NamedTuple):
    """A search's arguments, checked and in the form that both engines take."""

    query: np.ndarray  # float32, on the host
    inverse_norm: float
    k: int  # 0 if nothing can match
    hops: int
    # No later than the newest memory. The decay from then until the caller's `now` is the same
    # for every row, so it stays out of the ranking, where it would only cost precision.
    now: float
    decay: float
    log_common_weight: float
    log_hop_factor: float
    modality_mask: int
    episode: int
    first_member: int  # where the episode's rows are listed
    size: int  # how many rows to look at: the episode's, those listed, or all
    weighs_importance: bool = True
    since: float = -math.inf
    until: float = math.inf
    listed: np.ndarray | None = None  # int32 rows in rising order, if `episode` is LISTED


class Engine(Protocol):
    """What searches a store: `NumpySearch` or `GpuSearch`."""

    def search(self, request: Request) -> "Hits": ...

    def search_batch(
        self, request: Request, queries: np.ndarray, norms: np.ndarray
    ) -> list["Hits"]: ...

    def search_in_stages(self, request: Request) -> tuple["Hits", list[float]]: ...


def one_by_one(request: Request, queries: np.ndarray, norms: np.ndarray) -> Iterator[Request]:
    for query, inverse_norm in zip(queries, norms.tolist(), strict=True):
        yield request._replace(query=query, inverse_norm=inverse_norm)


def make_request(
    metadata: Metadata,
    dim: int,
    query: Any,
    k: int,
    now: Any,
    decay_per_second: float,
    hops: int,
    modality: Any,
    episode: Any,
    hop_factor: float,
    since: Any = None,
    until: Any = None,
    among: Any = None,
) -> Request:
    # Plain values skip the general checks, which would cost a tenth of a small search.
    if type(k) is not int or k < 1:
        k = whole_number("k", k, 1)
    if type(hops) is not int or hops < 0:
        hops = whole_number("hops", hops, 0)
    if type(decay_per_second) is not float or not 0 <= decay_per_second < math.inf:
        decay_per_second = real_number("decay_per_second", decay_per_second, 0)
    if type(hop_factor) is not float or not 0 < hop_factor <= 1:
        hop_factor = real_number("hop_factor", hop_factor, 1e-300, 1)
    if now is None:
        now = time.time()
    elif type(now) is not float or not abs(now) <= arguments.LATEST_TIME:
        now = arguments.moment(now)
    vector, inverse_norm = arguments.prepare_query(query, dim)
    mask = arguments.ANY_MODALITY if modality is None else arguments.modality_mask(modality)
    code, first_member, size = NO_EPISODE, 0, metadata.extent
    listed, is_several = None, episode is not None and isinstance(episode, _SEVERAL)
    if among is not None or is_several:
        listed = _rows_in_scope(metadata, among, episode if is_several else [episode])
        code, size = LISTED, len(listed)
    elif episode is not None:
        code = metadata.codes.get(arguments.episode_label(episode), NO_EPISODE)
        first_member, size = (0, 0) if code == NO_EPISODE else metadata.episodes.span(code)
    since = -math.inf if since is None else arguments.moment(since, "since")
    until = math.inf if until is None else arguments.moment(until, "until")
    if since > until:
        raise InputError("since is later than until. Swap them.")
    latest = now if now < metadata.newest else metadata.newest
    fields = (
        vector,
        inverse_norm,
        k if k < size else size,
        hops if hops < size else size,
        latest,
        decay_per_second,
        decay_per_second * (latest - now),
        math.log(hop_factor),
        mask,
        code,
        first_member,
        size,
        True,
        since,
        until,
        listed,
    )
    return tuple.__new__(Request, fields)  # in half the time of Request(...)


def _rows_in_scope(metadata: Metadata, among: Any, episodes: Any) -> np.ndarray:
    """None, as `among` or as the only episode, admits all."""
    scopes, labels = [], list(episodes)
    if among is not None:
        ids = arguments.ids(among)
        rows = metadata.find(ids[(ids >= 0) & (ids < layout.MOST_IDS)])
        scopes.append(np.unique(rows[rows >= 0]))
    if among is None or len(labels) != 1 or labels[0] is not None:
        known = metadata.codes.keys() & map(arguments.episode_label, labels)
        members = [metadata.episodes[metadata.codes[label]] for label in known]
        scopes.append(np.sort(np.concatenate([np.empty(0, np.int32), *members])))
    return functools.reduce(np.intersect1d, scopes).astype(np.int32)


def cosine_request(
    metadata: Metadata, vector: np.ndarray, k: int, episode: int | str | None = None
) -> Request:
    """For the nearest memories, whatever their weight. The scores are then cosines."""
    request = make_request(metadata, len(vector), vector, k, 0.0, 0.0, 0, None, episode, 1.0)
    return request._replace(weighs_importance=False)


def pack_request(
    buffer: bytearray,
    request: Request,
    offset: int,
    hops: int,
    exceeds_l2: bool,
    stamp: int,
    listed: int = 0,
) -> None:
    """Fill the kernels' `Request`, for a launch that finds the matches from `offset` on.

    The values are in the order of the struct's fields. The launch then walks `hops`. `listed` is
    the address of the card's copy of `request.listed`.
    """
    (
        _, norm, k, all_hops, now, decay, weight, hop, mask, episode, first, size, weighs,
        since, until, _,
    ) = request  # fmt: skip
    layout.REQUEST.pack_into(
        buffer, 0,
        now, decay, weight, hop, LOG_OWN_FACTOR, since, until, listed,
        first, norm, size, mask, episode, weighs,
        hops, k - offset if k - offset < THREADS else THREADS, offset,
        all_hops > 0 or k > THREADS, exceeds_l2, stamp,
    )  # fmt: skip


def best_first(keys: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The positions in order of falling key; ties go to the lower id."""
    return np.lexsort((ids, ~keys))


def sorted_table(table: np.ndarray) -> np.ndarray:
    # By key, which keeps the order where even float64 scores underflow.
    return table.take(best_first(table[KEYS].view(np.uint64), table[IDS]), axis=1)


class Ranking:
    """Memories, best first, as `Hits.related` and `Hits.merged` give them.

    Each property is a NumPy array with a value for each memory, and `len` counts them. Searches
    make rankings; there is no need to make one yourself.

    Args:
        table: The results as the kernels write them: an int64 row for each of `layout.COLUMNS`.
        count: How many of its columns belong to this ranking.

    Example:
        >>> index = MemoryIndex(3)
        >>> ids = index.add([[1, 0, 0], [0, 1, 0], [1, 1, 0]])
        >>> index.search([1, 0, 0], k=1, hops=1).related.ids.tolist()
        [2, 1]
    """

    __slots__ = ("_count", "_ids", "_scores", "_table")

    def __init__(self, table: np.ndarray, count: int) -> None:
        self._table, self._count = table, count
        # Made now, since a GPU's search makes its result while it waits for the card.
        self._ids, self._scores = table[IDS, :count], table[SCORES, :count].view(_FLOAT64)

    @property
    def ids(self) -> np.ndarray:
        """The ids that `MemoryIndex.add` gave."""
        return self._ids

    @property
    def scores(self) -> np.ndarray:
        """The float64 scores, highest first."""
        return self._scores

    @property
    def hops(self) -> np.ndarray:
        """How many edges lie between each memory and the nearest match; 0 for a match."""
        return self._table[layout.HOPS, : self._count]

    @property
    def parents(self) -> np.ndarray:
        """The id through which each was reached; −1 for a match."""
        return self._table[layout.PARENTS, : self._count]

    def to_frame(self) -> pd.DataFrame:
        """The ranking as a table.

        Returns:
            A DataFrame with a row for each memory, and the columns id, score, hops and parent.

        Example:
            >>> index = MemoryIndex(3)
            >>> ids = index.add([[1, 0, 0], [0, 1, 0], [1, 1, 0]])
            >>> index.search([1, 0, 0]).to_frame()["id"].tolist()
            [0, 2, 1]
        """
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
    """What a search returns: a `Ranking` of the matches, with their neighbours in `related`.

    A neighbour need not resemble the query, which is why neighbours are kept apart from matches.

    Args:
        table: As for `Ranking`, with the neighbours after the matches.
        count: The number of matches.
        nanoseconds: The search's time on the GPU, or None if that is not known.

    Example:
        >>> index = MemoryIndex(3)
        >>> ids = index.add([[1, 0, 0], [0, 1, 0], [1, 1, 0]])
        >>> hits = index.search([1, 0, 0], k=1, hops=1)
        >>> len(hits), len(hits.related)
        (1, 2)
    """

    __slots__ = ("_nanoseconds",)

    def __init__(self, table: np.ndarray, count: int, nanoseconds: int | None = None) -> None:
        super().__init__(table, count)
        self._nanoseconds = nanoseconds

    @property
    def gpu_seconds(self) -> float | None:
        """Its time by the GPU's clock. None on a CPU, in a tensor-core batch or with a row file."""
        return None if self._nanoseconds is None else self._nanoseconds / 1e9

    @property
    def related(self) -> Ranking:
        """The neighbours within `hops` of the matches, best first. No match is among them."""
        rest = self._table[:, self._count :]
        return Ranking(rest, rest.shape[1])

    def merged(self, *, limit: int | None = None) -> Ranking:
        """Matches and neighbours in one ranking, as MARS gives it.

        Args:
            limit: The most memories to keep. None keeps as many as there are matches.

        Returns:
            A `Ranking`.

        Example:
            >>> index = MemoryIndex(3)
            >>> ids = index.add([[1, 0, 0], [0, 1, 0], [1, 1, 0]])
            >>> index.search([1, 0, 0], k=1, hops=1).merged(limit=2).hops.tolist()
            [0, 1]
        """
        limit = len(self) if limit is None else whole_number("limit", limit, 1)
        return Ranking(sorted_table(self._table), min(limit, self._table.shape[1]))


class HitsInBatch(Hits):
    """Those of one query. It makes no array of its own, which would take as long as its search."""

    __slots__ = ("_batch", "_place")
    _nanoseconds = None

    def __init__(self, batch: tuple[np.ndarray, list[int]], place: int) -> None:
        self._batch = batch  # each query's table, and its number of matches
        self._place = place

    @property
    def _count(self) -> int:  # type: ignore[override]
        return self._batch[1][self._place]

    @property
    def _table(self) -> np.ndarray:  # type: ignore[override]
        return self._batch[0][self._place, :, : self._count]

    @property
    def ids(self) -> np.ndarray:
        """The ids that `MemoryIndex.add` gave."""
        return self._batch[0][self._place, IDS, : self._count]

    @property
    def scores(self) -> np.ndarray:
        """The float64 scores, highest first."""
        return self._batch[0][self._place, SCORES, : self._count].view(_FLOAT64)

    def __reduce__(self) -> tuple[type, tuple]:
        return Hits, (self._table, self._count)


def no_hits() -> Hits:
    return Hits(np.empty((len(layout.COLUMNS), 0), np.int64), 0)
