"""Two traced calls, replayed together on a model of the card, SM by SM.

Kernels join one queue, and only the first has its blocks placed: each on the SM with most room. A
block is slowed by the others on its SM, and by all that read memory. So that a step is a few array
operations, a kernel's blocks on one SM end together.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from gpunb.experiments.interference.gpu.streams import HOST_BOUND
from gpunb.experiments.interference.launches import Launch
from gpunb.experiments.interference.profiles import MEMORY, Profile

_SMS = 132  # A trace gives blocks in waves, so this is only the model's resolution.
_KERNELS, _KERNELS_EACH, _MOST_KERNELS = 150, 16, 1500  # to be replayed
_COINCIDENT = 0.3  # Blocks that end within this share of their time are one event.
_JITTER = 0.03  # Kernels of one exact length would lock into a phase that real ones drift out of.

# The rest was fitted to the 351 pairs of the design zoo, on an H200.
# A stream idles between two kernels, for less after a short one, and for longer between calls.
_PAUSE, _PAUSE_SHARE, _CALL_PAUSE = 2.3e-6, 0.03, 2.5e-6
_HANDOVER = 0.8e-6  # by which each kernel starts later on a card that is shared
_UNEVEN, _TAIL = 0.05, 0.45e-6  # A block ends early by up to this share, and these seconds.
# The loads that a full wave puts on its SM and on memory. At a load of 1, a block takes √2 times
# as long as at none. A *dense* kernel has about 128 registers a thread or more, as products do.
_DENSE = 3.9  # its share of an SM's registers, over that of its warps
_SM_LOAD, _DENSE_SM_LOAD = 0.45, 5.6
_MEMORY_LOAD, _PRESSING_MEMORY_LOAD, _DENSE_MEMORY_LOAD = 0.16, 1.4, 0.2
_OTHERS_SM_LOAD, _OTHERS_MEMORY_LOAD = 0.7, 1.3  # how much the other job's loads count


class Replay(NamedTuple):
    slowdowns: tuple[float, float]
    queueing: float  # the share of the lost time in which blocks were waiting for room


def replay(a: Profile, b: Profile) -> Replay:
    """Both must have a trace."""
    jobs = _Job(a, is_alone=False), _Job(b, is_alone=False)
    elapsed = _play(*jobs)
    slowdown_a, slowdown_b = (
        max(1.0, float(job.seconds_a_call(elapsed) / _seconds_alone(profile)))
        for job, profile in zip(jobs, (a, b), strict=True)
    )
    lost = elapsed * (2 - 1 / slowdown_a - 1 / slowdown_b)
    return Replay((slowdown_a, slowdown_b), sum(job.queued for job in jobs) / max(lost, 1e-12))


def _seconds_alone(profile: Profile) -> float:
    """Nearly the profile's own. Dividing by it cancels what the model gets wrong in both."""
    job = _Job(profile, is_alone=True)
    return job.seconds_a_call(_play(job))


class _Kernel(NamedTuple):
    launch: Launch
    seconds: float  # alone
    pause: float  # after it
    blocks: int = 0
    block_seconds: float = 0.0  # at no load
    early: float = 0.0  # the largest share of that time by which a block ends early
    sm_load: float = 0.0  # of one block
    memory_load: float = 0.0


def _kernels_of(profile: Profile) -> list[_Kernel]:
    """With their pauses, they add up to a call of the busy job. The trace is of an idle card."""
    traced = np.array([each.seconds for each in profile.launches])
    call_pause = min(_CALL_PAUSE, profile.seconds / 10)
    spare = (profile.seconds - call_pause - traced.sum()) / len(traced)
    pauses = np.minimum(_PAUSE, np.maximum(spare, _PAUSE_SHARE * traced))
    pauses[-1] += call_pause
    scale = max(profile.seconds - pauses.sum(), profile.seconds / 10) / traced.sum()
    if profile.ran_dry > HOST_BOUND:  # The rest of its time is the host's.
        scale = min(scale, 1)
    pressure = np.nan_to_num(profile.presses[MEMORY], nan=1)
    return [
        _kernel(each, scale * each.seconds, pause, pressure)
        for each, pause in zip(profile.launches, pauses.tolist(), strict=True)
    ]


def _kernel(launch: Launch, seconds: float, pause: float, pressure: float) -> _Kernel:
    """`pressure` is the whole job's on memory, from 0 to 1."""
    if not launch.waves:
        return _Kernel(launch, seconds, pause)
    on_sm, on_memory = _SM_LOAD, _MEMORY_LOAD + _PRESSING_MEMORY_LOAD * pressure**2
    if launch.registers >= _DENSE * launch.warps:
        on_sm, on_memory = _DENSE_SM_LOAD, _DENSE_MEMORY_LOAD
    wave = launch.resident * _SMS
    blocks = max(1, round(launch.waves * wave))
    sm_load, memory_load = on_sm / launch.resident, on_memory / wave
    full_waves, rest = divmod(blocks, wave)
    length = full_waves * math.hypot(1, on_sm, on_memory)
    length += math.hypot(1, sm_load * math.ceil(rest / _SMS), memory_load * rest) if rest else 0
    early = min(0.7, _UNEVEN + _TAIL * math.ceil(blocks / wave) / seconds)
    length *= 1 - early / 2 * max(0, 1 - wave / blocks)  # The next block starts early too.
    return _Kernel(launch, seconds, pause, blocks, seconds / length, early, sm_load, memory_load)


class _Job:
    """One stream: its present kernel, and that kernel's blocks on each SM."""

    def __init__(self, profile: Profile, *, is_alone: bool) -> None:
        self.kernels = _kernels_of(profile)
        self._handover, self._jitter = (0.0, 0.0) if is_alone else (_HANDOVER, _JITTER)
        self._coming = itertools.cycle(self.kernels)
        self.kernel = next(self._coming)
        self._draws = np.random.default_rng(len(self.kernels))
        self._call = sum(each.seconds + each.pause for each in self.kernels)
        # A host that sets the pace cannot launch a kernel sooner than it does alone.
        self._host_pace = profile.seconds / self._call if profile.ran_dry > HOST_BOUND else 0
        self.due: float | None = 0.0  # when the kernel joins the queue, unless it has done so
        self.joined, self._copy_ends = 0.0, math.inf
        self.waiting = self.running = 0  # blocks
        self.blocks = np.zeros(_SMS, int)
        # On each SM: the share of its blocks' work that is left, their luck, and their pace.
        self._left, self._speeds, self._pace = np.zeros(_SMS), np.ones(_SMS), np.zeros(_SMS)
        self._block_seconds = 0.0
        self.finished, self.queued = 0, 0.0  # kernels, and seconds lost for want of room
        self._progress = self._last_call_ended = 0.0

    def seconds_a_call(self, now: float) -> float:
        if calls := self.finished // len(self.kernels):
            return self._last_call_ended / calls
        kernel, to_do = self.kernel, self.waiting + float(self.blocks @ self._left)
        begun = kernel.seconds * (1 - to_do / kernel.blocks) if to_do else now - self.joined
        return self._call * now / max(self._progress + begun * (self.due is None), 1e-12)

    def join_if_due(self, now: float) -> None:
        if self.due is not None and self.due <= now:
            self.due, self.joined, self.waiting = None, now, self.kernel.blocks
            length = 1 + self._jitter * math.sin(2.4 * self.finished)
            self._block_seconds = length * self.kernel.block_seconds
            self._copy_ends = math.inf if self.waiting else now + length * self.kernel.seconds

    def place(self, other: "_Job | None", carve_outs: np.ndarray) -> None:
        """As many of the waiting blocks as fit. `other` is None unless it has blocks running."""
        launch, is_idle = self.kernel.launch, self.blocks == 0
        room: int | np.ndarray = launch.resident
        if other:
            room = launch.room_beside(other.kernel.launch, other.blocks, carve_outs)
            is_idle &= other.blocks == 0
        added = _spread(self.waiting, np.maximum(room - self.blocks, 0), self._draws)
        if count := int(added.sum()):
            carve_outs[is_idle] = launch.carve_out
            speeds = 1 / (1 - self.kernel.early * self._draws.random(_SMS))
            self._speeds = np.where(self.blocks, self._speeds, speeds)
            self._left = (self.blocks * self._left + added) / np.maximum(self.blocks + added, 1)
            self.blocks += added
            self.waiting, self.running = self.waiting - count, self.running + count

    def plan(self, other: "_Job | None", now: float, is_first: bool) -> float:
        """Set its blocks' pace, and give the moment at which something next changes."""
        if not self.running:
            return self._copy_ends if self.due is None else self.due
        on_sm, on_memory = self._loads()
        if other:
            others_on_sm, others_on_memory = other._loads()
            on_sm += _OTHERS_SM_LOAD * others_on_sm
            on_memory += _OTHERS_MEMORY_LOAD * others_on_memory
        times = self._block_seconds * np.hypot(on_sm, math.hypot(1, on_memory)) / self._speeds
        self._pace, is_used = 1 / times, self.blocks > 0
        ends = (self._left * times)[is_used]
        seconds = min(ends.max(), ends.min() + _COINCIDENT * times[is_used].min())
        if is_first:  # Until its last wave, each block that ends is just replaced.
            seconds = max(seconds, (self.waiting - self.running) / (self.blocks @ self._pace))
        return now + float(seconds)

    def advance(self, seconds: float, now: float, is_first: bool) -> None:
        if self.waiting:
            wanted = min(self.running + self.waiting, self.kernel.launch.resident * _SMS)
            self.queued += seconds * (1 - self.running / wanted)
        if self.running:
            self._left -= seconds * self._pace
            has_ended = self._left <= 1e-4
            if is_first:
                rounds = np.floor(1.0001 - self._left).astype(int) * has_ended
                rounds *= np.cumsum(rounds * self.blocks) <= self.waiting
                self.waiting -= int(rounds @ self.blocks)
                self._left += rounds
                has_ended &= rounds == 0
            self.blocks[has_ended] = 0
            self.running = int(self.blocks.sum())
        is_busy = self.running or self.waiting or now < self._copy_ends < math.inf
        if self.due is None and not is_busy:
            self._finish(now)

    def _loads(self) -> tuple[np.ndarray, float]:
        return self.kernel.sm_load * self.blocks, self.kernel.memory_load * self.running

    def _finish(self, now: float) -> None:
        self.finished += 1
        self._progress += self.kernel.seconds + self.kernel.pause
        pause, self.kernel = self.kernel.pause, next(self._coming)
        pause += self._handover if self.kernel.blocks else 0
        self.due = max(now + pause, self._host_pace * self._progress)
        if self.finished % len(self.kernels) == 0:
            self._last_call_ended = self.due


def _spread(count: int, room: np.ndarray, draws: np.random.Generator) -> np.ndarray:
    """How many blocks each SM gets, if each goes to one with most room."""
    if room.sum() <= count:
        return room
    above = np.maximum(room - np.arange(room.max() + 1)[:, None], 0)
    level = int((above.sum(axis=1) <= count).argmax())
    added = above[level]
    added[draws.permutation(np.flatnonzero(room >= level))[: count - added.sum()]] += 1
    return np.asarray(added)


def _play(*jobs: _Job) -> float:
    """Gives the seconds that were played."""
    now, carve_outs = 0.0, np.zeros(_SMS)
    most = _MOST_KERNELS + 2 * sum(len(job.kernels) for job in jobs)

    def beside(job: _Job) -> _Job | None:
        return next((other for other in jobs if other is not job and other.running), None)

    while (finished := sum(job.finished for job in jobs)) < most:
        is_enough = all(job.finished >= max(_KERNELS_EACH, len(job.kernels)) for job in jobs)
        if is_enough and finished >= _KERNELS * (len(jobs) - 1):
            break
        for job in jobs:
            job.join_if_due(now)
        first = None
        for job in sorted(jobs, key=lambda job: job.joined):
            if job.waiting and not first:
                job.place(beside(job), carve_outs)
                first = job if job.waiting else None
        then = min(job.plan(beside(job), now, job is first) for job in jobs)
        for job in jobs:
            job.advance(then - now, then, job is first)
        now = then
    return now
