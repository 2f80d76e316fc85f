"""A search's arguments, checked and in the form that both engines take."""

import math
from typing import NamedTuple

import numpy as np

STAGES = ("similarity", "rerank", "top-K", "BFS")
LOG_OWN_FACTOR = math.log(0.8)


class Request(NamedTuple):
    query: np.ndarray  # float32, on the host
    k: int
    hops: int
    # No later than the newest memory. The decay from then until the caller's `now` is the same
    # for every row, so it stays out of the ranking, where it would only cost precision.
    now: float
    decay: float
    log_common_weight: float
    log_hop_factor: float
    inverse_norm: float
    modality_mask: int
    episode: int
