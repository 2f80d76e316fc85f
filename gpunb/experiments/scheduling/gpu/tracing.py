"""`trace`: runs a scenario on the card, and records where and when each block ran."""

import dataclasses
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from gpunb.device import Device
from gpunb.device.selection import require_gpu
from gpunb.display import byte_size, quantity
from gpunb.errors import InputError
from gpunb.experiments.scheduling.gpu import launcher
from gpunb.experiments.scheduling.gpu_spec import FIRST_LOCAL_BYTES, Gpu
from gpunb.experiments.scheduling.scenario import (
    NANOSECONDS,
    Kernel,
    Scenario,
    block_table,
    read_scenario,
)
from gpunb.experiments.scheduling.simulator.dispatch import Simulation

LONGEST_BLOCK = 2.0
LONGEST_TRACE = 10.0
# The launches may take this share of the shortest block.
_LAUNCH_SHARE = 0.25
_TRIES = 3
Result = TypeVar("Result")
_CHILD_TIMEOUT = 120.0
_CHILD = """
import pathlib, pickle, sys
function, arguments = pickle.load(sys.stdin.buffer)
pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(function(*arguments)))
"""


def trace(kernels: Scenario, *, device: str | Device = "auto") -> pd.DataFrame:
    """Run a scenario on the GPU, and record where and when each block ran.

    Each kernel is played by a probe: a kernel of the same shape, in which one thread watches the
    GPU's global timer while the others wait. A probe has exactly the registers that were asked
    for, from 24 up. Below that it has 24, or about 16.

    After a warm-up, the launches are 30 µs apart. If the host stalls, the scenario is run again,
    three times at most. A scenario with over 1 KiB of local memory for a thread runs in a fresh
    process, because CUDA's pool of local memory stays grown.

    Args:
        kernels: A scenario, as for `simulate`. A launch cannot be interrupted, so a block may
            last 2 s and the whole scenario 10 s.
        device: The card, such as "gpu:1". "auto" takes the default GPU.

    Returns:
        A row for each block, with these columns.

        - `kernel`, `block`: the kernel's place in the scenario and the block's index, from 0.
        - `sm`: the streaming multiprocessor that ran the block.
        - `start`, `end`: seconds since the first block started.
        - `registers`, `local`: the registers and bytes of local memory that a thread really had.
        - `launched`: the seconds from the return of the first launch call to that of this one.
        - `source`, `device`: "gpu", and the card's name.

    Raises:
        DeviceError: If there is no GPU.
        InputError: If the scenario is impossible on this card, or would take too long.

    Warns:
        UserWarning: If the launches took over a quarter of the shortest block's time.

    Example:
        >>> blocks = trace([{"blocks": 8, "threads": 256, "duration": 0.005}])
        >>> len(blocks)
        8
    """
    card = require_gpu(device, "trace")
    with card.use():
        limits = launcher.limits_of(card)
        read = read_scenario(kernels, limits)
        _refuse_too_long(read, limits)
        launching = (len(read) - 1) * launcher.LAUNCH_GAP
        if _grows_the_pool(read):
            _refuse_too_large_a_pool(read, limits, card)
            blocks = in_fresh_process(_trace_here, read, card)  # A pool that has grown stays so.
        else:
            blocks = _trace_here(read, card)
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


def _trace_here(kernels: Sequence[Kernel], card: Device) -> pd.DataFrame:
    with card.use():
        launcher.launch([_warm_up(kernel) for kernel in kernels])
        for _ in range(_TRIES):
            launcher.rewind_scheduler(card)
            found = launcher.launch(kernels)
            on_time = found.returned[-1] < (len(kernels) + 2) * launcher.LAUNCH_GAP * 1.25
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


def _refuse_too_long(kernels: Sequence[Kernel], gpu: Gpu) -> None:
    """A launch cannot be interrupted."""
    for index, kernel in enumerate(kernels):
        if (longest := kernel.durations.max() / NANOSECONDS) > LONGEST_BLOCK:
            raise InputError(
                f"Kernel {index}: a block lasts {quantity(longest, 's')}, and trace takes up to "
                f"{LONGEST_BLOCK:g} s. Durations are in seconds; a few milliseconds are enough."
            )
    at_most = sum(k.durations.sum() / gpu.sms + k.durations.max() for k in kernels) / NANOSECONDS
    if at_most > LONGEST_TRACE:
        seconds = Simulation(kernels, gpu, 0).run()["end"].max()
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


def in_fresh_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function in a new process. `multiprocessing` would run the user's script again."""
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        child = subprocess.run(
            [sys.executable, "-P", "-c", _CHILD, answer],
            input=pickle.dumps((function, arguments)),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            capture_output=True,
            timeout=_CHILD_TIMEOUT,
            check=False,
        )
        if not answer.exists():
            last = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise RuntimeError(f"The fresh process failed with status {child.returncode}. {last}")
        return pickle.loads(answer.read_bytes())
