"""One streaming multiprocessor (SM): what a block costs it, and how many more blocks fit.

An SM has four partitions, each with a quarter of its warp slots and registers. A block's warps
are dealt to them in turn, starting where the previous block stopped. Its shared memory is one
contiguous piece of the carve-out, which is the part of the L1 cache that serves as shared memory.
"""

from typing import NamedTuple

from gpunb.experiments.scheduling.gpu_spec import PARTITIONS, Gpu
from gpunb.experiments.scheduling.scenario import Kernel, rounded_up
from gpunb.experiments.scheduling.simulator import reasons

_STEPS = range(PARTITIONS)
# The partition of a block's first warp, and the start of its shared memory.
Allocation = tuple[int, int]


class BlockCost(NamedTuple):
    """What one block of a kernel takes from an SM, and under which carve-outs it can run."""

    warps: int
    registers: int  # of each warp
    footprint: int  # bytes of shared memory, with CUDA's reserve and rounding
    blocks_alone: int  # how many such blocks fit on an empty SM
    least: int  # the smallest carve-out of a busy SM that it can join
    chosen: int  # the carve-out that it gives an idle SM
    most: int  # the largest carve-out of a busy SM that it can join


def block_cost(kernel: Kernel, gpu: Gpu) -> BlockCost:
    footprint = rounded_up(kernel.shared + gpu.shared_reserve, gpu.shared_granule)
    warps = min(gpu.warps_per_sm, kernel.warps_by_registers(gpu))

    def blocks_in(carveout: int) -> int:
        by_shared = carveout // footprint if footprint else gpu.blocks_per_sm
        return min(gpu.blocks_per_sm, warps // kernel.warps, by_shared)

    most = gpu.carveouts[-1]
    least = chosen = _carveout_for(blocks_in(most) * footprint, gpu)
    if gpu.roomy_carveouts:
        chosen = max(least, _roomy_carveout(kernel, blocks_in(most), footprint, gpu))
    if kernel.carveout is not None:
        asked = most * kernel.carveout // 100
        # The percentage counts only bytes that the kernel can use, so the reserves come on top.
        blocks = max(1, asked // kernel.shared) if kernel.shared else 1
        granted = _carveout_for(max(asked, blocks * footprint), gpu)
        least = min(least, _carveout_for(blocks_in(granted) * footprint, gpu))
        chosen = most = granted if kernel.shared else max(granted, chosen)
    per_warp = kernel.registers_per_warp
    return BlockCost(kernel.warps, per_warp, footprint, blocks_in(chosen), least, chosen, most)


def wave_size(kernel: Kernel, gpu: Gpu) -> int:
    """How many of the kernel's blocks an idle card holds at once."""
    return gpu.sms * block_cost(kernel, gpu).blocks_alone


def _carveout_for(size: int, gpu: Gpu) -> int:
    return next((carveout for carveout in gpu.carveouts if carveout >= size), gpu.carveouts[-1])


def _roomy_carveout(kernel: Kernel, blocks: int, footprint: int, gpu: Gpu) -> int:
    """The larger carve-out with which the driver leaves room for other kernels.

    As measured on an H100, it holds twice the blocks, up to 132 KiB. Without shared memory it is
    32 KiB, or 16 KiB for blocks of 16 warps or more. Very large blocks get nothing extra.
    """
    if blocks == 1 or kernel.warps >= (30 if kernel.shared else 24):
        return 0
    if not kernel.shared:
        return _carveout_for(footprint * (32 if kernel.warps < 16 else 16), gpu)
    twice = footprint * min(2 * blocks, gpu.blocks_per_sm)
    return _carveout_for(min(twice, gpu.carveouts[-1] // 2), gpu)


class Sm:
    """The free resources of one SM."""

    def __init__(self, gpu: Gpu, number: int) -> None:
        self.number = number
        self.group = [self]  # the SMs that share its carve-out
        self._most_blocks = gpu.blocks_per_sm
        self._blocks = 0
        self._warps = [gpu.warps_per_sm // PARTITIONS] * PARTITIONS
        self._registers = [gpu.registers_per_sm // PARTITIONS] * PARTITIONS
        self._next_partition = 0
        self._carveout: int | None = None  # None while its whole group is idle
        self._last_carveout = -1
        self._gaps: dict[int, int] = {}  # free pieces of shared memory: start → size
        self._wraps = gpu.shared_wraps
        self._ring = 0  # the address at which shared memory wraps; out of reach if it does not

    def room(self, cost: BlockCost) -> int:
        """How many more blocks of this cost fit."""
        if self._carveout is None:
            return cost.blocks_alone
        if not cost.least <= self._carveout <= cost.most:
            return 0
        room = min(self._most_blocks - self._blocks, self._warps_in_turn(cost) // cost.warps)
        if room and cost.footprint:
            return min(room, sum([size // cost.footprint for size in self._gaps.values()]))
        return room

    def obstacle(self, cost: BlockCost) -> str:
        """Why no such block fits. A shortage in total is named before fragmentation."""
        if self._blocks == self._most_blocks:
            return reasons.BLOCK_SLOTS
        if sum(self._warps) < cost.warps:
            return reasons.WARP_SLOTS
        if sum(self._registers) < cost.warps * cost.registers:
            return reasons.REGISTERS
        if not cost.least <= (self._carveout or 0) <= cost.most:
            return reasons.CARVEOUT
        if sum(self._gaps.values()) < cost.footprint:
            return reasons.SHARED_MEMORY
        return reasons.PARTITIONS if self._warps_in_turn(cost) < cost.warps else reasons.GAPS

    def take(self, cost: BlockCost, promptly: bool) -> Allocation:
        """Add a block. An idle SM that is refilled `promptly` still has its last carve-out."""
        if self._carveout is None:
            fits = cost.blocks_alone * cost.footprint <= self._last_carveout <= cost.most
            size = self._last_carveout if promptly and fits else cost.chosen
            for sm in self.group:
                sm._carveout = sm._last_carveout = size
                sm._gaps, sm._ring = {0: size}, size if self._wraps else 2 * size
        allocation = self._next_partition, self._allocate(cost.footprint) if cost.footprint else 0
        self._deal(cost, self._next_partition, 1)
        self._next_partition = (self._next_partition + cost.warps) % PARTITIONS
        return allocation

    def release(self, cost: BlockCost, allocation: Allocation) -> None:
        self._deal(cost, allocation[0], -1)
        if cost.footprint:
            self._free(allocation[1], cost.footprint)
        if not self._blocks and not any(sm._blocks for sm in self.group):
            for sm in self.group:
                sm._carveout = None

    def _warps_in_turn(self, cost: BlockCost) -> int:
        """How many warps can be dealt to the partitions in turn before one meets a full one."""
        warps, registers, first = self._warps, self._registers, self._next_partition
        return min(
            [
                PARTITIONS * min(warps[p], registers[p] // cost.registers)
                + (p - first) % PARTITIONS
                for p in _STEPS
            ]
        )

    def _deal(self, cost: BlockCost, first: int, blocks: int) -> None:
        """Take the warp slots and registers of a block, or return them if `blocks` is -1."""
        self._blocks += blocks
        rounds, extra = divmod(cost.warps, PARTITIONS)
        for step in _STEPS:
            partition, warps = (first + step) % PARTITIONS, blocks * (rounds + (step < extra))
            self._warps[partition] -= warps
            self._registers[partition] -= warps * cost.registers

    def _allocate(self, size: int) -> int:
        start = min([start for start, free in self._gaps.items() if free >= size])
        if left := self._gaps.pop(start) - size:
            self._gaps[(start + size) % self._ring] = left
        return start

    def _free(self, start: int, size: int) -> None:
        gaps, ring = self._gaps, self._ring
        size += gaps.pop((start + size) % ring, 0)
        before = next((other for other in gaps if (other + gaps[other]) % ring == start), start)
        gaps[before] = gaps.get(before, 0) + size
