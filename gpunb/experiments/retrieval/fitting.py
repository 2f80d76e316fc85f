"""Which sizes of an experiment fit in memory, and why the others are skipped."""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from gpunb.device import Device, resolve_device
from gpunb.device.memory import free_bytes
from gpunb.display import byte_size
from gpunb.errors import InputError
from gpunb.record import Run

GRAPH_BUILDING_BYTES = 1000  # on the host, for each memory
_USABLE_SHARE = 0.9


class Need(NamedTuple):
    """Bytes."""

    on_device: int
    on_host: int


class Fit(NamedTuple):
    sizes: list[int]
    skipped: pd.DataFrame  # n and reason

    def report(self, run: Run) -> None:
        if len(self.skipped):
            run.add("skipped", self.skipped)
            print(*self.skipped["reason"], sep="\n")


def fit(needs: Mapping[int, Need], device: Device) -> Fit:
    free_on_device, free_on_host = free_bytes(device), free_bytes(resolve_device("cpu"))
    reasons = {}
    for n, need in needs.items():
        if device.is_gpu:
            reason = _shortage("GPU", need.on_device, free_on_device)
            reason = reason or _shortage("host", need.on_host, free_on_host)
        else:
            reason = _shortage("host", sum(need), free_on_host)
        if reason:
            reasons[n] = f"N = {n:,} is skipped: {reason}"
    if len(reasons) == len(needs):
        raise InputError(f"None of the sizes fits. {reasons[min(reasons)]} Choose smaller ones.")
    skipped = pd.DataFrame(reasons.items(), columns=["n", "reason"])
    return Fit([n for n in needs if n not in reasons], skipped)


def _shortage(place: str, needed: int, free: int) -> str:
    wanted = round(needed / _USABLE_SHARE)
    if wanted <= free:
        return ""
    return f"it needs {byte_size(wanted)} of {place} memory, and {byte_size(free)} is free."
