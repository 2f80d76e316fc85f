"""One SM: how many more blocks of a kernel it can take, and what stops it."""

from gpunb.experiments.scheduling.gpus import PARTITIONS, Gpu
from gpunb.experiments.scheduling.model import reasons
from gpunb.experiments.scheduling.model.needs import Needs

_STEPS = range(PARTITIONS)
# The partition of a block's first warp, and the start of its shared memory.
Lease = tuple[int, int]


class Sm:
    def __init__(self, gpu: Gpu, number: int) -> None:
        self.number = number
        self.group = [self]  # the SMs that share its carve-out
        self._most_blocks = gpu.blocks_per_sm
        self._blocks = 0
        self._warps = [gpu.warps_per_sm // PARTITIONS] * PARTITIONS
        self._registers = [gpu.registers_per_sm // PARTITIONS] * PARTITIONS
        self._pointer = 0
        self._carveout: int | None = None  # None while its whole group is idle
        self._last_carveout = -1
        self._gaps: dict[int, int] = {}  # in shared memory: sizes, by start
        self._wraps = gpu.shared_wraps
        self._ring = 0

    def room(self, needs: Needs) -> int:
        if self._carveout is None:
            return needs.blocks_alone
        if not needs.least <= self._carveout <= needs.most:
            return 0
        room = min(self._most_blocks - self._blocks, self._warps_in_turn(needs) // needs.warps)
        if room and needs.footprint:
            return min(room, sum([size // needs.footprint for size in self._gaps.values()]))
        return room

    def obstacle(self, needs: Needs) -> str:
        """Why it has no room. A plain shortage is named before a subtle one."""
        if self._blocks == self._most_blocks:
            return reasons.BLOCK_SLOTS
        if sum(self._warps) < needs.warps:
            return reasons.WARP_SLOTS
        if sum(self._registers) < needs.warps * needs.registers:
            return reasons.REGISTERS
        if not needs.least <= (self._carveout or 0) <= needs.most:
            return reasons.CARVEOUT
        if sum(self._gaps.values()) < needs.footprint:
            return reasons.SHARED_MEMORY
        return reasons.PARTITIONS if self._warps_in_turn(needs) < needs.warps else reasons.GAPS

    def take(self, needs: Needs, promptly: bool) -> Lease:
        """`promptly`: so soon after its last block that it has not yet dropped its carve-out."""
        if self._carveout is None:
            fits = needs.blocks_alone * needs.footprint <= self._last_carveout <= needs.most
            size = self._last_carveout if promptly and fits else needs.chosen
            for sm in self.group:
                sm._carveout = sm._last_carveout = size
                sm._gaps, sm._ring = {0: size}, size if self._wraps else 2 * size
        lease = self._pointer, self._allocate(needs.footprint) if needs.footprint else 0
        self._deal(needs, self._pointer, 1)
        self._pointer = (self._pointer + needs.warps) % PARTITIONS
        return lease

    def release(self, needs: Needs, lease: Lease) -> None:
        self._deal(needs, lease[0], -1)
        if needs.footprint:
            self._free(lease[1], needs.footprint)
        if not self._blocks and not any(sm._blocks for sm in self.group):
            for sm in self.group:
                sm._carveout = None

    def _warps_in_turn(self, needs: Needs) -> int:
        """How many can be dealt from the pointer on, before one meets a full partition."""
        warps, registers, pointer = self._warps, self._registers, self._pointer
        return min(
            [
                PARTITIONS * min(warps[p], registers[p] // needs.registers)
                + (p - pointer) % PARTITIONS
                for p in _STEPS
            ]
        )

    def _deal(self, needs: Needs, first: int, blocks: int) -> None:
        self._blocks += blocks
        rounds, extra = divmod(needs.warps, PARTITIONS)
        for step in _STEPS:
            partition, warps = (first + step) % PARTITIONS, blocks * (rounds + (step < extra))
            self._warps[partition] -= warps
            self._registers[partition] -= warps * needs.registers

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
