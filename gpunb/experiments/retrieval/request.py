"""A search's arguments, checked and in the form that both engines take."""

import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpunb.errors import real_number, whole_number
from gpunb.experiments.retrieval import attributes
from gpunb.experiments.retrieval.layout import NO_EPISODE
from gpunb.experiments.retrieval.ledger import Ledger
from gpunb.experiments.retrieval.vectors import prepare_query

STAGES = ("similarity", "rerank", "top-K", "BFS")
LOG_OWN_FACTOR = math.log(0.8)


class Request(NamedTuple):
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
    size: int  # how many rows to look at: the episode's, or all
    weighs_importance: bool = True


def one_by_one(request: Request, queries: np.ndarray, norms: np.ndarray) -> Iterator[Request]:
    for query, inverse_norm in zip(queries, norms.tolist(), strict=True):
        yield request._replace(query=query, inverse_norm=inverse_norm)


def make_request(
    ledger: Ledger,
    dim: int,
    query: Any,
    k: int,
    now: Any,
    decay_per_second: float,
    hops: int,
    modality: Any,
    episode: int | str | None,
    hop_factor: float,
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
    elif type(now) is not float or not abs(now) <= attributes.LATEST_TIME:
        now = attributes.moment(now)
    vector, inverse_norm = prepare_query(query, dim)
    mask = attributes.ANY_MODALITY if modality is None else attributes.modality_mask(modality)
    code, first_member, size = NO_EPISODE, 0, ledger.extent
    if episode is not None:
        code = ledger.codes.get(attributes.episode_label(episode), NO_EPISODE)
        first_member, size = (0, 0) if code == NO_EPISODE else ledger.episodes.span(code)
    latest = now if now < ledger.newest else ledger.newest
    return Request(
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
    )
