"""Turns a `device` argument into the device that will do the work."""

import contextlib
import functools
import re
import uuid
import warnings
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import numpy as np

from gpunb.cuda import driver
from gpunb.device import host
from gpunb.device.diagnosis import Problem, card_problem, diagnose, inspect_stack
from gpunb.errors import DeviceError

_NO_HARDWARE = {"no-driver", "no-card", "container", "hidden"}


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "gpu"]
    name: str
    ordinal: int = 0
    uuid: str | None = None
    capability: tuple[int, int] = (0, 0)
    problem: Problem | None = None  # why "auto" took the CPU

    @property
    def is_gpu(self) -> bool:
        return self.kind == "gpu"

    @property
    def xp(self) -> ModuleType:
        """The array library for this device: CuPy or NumPy."""
        if not self.is_gpu:
            return np
        import cupy

        return cupy

    def use(self) -> contextlib.AbstractContextManager[Any]:
        """Make this the current device, for a `with` block."""
        return self.xp.cuda.Device(self.ordinal) if self.is_gpu else contextlib.nullcontext()

    def __str__(self) -> str:
        if self.is_gpu:
            return self.name
        return f"the CPU ({self.name})" + (", as no GPU is usable" if self.problem else "")


def resolve_device(device: "str | Device" = "auto") -> Device:
    """Accepts "auto", "cpu", "gpu", "gpu:<CUDA ordinal>" and "gpu:<UUID, or its start>"."""
    if isinstance(device, Device):
        return device
    match = re.fullmatch(r"(auto|cpu|gpu)|gpu:(\S+)", str(device).strip().lower())
    if not match:
        raise DeviceError(
            f'device must be "auto", "cpu", "gpu", "gpu:1" or "gpu:<UUID>", not {device!r}.'
        )
    if match[1] == "cpu":
        return Device("cpu", host.cpu_name())
    problem = diagnose(inspect_stack())
    if not problem:
        card = choose_card(visible_cards(), match[2] or str(_current_ordinal()))
        problem = card_problem(card.name, card.capability)
        if not problem:
            return card
    if match[1] != "auto":
        raise DeviceError(f'device={device!r} cannot be used. {problem} Or pass device="cpu".')
    if problem.code not in _NO_HARDWARE:
        warnings.warn(f"Using the CPU although a GPU is present. {problem}", stacklevel=3)
    return Device("cpu", host.cpu_name(), problem=problem)


def choose_card(cards: tuple[Device, ...], selector: str) -> Device:
    if selector.isdecimal() and len(selector) < 8:  # Eight digits are the start of a UUID.
        chosen = [card for card in cards if card.ordinal == int(selector)]
    else:
        start = "GPU-" + selector.removeprefix("gpu-").removeprefix("mig-")
        chosen = [card for card in cards if str(card.uuid).startswith(start)]
    if len(chosen) != 1:
        listing = "; ".join(f"gpu:{card.ordinal} is {card.name}, {card.uuid}" for card in cards)
        raise DeviceError(f"gpu:{selector} matches {len(chosen)} cards. Choose one: {listing}.")
    return chosen[0]


@functools.cache
def visible_cards() -> tuple[Device, ...]:
    import cupy

    cards = []
    for ordinal in range(cupy.cuda.runtime.getDeviceCount()):
        properties = cupy.cuda.runtime.getDeviceProperties(ordinal)
        # CuPy reads the UUID as a C string, so it ends at the first zero byte.
        raw = driver.call("cuDeviceGetUuid", driver.call("cuDeviceGet", ordinal)).bytes
        capability = (properties["major"], properties["minor"])
        name = properties["name"].decode()
        cards.append(Device("gpu", name, ordinal, f"GPU-{uuid.UUID(bytes=raw)}", capability))
    return tuple(cards)


def _current_ordinal() -> int:
    import cupy

    return int(cupy.cuda.runtime.getDevice())
