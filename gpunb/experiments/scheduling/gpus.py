"""`Gpu`: what the simulator needs to know of a card."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpunb import display
from gpunb.display import byte_size, counted
from gpunb.errors import InputError

VERSION = 1
WARP = 32
PARTITIONS = 4  # of an SM, each with a quarter of its registers and warp slots
MOST_THREADS = 1024
MOST_REGISTERS = 255
REGISTER_GRANULE = 256
# CUDA starts with a pool of this much local memory for every thread that the card can hold.
FIRST_LOCAL_BYTES = 1024
SINGLY, IN_PAIRS, BY_GPC = "singly", "in pairs", "by GPC"

Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, repr=False)
class Gpu(display.Described):
    """Sizes are in bytes."""

    name: str
    order: tuple[int, ...]  # the SMs, as ties are broken
    blocks_per_sm: int
    warps_per_sm: int
    carveouts: tuple[int, ...]  # the sizes that an SM's shared memory can have
    shared_reserve: int = 1024  # of each block
    shared_granule: int = 128
    registers_per_sm: int = 65536
    highest_priority: int = -5
    most_kernels: int = 128
    channels: int | None = None  # that the streams share; None if that is not modelled
    carveout_per_tpc: bool = True  # or else each SM has its own
    roomy_carveouts: bool = False  # an idle SM gets a larger one than its kernel needs
    shared_wraps: bool = False  # the end of shared memory adjoins its start
    numbering: str = SINGLY  # how block indices are dealt to the SMs that were chosen
    # The standard deviation of when SMs begin to report blocks that end together, in reports.
    # None: SMs are released whole, one after another.
    release_spread: float | None = None
    tpcs: Groups = ()
    gpcs: Groups = ()  # in the order of their turns; none if unknown
    lone: Groups = ()  # SMs outside the GPCs' turns

    def __post_init__(self) -> None:
        if strangers := {sm for tpc in self.tpcs for sm in tpc}.difference(self.order):
            raise InputError(f"`tpcs` holds SM {min(strangers)}, which `order` lacks.")
        grouped = sorted(sm for group in (*self.gpcs, *self.lone) for sm in group)
        if self.numbering == BY_GPC and grouped != sorted(self.order):
            raise InputError("To number blocks by GPC, `gpcs` and `lone` must hold each SM once.")

    @property
    def sms(self) -> int:
        return len(self.order)

    @property
    def shared_per_block(self) -> int:
        return self.carveouts[-1] - self.shared_reserve

    @property
    def thread_slots(self) -> int:
        return self.sms * self.warps_per_sm * WARP

    def describe(self) -> tuple[str, dict[str, str]]:
        sizes = ", ".join(str(size // 2**10) for size in self.carveouts)
        gpcs = ", ".join(str(len(gpc)) for gpc in self.gpcs)
        return f"Block scheduling on {self.name}", {
            "SMs": f"{self.sms}, each with {self.blocks_per_sm} blocks, {self.warps_per_sm} warps, "
            f"{self.registers_per_sm:,} registers and {byte_size(self.carveouts[-1])} shared",
            "carve-outs": f"{sizes} KiB, for each {'TPC' if self.carveout_per_tpc else 'SM'}",
            "ties go to": ", ".join(map(str, self.order[:12])) + ", …" * (self.sms > 12),
            "blocks are numbered": self.numbering,
            "GPCs": f"of {gpcs} SMs, and {counted(sum(map(len, self.lone)), 'lone SM')}"
            if gpcs
            else "unknown",
            "queue": f"{self.most_kernels} kernels; priorities 0 to {self.highest_priority}",
        }

    def to_frame(self) -> pd.DataFrame:
        """A row for each field, with its value as JSON. `from_frame` reads it back."""
        rows = [
            (key, json.dumps(value, default=int)) for key, value in dataclasses.asdict(self).items()
        ]
        return pd.DataFrame(rows, columns=["field", "value"]).assign(gpu_version=VERSION)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> "Gpu":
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
