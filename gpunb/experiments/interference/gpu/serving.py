"""Jobs as they are deployed: busy, or answering requests that arrive whether or not they are ready.

Times are read from the host's monotonic clock, which all processes share.
"""

import itertools
import select
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gpunb.device.memory import held_gpu_memory, peak_with_graphs
from gpunb.experiments.interference.gpu.streams import Calls, Tenant, await_end
from gpunb.experiments.interference.gpu.stress import leaving_the_gpu_free
from gpunb.explanation import cupti

SETTLING = 0.1  # of a spell, before which nothing counts
_SPIN_SECONDS = 3e-4  # A sleep overshoots by about this much.
_CANDIDATE_SEEDS, _LOADS, _REQUESTS_WITHOUT_LUCK = 64, (0.15, 0.3, 0.5), 20_000
_LEAST_CALLS_ALONE = 12  # in a spell, so that a few end within it beside the other job


class Spell(NamedTuple):
    """A stretch of work for one job."""

    start: float
    end: float
    rate: float | None  # calls a second, or None to keep it busy
    seed: int  # Spells with one seed have the same arrivals, so that they can be compared.

    def arrivals(self) -> np.ndarray:
        """As in a Poisson process, given that there are as many as the rate implies."""
        count = round((self.rate or 0) * (self.end - self.start))
        return np.sort(np.random.default_rng(self.seed).uniform(self.start, self.end, count))

    def calls(self, finishes: np.ndarray) -> Calls:
        """From the moments at which its calls finished."""
        since = self.start + SETTLING * (self.end - self.start)
        inside = finishes[(finishes >= since) & (finishes <= self.end)]
        if self.rate is None:
            return Calls(np.diff(inside), 0.0, len(finishes) - len(inside))
        arrivals = self.arrivals()
        waiting = len(arrivals) - len(finishes)
        waits = (np.r_[finishes, np.full(waiting, self.end)] - arrivals)[arrivals >= since]
        served = len(finishes) / (self.end - self.start)
        return Calls(waits, 0.0, len(arrivals) - len(waits), served, waiting)


class Jobs(Protocol):
    """Two jobs that are ready to run: in this process, or in two others."""

    def slowest(self) -> float:
        """About the seconds that a call of the slower takes alone."""

    def run(self, spells: dict[int, Spell]) -> dict[int, Calls]:
        """By each job's place."""

    def memory(self) -> tuple[tuple[int, int], int]:
        """The bytes that a call of each takes, and those held between calls."""


def long_enough(jobs: Jobs, seconds: float) -> float:
    return max(seconds, _LEAST_CALLS_ALONE * jobs.slowest())


def is_overloaded(unserved: int, requests: int) -> bool:
    """Whether more were still waiting at the end than luck explains."""
    return unserved > 2 + 0.05 * requests


def typical_seed(rate: float, seconds: float, draw: int) -> int:
    """For `run_spell`: one with which the first job's arrivals are as bursty as in the long run.

    By luck alone, the p99 of a few hundred requests varies by a fifth. Each `draw` gives another
    seed: that of some candidates whose p99 in a plain queue is nearest the p99 of them all.
    """
    seeds = range(draw * _CANDIDATE_SEEDS, (draw + 1) * _CANDIDATE_SEEDS)
    if rate * seconds > _REQUESTS_WITHOUT_LUCK:
        return seeds[0]
    arrivals = np.array([Spell(0, seconds, rate, 2 * seed).arrivals() for seed in seeds])
    counted, misses = slice(round(SETTLING * arrivals.shape[1]), None), np.zeros(len(seeds))
    for load in _LOADS:
        times = queued_seconds(arrivals, load / rate)[:, counted]
        misses += np.log(np.quantile(times, 0.99, axis=1) / np.quantile(times, 0.99)) ** 2
    return seeds[misses.argmin()]


def queued_seconds(arrivals: np.ndarray, service: float) -> np.ndarray:
    """Each request's time, if all take `service` and are answered in order, along the last axis."""
    slack = arrivals - service * np.arange(arrivals.shape[-1])
    return np.maximum.accumulate(slack, axis=-1) - slack + service


def run_spell(
    jobs: Jobs, places: Sequence[int], rates: Sequence[float | None], seconds: float, seed: int
) -> list[Calls]:
    start = time.monotonic() + 0.005
    found = jobs.run({at: Spell(start, start + seconds, rates[at], 2 * seed + at) for at in places})
    return [found[at] for at in places]


def serve(tenant: Tenant, spell: Spell, halted: threading.Event) -> Calls:
    """In the tenant's lane. Calls are made one at a time, in order."""
    finishes = list[float]()

    def wait_until(moment: float) -> bool:
        if (nap := moment - time.monotonic() - _SPIN_SECONDS) > 0:
            halted.wait(nap)
        while time.monotonic() < moment and not halted.is_set():
            select.select([], [], [], 0)  # It lets the other thread run; sleep(0) takes 60 µs.
        return time.monotonic() < spell.end and not halted.is_set()

    for arrival in spell.arrivals() if spell.rate else itertools.repeat(spell.start):
        if not wait_until(arrival):
            break
        tenant.fn()
        tenant.lane.stream.synchronize()
        finishes.append(time.monotonic())
    return spell.calls(np.array(finishes))


@dataclass(frozen=True)
class InThreads:
    """`Jobs` that each have a lane of this process."""

    tenants: Sequence[Tenant]

    def slowest(self) -> float:
        return max(tenant.rough_seconds for tenant in self.tenants)

    def run(self, spells: dict[int, Spell]) -> dict[int, Calls]:
        halted, futures = threading.Event(), {}
        with leaving_the_gpu_free():
            try:
                for at, spell in spells.items():
                    tenant = self.tenants[at]
                    futures[at] = tenant.lane.submit(lambda t=tenant, s=spell: serve(t, s, halted))  # type: ignore[misc]
                end = max(spell.end for spell in spells.values())
                while time.monotonic() < end and not any(
                    f.done() and f.exception() for f in futures.values()
                ):
                    time.sleep(0.01)
            finally:
                halted.set()
                await_end(lambda: not all(f.done() for f in futures.values()), self.tenants)
        return {at: future.result() for at, future in futures.items()}

    def memory(self) -> tuple[tuple[int, int], int]:
        a, b = map(working_bytes, self.tenants)
        return (a, b), held_gpu_memory(self.tenants[0].lane.card.ordinal)


def working_bytes(tenant: Tenant) -> int:
    """What one call allocates, with the pools of the graphs that it replays."""
    lane = tenant.lane
    return lane.submit(lambda: peak_with_graphs(tenant.fn, lane.card.ordinal)[0]).result()


def replays_a_graph(tenant: Tenant) -> bool:
    """False also if that cannot be seen."""
    try:
        with cupti.recording() as activities:
            tenant.lane.submit(tenant.fn).result()
    except cupti.CannotTrace:
        return False
    return any("GraphLaunch" in each.symbol for each in activities if each.kind == "call")
