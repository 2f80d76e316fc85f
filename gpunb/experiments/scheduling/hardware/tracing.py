"""`trace`: runs a scenario on the card."""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpunb.device import Device
from gpunb.device.selection import require_gpu
from gpunb.display import byte_size, quantity
from gpunb.errors import InputError
from gpunb.experiments.scheduling.gpus import FIRST_LOCAL_BYTES, Gpu
from gpunb.experiments.scheduling.hardware.fresh import in_fresh_process
from gpunb.experiments.scheduling.hardware.launching import LAUNCH_GAP, launch
from gpunb.experiments.scheduling.hardware.limits import limits_of
from gpunb.experiments.scheduling.hardware.settling import settle
from gpunb.experiments.scheduling.model.simulation import Simulation
from gpunb.experiments.scheduling.scenario import (
    NANOSECONDS,
    Kernel,
    Scenario,
    block_table,
    read_scenario,
)
from gpunb.experiments.scheduling.simulating import play

LONGEST_BLOCK = 2.0
LONGEST_TRACE = 10.0
# The launches may take this share of the shortest block.
_LAUNCH_SHARE = 0.25
_TRIES = 3


def trace(kernels: Scenario, *, device: str | Device = "auto") -> pd.DataFrame:
    """Launch probes of these shapes, and give each block's SM, start and end."""
    card = require_gpu(device, "trace")
    with card.use():
        limits = limits_of(card)
        read = read_scenario(kernels, limits)
        refuse_too_long(read, limits)
        launching = (len(read) - 1) * LAUNCH_GAP
        if _grows_the_pool(read):
            _refuse_too_large_a_pool(read, limits, card)
            blocks = in_fresh_process(trace_here, read, card)  # A pool that has grown stays so.
        else:
            blocks = trace_here(read, card)
            launching = max(launching, blocks["launched"].max())
    shortest = min(kernel.durations.min() for kernel in read) / NANOSECONDS
    if launching > _LAUNCH_SHARE * shortest:
        warnings.warn(
            f"The launches took {quantity(launching, 's')} and the shortest block "
            f"{quantity(shortest, 's')}, so their gaps may decide the outcome. Lengthen the "
            "blocks, or give `simulate` a launch_gap.",
            stacklevel=2,
        )
    return blocks.assign(source="gpu", device=card.name)


def trace_here(kernels: Sequence[Kernel], card: Device) -> pd.DataFrame:
    with card.use():
        launch([_warm_up(kernel) for kernel in kernels])
        for _ in range(_TRIES):
            settle(card)
            found = launch(kernels)
            on_time = found.returned[-1] < (len(kernels) + 2) * LAUNCH_GAP * 1.25
            if on_time or _grows_the_pool(kernels):
                break
    per_kernel = {
        "registers": [function.num_regs for function in found.functions],
        "local": [function.local_size_bytes for function in found.functions],
        "launched": found.returned,
    }
    table = block_table(kernels, found.sms, found.stamps["start"], found.stamps["end"])
    return table.join(pd.DataFrame(per_kernel), on="kernel")


def _grows_the_pool(kernels: Sequence[Kernel]) -> bool:
    return any(kernel.local > FIRST_LOCAL_BYTES for kernel in kernels)


def _warm_up(kernel: Kernel) -> Kernel:
    """The first launch of a function, a stream or a priority is slow."""
    local = kernel.local if kernel.local <= FIRST_LOCAL_BYTES else 0
    return dataclasses.replace(kernel, local=local, durations=np.ones(1, np.int64))


def refuse_too_long(kernels: Sequence[Kernel], gpu: Gpu) -> None:
    """A launch cannot be interrupted."""
    for index, kernel in enumerate(kernels):
        if (longest := kernel.durations.max() / NANOSECONDS) > LONGEST_BLOCK:
            raise InputError(
                f"Kernel {index}: a block lasts {quantity(longest, 's')}, and trace takes up to "
                f"{LONGEST_BLOCK:g} s. Durations are in seconds; a few milliseconds are enough."
            )
    at_most = sum(k.durations.sum() / gpu.sms + k.durations.max() for k in kernels) / NANOSECONDS
    if at_most > LONGEST_TRACE:
        seconds = play(Simulation(kernels, gpu, 0), kernels)["end"].max()
        if seconds > LONGEST_TRACE:
            raise InputError(
                f"The scenario would take {quantity(seconds, 's')}, and trace takes up to "
                f"{LONGEST_TRACE:g} s. Shorten its blocks."
            )


def _refuse_too_large_a_pool(kernels: Sequence[Kernel], gpu: Gpu, card: Device) -> None:
    pool = max(kernel.local for kernel in kernels) * gpu.thread_slots
    if pool > (free := card.xp.cuda.runtime.memGetInfo()[0]):
        raise InputError(
            f"Local memory is set aside for every thread that the card can hold, which comes to "
            f"{byte_size(pool)}, and {byte_size(free)} is free. Ask for less."
        )
