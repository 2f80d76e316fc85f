"""A kernel's way from the host, through its stream and its channel, into the card's queue.

A channel is one of the hardware work queues that streams share.
"""

import bisect
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpunb.experiments.scheduling.gpu_spec import FIRST_LOCAL_BYTES, Gpu
from gpunb.experiments.scheduling.scenario import Kernel
from gpunb.experiments.scheduling.simulator import reasons
from gpunb.experiments.scheduling.simulator.sm import BlockCost, block_cost

# A reason, and the index of the kernel that is to blame.
Wait = tuple[str, int]
NO_WAIT: Wait = ("", -1)


@dataclass(eq=False)
class Job:
    """A kernel and its progress. Times are in nanoseconds."""

    index: int
    kernel: Kernel
    cost: BlockCost
    channel: deque["Job"]
    before: "Job | None"  # the previous kernel of its stream
    unfinished: int  # blocks
    placed: list[tuple[int, int, str, int]] = field(default_factory=list)  # SM, start and wait
    joined: int = -1  # when it joined the card's queue
    wait: Wait = NO_WAIT  # what last held it back before that
    moved: int = 0  # when it last got further

    def passes(self, now: int, wait: Wait) -> None:
        """Get past a stage. If time went by since the last one, `wait` was the reason."""
        if now > self.moved:
            self.moved, self.wait = now, wait


class Queue:
    """Launches the kernels, and keeps those that may run in order of priority and arrival."""

    def __init__(self, kernels: Sequence[Kernel], gpu: Gpu, launch_gap: int) -> None:
        self.jobs = _jobs(kernels, gpu)
        self.waiting: list[Job] = []  # those with blocks to dispatch, the head first
        self.next_launch: int | None = 0  # None while the host is blocked, or done
        self._gap, self._most = launch_gap, gpu.most_kernels
        self._unlaunched = deque(self.jobs)
        self._ready: deque[Job] = deque()
        self._pool = FIRST_LOCAL_BYTES  # of local memory, for each thread
        self._pool_wait = NO_WAIT
        self._launched = self._admitted = 0  # and not yet finished
        self._finished: list[Job] = []  # at this instant
        self._last_finished = -1

    def finish(self, job: Job) -> None:
        self._launched -= 1
        self._admitted -= 1
        self._finished.append(job)
        self._last_finished = job.index

    def admit_one(self, now: int) -> bool:
        """Let the next kernel that can join the queue do so."""
        if self._finished:
            for job in sorted(self._finished, key=lambda job: job.index):
                self._advance(job.channel, now)
            self._finished.clear()
        while not (self._ready and self._admitted < self._most):
            if not self._launch_one(now):
                return False
        job = self._ready.popleft()
        job.passes(now, (reasons.KERNEL_LIMIT, self._last_finished))
        job.joined = now
        self._admitted += 1
        bisect.insort(
            self.waiting, job, key=lambda job: (job.kernel.priority, job.joined, job.index)
        )
        return True

    def _launch_one(self, now: int) -> bool:
        if not self._unlaunched or (self.next_launch or 0) > now:
            return False
        job = self._unlaunched[0]
        if job.kernel.local > self._pool:
            if self._launched:
                self.next_launch = None
                return False
            self._pool = job.kernel.local
            if self._last_finished >= 0 and self.next_launch is None:
                self._pool_wait = reasons.LOCAL_POOL, self._last_finished
        self._unlaunched.popleft()
        self._launched += 1
        self.next_launch = now + self._gap if self._unlaunched else None
        job.moved, job.wait = now, self._pool_wait
        job.channel.append(job)
        self._advance(job.channel, now)
        return True

    def _advance(self, channel: deque[Job], now: int) -> None:
        """A channel is read in order, and stops at a kernel whose stream is still busy."""
        ahead = None
        while channel and not ((before := channel[0].before) and before.unfinished):
            job = channel.popleft()
            if ahead:
                job.passes(now, (reasons.CHANNEL, ahead.index))
            elif before:
                job.passes(now, (reasons.STREAM, before.index))
            self._ready.append(job)
            ahead = job


def _jobs(kernels: Sequence[Kernel], gpu: Gpu) -> list[Job]:
    channels: dict[int, deque[Job]] = {}
    last: dict[int, Job] = {}
    jobs = []
    for index, kernel in enumerate(kernels):
        channel = channels.setdefault(kernel.stream % (gpu.channels or len(kernels)), deque())
        before = last.get(kernel.stream)
        jobs.append(Job(index, kernel, block_cost(kernel, gpu), channel, before, kernel.blocks))
        last[kernel.stream] = jobs[-1]
    return jobs
