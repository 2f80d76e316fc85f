"""Scores `measure` and `compare` on a simulated card whose timer moves in steps of 1.024 µs.

The card replays an H100's samples, each starting at a random phase of the timer. It needs no GPU.
Usage: python tools/coarse_timer.py [TRIALS [RECORDING]]
"""

import contextlib
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import gpunb
from gpunb.device import Device
from gpunb.timing.gpu import SHORTEST_HOLD, GpuTimer, HoldExpired, Work
from gpunb.timing.resolution import COARSEST_STEP

DATA = Path(__file__).parents[1] / "data"
_QUEUE = 1024
_SAMPLE_SECONDS = 80e-6  # what a sample costs on an H100, beyond its kernel


class _NoContext(Device):
    def use(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        pass


class SimulatedCard(GpuTimer):
    """Stands in for the events, the host's clock and NVML. All else is gpunb's own code."""

    device = _NoContext("gpu", "simulated card")
    covers_all_streams = True

    def __init__(
        self, seed: int, tick: float = COARSEST_STEP, empty: Sequence[float] = (3.1e-6,)
    ) -> None:
        self.rng, self.now = np.random.default_rng(seed), 0.0
        self.watts, self.reasons = 100.0, list[str]()
        self.on_sleep: Work = lambda: None
        self._tick, self._empty = tick, itertools.cycle(empty)
        self._ordinal, self._launches_queue = 0, True
        self._busy_until = self._queued = self.host_seconds = 0.0
        self._launches = 0
        self.flush_l2 = lambda: None

    def launch(self, seconds: float = 0.0, host_seconds: float = 3e-6) -> None:
        self.now += host_seconds
        self._busy_until = max(self._busy_until, self.now) + seconds
        self._queued += seconds
        self._launches += 1

    def replay(self, samples: np.ndarray) -> Work:
        """A kernel that takes these times in turn, from a random one on."""
        times = itertools.cycle(np.roll(samples, self.rng.integers(len(samples))).tolist())
        return lambda: self.launch(next(times))

    def synchronize(self) -> None:
        self.now = max(self.now, self._busy_until)

    def intervals(self, steps: Sequence[Work], limit: float = SHORTEST_HOLD) -> list[float]:
        times = []
        for step in steps:
            self._queued, self._launches, started = 0.0, 0, self.now
            step()
            self.host_seconds = self.now - started
            if self._launches > _QUEUE:
                raise HoldExpired
            true = self._queued + next(self._empty) - (0 if self._launches else 1e-6)
            times.append(math.floor(true / self._tick + self.rng.random()) * self._tick)
        self.synchronize()
        self.now += _SAMPLE_SECONDS
        return times

    def fills_queue(self, work: Work, limit: float) -> bool:
        self._launches = 0
        work()
        return self._launches > _QUEUE

    def _read_clock(self) -> float:
        self.now += 50e-9
        return self.now

    def _sleep(self, seconds: float) -> None:
        self.now += seconds
        self.on_sleep()

    @contextlib.contextmanager
    def installed(self) -> Iterator["SimulatedCard"]:
        card = self

        class Monitor:
            sm_clock = max_sm_clock = staticmethod(lambda: 1.98e9)
            throttle_reasons = staticmethod(lambda: card.reasons)
            power = staticmethod(lambda: card.watts)
            power_limit = staticmethod(lambda: 700.0)

        stand_ins: dict[str, Any] = {
            "time.perf_counter": self._read_clock,
            "time.sleep": self._sleep,
            "gpunb.cuda.probes.empty": self.launch,
            "gpunb.cuda.probes.spin": self.launch,
            "gpunb.timing.gpu._steps_by_card": {},
        }
        for module in ("gpunb.timing.measurement", "gpunb.comparison.live"):
            stand_ins[f"{module}.GpuTimer"] = lambda: self
            stand_ins[f"{module}.monitor_for"] = lambda _: Monitor
        with contextlib.ExitStack() as stack:
            for name, stand_in in stand_ins.items():
                stack.enter_context(mock.patch(name, stand_in))
            yield self


def h100_samples(recording: str) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
    """Kernels that took 4 to 6 µs; runs of a 10 µs kernel; and the jitter of a 10 µs spin."""
    sweep = gpunb.load_runs(next(DATA.glob("recordings/your_code-*.json.gz"))).table("sweep")
    short = [times for times in sweep["samples"] if 3.9e-6 < np.median(times) < 6e-6]
    runs = np.load(DATA / "recordings" / f"{recording}.npz")["nanoseconds"][:, 0] / 1e9
    accuracy = gpunb.load_runs(next(DATA.glob("reference/h100/timer_accuracy-*.json.gz")))
    spins = accuracy.table("spins").query("timer == 'gpunb, cold' and 9e-6 < duration < 11e-6")
    spin = spins["samples"].iloc[0]
    return short, list(runs), spin - np.median(spin)


def score(trials: int, recording: str = "held-out", max_time: float = 2.0) -> dict[str, float]:
    """Every other trial replays a short kernel as it was, and the rest a run moved to 4 to 6 µs."""
    short, runs, jitter = h100_samples(recording)
    rng, rows = np.random.default_rng(0), []
    for trial in range(trials):
        pool = runs if trial % 2 else short
        samples = pool[rng.integers(len(pool))]
        if trial % 2:
            samples = samples - np.median(samples) + rng.uniform(4e-6, 6e-6)
        truth = np.median(samples)
        # An H100's empty kernel happens to take three whole steps, which would flatter the result.
        empty = (rng.permutation(jitter) + rng.uniform(2.6e-6, 3.6e-6)).tolist()
        with SimulatedCard(trial, empty=empty).installed() as card:
            result = gpunb.measure(card.replay(samples), device=card.device, max_time=max_time / 2)
            same, slower = (
                gpunb.compare(
                    card.replay(samples),
                    card.replay(samples * ratio),
                    device=card.device,
                    max_time=max_time,
                )
                for ratio in (1, 1.05)
            )
        low, high = result.interval
        rows.append(
            {
                "error": abs(result.median / truth - 1),
                "half the interval": (high - low) / 2 / truth,
                "step found": result.timer_step == COARSEST_STEP,
                "coverage": low <= truth <= high,
                "false alarms": same.verdict in ("FAST", "SLOW"),
                "5% slowdowns found": slower.verdict == "SLOW",
                "coverage of their ratio": slower.interval[0] <= 1.05 <= slower.interval[1],
            }
        )
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    errors = columns.pop("error")
    figures = {"median error": float(np.median(errors)), "worst error": float(max(errors))}
    return figures | {name: float(np.mean(values)) for name, values in columns.items()}


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 400
    print(f"Simulated, {count} trials")
    for label, figure in score(count, sys.argv[2] if sys.argv[2:] else "held-out").items():
        print(f"{label}: {figure:.2%}")
