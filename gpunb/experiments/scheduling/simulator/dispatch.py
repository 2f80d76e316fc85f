"""`simulate`: the event loop that dispatches blocks to SMs, and the order in which it numbers them.

Times are whole nanoseconds, so that ties are exact. An SM's "room" is the number of further blocks
of the kernel at the head of the queue that fit on it.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import pandas as pd

from gpunb.errors import real_number
from gpunb.experiments.scheduling.gpu_spec import BY_GPC, IN_PAIRS, Gpu, resolve_gpu
from gpunb.experiments.scheduling.scenario import (
    NANOSECONDS,
    Kernel,
    Scenario,
    block_table,
    read_scenario,
)
from gpunb.experiments.scheduling.simulator import reasons
from gpunb.experiments.scheduling.simulator.queueing import Job, Queue, Wait
from gpunb.experiments.scheduling.simulator.sm import Allocation, Sm

Running = tuple[int, int, int, int, Allocation]  # a block's end, SM, serial number and kernel
_GOLDEN = (5**0.5 - 1) / 2
# Over equal rounds of blocks, the lone SMs are served once for every so many GPCs.
_LONE_PERIOD = 6


def simulate(kernels: Scenario, gpu: str | Gpu, *, launch_gap: float = 0.0) -> pd.DataFrame:
    """Predict where and when each block of a scenario runs, and why it waits. It needs no GPU.

    Args:
        kernels: The scenario: a list of dicts, or a DataFrame, with the kernels in launch order.
            It may have 2,000 kernels and a million blocks. The first three keys are required.

            - `blocks`: the blocks of the grid, as a count or as dimensions.
            - `threads`: the threads of a block, as a count or as dimensions.
            - `duration`: the seconds that a block runs, or a list with a time for each block.
            - `last_block_duration`: other seconds for the last block alone.
            - `registers`: the registers of a thread, 32 by default.
            - `shared`: a block's bytes of shared memory, static and dynamic, 0 by default.
            - `local`: a thread's bytes of local memory, 0 by default.
            - `local_pool`: the same, as a total over all the threads that the card can hold.
            - `stream`: any number or name. By default the kernel has a stream of its own. Stream
              0 is like any other, and is not CUDA's default stream.
            - `priority`: from 0, the default, down to the card's highest, -5 in the presets.
            - `carveout`: CUDA's preferred shared-memory carve-out, in percent. By default the
              driver chooses.
            - `name`: what `will_overlap` calls the kernel, K0, K1 and so on by default.
        gpu: "V100", "RTX2080TI", "A100", "RTX3090", "H100", or a `Gpu` such as `learn_gpu()`.
        launch_gap: The seconds between launches. With 0 they all happen at once. Pass 30e-6 to
            match `trace`.

    Returns:
        A row for each block, with these columns.

        - `kernel`, `block`: the kernel's place in the scenario and the block's index, from 0.
        - `sm`: the streaming multiprocessor that runs the block.
        - `start`, `end`: seconds since the first block started.
        - `waited_for`: the last thing that held the block back, such as "registers", "carve-out"
          or "stream order". It is "" if the block did not wait.
        - `held_by`: the kernel that it waited for. Of kernels that end together, this is the one
          whose release made room.
        - `source`, `device`: "simulated", and the card's name.

    Raises:
        InputError: If the card is unknown or could not make a launch. The message names the limit.

    Example:
        >>> full = {"blocks": 264, "threads": 1024, "duration": 0.005}
        >>> last = simulate([full, full], "H100").iloc[-1]
        >>> print(last["start"], last["waited_for"], last["held_by"])
        0.005 warp slots 0
    """
    card = resolve_gpu(gpu)
    gap = round(real_number("launch_gap", launch_gap, 0, 1e3) * NANOSECONDS)
    read = read_scenario(kernels, card)
    return Simulation(read, card, gap).run().assign(source="simulated", device=card.name)


class Simulation:
    """One run of a scenario on a card, with `launch_gap` nanoseconds between launches."""

    sm_type = Sm

    def __init__(self, kernels: Sequence[Kernel], gpu: Gpu, launch_gap: int) -> None:
        self._kernels, self._gpu = kernels, gpu
        self._queue = Queue(kernels, gpu, launch_gap)
        self._numbering = Numbering(gpu)
        self._sms = {number: self.sm_type(gpu, number) for number in gpu.order}
        for group in gpu.tpcs if gpu.carveout_per_tpc else ():
            for number in group:
                self._sms[number].group = [self._sms[each] for each in group]
        self._rank = {number: rank for rank, number in enumerate(gpu.order)}
        self._lag = _lags(gpu.order)
        self._durations = [kernel.durations.tolist() for kernel in kernels]
        self._now = 0
        self._serials = itertools.count()
        self._running: list[Running] = []
        self._head: Job | None = None
        self._room: dict[int, int] = {}  # by SM, of those that have any
        self._stalled: Job | None = None  # the kernel that was waiting at the head until now
        self._obstacles: dict[int, Wait] = {}  # by SM: what last kept that kernel out

    def run(self) -> pd.DataFrame:
        """The table of blocks that `simulate` returns, without its source and device."""
        queue, running = self._queue, self._running
        while True:
            self._finish_blocks()
            while queue.admit_one(self._now):
                self._dispatch()
            self._stalled, self._obstacles = queue.waiting[0] if queue.waiting else None, {}
            coming = [running[0][0]] if running else []
            if queue.jobs and queue.next_launch is not None:
                coming.append(queue.next_launch)
            if not coming:
                return self._table()
            self._now = min(coming)

    def _table(self) -> pd.DataFrame:
        rows = [row for job in self._queue.jobs for row in job.placed]
        placed = pd.DataFrame(rows, columns=["sm", "start", "waited_for", "held_by"])
        start = placed["start"].to_numpy(np.int64)
        end = start + np.concatenate([kernel.durations for kernel in self._kernels])
        held_by = placed["held_by"].astype("Int64")
        return block_table(self._kernels, placed["sm"], start, end).assign(
            waited_for=placed["waited_for"], held_by=held_by.mask(held_by < 0)
        )

    def _finish_blocks(self) -> None:
        running, ending = self._running, dict[int, list[Running]]()
        while running and running[0][0] == self._now:
            block = heapq.heappop(running)
            ending.setdefault(block[1], []).append(block)
        if (spread := self._gpu.release_spread) is None:
            for blocks in ending.values():
                for block in blocks:
                    self._release(block)
                self._dispatch()
            return
        # Each SM reports its finished blocks one by one, and some SMs report sooner than others.
        reports = [
            (spread * self._lag[number] + place, block)
            for number, blocks in ending.items()
            for place, block in enumerate(blocks)
        ]
        for _, block in sorted(reports):
            self._release(block)
            if self._head and self._room:
                self._place(self._head, promptly=True)
        self._dispatch()  # Turning to the next kernel takes longer than all the reports.

    def _release(self, block: Running) -> None:
        _, number, _, index, allocation = block
        sm, job, head = self._sms[number], self._queue.jobs[index], self._head
        if head:
            for each in sm.group:
                if each.number not in self._room:
                    self._obstacles[each.number] = each.obstacle(head.cost), index
        sm.release(job.cost, allocation)
        job.unfinished -= 1
        if not job.unfinished:
            self._queue.finish(job)
        if head:
            for each in sm.group:
                if room := each.room(head.cost):
                    self._room[each.number] = room

    def _dispatch(self) -> None:
        waiting = self._queue.waiting
        while waiting:
            job = waiting[0]
            if job is not self._head:
                self._head = job
                self._room = {n: room for n, sm in self._sms.items() if (room := sm.room(job.cost))}
            if self._room:
                self._place(job)
            if self._head:
                return

    def _place(self, job: Job, promptly: bool = False) -> None:
        now, cost, durations = self._now, job.cost, self._durations[job.index]
        for number in self._choose(job):
            end = now + durations[len(job.placed)]
            allocation = self._sms[number].take(cost, promptly)
            heapq.heappush(self._running, (end, number, next(self._serials), job.index, allocation))
            job.placed.append((number, now, *self._wait(job, number)))
        if len(job.placed) == len(durations):
            self._queue.waiting.pop(0)
            self._head = None

    def _choose(self, job: Job) -> list[int]:
        """Give each block to the SM with the most room. The SMs are listed by block index."""
        rounds, blocks = [], job.kernel.blocks - len(job.placed)
        if len(self._room) == 1:  # As after most releases.
            ((number, free),) = self._room.items()
            return [self._take_room(number) for _ in range(min(free, blocks))]
        while blocks and (room := self._room):
            most = max(room.values())
            tied = sorted([n for n in room if room[n] == most], key=self._rank.__getitem__)[:blocks]
            rounds.append([self._take_room(number) for number in tied])
            blocks -= len(tied)
        on_idle_card = job.joined == self._now and not self._running
        return self._numbering.sms_by_index(rounds, on_idle_card)

    def _take_room(self, sm: int) -> int:
        """A block takes exactly one from its SM's room."""
        self._room[sm] -= 1
        if not self._room[sm]:
            del self._room[sm]
        return sm

    def _wait(self, job: Job, sm: int) -> Wait:
        stalled = self._stalled
        if job is stalled:
            # Where nothing has ended, a block that overtook it has moved the SM's next partition.
            return self._obstacles.get(sm) or (reasons.PARTITIONS, self._first_kernel_on(sm))
        if stalled is None or job.joined == self._now:
            return job.wait
        overtaken = stalled.kernel.priority < job.kernel.priority
        return reasons.PRIORITY if overtaken else reasons.QUEUE, stalled.index

    def _first_kernel_on(self, sm: int) -> int:
        return min(block for block in self._running if block[1] == sm)[3]


def _lags(sms: Sequence[int]) -> dict[int, float]:
    """Each SM's delay in reporting: a fixed normal sample, unrelated to the order of ties."""
    shuffled = sorted(sms, key=lambda sm: sm * _GOLDEN % 1)
    return {sm: NormalDist().inv_cdf((rank + 0.5) / len(sms)) for rank, sm in enumerate(shuffled)}


class Numbering:
    """Decides which block index goes to which of the SMs that were chosen.

    The SMs come in rounds: a round is those that had equal room, in the order that breaks ties.

    On an H100, ties go first to the lone SMs, in the order 124, 126, 128, 130, 125, 127, 129, 131,
    and then to the other even SMs and the other odd ones. The chosen SMs get their indices group
    by group, each in ascending order: the lone groups 124–127 and 128–131, and then the GPCs.

    Both rotations carry over between launches. The lone groups swap places after every round that
    reaches them, and the GPCs continue after the last one served.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._gpc_of = {sm: gpc for gpc, sms in enumerate(gpu.gpcs) for sm in sms}
        self._lone_of = {sm: group for group, sms in enumerate(gpu.lone) for sm in sms}
        self._next_gpc = self._next_lone = 0

    def sms_by_index(self, rounds: list[list[int]], on_idle_card: bool) -> list[int]:
        if self._gpu.numbering == BY_GPC:
            batches = itertools.groupby(rounds)
            return [sm for sms, like in batches for sm in self._by_gpc(sms, len(list(like)))]
        singly = list(itertools.chain.from_iterable(rounds))
        return (
            self._in_pairs(singly) if self._gpu.numbering == IN_PAIRS and on_idle_card else singly
        )

    def _in_pairs(self, singly: list[int]) -> list[int]:
        """A large grid begins with two consecutive blocks on each SM."""
        order, beyond = self._gpu.order, len(singly) - 2 * self._gpu.sms
        pairs = math.ceil(beyond / 2) - 1 if beyond > 4 else 0
        paired = [order[pick % len(order)] for pick in range(pairs) for _ in range(2)]
        served, rest = Counter(paired), []
        for sm in singly:
            served[sm] -= 1
            if served[sm] < 0:
                rest.append(sm)
        return paired + rest

    def _by_gpc(self, sms: list[int], rounds: int) -> list[int]:
        """Number so many equal rounds: the lone SMs first, and then GPC by GPC."""
        lone = _grouped(sms, self._lone_of, self._next_lone)
        # With no lone SM to serve first, one GPC's turn is skipped.
        gpcs = _grouped(sms, self._gpc_of, (self._next_gpc + (not lone)) % len(self._gpu.gpcs))
        turns = list(enumerate(gpcs * rounds))
        if gpcs:
            self._next_gpc = self._gpc_of[gpcs[-1][0]] + 1
        if lone:
            self._next_lone = (self._next_lone + rounds) % len(self._gpu.lone)
            places = (_LONE_PERIOD * each - 1 for each in range(rounds))
            turns = [(place, group) for place in places for group in lone] + turns
        return [sm for _, group in sorted(turns, key=lambda turn: turn[0]) for sm in group]


def _grouped(sms: list[int], group_of: dict[int, int], first: int) -> list[list[int]]:
    """The groups in turn from `first`, each with its SMs in ascending order."""
    groups: dict[int, list[int]] = {}
    for sm in sorted(sms):
        if sm in group_of:
            groups.setdefault(group_of[sm], []).append(sm)
    return [groups[group] for group in sorted(groups, key=lambda group: (group < first, group))]
