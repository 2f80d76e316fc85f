"""A device's memory: how much is free, how much a call takes, and how to get some back."""

import contextlib
import gc
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from gpunb.device.host_memory import host_memory
from gpunb.device.selection import Device
from gpunb.display import Described, byte_size


@dataclass(frozen=True, repr=False)
class MemoryEstimate(Described):
    """The bytes that some work will need, part by part, beside the bytes that are available."""

    device: str
    parts: dict[str, int]
    available: int

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def describe(self) -> tuple[str, dict[str, str]]:
        title = (
            f"About {byte_size(self.total)} of {byte_size(self.available)} free on {self.device}"
        )
        return title, {name: byte_size(size) for name, size in self.parts.items()}


def free_bytes(device: Device) -> int:
    """The memory that can still be allocated on the device."""
    with device.use():
        return free_gpu_bytes() if device.is_gpu else host_memory().available


def free_gpu_bytes() -> int:
    """On the current card, within any limit set on CuPy's pool."""
    import cupy

    pool = cupy.get_default_memory_pool()
    free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
    return int(min(free, (pool.get_limit() or math.inf) - pool.used_bytes()))


def release_memory(device: Device) -> None:
    """Hand back the memory that CuPy and PyTorch have cached, so that either can use it."""
    gc.collect()
    if device.is_gpu:
        device.xp.get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()


def peak_gpu_memory(fn: Callable[[], object], ordinal: int) -> int:
    """The most bytes that one call holds beyond what was held before it."""
    if not (torch := _torch_on_gpu()):
        return _watch_cupy(fn).peak
    torch.cuda.reset_peak_memory_stats(ordinal)
    before = torch.cuda.memory_allocated(ordinal)
    return _watch_cupy(fn).peak + torch.cuda.max_memory_allocated(ordinal) - before


def peak_with_graphs(fn: Callable[[], object], ordinal: int) -> tuple[int, list[str]]:
    """`peak_gpu_memory`, with the pools of the CUDA graphs that the call replays, and a note.

    A replay allocates nothing: its memory was set aside when the graph was captured.
    """
    torch, pools = _torch_on_gpu(), set()

    def note_replay(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_name == "replay":
            graph = frame.f_locals.get("self")
            if isinstance(graph, torch.cuda.CUDAGraph):
                pools.add(tuple(graph.pool()))

    with contextlib.ExitStack() as stack:
        if torch and sys.getprofile() is None:
            stack.callback(sys.setprofile, None)
            sys.setprofile(note_replay)
        peak = peak_gpu_memory(fn, ordinal)
    held = sum(
        segment["total_size"]
        for segment in (torch.cuda.memory_snapshot() if pools else ())
        if segment["device"] == ordinal and tuple(segment.get("segment_pool_id", ())) in pools
    )
    if held:
        return peak + held, [
            f"The peak memory includes {byte_size(held)} in the pool of a CUDA graph, which holds "
            "it between calls too. Graphs that share a pool count it only once."
        ]
    if _names_cupy_graph(fn):
        return peak, [
            "The peak memory leaves out what a CuPy graph took when it was captured. Measure the "
            "function that was captured."
        ]
    return peak, []


def _names_cupy_graph(fn: Callable[[], object]) -> bool:
    """CuPy's launches cannot be watched, so this looks at what the function refers to."""
    import cupy

    named = [getattr(fn, "__self__", None)]
    with contextlib.suppress(TypeError, ValueError):  # no Python function, or an unset variable
        variables = inspect.getclosurevars(fn)
        named += [*variables.nonlocals.values(), *variables.globals.values()]
    return any(isinstance(value, cupy.cuda.Graph) for value in named)


def held_gpu_memory(ordinal: int) -> int:
    """The bytes of the arrays and tensors that exist now. `ordinal` must be the current card."""
    import cupy

    torch = _torch_on_gpu()
    tensors = torch.cuda.memory_allocated(ordinal) if torch else 0
    return cupy.get_default_memory_pool().used_bytes() + tensors


def count_gpu_allocations(fn: Callable[[], object]) -> int:
    """How often one call asks CuPy for GPU memory, even if the pool had it ready."""
    return _watch_cupy(fn).allocations


def _torch_on_gpu() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def _watch_cupy(fn: Callable[[], object]) -> Any:
    import cupy

    class Counter(cupy.cuda.MemoryHook):
        name = "gpunb"
        allocations = held = peak = 0

        def malloc_postprocess(self, mem_size: int, **_: int) -> None:
            self.allocations += 1
            self.held += mem_size
            self.peak = max(self.peak, self.held)

        def free_postprocess(self, mem_size: int, **_: int) -> None:
            self.held -= mem_size

    with Counter() as counter:
        fn()
    return counter
