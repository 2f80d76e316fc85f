"""The int8 copy, and what it proves about cosines: the reference for the kernels that screen."""

import numpy as np

from gpunb.experiments.retrieval.keys import keys_of
from gpunb.experiments.retrieval.request import Request


def encode(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Codes, scales and errors: each vector lies within its error of scale × codes."""
    largest = np.abs(vectors).max(axis=1, keepdims=True)
    codes, scales = np.rint(vectors * (np.float32(127) / largest)), largest / np.float32(127)
    errors = np.linalg.norm(vectors - codes * scales.astype(np.float64), axis=1)
    return codes.astype(np.int8), scales.ravel(), errors


def cosine_bounds(vectors: np.ndarray, unit_query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By Cauchy and Schwarz, a vector's error moves its cosine by no more than its length."""
    codes, scales, errors = encode(vectors)
    estimates = codes @ unit_query.astype(np.float64) * scales
    return np.maximum(estimates - errors, -1), np.minimum(estimates + errors, 1)


def contenders(vectors: np.ndarray, rows: np.ndarray, request: Request) -> np.ndarray:
    """The rows whose upper bound reaches the k-th lower bound. Every match is among them."""
    lower, upper = (
        keys_of(bound.astype(np.float32), rows, request)
        for bound in cosine_bounds(vectors, request.query * np.float64(request.inverse_norm))
    )
    return np.flatnonzero(upper >= max(np.sort(lower)[-request.k], 1))
