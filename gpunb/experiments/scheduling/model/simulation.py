"""Plays a scenario, event by event. Times are whole nanoseconds, so that ties are exact."""

import heapq
import itertools
from collections.abc import Sequence
from statistics import NormalDist

from gpunb.experiments.scheduling.gpus import Gpu
from gpunb.experiments.scheduling.model import reasons
from gpunb.experiments.scheduling.model.numbering import Numbering
from gpunb.experiments.scheduling.model.queueing import Job, Queue, Wait
from gpunb.experiments.scheduling.model.sm import Lease, Sm
from gpunb.experiments.scheduling.scenario import Kernel

Running = tuple[int, int, int, int, Lease]  # a block's end, SM, serial number and kernel
_GOLDEN = (5**0.5 - 1) / 2


class Simulation:
    sm_type = Sm

    def __init__(self, kernels: Sequence[Kernel], gpu: Gpu, launch_gap: int) -> None:
        self._gpu = gpu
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
        self._room: dict[int, int] = {}  # for the head, of the SMs that have any
        self._stalled: Job | None = None  # the head until this instant
        self._obstacles: dict[int, Wait] = {}  # the last that gave way to it, on each SM

    def run(self) -> list[Job]:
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
                return queue.jobs
            self._now = min(coming)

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
        # Each SM reports its blocks one by one, and some SMs are heard sooner than others.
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
        _, number, _, index, lease = block
        sm, job, head = self._sms[number], self._queue.jobs[index], self._head
        if head:
            for each in sm.group:
                if each.number not in self._room:
                    self._obstacles[each.number] = each.obstacle(head.needs), index
        sm.release(job.needs, lease)
        job.unfinished -= 1
        if not job.unfinished:
            self._queue.finish(job)
        if head:
            for each in sm.group:
                if room := each.room(head.needs):
                    self._room[each.number] = room

    def _dispatch(self) -> None:
        waiting = self._queue.waiting
        while waiting:
            job = waiting[0]
            if job is not self._head:
                self._head = job
                self._room = {
                    n: room for n, sm in self._sms.items() if (room := sm.room(job.needs))
                }
            if self._room:
                self._place(job)
            if self._head:
                return

    def _place(self, job: Job, promptly: bool = False) -> None:
        now, needs, durations = self._now, job.needs, self._durations[job.index]
        for number in self._choose(job):
            end = now + durations[len(job.placed)]
            lease = self._sms[number].take(needs, promptly)
            heapq.heappush(self._running, (end, number, next(self._serials), job.index, lease))
            job.placed.append((number, now, *self._wait(job, number)))
        if len(job.placed) == len(durations):
            self._queue.waiting.pop(0)
            self._head = None

    def _choose(self, job: Job) -> list[int]:
        """The SMs with the most room, by the index of the block that each gets."""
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
            # Where nothing has ended, a block that overtook it has moved the SM's pointer.
            return self._obstacles.get(sm) or (reasons.PARTITIONS, self._first_kernel_on(sm))
        if stalled is None or job.joined == self._now:
            return job.wait
        overtaken = stalled.kernel.priority < job.kernel.priority
        return reasons.PRIORITY if overtaken else reasons.QUEUE, stalled.index

    def _first_kernel_on(self, sm: int) -> int:
        return min(block for block in self._running if block[1] == sm)[3]


def _lags(sms: Sequence[int]) -> dict[int, float]:
    """A standard normal sample, in an order that is unrelated to the one that breaks ties."""
    shuffled = sorted(sms, key=lambda sm: sm * _GOLDEN % 1)
    return {sm: NormalDist().inv_cdf((rank + 0.5) / len(sms)) for rank, sm in enumerate(shuffled)}
