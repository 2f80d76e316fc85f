"""What one block of a kernel takes from an SM."""

from typing import NamedTuple

from gpunb.experiments.scheduling.gpus import Gpu
from gpunb.experiments.scheduling.scenario import Kernel, rounded_up


class Needs(NamedTuple):
    warps: int
    registers: int  # of each warp
    footprint: int  # in shared memory
    blocks_alone: int  # on an empty SM
    least: int  # the smallest carve-out that it joins
    chosen: int  # the one that it gives an idle SM
    most: int  # the largest that it joins


def needs_of(kernel: Kernel, gpu: Gpu) -> Needs:
    footprint = rounded_up(kernel.shared + gpu.shared_reserve, gpu.shared_granule)
    warps = min(gpu.warps_per_sm, kernel.warps_by_registers(gpu))

    def blocks_in(carveout: int) -> int:
        by_shared = carveout // footprint if footprint else gpu.blocks_per_sm
        return min(gpu.blocks_per_sm, warps // kernel.warps, by_shared)

    most = gpu.carveouts[-1]
    least = chosen = _holding(blocks_in(most) * footprint, gpu)
    if gpu.roomy_carveouts:
        chosen = max(least, _roomy(kernel, blocks_in(most), footprint, gpu))
    if kernel.carveout is not None:
        asked = most * kernel.carveout // 100
        # The share is of what the kernel can use, so each block's reserve comes on top.
        blocks = max(1, asked // kernel.shared) if kernel.shared else 1
        granted = _holding(max(asked, blocks * footprint), gpu)
        least = min(least, _holding(blocks_in(granted) * footprint, gpu))
        chosen = most = granted if kernel.shared else max(granted, chosen)
    per_warp = kernel.registers_per_warp
    return Needs(kernel.warps, per_warp, footprint, blocks_in(chosen), least, chosen, most)


def _holding(size: int, gpu: Gpu) -> int:
    return next((carveout for carveout in gpu.carveouts if carveout >= size), gpu.carveouts[-1])


def _roomy(kernel: Kernel, blocks: int, footprint: int, gpu: Gpu) -> int:
    """The driver leaves room for other kernels. The thresholds are what it did on an H100."""
    if blocks == 1 or kernel.warps >= (30 if kernel.shared else 24):
        return 0
    if not kernel.shared:
        return _holding(footprint * (32 if kernel.warps < 16 else 16), gpu)
    twice = footprint * min(2 * blocks, gpu.blocks_per_sm)
    return _holding(min(twice, gpu.carveouts[-1] // 2), gpu)
