"""Checks users' vectors and brings them to unit length, whatever array they come in."""

import math
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from gpunb.device.arrays import to_host
from gpunb.errors import InputError

_VALUES_PER_BLOCK = 2**23


def as_numbers(name: str, values: Any) -> Any:
    """A NumPy or CuPy array of real numbers, without a copy where there is one already."""
    if hasattr(values, "detach"):  # a PyTorch tensor, perhaps in a type that NumPy lacks
        values = values.detach().cpu()
        values = values.float() if values.element_size() < 4 else values
    if not _is_cupy(values):
        try:
            values = np.asarray(values)
            if values.dtype == object:  # a pandas column of arrays, or of nullable numbers
                values = np.asarray(values.tolist())
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be an array of numbers: {error}") from None
    if values.dtype.kind not in "fiub":
        raise InputError(f"{name} must hold real numbers, not {values.dtype}.")
    return values


def as_matrix(vectors: Any, dim: int, name: str = "vectors") -> Any:
    matrix = as_numbers(name, vectors)
    if matrix.shape in ((dim,), (0,)):
        return matrix.reshape(-1, dim)
    if matrix.ndim != 2 or matrix.shape[1] != dim:
        raise InputError(
            f"{name} have shape {matrix.shape}, but this index has dimension {dim}. "
            f"Pass shape (n, {dim}), or ({dim},) for one."
        )
    return matrix


def blocks_of(count: int, dim: int) -> Iterator[slice]:
    """Few enough rows at a time that float64 copies of them stay small."""
    step = max(1, _VALUES_PER_BLOCK // dim)
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def check_rows(matrix: Any, xp: ModuleType) -> None:
    for block in blocks_of(*matrix.shape):
        unit_rows(matrix[block], xp, "vectors", block.start)


def unit_vector(vector: Any) -> np.ndarray:
    """As `unit_rows` would give it on the host, in a fraction of the time."""
    values = to_host(vector).astype(np.float64)
    squared_norm = float(np.vdot(values, values))
    if not 1e-200 < squared_norm < 1e200:
        return unit_rows(values[None], np, "vectors", 0)[0]
    values /= math.sqrt(squared_norm)
    return values


def unit_rows(block: Any, xp: ModuleType, name: str, first_row: int | None = None) -> Any:
    """The rows at unit length, as float64 in `xp`. Errors count rows from `first_row`."""
    if xp is np or not _is_cupy(block):
        block = to_host(block)
        # CuPy takes neither swapped bytes nor long doubles.
        block = np.ascontiguousarray(block, np.float32 if block.dtype == np.float32 else np.float64)
    rows = xp.asarray(block).astype(np.float64, order="C")
    largest = xp.abs(rows).max(axis=1, keepdims=True)
    on_host = to_host(largest).ravel()
    if xp is not np and (on_host < 1e-30).any():  # CuPy reads subnormal float32 as zero.
        return xp.asarray(unit_rows(block, np, name, first_row))
    for bad, fault in (
        (~np.isfinite(on_host), "contains NaN or infinity"),
        (on_host == 0, "is a zero vector, which has no direction"),
    ):
        if bad.any():
            where = name if first_row is None else f"Row {first_row + bad.argmax()} of {name}"
            raise InputError(f"{where} {fault}. Remove it or compute it again.")
    rows /= largest  # So that the squares neither overflow nor vanish.
    rows /= xp.sqrt((rows * rows).sum(axis=1, keepdims=True))
    return rows


def prepare_query(query: Any, dim: int, row: int | None = None) -> tuple[np.ndarray, float]:
    """The query as float32 on the host, and the factor that brings it to unit length."""
    if type(query) is not np.ndarray or query.dtype.kind != "f":
        query = to_host(as_numbers("query", query)).astype(np.float64)
    if query.shape != (dim,):
        if query.shape != (1, dim):
            raise InputError(
                f"query has shape {query.shape}, but this index has dimension {dim}. "
                f"Pass one vector of shape ({dim},)."
            )
        query = query[0]
    if query.itemsize == 2:
        query = query.astype(np.float32)
    squared_norm = float(np.vdot(query, query))
    if 1e-12 < squared_norm < 1e12:
        return query.astype(np.float32, copy=False), 1 / math.sqrt(squared_norm)
    name = "query" if row is None else "queries"
    return unit_rows(query[None], np, name, row)[0].astype(np.float32), 1.0


def prepare_queries(queries: Any, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Each exactly as `prepare_query` gives it, so that a batch and single searches agree."""
    matrix = to_host(as_matrix(queries, dim, "queries"))
    vectors, inverse_norms = np.empty(matrix.shape, np.float32), np.empty(len(matrix))
    for row, query in enumerate(matrix):
        vectors[row], inverse_norms[row] = prepare_query(query, dim, row)
    return vectors, inverse_norms


def _is_cupy(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))
