"""Simpler schedulers, to show what the simulator's rules add."""

import dataclasses
import itertools
from collections.abc import Sequence

from gpunb.experiments.scheduling.gpus import Gpu
from gpunb.experiments.scheduling.model.needs import Needs
from gpunb.experiments.scheduling.model.queueing import Job
from gpunb.experiments.scheduling.model.simulation import Simulation
from gpunb.experiments.scheduling.model.sm import Sm
from gpunb.experiments.scheduling.scenario import Kernel


class RoundRobin(Simulation):
    """The next SM that has room, after the last one served. All other rules are kept."""

    _last_served = -1

    def _choose(self, job: Job) -> list[int]:
        chosen, room = list[int](), self._room
        turns = itertools.cycle(sorted(room, key=lambda sm: (sm <= self._last_served, sm)))
        while room and len(job.placed) + len(chosen) < job.kernel.blocks:
            if (sm := next(turns)) in room:
                chosen.append(self._take_room(sm))
        self._last_served = chosen[-1]
        return chosen


class _PooledSm(Sm):
    """Its warp slots, registers and shared memory are three counters."""

    def _warps_in_turn(self, needs: Needs) -> int:
        return min(sum(self._warps), sum(self._registers) // needs.registers)

    def _allocate(self, size: int) -> int:
        self._gaps[0] -= size
        return 0

    def _free(self, start: int, size: int) -> None:
        self._gaps[0] += size


class PlainRoundRobin(RoundRobin):
    """The same with an occupancy calculator's limits: no partitions, carve-outs or gaps."""

    sm_type = _PooledSm

    def __init__(self, kernels: Sequence[Kernel], gpu: Gpu, launch_gap: int) -> None:
        plain = dataclasses.replace(gpu, carveouts=gpu.carveouts[-1:], release_spread=0.0)
        super().__init__(kernels, plain, launch_gap)
