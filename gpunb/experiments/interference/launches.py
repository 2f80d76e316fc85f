"""A call's kernels as the block scheduler sees them: how long each runs, and what room it takes."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from gpunb.device import Device
from gpunb.explanation.cupti import CannotTrace
from gpunb.explanation.resources import Room
from gpunb.explanation.trace import trace_of
from gpunb.timing.gpu import Work

MOST_LAUNCHES = 5000
_TRACED_CALLS = 3
# As on an H100, in shares of the most: the least carve-out that an SM gets, and the largest that it
# gets to spare. The carve-out is the part of its L1 cache that serves as shared memory.
_LEAST_CARVE_OUT, _ROOMY_CARVE_OUT = 32 / 228, 132 / 228


class Launch(NamedTuple):
    """A kernel. A copy or a memset is one that takes no room."""

    seconds: float
    waves: float = 0.0  # its blocks, over those that the card holds at once
    resident: int = 1  # the blocks that one SM holds
    # One block's share of each of an SM's resources.
    slots: float = 0.0
    warps: float = 0.0
    registers: float = 0.0
    shared: float = 0.0

    @property
    def carve_out(self) -> float:
        """The one that an idle SM takes for this kernel, and keeps for as long as it is busy."""
        full = self.resident * self.shared
        return max(full, min(2 * full, _ROOMY_CARVE_OUT), _LEAST_CARVE_OUT)

    def room_beside(
        self, other: "Launch", others: np.ndarray, carve_outs: np.ndarray
    ) -> np.ndarray:
        """The blocks that fit on each SM, given its number of the other's and its carve-out."""
        free = 1 - np.multiply.outer(other[3:], others)
        free[-1] += carve_outs - 1
        fitting = (free / np.maximum(self[3:], 1e-9)[:, None]).min(axis=0) + 1e-6
        fitting *= carve_outs >= self.resident * self.shared
        return np.where(others, np.minimum(fitting, self.resident).astype(int), self.resident)


def launches_in(timeline: pd.DataFrame, room: Room) -> tuple[Launch, ...]:
    """From the `launches` of a trace."""
    found = []
    for row in timeline.to_dict("records"):
        seconds = max(float(row["seconds"]), 1e-9)
        if row["kind"] != "kernel":
            found.append(Launch(seconds))
            continue
        shape = int(row["threads"]), int(row["registers"]), int(row["shared"])
        resident = room.fit(*shape)[0]
        waves = int(row["blocks"]) / (resident * room.sms)
        found.append(Launch(seconds, waves, resident, *room.shares(*shape)))
    return tuple(found)


def launches_of(fn: Work, card: Device) -> tuple[Launch, ...]:
    """Those of one call. There are none if it cannot be traced, or if they are too many."""
    try:
        timeline = trace_of(fn, lambda: None, card, _TRACED_CALLS).launches
    except CannotTrace:
        return ()
    return launches_in(timeline, Room.of(card)) if len(timeline) <= MOST_LAUNCHES else ()
