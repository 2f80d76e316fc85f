"""Builds `probe.cu` with the registers and the local memory that a kernel is to have."""

from pathlib import Path
from typing import Any

from gpunb.cuda.compiler import load_module
from gpunb.cuda.structs import struct_type

SOURCE = Path(__file__).with_name("probe.cu")
STAMP = struct_type("Stamp", SOURCE)
# The compiler takes no cap below this. Without ballast, the probe needs at most _BARE.
_LOWEST_CAP, _BARE = 24, 16
# With this many fewer live values than its cap, the probe reaches the cap and spills nothing.
# Which it is depends on the compiler.
OWN_REGISTERS = (4, 5, 6, 7, 8)


def build_of(registers: int, local: int, own: int) -> tuple[list[str], dict[str, int]]:
    """The compiler's flags and defines."""
    cap = max(registers, _LOWEST_CAP)
    live = cap - own if registers > _BARE else 0
    return [f"--maxrregcount={cap}"], {"LIVE_VALUES": live, "LOCAL_WORDS": -(-local // 4)}


def probe(registers: int, local: int = 0) -> Any:
    """Loaded on the current device. Its `num_regs` and `local_size_bytes` are what it got."""

    def load(local: int, own: int) -> Any:
        flags, defines = build_of(registers, local, own)
        return load_module(SOURCE, *flags, **defines).get_function("probe")

    unspilled = (own for own in OWN_REGISTERS if not load(0, own).local_size_bytes)
    return load(local, next(unspilled, OWN_REGISTERS[-1]))
