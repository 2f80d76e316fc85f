"""Describes the card, the host and the software, as they go into every record.

Nothing that is gathered about the host identifies a person or a machine.
"""

import contextlib
import copy
import os
import platform
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

import pynvml

from gpunb import display
from gpunb.cuda import driver
from gpunb.device.diagnosis import installed_cupy_builds
from gpunb.device.host_memory import host_memory
from gpunb.device.selection import Device, cpu_name, resolve_device
from gpunb.privacy import scrub
from gpunb.version import __version__

GPU_FIELDS = (
    "uuid",
    "pci_bus",
    "compute_capability",
    "sm_count",
    "l2_bytes",
    "memory_physical_bytes",
    "memory_visible_bytes",
    "memory_bus_bits",
    "peak_bytes_per_second",
    "sm_clock_hz",
    "sm_clock_max_hz",
    "memory_clock_hz",
    "memory_clock_max_hz",
    "power_limit_watts",
    "temperature_celsius",
    "throttle_reasons",
    "mig_enabled",
    "other_processes",
    "driver_version",
    "driver_cuda_version",
    "runtime_version",
    "nvrtc_version",
)

# NVML has no flag for locked clocks. It may give a user's setting as the reason for them, but
# clocks can be locked without that, so the reason's absence proves nothing.
LOCKED_CLOCKS = "application clocks"
POWER_CAP = "power cap"
OVERLOADS = {"hardware slowdown", "software thermal", "hardware thermal", "power brake"}
_THROTTLE_REASONS = {
    0x2: LOCKED_CLOCKS,
    0x4: POWER_CAP,
    0x8: "hardware slowdown",
    0x10: "sync boost",
    0x20: "software thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
    0x100: "display clocks",
}
_INSTANT_POWER = 186  # NVML_FI_DEV_POWER_INSTANT, which older bindings lack

_PACKAGES = (
    "numpy pandas altair papermill ipykernel nvidia-ml-py cuda-bindings torch triton faiss-cpu"
)


@dataclass(frozen=True, repr=False)
class DeviceInfo(display.Described):
    """What `device_info` found. Every field is always present, and None where it is unknown.

    Attributes:
        kind: "gpu" or "cpu".
        name: The device's model.
        uuid, pci_bus: Which card it is.
        compute_capability: As text, such as "9.0".
        sm_count: The number of streaming multiprocessors (SMs).
        l2_bytes: The size of the L2 cache.
        memory_physical_bytes, memory_visible_bytes: The card's memory, and the part that CUDA sees.
        memory_bus_bits, peak_bytes_per_second: The bus's width, and the bandwidth that it implies.
        sm_clock_hz, sm_clock_max_hz: The SM clock at that moment, and at its highest.
        memory_clock_hz, memory_clock_max_hz: The same for the memory.
        power_limit_watts, temperature_celsius: As the driver reports them.
        throttle_reasons: What was holding the clocks down, such as ["power cap"].
        mig_enabled: Whether the card is divided by MIG.
        other_processes: How many other processes were using the card.
        driver_version, driver_cuda_version: The driver, and the newest CUDA that it runs.
        runtime_version, nvrtc_version: The CUDA runtime, and the compiler of the kernels.
        cpu, cpu_count, host_memory_bytes: The host's processor, and its usable cores and memory.
        system, python: The operating system with its architecture, and Python's version.
        packages: The versions of the installed packages that can affect a time, by name.
        problem: Why "auto" fell back to the CPU: a dict of "code", "cause" and "remedy".

    Example:
        >>> device_info("cpu").sm_count is None
        True
    """

    _fields: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(name)
        return self._fields[name]

    def to_dict(self) -> dict[str, Any]:
        """A copy of all the fields, in JSON's types."""
        return copy.deepcopy(self._fields)

    def describe(self) -> tuple[str, dict[str, str]]:
        """The title and the rows of text that a notebook displays."""
        fields = self.to_dict()
        kind, name, problem = fields.pop("kind"), fields.pop("name"), fields.pop("problem")
        rows = {"no GPU because": problem["cause"], "remedy": problem["remedy"]} if problem else {}
        fields["packages"] = [" ".join(package) for package in fields["packages"].items()]
        for key, value in fields.items():
            if kind == "gpu" or key not in GPU_FIELDS:
                rows.update([display.labelled(key, value)])
        return f"{kind.upper()}: {name}", rows


def device_info(device: str | Device = "auto") -> DeviceInfo:
    """Describe a device, its host and the installed software.

    Args:
        device: "auto" (a GPU if one is usable, otherwise the CPU), "cpu", "gpu", "gpu:1",
            "gpu:<UUID>" or a `Device`.

    Returns:
        A `DeviceInfo`, which displays as a table. If "auto" found no usable GPU, its `.problem`
        says why, and what would mend it.

    Raises:
        DeviceError: If the GPU asked for cannot be used.

    Example:
        >>> device_info("cpu").kind
        'cpu'
    """
    chosen = resolve_device(device)
    fields: dict[str, Any] = {"kind": chosen.kind, "name": chosen.name}
    fields |= dict.fromkeys(GPU_FIELDS)
    if chosen.is_gpu:
        with chosen.use():
            fields |= _describe_card(chosen)
    fields |= _describe_host()
    fields["packages"] = _package_versions()
    fields["problem"] = scrub(asdict(chosen.problem)) if chosen.problem else None
    return DeviceInfo(fields)


def attribute(card: Device, name: str) -> int | None:
    from cuda.bindings.driver import CUdevice_attribute

    code = getattr(CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return _or_none(lambda: driver.call("cuDeviceGetAttribute", code, card.ordinal))


def peak_bandwidth(card: Device) -> float | None:
    bus_bits = attribute(card, "GLOBAL_MEMORY_BUS_WIDTH")
    kilohertz = attribute(card, "MEMORY_CLOCK_RATE")
    # Memory makes two transfers a clock.
    return 2e3 * kilohertz * bus_bits / 8 if bus_bits and kilohertz else None


def _describe_card(card: Device) -> dict[str, Any]:
    from cupy_backends.cuda.libs import nvrtc

    runtime = card.xp.cuda.runtime
    return {
        "uuid": card.uuid,
        "pci_bus": card.xp.cuda.Device().pci_bus_id,
        "compute_capability": "{}.{}".format(*card.capability),
        "sm_count": attribute(card, "MULTIPROCESSOR_COUNT"),
        "l2_bytes": attribute(card, "L2_CACHE_SIZE"),
        # This also makes the context that the count of other processes allows for.
        "memory_visible_bytes": _or_none(lambda: runtime.memGetInfo()[1]),
        "memory_bus_bits": attribute(card, "GLOBAL_MEMORY_BUS_WIDTH"),
        "peak_bytes_per_second": peak_bandwidth(card),
        "driver_cuda_version": _or_none(lambda: _dotted(runtime.driverGetVersion())),
        "runtime_version": _or_none(lambda: _dotted(runtime.runtimeGetVersion())),
        "nvrtc_version": _or_none(lambda: "{}.{}".format(*nvrtc.getVersion())),
    } | monitor_for(card).describe()


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _or_none(query: Callable[[], Any]) -> Any:
    try:
        return query()
    except RuntimeError:
        return None


def _ask(function: str, *arguments: Any) -> Any:
    try:
        return getattr(pynvml, function)(*arguments)
    except (pynvml.NVMLError, AttributeError):
        return None


def _scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor


class Monitor:
    """Asks NVML about one card. Whatever the driver refuses to tell is None.

    The card is found by its UUID or its bus, since NVML numbers cards differently from CUDA.
    """

    def __init__(self, uuid: str | None, pci_bus: str) -> None:
        _ask("nvmlInit")
        self._handle = _ask("nvmlDeviceGetHandleByUUID", uuid)
        if self._handle is None:  # A MIG slice has a UUID of its own.
            self._handle = _ask("nvmlDeviceGetHandleByPciBusId", pci_bus)

    def _get(self, field: str, *arguments: Any) -> Any:
        if self._handle is None:
            return None
        return _ask(f"nvmlDeviceGet{field}", self._handle, *arguments)

    def sm_clock(self) -> float | None:
        return _scaled(self._get("ClockInfo", pynvml.NVML_CLOCK_SM), 1e6)

    def max_sm_clock(self) -> float | None:
        return _scaled(self._get("MaxClockInfo", pynvml.NVML_CLOCK_SM), 1e6)

    def power_limit(self) -> float | None:
        return _scaled(self._get("EnforcedPowerLimit"), 1e-3)

    def power(self) -> float | None:
        """The latest reading in watts. On newer cards the plain query averages a whole second."""
        fields = self._get("FieldValues", [_INSTANT_POWER])
        is_known = fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS
        return _scaled(fields[0].value.uiVal if is_known else self._get("PowerUsage"), 1e-3)

    def utilisation(self) -> float | None:
        """As nvidia-smi shows it: the share of the last moments in which any kernel ran."""
        rates = self._get("UtilizationRates")
        return None if rates is None else rates.gpu / 100

    def throttle_reasons(self) -> list[str] | None:
        mask = self._get("CurrentClocksEventReasons")
        if mask is None:  # The same query, under its name before driver 535.
            mask = self._get("CurrentClocksThrottleReasons")
        if mask is None:
            return None
        return [reason for bit, reason in _THROTTLE_REASONS.items() if mask & bit]

    def other_processes(self) -> int | None:
        """How many other processes use the card. This one must hold a context on it."""
        compute = self._get("ComputeRunningProcesses")
        if compute is None:
            return None
        pids = {process.pid for process in compute + (self._get("GraphicsRunningProcesses") or [])}
        # Not by pid: in a container NVML lists this process under the host's pid, or not at all.
        return len(pids) - 1 if pids else None

    def describe(self) -> dict[str, object]:
        memory, mig = self._get("MemoryInfo"), self._get("MigMode")
        return {
            "memory_physical_bytes": None if memory is None else memory.total,
            "sm_clock_hz": self.sm_clock(),
            "sm_clock_max_hz": self.max_sm_clock(),
            "memory_clock_hz": _scaled(self._get("ClockInfo", pynvml.NVML_CLOCK_MEM), 1e6),
            "memory_clock_max_hz": _scaled(self._get("MaxClockInfo", pynvml.NVML_CLOCK_MEM), 1e6),
            "power_limit_watts": self.power_limit(),
            "temperature_celsius": self._get("Temperature", pynvml.NVML_TEMPERATURE_GPU),
            "throttle_reasons": self.throttle_reasons(),
            "mig_enabled": None if mig is None else bool(mig[0]),
            "other_processes": self.other_processes(),
            "driver_version": _ask("nvmlSystemGetDriverVersion"),
        }


def _describe_host() -> dict[str, object]:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "cpu": cpu_name(),
        "cpu_count": usable,
        "host_memory_bytes": host_memory().total,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }


def _package_versions() -> dict[str, str]:
    versions = {"gpunb": __version__}
    for name in (*installed_cupy_builds(), *_PACKAGES.split()):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def monitor_for(card: Device) -> Monitor:
    return Monitor(card.uuid, card.xp.cuda.Device(card.ordinal).pci_bus_id)
