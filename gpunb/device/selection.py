"""Turns a `device` argument into the device that will do the work."""

import contextlib
import ctypes
import functools
import platform
import re
import uuid
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np

from gpunb.device.diagnosis import Problem, card_problem, diagnose, driver_library, inspect_stack
from gpunb.errors import DeviceError

_NO_HARDWARE = {"no-driver", "no-card", "container", "hidden"}
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


@dataclass(frozen=True)
class Device:
    """A GPU or the CPU, as `resolve_device` chose it. Every `device` argument accepts one.

    Attributes:
        kind: "gpu" or "cpu".
        name: The model, such as "NVIDIA H100 80GB HBM3".
        ordinal: The card's number in CUDA, among the cards that this process can see.
        uuid: The card's UUID, which starts with "GPU-". None for the CPU.
        capability: The card's compute capability, such as (9, 0).
        problem: Why "auto" fell back to the CPU, with `.code`, `.cause` and `.remedy`; or None.
        is_slice: Whether it is a slice of a card that MIG divides.

    Example:
        >>> card = resolve_device("auto")
        >>> with card.use():
        ...     x = card.xp.ones(1000)
        ...     card.synchronize()
    """

    kind: Literal["cpu", "gpu"]
    name: str
    ordinal: int = 0
    uuid: str | None = None
    capability: tuple[int, int] = (0, 0)
    problem: Problem | None = None
    is_slice: bool = False

    @property
    def is_gpu(self) -> bool:
        """Whether it is a GPU."""
        return self.kind == "gpu"

    @property
    def xp(self) -> ModuleType:
        """The array library for this device: CuPy or NumPy."""
        if not self.is_gpu:
            return np
        import cupy

        return cupy

    def use(self) -> contextlib.AbstractContextManager[Any]:
        """Make this the current CUDA device for a `with` block. For the CPU it does nothing.

        Returns:
            A context manager, which restores the previous device on leaving.

        Example:
            >>> card = resolve_device("auto")
            >>> with card.use():
            ...     x = card.xp.ones(1000)
        """
        return self.xp.cuda.Device(self.ordinal) if self.is_gpu else contextlib.nullcontext()

    def synchronize(self) -> None:
        """Wait until all queued work is done. Call it within `use()`. The CPU has none to wait for.

        Example:
            >>> card = resolve_device("auto")
            >>> with card.use():
            ...     card.synchronize()
        """
        if self.is_gpu:
            self.xp.cuda.runtime.deviceSynchronize()

    def __str__(self) -> str:
        if self.is_gpu:
            return self.name
        return f"the CPU ({self.name})" + (", as no GPU is usable" if self.problem else "")


def resolve_device(device: "str | Device" = "auto") -> Device:
    """Choose the device that a `device` argument names.

    Args:
        device: "auto" is CuPy's current GPU if it is usable, and otherwise the CPU, with a warning
            if a GPU is present. "gpu" insists on that GPU, and "cpu" on the CPU. "gpu:1" names a
            card by its CUDA ordinal, and "gpu:<UUID>" by its UUID or the start of it. A `Device`
            is returned as it is.

    Returns:
        A `Device`.

    Raises:
        DeviceError: If the text is none of these, or the GPU asked for cannot be used. The message
            gives the cause and the remedy.

    Example:
        >>> resolve_device("cpu").xp.__name__
        'numpy'
    """
    if isinstance(device, Device):
        return device
    match = re.fullmatch(r"(auto|cpu|gpu)|gpu:(\S+)", str(device).strip().lower())
    if not match:
        raise DeviceError(
            f'device must be "auto", "cpu", "gpu", "gpu:1" or "gpu:<UUID>", not {device!r}.'
        )
    if match[1] == "cpu":
        return Device("cpu", cpu_name())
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
    return Device("cpu", cpu_name(), problem=problem)


def require_gpu(device: "str | Device", purpose: str) -> Device:
    """As `resolve_device`, but the CPU raises a `DeviceError` that starts with `purpose`."""
    card = resolve_device(device)
    if not card.is_gpu:
        remedy = card.problem or 'Pass device="gpu".'
        raise DeviceError(f"{purpose} needs a GPU. {remedy}")
    return card


def require_whole_card(device: Device, purpose: str) -> None:
    """Raises a `DeviceError` that starts with `purpose` if the device is a MIG slice."""
    if device.is_slice:
        raise DeviceError(
            f"{purpose} needs a whole card, but {device.name} is a MIG slice, which shares its "
            "clocks and power with others. Choose a card on which MIG is off."
        )


@functools.cache
def cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def choose_card(cards: tuple[Device, ...], selector: str) -> Device:
    """`selector` is a CUDA ordinal, or a UUID or its start."""
    selector = selector.strip().lower().removeprefix("gpu:")
    if "," in selector or selector == "all":
        raise DeviceError(f"gpu:{selector} names several cards, and a run uses one. Choose one.")
    if selector.isdecimal() and len(selector) < 8:  # Eight digits are the start of a UUID.
        chosen = [card for card in cards if card.ordinal == int(selector)]
    else:
        start = "GPU-" + selector.removeprefix("gpu-").removeprefix("mig-")
        chosen = [card for card in cards if str(card.uuid).startswith(start)]
    if len(chosen) != 1:
        listing = "; ".join(f"gpu:{card.ordinal} is {card.name}, {card.uuid}" for card in cards)
        advice = f"Choose one: {listing}." if cards else "There is none here; see `gpunb info`."
        raise DeviceError(f"gpu:{selector} matches {len(chosen)} cards. {advice}")
    return chosen[0]


@functools.cache
def visible_cards() -> tuple[Device, ...]:
    """Asks the driver alone, so it needs no CuPy and makes no context on any card."""
    library, count = driver_library(), ctypes.c_int()
    if library is None or library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    return tuple(_card(library, ordinal) for ordinal in range(count.value))


def _card(library: ctypes.CDLL, ordinal: int) -> Device:
    handle, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name, raw = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    # The first version of this call gives the whole card's UUID even for a slice.
    get_uuid = getattr(library, "cuDeviceGetUuid_v2", library.cuDeviceGetUuid)
    statuses = [
        library.cuDeviceGet(ctypes.byref(handle), ordinal),
        library.cuDeviceGetName(name, len(name), handle),
        get_uuid(raw, handle),
    ]
    for part, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
        statuses.append(library.cuDeviceGetAttribute(ctypes.byref(part), attribute, handle))
    if any(statuses):
        raise DeviceError(f"gpu:{ordinal} answers with CUDA error {max(statuses)}. See nvidia-smi.")
    return Device(
        "gpu",
        name.value.decode(),
        ordinal,
        f"GPU-{uuid.UUID(bytes=raw.raw)}",
        (major.value, minor.value),
        is_slice=b" MIG " in name.value,
    )


def _current_ordinal() -> int:
    import cupy

    return int(cupy.cuda.runtime.getDevice())
