"""`kernel_of`: a scenario's kernel, from a compiled one."""

from collections.abc import Sequence
from typing import Any

from gpunb.errors import InputError


def kernel_of(
    function: Any,
    *,
    blocks: int | Sequence[int],
    threads: int | Sequence[int],
    duration: float | Sequence[float],
    shared: int = 0,
    **more: Any,
) -> dict[str, Any]:
    """The registers, shared and local memory and carve-out of a `cupy.RawKernel`, with a launch.

    blocks, threads: a count, or the dimensions that CuPy takes.
    duration: the seconds that one block runs.
    shared: the launch's dynamic bytes, to which the kernel's static ones are added.
    more: other keys of a kernel, such as `stream` and `priority`.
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
