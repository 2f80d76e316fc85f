"""Scenarios, which are lists of kernels in launch order: how they are made, read and checked."""

import contextlib
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpunb.errors import InputError, real_number, suggest, whole_number
from gpunb.experiments.scheduling.gpu_spec import PARTITIONS, WARP, Gpu

Scenario: TypeAlias = Iterable[Mapping[str, Any]] | pd.DataFrame
MOST_KERNELS = 2_000
MOST_BLOCKS = 1_000_000
MOST_THREADS = 1024
MOST_REGISTERS = 255
REGISTER_GRANULE = 256
MOST_LOCAL_BYTES = 512 * 2**10
NANOSECONDS = 10**9
_LONGEST = 3600.0  # so that no sum of nanoseconds overflows
_REQUIRED = ("blocks", "threads", "duration")
_DEFAULTS = {"registers": 32, "shared": 0, "priority": 0, "local": 0, "local_pool": 0}
KEYS = (*_REQUIRED, *_DEFAULTS, "stream", "last_block_duration", "carveout", "name")
# A scenario may carry the results of an earlier run, as published ones do.
_RESULT_KEY = re.compile(r"sm|(start|end|launch_call)(_s)?|reported_\w+")


@dataclass(frozen=True)
class Kernel:
    """One launch of a scenario, checked against a card's limits."""

    threads: int
    registers: int
    shared: int
    local: int  # bytes for each thread
    carveout: int | None  # percent
    stream: int  # from 0, in the order of first use
    priority: int
    durations: np.ndarray  # of each block, in nanoseconds

    @property
    def blocks(self) -> int:
        return len(self.durations)

    @property
    def warps(self) -> int:
        return -(-self.threads // WARP)

    @property
    def registers_per_warp(self) -> int:
        return rounded_up(WARP * self.registers, REGISTER_GRANULE)

    def warps_by_registers(self, gpu: Gpu) -> int:
        """How many of its warps an empty SM has registers for."""
        return gpu.registers_per_sm // PARTITIONS // self.registers_per_warp * PARTITIONS


def rounded_up(value: int, granule: int) -> int:
    return -(-value // granule) * granule


def entries_of(scenario: Scenario) -> list[dict[str, Any]]:
    """A dict for each kernel. Keys without a value, such as a table's empty cells, are dropped."""
    rows: Any = scenario.to_dict("records") if isinstance(scenario, pd.DataFrame) else scenario
    if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        raise InputError(
            f"kernels must be a list of dicts, not {type(rows).__name__}. "
            'Try [{"blocks": 8, "threads": 256, "duration": 0.005}].'
        )
    entries = []
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputError(f"Kernel {index} must be a dict, not {type(row).__name__}.")
        if index == MOST_KERNELS:
            raise InputError(f"A scenario may have {MOST_KERNELS:,} kernels at most.")
        entries.append({k: _plain(k, v) for k, v in row.items() if pd.isna(v) is not True})
    if not entries:
        raise InputError("The scenario has no kernels.")
    return entries


def _plain(key: str, value: Any) -> Any:
    """As Python's own types, with a grid's dimensions multiplied out."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if key in ("blocks", "threads") and isinstance(value, tuple | list) and value:
        return math.prod(whole_number(key, dimension, 1) for dimension in value)
    if str(key).endswith("duration") and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value)  # YAML reads 5e-3 as text.
    return list(value) if isinstance(value, Iterator) else value


def read_scenario(scenario: Scenario, gpu: Gpu) -> list[Kernel]:
    """Refuses a launch that the card could not make, naming the limit that it breaks."""
    kernels, blocks_left, streams = [], MOST_BLOCKS, dict[object, int]()
    for index, entry in enumerate(entries_of(scenario)):
        try:
            if not isinstance(label := entry.get("stream", object()), Hashable):
                raise InputError(f"stream must be a number or a name, not {label!r}.")
            stream = streams.setdefault(label, len(streams))
            kernels.append(_kernel(entry, stream, gpu, blocks_left))
        except InputError as error:
            raise InputError(f"Kernel {index}: {error}") from None
        blocks_left -= kernels[-1].blocks
    return kernels


def same_launches(one: Scenario, other: Scenario, gpu: Gpu) -> bool:
    """Names, the labels of streams, and defaults that are written out make no difference."""
    first, second = (
        [vars(k) | {"durations": k.durations.tolist()} for k in read_scenario(each, gpu)]
        for each in (one, other)
    )
    return first == second


def _kernel(entry: dict[str, Any], stream: int, gpu: Gpu, blocks_left: int) -> Kernel:
    for key in entry:
        if key not in KEYS and not _RESULT_KEY.fullmatch(str(key)):
            raise InputError(f"{key!r} is not a key of a kernel. {suggest(key, KEYS)}")
    if missing := [key for key in _REQUIRED if key not in entry]:
        raise InputError(f"it lacks {missing[0]!r}.")
    given = _DEFAULTS | entry

    def count(key: str, least: int, most: int, limit: str) -> int:
        value = given[key]
        whole = int(value) if isinstance(value, float) and value.is_integer() else value
        if (whole := whole_number(key, whole, least)) > most:
            raise InputError(f"{key} is {whole:,}, but {limit.format(f'{most:,}')}.")
        return whole

    blocks = count("blocks", 1, blocks_left, f"a scenario may have {MOST_BLOCKS:,} blocks in all")
    pool = count("local_pool", 0, MOST_LOCAL_BYTES * gpu.thread_slots, "the limit is {} bytes")
    local = count("local", 0, MOST_LOCAL_BYTES, "a thread may have {} bytes of local memory")
    if (priority := given["priority"]) not in list(range(gpu.highest_priority, 1)):
        raise InputError(
            f"priority is {priority!r}, but priorities go from 0 down to {gpu.highest_priority}, "
            "which is the highest."
        )
    kernel = Kernel(
        count("threads", 1, MOST_THREADS, "a block may have {} threads"),
        count("registers", 1, MOST_REGISTERS, "a thread may have {} registers"),
        count("shared", 0, gpu.shared_per_block, "a block may have {} bytes of it on this card"),
        max(local, -(-pool // gpu.thread_slots)),
        count("carveout", 0, 100, "it is in percent") if "carveout" in given else None,
        stream,
        int(priority),
        _durations(given, blocks),
    )
    if kernel.warps > (most := kernel.warps_by_registers(gpu)):
        raise InputError(
            f"an SM's {gpu.registers_per_sm:,} registers hold {most * WARP} threads of "
            f"{kernel.registers} registers, not {kernel.threads}. Use fewer of either."
        )
    return kernel


def _durations(given: dict[str, Any], blocks: int) -> np.ndarray:
    def seconds(key: str, value: object) -> float:
        return real_number(key, value, 1 / NANOSECONDS, _LONGEST)

    duration = given["duration"]
    if isinstance(duration, Iterable) and not isinstance(duration, str):
        each = np.array([seconds("duration", value) for value in duration])
        if len(each) != blocks:
            raise InputError(f"it has {blocks:,} blocks, but {len(each):,} durations.")
    else:
        each = np.full(blocks, seconds("duration", duration))
    if "last_block_duration" in given:
        each[-1] = seconds("last_block_duration", given["last_block_duration"])
    return np.rint(each * NANOSECONDS).astype(np.int64)


def block_table(
    kernels: Sequence[Kernel], sms: ArrayLike, starts: np.ndarray, ends: np.ndarray
) -> pd.DataFrame:
    """The columns that traces and simulations have in common, from nanoseconds."""
    counts = [kernel.blocks for kernel in kernels]
    return pd.DataFrame(
        {
            "kernel": np.repeat(np.arange(len(kernels)), counts),
            "block": np.concatenate([np.arange(count) for count in counts]),
            "sm": np.asarray(sms, np.int64),
            "start": (starts - starts.min()) / NANOSECONDS,
            "end": (ends - starts.min()) / NANOSECONDS,
        }
    )


def kernel_of(
    function: Any,
    *,
    blocks: int | Sequence[int],
    threads: int | Sequence[int],
    duration: float | Sequence[float],
    shared: int = 0,
    **more: Any,
) -> dict[str, Any]:
    """Describe a launch of a compiled CuPy kernel, for use in a scenario.

    The name, registers, static shared memory, local memory and preferred carve-out are read from
    the compiled code, which needs a GPU. The kernel is not launched.

    Args:
        function: A `cupy.RawKernel`, or a function of a `cupy.RawModule`.
        blocks: The blocks of the grid, as a count or as dimensions.
        threads: The threads of a block, as a count or as dimensions.
        duration: The seconds that one block runs, or a list with a time for each block.
        shared: The launch's dynamic shared memory, in bytes. The static bytes are added to it.
        more: Other keys of a kernel, such as `stream` and `priority`. `simulate` lists them.

    Returns:
        A dict, to put in the list that `simulate`, `trace` and `will_overlap` take.

    Raises:
        InputError: If `function` is not a compiled CuPy kernel.

    Example:
        >>> import cupy
        >>> fill = cupy.RawKernel('extern "C" __global__ void fill(int* x) { *x = 1; }', "fill")
        >>> kernel_of(fill, blocks=32, threads=256, duration=0.005)["name"]
        'fill'
    """
    if not hasattr(type(function), "attributes"):
        raise InputError(
            f"kernel_of takes a cupy.RawKernel, or a function of a cupy.RawModule, not "
            f"{type(function).__name__}. Otherwise write the dict yourself."
        )
    found = function.attributes
    kernel = {
        "name": function.name,
        "blocks": blocks,
        "threads": threads,
        "registers": found["num_regs"],
        "shared": found["shared_size_bytes"] + shared,
        "local": found["local_size_bytes"],
        "duration": duration,
    }
    carveout = found["preferred_shared_memory_carveout"]
    return kernel | ({"carveout": carveout} if carveout >= 0 else {}) | more
