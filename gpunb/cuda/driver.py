"""The few driver services that CuPy does not wrap."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


def call(function: str, *arguments: Any) -> Any:
    """Call the CUDA driver by name. Returns its result or results, and raises on an error."""
    from cuda.bindings import driver

    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results if len(results) > 1 else next(iter(results), None)


def mapped_zeros(count: int, dtype: DTypeLike) -> np.ndarray:
    """Pinned host memory that kernels read and write in place, at `array.ctypes.data`."""
    import cupy

    size = count * np.dtype(dtype).itemsize
    flags = cupy.cuda.runtime.hostAllocPortable | cupy.cuda.runtime.hostAllocMapped
    memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size, flags), 0)
    array = np.frombuffer(memory, dtype, count)
    array[:] = 0
    return array


def capture_graph(stream: Any, launch: Callable[[], object]) -> Any:
    """The launches that `launch` makes on `stream`, as a CUDA graph. None of them runs yet."""
    stream.begin_capture()
    try:
        launch()
    finally:
        graph = stream.end_capture()
    return graph
