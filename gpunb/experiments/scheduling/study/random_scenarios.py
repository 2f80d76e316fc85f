"""The trial: the simulator and two simpler schedulers against the card, on random scenarios."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpunb.device import Device
from gpunb.errors import DeviceError, whole_number
from gpunb.experiments.scheduling.gpu.launcher import LAUNCH_GAP
from gpunb.experiments.scheduling.gpu.tracing import trace
from gpunb.experiments.scheduling.gpu_spec import WARP, Gpu
from gpunb.experiments.scheduling.scenario import NANOSECONDS, Kernel, read_scenario
from gpunb.experiments.scheduling.simulator.dispatch import Simulation
from gpunb.experiments.scheduling.simulator.queueing import Job
from gpunb.experiments.scheduling.simulator.sm import BlockCost, Sm, wave_size

MEASURED, RERUN, OURS = "measured", "the card's rerun", "simulate"  # in the column `method`
_TOLERANCE = 0.1  # of the scenario's shortest block
_MOST_DRAWS = 20  # for each scenario that is wanted
_REGISTERS = (24, 32, 40, 41, 48, 56, 64, 72, 80, 96, 128, 168, 224, 255)
_DURATIONS = (0.004, 0.012)
_WAVES = (0.02, 1.6)  # A wave is as many blocks as the card holds at once.
_WITH_SHARED, _WITH_PRIORITIES, _IN_AN_EARLIER_STREAM = 0.6, 0.5, 0.2


def random_scenario(gpu: Gpu, seed: int, number: int) -> list[dict[str, Any]]:
    """Draw two to six kernels, sized from the card so that they compete for it."""
    draws = np.random.default_rng([seed, number])
    count = int(draws.integers(2, 7))
    priorities = -draws.integers(0, 3, count) * (draws.random() < _WITH_PRIORITIES)
    kernels: list[dict[str, Any]] = []
    for index in range(count):
        earlier = index and draws.random() < _IN_AN_EARLIER_STREAM
        stream = kernels[draws.integers(index)]["stream"] if earlier else index
        priority = max(int(priorities[stream]), gpu.highest_priority)
        kernels.append(_random_kernel(gpu, draws) | {"stream": stream, "priority": priority})
    return kernels


def _random_kernel(gpu: Gpu, draws: np.random.Generator) -> dict[str, Any]:
    def log_uniform(low: int, high: int) -> int:
        return round(np.exp(draws.uniform(np.log(low), np.log(high))))

    def read() -> Kernel:
        return read_scenario([kernel], gpu)[0]

    shared = log_uniform(512, min(2**17, gpu.shared_per_block))
    kernel: dict[str, Any] = {
        "blocks": 1,
        "threads": WARP,
        "registers": int(draws.choice(_REGISTERS)),
        "shared": shared if draws.random() < _WITH_SHARED else 0,
        "duration": round(draws.uniform(*_DURATIONS), 6),
    }
    kernel["threads"] = min(log_uniform(WARP, 1024), WARP * read().warps_by_registers(gpu))
    wave = wave_size(read(), gpu)
    return kernel | {"blocks": max(1, round(draws.uniform(*_WAVES) * wave))}


class RoundRobin(Simulation):
    """A baseline that gives each block to the next SM that has room, and keeps the other rules."""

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
    """An SM whose warp slots, registers and shared memory are three plain counters."""

    def _warps_in_turn(self, cost: BlockCost) -> int:
        return min(sum(self._warps), sum(self._registers) // cost.registers)

    def _allocate(self, size: int) -> int:
        self._gaps[0] -= size
        return 0

    def _free(self, start: int, size: int) -> None:
        self._gaps[0] += size


class PlainRoundRobin(RoundRobin):
    """Round-robin with an occupancy calculator's limits: no partitions, carve-outs or gaps."""

    sm_type = _PooledSm

    def __init__(self, kernels: Sequence[Kernel], gpu: Gpu, launch_gap: int) -> None:
        plain = dataclasses.replace(gpu, carveouts=gpu.carveouts[-1:], release_spread=0.0)
        super().__init__(kernels, plain, launch_gap)


MODELS = {OURS: Simulation, "round-robin": RoundRobin, "round-robin, plain limits": PlainRoundRobin}


def run_trial(card: Device, gpu: Gpu, count: int, seed: int) -> pd.DataFrame:
    """Trace `count` random scenarios twice on `card`, and predict them for `gpu` by each method.

    `seed` fixes the scenarios. One is kept if at least half of its kernels waited on the card, so
    the simulator has no part in the choice. The result is the record's table `starts`, with a row
    for each kernel and method.
    """
    count, seed = whole_number("random_scenarios", count, 1), whole_number("seed", seed, 0)

    def attempt(number: int) -> pd.DataFrame | None:
        kernels = random_scenario(gpu, seed, number)
        measured = trace(kernels, device=card)
        about = _about(kernels, measured).assign(scenario=number)
        if 2 * about["waited"].sum() < len(kernels):
            return None
        traces = {MEASURED: measured, RERUN: trace(kernels, device=card)}
        traces |= {name: predicted(kernels, gpu, name) for name in MODELS}
        return pd.concat(
            about.join(_by_kernel(blocks, measured)).assign(
                method=name, source="simulated" if name in MODELS else "gpu"
            )
            for name, blocks in traces.items()
        )

    kept = (rows for rows in map(attempt, range(_MOST_DRAWS * count)) if rows is not None)
    if len(found := list(itertools.islice(kept, count))) < count:
        raise DeviceError(f"On {card.name}, kernels waited in only {len(found)} random scenarios.")
    starts = pd.concat(found).reset_index(names="kernel")
    return starts.assign(launch=starts["launch"].where(starts["method"] == MEASURED, ""))


def predicted(kernels: Sequence[dict[str, Any]], gpu: Gpu, method: str = OURS) -> pd.DataFrame:
    read = read_scenario(kernels, gpu)
    return MODELS[method](read, gpu, round(LAUNCH_GAP * NANOSECONDS)).run()


def _about(kernels: list[dict[str, Any]], measured: pd.DataFrame) -> pd.DataFrame:
    """A kernel waited if it did not start once it was launched and its stream was free."""
    spans = measured.groupby("kernel").agg({"start": "min", "end": "max", "launched": "first"})
    given = pd.DataFrame(kernels)
    stream_free = spans["end"].groupby(given["stream"]).shift(fill_value=0)
    ready = stream_free.clip(lower=spans["launched"])
    tolerance = _TOLERANCE * given["duration"].min()
    columns = {"launch": list(map(json.dumps, kernels)), "blocks": given["blocks"]}
    return pd.DataFrame(columns).assign(
        tolerance=tolerance, waited=spans["start"] - ready > tolerance
    )


def _by_kernel(blocks: pd.DataFrame, measured: pd.DataFrame) -> pd.DataFrame:
    groups = blocks.assign(same_sm=blocks["sm"] == measured["sm"]).groupby("kernel")
    return groups.agg(start=("start", "min"), end=("end", "max"), same_sm=("same_sm", "sum"))


def scores(starts: pd.DataFrame) -> pd.DataFrame:
    """For each method, the shares of starts and placements that match one run's measured ones."""
    table = starts.set_index(["scenario", "kernel"])
    truth = table.loc[table["method"] == MEASURED, "start"]
    rows = []
    for method, own in table[table["method"] != MEASURED].groupby("method", sort=False):
        right = (own["start"] - truth).abs() <= own["tolerance"]
        exact = own["same_sm"] == own["blocks"]
        same_sm = own["same_sm"].sum() / own["blocks"].sum()
        rows.append((method, right[own["waited"]].mean(), right.mean(), same_sm, exact.mean()))
    columns = ["waiting_starts", "all_starts", "blocks_on_their_sm", "kernels_placed_exactly"]
    return pd.DataFrame(rows, columns=["method", *columns])
