"""`Gpu`, which describes a card to the simulator, and the presets for five cards."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpunb import display
from gpunb.display import byte_size, counted
from gpunb.errors import InputError, suggest

VERSION = 1
WARP = 32
PARTITIONS = 4  # of an SM, each with a quarter of its registers and warp slots
# CUDA starts with a pool of this much local memory for every thread that the card can hold.
FIRST_LOCAL_BYTES = 1024
SINGLY, IN_PAIRS, BY_GPC = "singly", "in pairs", "by GPC"

Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, repr=False)
class Gpu(display.Described):
    """A card's limits and scheduling rules, as the simulator needs them.

    `learn_gpu` measures one, and `dataclasses.replace` makes a variant. Sizes are in bytes. An SM
    is a streaming multiprocessor, and a carve-out is the part of its L1 cache that serves as
    shared memory.

    Attributes:
        name: The card's name.
        order: Every SM's number, in the order of preference among SMs with equal room.
        blocks_per_sm: The most blocks that can be resident on one SM.
        warps_per_sm: The most warps that can be resident on one SM.
        carveouts: The sizes that a carve-out can have, in ascending order.
        shared_reserve: The shared memory that CUDA reserves for each block.
        shared_granule: The unit in which shared memory is allocated.
        registers_per_sm: The 32-bit registers of one SM.
        highest_priority: The most urgent priority. Priorities go from 0 down to this.
        most_kernels: The most kernels that can be queued or running at once.
        channels: The number of hardware work queues that streams share. None gives each stream
            its own.
        carveout_per_tpc: Whether both SMs of a TPC must have the same carve-out.
        roomy_carveouts: Whether an idle SM gets a larger carve-out than its kernel needs.
        shared_wraps: Whether free bytes at the end and the start of shared memory form one gap.
        numbering: How block indices are dealt to the chosen SMs: "singly", "in pairs" or "by GPC".
        release_spread: How unevenly SMs report blocks that end together. It is the standard
            deviation of an SM's delay, in units of the time to report one block. With None, each
            SM frees all such blocks at once, one SM after another.
        tpcs: The SMs of each texture processing cluster (TPC).
        gpcs: The SMs of each graphics processing cluster (GPC), in the order in which the GPCs
            get blocks. It is empty if they are unknown.
        lone: Groups of SMs that get blocks outside the rotation of the GPCs. An H100 has eight
            such SMs, on which no cluster of four or more blocks ever lands.

    Raises:
        InputError: If `tpcs`, `gpcs` or `lone` do not agree with `order`.

    Example:
        >>> small = Gpu("Small", (0, 1), blocks_per_sm=16, warps_per_sm=32, carveouts=(65536,))
        >>> small.thread_slots
        2048
    """

    name: str
    order: tuple[int, ...]
    blocks_per_sm: int
    warps_per_sm: int
    carveouts: tuple[int, ...]
    shared_reserve: int = 1024
    shared_granule: int = 128
    registers_per_sm: int = 65536
    highest_priority: int = -5
    most_kernels: int = 128
    channels: int | None = None
    carveout_per_tpc: bool = True
    roomy_carveouts: bool = False
    shared_wraps: bool = False
    numbering: str = SINGLY
    release_spread: float | None = None
    tpcs: Groups = ()
    gpcs: Groups = ()
    lone: Groups = ()

    def __post_init__(self) -> None:
        if strangers := {sm for tpc in self.tpcs for sm in tpc}.difference(self.order):
            raise InputError(f"`tpcs` holds SM {min(strangers)}, which `order` lacks.")
        grouped = sorted(sm for group in (*self.gpcs, *self.lone) for sm in group)
        if self.numbering == BY_GPC and grouped != sorted(self.order):
            raise InputError("To number blocks by GPC, `gpcs` and `lone` must hold each SM once.")

    @property
    def sms(self) -> int:
        """The number of streaming multiprocessors."""
        return len(self.order)

    @property
    def shared_per_block(self) -> int:
        """The most bytes of shared memory that one block can ask for."""
        return self.carveouts[-1] - self.shared_reserve

    @property
    def thread_slots(self) -> int:
        """The most threads that can be resident on the whole card."""
        return self.sms * self.warps_per_sm * WARP

    def describe(self) -> tuple[str, dict[str, str]]:
        """Put the card into words, as a notebook displays it.

        Returns:
            A title, and a dict of facts by their labels.

        Example:
            >>> Gpu("Small", (0, 1), 16, 32, (65536,)).describe()[0]
            'Block scheduling on Small'
        """
        sizes = ", ".join(str(size // 2**10) for size in self.carveouts)
        gpcs = ", ".join(str(len(gpc)) for gpc in self.gpcs)
        lone = counted(sum(map(len, self.lone)), "SM")
        owner = "texture processing cluster (TPC)" if self.carveout_per_tpc else "SM"
        numbering = {
            SINGLY: "one to each SM in turn",
            IN_PAIRS: "to the SMs in turn, in pairs",
            BY_GPC: "to one GPC after another",
        }
        return f"Block scheduling on {self.name}", {
            "streaming multiprocessors (SMs)": str(self.sms),
            "each SM holds": f"{self.blocks_per_sm} blocks, {self.warps_per_sm} warps, "
            f"{self.registers_per_sm:,} registers and {byte_size(self.carveouts[-1])} of shared "
            "memory",
            "graphics processing clusters (GPCs)": f"{len(self.gpcs)}, with {gpcs} SMs"
            + f"; {lone} served apart from them" * bool(self.lone)
            if gpcs
            else "unknown",
            "carve-outs of shared memory": f"{sizes} KiB, set for each {owner}",
            "order among SMs with equal room": ", ".join(map(str, self.order[:12]))
            + ", …" * (self.sms > 12),
            "block indices are dealt": numbering.get(self.numbering, self.numbering),
            "queue": f"{self.most_kernels} kernels; priorities 0 to {self.highest_priority}",
        }

    def to_frame(self) -> pd.DataFrame:
        """Turn the card into a table, which is what `run.add` stores.

        Returns:
            A row for each attribute, with the columns `field`, `value` (as JSON) and
            `gpu_version`, the version of this format.

        Example:
            >>> Gpu("Small", (0, 1), 16, 32, (65536,)).to_frame()["value"][1]
            '[0, 1]'
        """
        rows = [
            (key, json.dumps(value, default=int)) for key, value in dataclasses.asdict(self).items()
        ]
        return pd.DataFrame(rows, columns=["field", "value"]).assign(gpu_version=VERSION)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> "Gpu":
        """Read a card back from its table.

        Args:
            frame: The rows of one card, from `to_frame` or from a run's `table("gpu")`.

        Returns:
            The card.

        Raises:
            InputError: If the table is incomplete, holds several cards or is of a later version.

        Example:
            >>> small = Gpu("Small", (0, 1), 16, 32, (65536,))
            >>> Gpu.from_frame(small.to_frame()) == small
            True
        """
        if missing := [key for key in ("gpu_version", "field", "value") if key not in frame]:
            raise InputError(f"This is not the table of a Gpu: it lacks {missing[0]!r}.")
        if (frame["gpu_version"] > VERSION).any():
            raise InputError("This Gpu is from a later gpunb. Update gpunb to read it.")
        if frame["field"].duplicated().any():
            raise InputError("The table holds several cards. Select the rows of one.")
        values = dict(zip(frame["field"], frame["value"].fillna("null"), strict=True))
        names = [field.name for field in dataclasses.fields(cls)]
        if missing := [name for name in names if name not in values]:
            raise InputError(f"The table lacks the row of {missing[0]!r}. Select all its rows.")
        return cls(*(_as_tuples(json.loads(values[name])) for name in names))


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _kib(*sizes: int) -> tuple[int, ...]:
    return tuple(size * 2**10 for size in sizes)


def _evens_then_odds(start: int, stop: int) -> tuple[int, ...]:
    return (*range(start, stop, 2), *range(start + 1, stop, 2))


def _hopper_gpcs(*tpcs_of_each: int) -> Groups:
    """Hopper numbers its SMs by dealing TPCs to the GPCs in turn. SM 0's GPC is listed last.

    On an H100, for example, SMs 0, 1, 16, 17, 32, 33, 48 and 49 are one GPC.
    """
    owners = [
        gpc
        for turn in range(max(tpcs_of_each))
        for gpc, tpcs in enumerate(tpcs_of_each)
        if turn < tpcs
    ]
    gpcs = [
        tuple(sm for sm in range(2 * len(owners)) if owners[sm // 2] == gpc)
        for gpc in range(len(tpcs_of_each))
    ]
    return (*gpcs[1:], gpcs[0])


def _tpcs(sms: int) -> Groups:
    return tuple((sm, sm + 1) for sm in range(0, sms, 2))


def _older(name: str, sms: int, *limits: Any, numbering: str = IN_PAIRS) -> Gpu:
    gpu = Gpu(name, _evens_then_odds(0, sms), *limits)
    return dataclasses.replace(gpu, numbering=numbering, tpcs=_tpcs(sms))


_OLDER = (
    _older("V100", 80, 32, 64, _kib(0, 8, 16, 32, 64, 96), 0, 256, numbering=SINGLY),
    _older("RTX2080TI", 68, 16, 32, _kib(32, 64), 0, 256),
    _older("A100", 108, 32, 64, _kib(8, 16, 32, 64, 100, 132, 164)),
    _older("RTX3090", 82, 16, 48, _kib(8, 16, 32, 64, 100)),
)
H100 = Gpu(
    "H100",
    _evens_then_odds(124, 132) + _evens_then_odds(0, 124),
    32,
    64,
    _kib(8, 16, 32, 64, 100, 132, 164, 196, 228),
    channels=8,
    carveout_per_tpc=False,
    roomy_carveouts=True,
    shared_wraps=True,
    numbering=BY_GPC,
    release_spread=1.4,
    tpcs=_tpcs(132),
    gpcs=_hopper_gpcs(4, 8, 8, 8, 8, 8, 9, 9),
    lone=((124, 125, 126, 127), (128, 129, 130, 131)),
)
PRESETS = {gpu.name: gpu for gpu in (*_OLDER, H100)}


def resolve_gpu(gpu: str | Gpu) -> Gpu:
    if isinstance(gpu, Gpu):
        return gpu
    name = "".join(filter(str.isalnum, str(gpu))).upper()
    if name not in PRESETS:
        raise InputError(
            f"No preset is named {gpu!r}. {suggest(name, PRESETS)} "
            "For the card in hand, pass learn_gpu()."
        )
    return PRESETS[name]
