"""A forest's scores on a GPU."""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunb.device.memory import free_gpu_bytes
from gpunb.experiments.boosting.forest import TREES_AT_ONCE, Forest
from gpunb.experiments.boosting.gpu import launching
from gpunb.experiments.boosting.gpu.launching import PREDICTION, kernel, launch, parts_of
from gpunb.experiments.boosting.matrices import Matrix, dense, single, spans

_CELLS = 2**26
_OWN_OUTPUTS = 4  # as in the kernel
_MOST_RESIDENT_SHARE = 0.25  # of the card's free memory


@dataclass(frozen=True)
class _Group:
    forks: Any
    roots: Any
    values: Any


# For each card. A copy goes when its forest does.
_resident: weakref.WeakKeyDictionary[Forest, dict[int, list[_Group]]] = weakref.WeakKeyDictionary()


def sums_on_gpu(forest: Forest, features: Matrix) -> Iterator[tuple[slice, Any]]:
    """As `Forest.sums`, in CuPy arrays."""
    import cupy

    (count, width), outputs = features.shape, forest.values.shape[1]
    lanes = parts_of(outputs, _OWN_OUTPUTS)
    for span in spans(count, width + outputs + min(len(forest), TREES_AT_ONCE), _CELLS):
        rows = cupy.ascontiguousarray(single(features[span], cupy))
        sums, size = cupy.zeros((len(rows), outputs), np.float32), np.int64(len(rows))
        for group in _groups(forest):
            trees = len(group.roots)
            leaves = cupy.empty((len(rows), trees), np.int32)
            finding = rows, np.int64(width), size, group.forks, group.roots, trees, leaves
            launch(kernel("find_leaves", PREDICTION), leaves.size, *finding)
            adding = leaves, trees, group.values, outputs, lanes, size, sums
            launch(kernel("add_leaves", PREDICTION), len(rows) * lanes, *adding)
        yield span, sums


def _groups(forest: Forest) -> Iterable[_Group]:
    """A model stays on the card if there is ample room. Otherwise it passes through in parts."""
    import cupy

    copies, card = _resident.setdefault(forest, {}), cupy.cuda.runtime.getDevice()
    if card not in copies:
        uploads = map(_uploaded, forest.groups())
        size = forest.values.nbytes + 16 * len(forest.feature)
        if size > _MOST_RESIDENT_SHARE * free_gpu_bytes():
            return uploads
        copies[card] = list(uploads)
        cupy.cuda.get_current_stream().synchronize()  # Later calls may come on other streams.
    return copies[card]


def _uploaded(group: Forest) -> _Group:
    import cupy

    forks = np.empty(len(group.feature), launching.struct_type("Fork", PREDICTION))
    for name in ("feature", "threshold", "missing_left"):
        forks[name] = getattr(group, name)
    forks["link"] = group.links()
    parts = forks.view(np.int32), group.roots.astype(np.int32), group.values
    return _Group(*(dense(part, cupy) for part in parts))
