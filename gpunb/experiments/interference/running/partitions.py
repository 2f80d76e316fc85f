"""Streams on disjoint sets of SMs, through green contexts. L2 and memory stay shared."""

from typing import Any

from gpunb.cuda import driver
from gpunb.device import Device
from gpunb.errors import DeviceError


def split_streams(card: Device, sms: int) -> list[tuple[Any, int]]:
    """Two CuPy streams with their numbers of SMs, which are as near `sms` as the card allows.

    They last as long as the process.
    """
    try:
        with card.use():
            card.synchronize()  # This makes the primary context current.
            handle = driver.call("cuDeviceGet", card.ordinal)
            return [(_stream_on(card, handle, g), g.sm.smCount) for g in _two_groups(handle, sms)]
    except (RuntimeError, AttributeError) as error:  # Old bindings lack the names.
        raise DeviceError(
            f"The SMs of {card.name} cannot be split ({error}). That takes green contexts, "
            "whose streams came with CUDA 12.5 (driver 555). Update the driver, or use shared SMs."
        ) from None


def _two_groups(handle: Any, sms: int) -> list[Any]:
    from cuda.bindings.driver import CUdevResourceType

    kind = CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = driver.call("cuDeviceGetDevResource", handle, kind)
    # The driver rounds a request up, after which two groups may no longer fit.
    for request in range(sms, 0, -1):
        groups, count, _ = driver.call("cuDevSmResourceSplitByCount", 2, whole, 0, request)
        if count == 2:
            return list(groups)
    raise RuntimeError("it has too few for two groups")


def _stream_on(card: Device, handle: Any, group: Any) -> Any:
    from cuda.bindings.driver import CUgreenCtxCreate_flags, CUstream_flags

    description = driver.call("cuDevResourceGenerateDesc", [group], 1)
    flags = int(CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    context = driver.call("cuGreenCtxCreate", description, handle, flags)
    flags = int(CUstream_flags.CU_STREAM_NON_BLOCKING)
    address = int(driver.call("cuGreenCtxStreamCreate", context, flags, 0))
    cuda = card.xp.cuda
    if hasattr(cuda.Stream, "from_external"):  # CuPy 14 deprecates the other way.
        return cuda.Stream.from_external(_Foreign(address))
    return cuda.ExternalStream(address, card.ordinal)


class _Foreign:
    def __init__(self, address: int) -> None:
        self._address = address

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._address
