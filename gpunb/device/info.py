"""A snapshot of the device and the software, as it goes into every record."""

import copy
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from gpunb import display
from gpunb.cuda import driver
from gpunb.device import host
from gpunb.device.monitor import Monitor
from gpunb.device.selection import Device, resolve_device
from gpunb.privacy import scrub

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


@dataclass(frozen=True, repr=False)
class DeviceInfo(display.Described):
    """The fields of `to_dict()` are attributes too."""

    _fields: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(name)
        return self._fields[name]

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._fields)

    def describe(self) -> tuple[str, dict[str, str]]:
        fields = self.to_dict()
        kind, name, problem = fields.pop("kind"), fields.pop("name"), fields.pop("problem")
        rows = {"no GPU because": problem["cause"], "remedy": problem["remedy"]} if problem else {}
        fields["packages"] = [" ".join(package) for package in fields["packages"].items()]
        for key, value in fields.items():
            if kind == "gpu" or key not in GPU_FIELDS:
                rows.update([display.labelled(key, value)])
        return f"{kind.upper()}: {name}", rows


def device_info(device: str | Device = "auto") -> DeviceInfo:
    """Describe a device. Every field is always present, and None where it is unknown."""
    chosen = resolve_device(device)
    fields: dict[str, Any] = {"kind": chosen.kind, "name": chosen.name}
    fields |= dict.fromkeys(GPU_FIELDS)
    if chosen.is_gpu:
        with chosen.use():
            fields |= _describe_card(chosen)
    fields |= host.describe_host()
    fields["packages"] = host.package_versions()
    fields["problem"] = scrub(asdict(chosen.problem)) if chosen.problem else None
    return DeviceInfo(fields)


def monitor_for(card: Device) -> Monitor:
    return Monitor(card.uuid, card.xp.cuda.Device(card.ordinal).pci_bus_id)


def _describe_card(card: Device) -> dict[str, Any]:
    from cuda.bindings.driver import CUdevice_attribute
    from cupy_backends.cuda.libs import nvrtc

    def attribute(name: str) -> int | None:
        code = getattr(CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _or_none(lambda: driver.call("cuDeviceGetAttribute", code, card.ordinal))

    runtime = card.xp.cuda.runtime
    bus_bits, kilohertz = attribute("GLOBAL_MEMORY_BUS_WIDTH"), attribute("MEMORY_CLOCK_RATE")
    # Memory makes two transfers a clock.
    peak = 2e3 * kilohertz * bus_bits / 8 if bus_bits and kilohertz else None
    return {
        "uuid": card.uuid,
        "pci_bus": card.xp.cuda.Device().pci_bus_id,
        "compute_capability": "{}.{}".format(*card.capability),
        "sm_count": attribute("MULTIPROCESSOR_COUNT"),
        "l2_bytes": attribute("L2_CACHE_SIZE"),
        # This also makes the context that the count of other processes allows for.
        "memory_visible_bytes": _or_none(lambda: runtime.memGetInfo()[1]),
        "memory_bus_bits": bus_bits,
        "peak_bytes_per_second": peak,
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
