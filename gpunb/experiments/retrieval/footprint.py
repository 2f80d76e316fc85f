"""How much memory an index holds on its device."""

import numpy as np

from gpunb.device import Device
from gpunb.device.memory import MemoryEstimate, free_bytes
from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.ledger import LINK_SLOTS_PER_ROW
from gpunb.experiments.retrieval.lists import Groups

INT8_COPY = "int8 copy"

_SLOT, _SPAN = np.dtype(np.int32).itemsize, 2 * np.dtype(np.int64).itemsize
_GROUP_SLOTS = _SLOT * Groups.SLOTS_PER_ROW
# What only the host keeps: the window of tags, the episodes' spans, rooms, positions, modalities.
_BOOKKEEPING = 16 + _SPAN + 2 * 4 + 2 * 4 + _GROUP_SLOTS


def estimate(room: int, dim: int, device: Device, screen: bool) -> MemoryEstimate:
    """For a graph of up to three modalities. Each further one adds about 12 bytes to a memory."""
    parts = {
        "vectors": room * 4 * layout.width_of(dim),
        "attributes": room * (layout.ROW.itemsize + _GROUP_SLOTS),
        "graph": room * (_SPAN + _SLOT * LINK_SLOTS_PER_ROW),
    }
    if device.is_gpu:
        from gpunb.experiments.retrieval.gpu.search import shortlist_bytes

        if screen and layout.code_width_of(dim):
            parts[INT8_COPY] = room * (layout.code_width_of(dim) + layout.ROUNDING_BYTES)
        parts["scratch"] = room * sum(layout.SCRATCH_BYTES) + shortlist_bytes(device)
    else:
        parts["attributes"] += room * _BOOKKEEPING
    return MemoryEstimate(str(device), parts, free_bytes(device))
