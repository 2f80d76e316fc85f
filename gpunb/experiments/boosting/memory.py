"""How much memory a fit needs on its device, and the refusal of one that needs too much."""

from scipy import sparse

from gpunb.device import Device
from gpunb.device.memory import MemoryEstimate, free_bytes
from gpunb.display import byte_size
from gpunb.errors import InputError
from gpunb.experiments.boosting.binning import Bins
from gpunb.experiments.boosting.gpu import buffers
from gpunb.experiments.boosting.matrices import PIECE_CELLS
from gpunb.experiments.boosting.problem import TARGET_CELLS, Problem
from gpunb.experiments.boosting.settings import MOST_BINS

_REMEDIES = {
    "scores": "Use fewer rows or outputs.",
    "features": "Use fewer rows or features.",
    "sketch": "Choose a sketch other than 'full', or lower sketch_outputs or the number of rows.",
    "histograms": "Lower max_depth, max_bin or sketch_outputs, raise min_data_in_leaf, "
    "or choose a sketch other than 'full'.",
    "leaves": "Lower max_depth, or raise min_data_in_leaf.",
    "set-up": "Free some memory.",
}
_SORTING_BYTES = 40  # for each cell: the values, their copies, and the sort's keys


def estimate(problem: Problem, bins: Bins | None, device: Device) -> MemoryEstimate:
    """Without `bins`, the least that any features could need. The model is kept on the host."""
    shape, features = problem.shape, problem.parts[0].features
    cells = shape.rows * shape.feature_count
    slots = shape.feature_count if bins is None else int(bins.counts.sum())
    entries = 0 if bins is None else 2 * features.nnz if sparse.issparse(features) else cells
    entries = min(entries, cells)
    if device.is_gpu:
        parts = buffers.bytes_by_purpose(shape, slots + 1, entries)
    else:
        parts = {
            "scores": 40 * shape.all_rows * shape.outputs,
            "features": shape.all_rows * shape.feature_count + 36 * entries,
            "sketch": 24 * shape.rows * shape.columns,
            "histograms": 48 * (slots + shape.feature_count) * shape.columns,
            "leaves": 24 * shape.most_leaves * shape.outputs,
        }
    parts["features"] += 12 * MOST_BINS * shape.feature_count
    allocated_after_sorting = sum(parts.values()) - parts["features"]
    parts["set-up"] = max(
        _SORTING_BYTES * min(cells, max(PIECE_CELLS, shape.rows)) - allocated_after_sorting,
        32 * min(shape.all_rows * shape.outputs, TARGET_CELLS),
    )
    return MemoryEstimate(str(device), parts, free_bytes(device))


def require(problem: Problem, bins: Bins | None, device: Device) -> None:
    needed = estimate(problem, bins, device)
    if needed.total > needed.available:
        largest = max(needed.parts, key=needed.parts.__getitem__)
        raise InputError(
            f"This fit needs {'at least' if bins is None else 'about'} {byte_size(needed.total)} "
            f"on {device}, where {byte_size(needed.available)} is free. The largest part is "
            f"{byte_size(needed.parts[largest])} for {largest}. {_REMEDIES[largest]}"
        )
