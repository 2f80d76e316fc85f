"""Scores as 64-bit keys that sort as the scores do: the NumPy reference for `gpu/score.cuh`."""

import numpy as np

from gpunb.experiments.retrieval.request import Request

ZERO_KEY = np.uint64(2**32 - 1)
_SIGN = np.uint64(2**63)
_LOWEST_LOG = -1e300


def keys_of(cosines: np.ndarray, rows: np.ndarray, request: Request) -> np.ndarray:
    """Zero for vacant rows, and those of a modality that the request filters out."""
    weighted = cosines * (rows["importance"] if request.weighs_importance else np.ones(len(rows)))
    with np.errstate(all="ignore"):
        logs = np.log(weighted) - request.decay * np.maximum(request.now - rows["timestamp"], 0)
    unweighted = ZERO_KEY - np.abs(np.minimum(cosines, 0)).view(np.uint32)
    keys = np.where(weighted > 0, _keys_of_logs(logs), unweighted)
    keys[request.modality_mask >> rows["modality"] & 1 == 0] = 0
    return keys


def scaled(keys: np.ndarray, log_factor: float) -> np.ndarray:
    """Like every weight, a factor applies to positive scores only."""
    return np.where(keys > ZERO_KEY, _keys_of_logs(_logs_of_keys(keys) + log_factor), keys)


def scores_of(keys: np.ndarray, request: Request) -> np.ndarray:
    magnitudes = (ZERO_KEY - np.minimum(keys, ZERO_KEY)).astype(np.uint32).view(np.float32)
    with np.errstate(under="ignore"):
        positive = np.exp(_logs_of_keys(keys) + request.log_common_weight)
    return np.where(keys > ZERO_KEY, positive, 0.0 - magnitudes)


def best_first(keys: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The positions in order of falling key; ties go to the lower id."""
    return np.lexsort((ids, ~keys))


def _keys_of_logs(logs: np.ndarray) -> np.ndarray:
    bits = (np.fmax(logs, _LOWEST_LOG) + 0.0).view(np.uint64)
    return np.where(bits & _SIGN, ~bits, bits | _SIGN)


def _logs_of_keys(keys: np.ndarray) -> np.ndarray:
    bits = np.where(keys & _SIGN, keys ^ _SIGN, ~keys)
    return np.where(keys > ZERO_KEY, bits, 0).view(np.float64)
