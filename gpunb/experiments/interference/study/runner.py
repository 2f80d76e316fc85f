"""Runs an experiment's pairs of jobs on the GPU, and gives the tables that its record keeps.

A sample is one launch of a pair in one mode: alone, in sequence or together. The blocks' stamps
must prove its premise, or else it is stored with the reason why it is rejected.
"""

import dataclasses
import math
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from gpunb.cuda.probes import Blocker
from gpunb.device import Device
from gpunb.device.info import monitor_for
from gpunb.device.peers import reason_of
from gpunb.device.selection import require_gpu
from gpunb.errors import DeviceError, InputError, real_number, suggest, whole_number
from gpunb.experiments.interference.gpu import stress
from gpunb.experiments.interference.gpu.disassembly import CLAIMS
from gpunb.experiments.interference.gpu.streams import Lane, shared_lanes, split_lanes
from gpunb.experiments.interference.gpu.stress import STAMP, Launcher, Sizes, Stress
from gpunb.experiments.interference.study import designs
from gpunb.experiments.interference.study.designs import COVERED, QUEUED, SHARED, SPLIT
from gpunb.timing.gpu import Work

ALONE = ("a alone", "b alone")
SEQUENTIAL = "sequential"
A_FIRST, B_FIRST = ORDERS = ("a first", "b first")
MODES = (*ALONE, SEQUENTIAL, *ORDERS)
SKIPPED = "skipped"

TABLES = ("samples", "launches", "gauges")
COLUMNS = ["point", "premise", "repeat", "mode", "a_start", "a_end", "b_start", "b_end"]
COLUMNS += ["a_sms", "b_sms", "common_sms", "rejected"]
LAUNCH_COLUMNS = ["point", "job", "kernel", "blocks", "threads", "array_bytes", "hospitable"]
LAUNCH_COLUMNS += ["rounds", "bytes"]

# A gauge that only a design of the user's own has, whether edited or added.
OWN_DESIGN = "own design"

UNKNOWN_SM = -1
# The later kernel may start this far into the shorter one.
_SLACK = 0.1
# NVML averages over as much as a second.
_UTILISATION_WINDOW = 1.0
_LONGEST_AGGRESSOR = 0.5
_MOST_CALLS = 100
_BATCH_SECONDS = 0.002
_LONGEST_HOLD = 1.0
_TRIAL_SIDE = 64


class Runner:
    """Runs the ten experiments, or designs of your own, on one GPU.

    Args:
        card: The GPU, as a `Device` or a name such as "gpu:1".
        repeats: How often each point runs in each mode, at least 2.
        seconds: How long each stress kernel takes alone, from 0.002 to 0.1.
        pipeline: What the experiment "pipeline" multiplies: "fp64" or "int32". "auto" takes FP64
            unless the card is weak at it.
        new_arrays: Whether arrays that fit in L2 move to new memory for each repeat. Where they
            lie can change a time by 7%, and an interval then covers that too.
    """

    def __init__(
        self,
        card: str | Device,
        *,
        repeats: int = 8,
        seconds: float = 0.02,
        pipeline: str = "auto",
        new_arrays: bool = True,
    ) -> None:
        if pipeline not in designs.PIPELINES:
            raise InputError(
                f"pipeline cannot be {pipeline!r}. {suggest(pipeline, designs.PIPELINES)}"
            )
        self._repeats = whole_number("repeats", repeats, 2)
        self._seconds = real_number("kernel_seconds", seconds, 0.002, 0.1)
        self._new_arrays = new_arrays
        self._card = require_gpu(card, "An interference experiment")
        self._sizes = Sizes.of(self._card)
        self.why_not_split = ""
        try:
            half = split_lanes(self._card, self._sizes.sms // 2)[0].sms
        except DeviceError as error:
            half, self.why_not_split = self._sizes.sms // 2, str(error)
        self.setting = designs.Setting(self._sizes, half, pipeline)

    def kernels_are_right(self) -> bool:
        """Whether every stress kernel matches NumPy, on sizes that divide nothing evenly."""
        with self._card.use():
            launchers = (Launcher(Stress(name, 3, 96, 16 * 2503), self._sizes) for name in CLAIMS)
            return all(launcher.matches_reference(rounds=2) for launcher in launchers)

    def run(
        self, study: str, pairings: Iterable[designs.Pairing] | None = None
    ) -> dict[str, pd.DataFrame]:
        """Run `pairings` as the experiment `study`, and give its tables by the names in `TABLES`.

        Without `pairings`, it runs the original design of that name.

        `samples` has a row for each launch of the pair, `launches` describes the stress kernels,
        and `gauges` holds single values, such as the attainable bandwidth.
        """
        began = time.perf_counter()
        points = designs.listed(
            designs.DESIGNS[study](self.setting) if pairings is None else pairings
        )
        rows: dict[str, list[dict[str, Any]]] = {"samples": [], "launches": []}
        with self._card.use():
            for pairing in points:
                for table, row in self._run_pairing(pairing):
                    rows[table].append({"point": pairing.point} | row)
            gauges = self._gauges(study, points[0].a)
            self._card.xp.get_default_memory_pool().free_all_blocks()
        if not designs.is_original(study, points, self.setting):
            gauges[OWN_DESIGN] = 1
        gauges["seconds"] = time.perf_counter() - began
        return {
            "samples": pd.DataFrame(rows["samples"], columns=COLUMNS),
            "launches": pd.DataFrame(rows["launches"], columns=LAUNCH_COLUMNS),
            "gauges": pd.DataFrame(gauges.items(), columns=["gauge", "value"]),
        }

    def _run_pairing(self, pairing: designs.Pairing) -> Iterator[tuple[str, dict[str, Any]]]:
        lanes = self._lanes(pairing)
        reason = _why_not_runnable(pairing.a, lanes[0]) if lanes else self.why_not_split
        if reason:
            skipped = {"repeat": 0, "mode": SKIPPED, "rejected": reason}
            yield "samples", {"premise": pairing.premise} | skipped
            return
        pair = Pair(pairing, self._card, lanes, self._seconds)
        launchers = {name: job for name, job in pair.jobs.items() if isinstance(job, Launcher)}
        for name, job in launchers.items():
            work = {"rounds": job.rounds, "bytes": job.rounds * job.stress.bytes_per_round}
            yield "launches", {"job": name} | dataclasses.asdict(job.stress) | work
        for repeat in range(self._repeats):
            for job in launchers.values():
                if self._new_arrays and job.stress.array_bytes <= self._sizes.l2_bytes:
                    job.move_arrays()
            # Back and forth, so that a drift of the clocks favours no mode.
            for mode in MODES[:: -1 if repeat % 2 else 1]:
                yield "samples", {"premise": pairing.premise, "repeat": repeat} | pair.sample(mode)

    def _lanes(self, pairing: designs.Pairing) -> tuple[Lane, ...]:
        if pairing.sms and not self.why_not_split:
            return split_lanes(self._card, pairing.sms)
        # Without partitions, few enough blocks still tend to get an SM each. The stamps will tell.
        fits = not pairing.sms or pairing.b.blocks <= pairing.sms
        return shared_lanes(self._card) if fits else ()

    def _gauges(self, study: str, first_job: Stress | designs.Product) -> dict[str, float]:
        stream = shared_lanes(self._card)[0].stream
        if study == "bandwidth":
            copy = Launcher(designs.whole_card_copy(self._sizes), self._sizes)
            copy.calibrate(stream, 5 * self._seconds)
            return {"attainable bandwidth": copy.rate() * copy.stress.bytes_per_round}
        if study == "utilisation" and isinstance(first_job, Stress):
            return {"SMs": self._sizes.sms} | self._utilisation(first_job, stream)
        if study == "occupancy" and isinstance(first_job, Stress):
            threads = first_job.blocks * first_job.threads
            return {"occupancy": min(1, threads / (self._sizes.sms * self._sizes.threads_per_sm))}
        return {}

    def _utilisation(self, job: Stress, stream: Any) -> dict[str, float]:
        monitor, readings = monitor_for(self._card), []
        block = Launcher(job, self._sizes)
        with stress.leaving_the_gpu_free():
            block.start(stream, rounds=stress.ENDLESS, limit=_UTILISATION_WINDOW + 0.6)
            time.sleep(_UTILISATION_WINDOW)
            while not stream.done:
                readings.append(monitor.utilisation())
                time.sleep(0.1)
        known = [reading for reading in readings if reading is not None]
        return {"utilisation": statistics.median(known)} if known else {}


class Pair:
    """The two jobs of one point, ready to run. Each stress kernel takes `seconds` alone."""

    def __init__(
        self, pairing: designs.Pairing, card: Device, lanes: tuple[Lane, ...], seconds: float
    ) -> None:
        self._pairing, self._sizes = pairing, Sizes.of(card)
        self._streams = dict(zip("ab", (lane.stream for lane in lanes), strict=True))
        unpaired = shared_lanes(card) if pairing.alone_unconfined else lanes
        self._streams_alone = dict(zip("ab", (lane.stream for lane in unpaired), strict=True))
        b = self._launcher(pairing.b, "b", seconds)
        self.jobs: dict[str, Launcher | ProductBatch]
        if isinstance(pairing.a, designs.Product):
            self.jobs = {"a": ProductBatch(pairing.a, lanes[0]), "b": b}
            self._outlast(b, seconds)
        else:
            self.jobs = {"a": self._launcher(pairing.a, "a", seconds), "b": b}
            if pairing.a == pairing.b:  # Twins do the same work, whatever each calibration gave.
                b.rounds = self.jobs["a"].rounds

    def sample(self, mode: str) -> dict[str, Any]:
        """Run them once, and give a row of `samples`. Times count from the first block's start."""
        launches = self._launches(mode)
        streams = [stream for _, stream in launches]
        label = f"{self._pairing.point}, {mode}"
        with stress.leaving_the_gpu_free(*streams), stress.nvtx_range(label):
            if mode == A_FIRST and isinstance(self.jobs["a"], ProductBatch):
                self.jobs["a"].lead_in()
            began = time.perf_counter()
            for job, stream in launches:
                self.jobs[job].start(stream)
            launching = time.perf_counter() - began
        stamps = {job: self.jobs[job].stamps() for job in dict(launches)}
        origin = min(span(each)[0] for each in stamps.values())
        row: dict[str, Any] = {"mode": mode}
        for job in "ab":
            times = span(stamps[job]) if job in stamps else (math.nan, math.nan)
            row[f"{job}_start"], row[f"{job}_end"] = ((each - origin) / 1e9 for each in times)
        a, b = (sms_of(stamps[job]) if job in stamps else set() for job in "ab")
        row |= {"a_sms": len(a), "b_sms": len(b), "common_sms": len(a & b)}
        finished = all(self.jobs[j].rounds_done(stamps[j]) == self.jobs[j].rounds for j in stamps)
        in_order = [stamps[job] for job in "ab" if job in stamps]
        premise, together = self._pairing.premise, launching if mode in ORDERS else None
        fault = why_rejected(premise, in_order, self._sizes.sms, finished, together)
        return row | {"rejected": fault}

    def _launches(self, mode: str) -> list[tuple[str, Any]]:
        if mode in ALONE:
            return [(mode[0], self._streams_alone[mode[0]])]
        if mode == SEQUENTIAL:
            return [(job, self._streams_alone["a"]) for job in "ab"]
        # To cover the timed products, the aggressor must start before them.
        b_leads = mode == B_FIRST or self._pairing.premise == COVERED
        return [(job, self._streams[job]) for job in ("ba" if b_leads else "ab")]

    def _launcher(self, launch: Stress, job: str, seconds: float) -> Launcher:
        launcher = Launcher(launch, self._sizes)
        launcher.calibrate(self._streams_alone[job], seconds)
        return launcher

    def _outlast(self, aggressor: Launcher, seconds: float) -> None:
        """Lengthen it until it covers the products with time to spare, if it ever does."""
        while True:
            # Where its blocks pile up on a few SMs, the sample is lost anyway. This cuts it short.
            aggressor.limit = 3 * seconds
            trial = self.sample(B_FIRST)
            if trial["a_end"] < 0.6 * trial["b_end"] or 2 * seconds > _LONGEST_AGGRESSOR:
                return
            aggressor.rounds, seconds = 2 * aggressor.rounds, 2 * seconds


class ProductBatch:
    """A batch of a library's matrix products, which stands in for a stress kernel's `Launcher`.

    The calls are queued behind a blocker, so that Python's launch rate is not timed. One-thread
    kernels stamp the batch's start and end, so the SMs that it used are unknown.
    """

    def __init__(self, product: designs.Product, lane: Lane) -> None:
        self.rounds = 1
        self._product, self._lane = product, lane
        self._blocker = Blocker()
        with lane.use():
            self._marks = lane.card.xp.zeros(2, np.uint64)
            self._multiply = _multiplication(product, lane)
            self._multiply()  # Loads the library, which may wait for the GPU.
        for _ in range(2):
            self.start(lane.stream)
            lane.stream.synchronize()
        start, end = span(self.stamps())
        self.rounds = int(np.clip(_BATCH_SECONDS * 1e9 / max(end - start, 1), 1, _MOST_CALLS))

    def start(self, stream: Any) -> None:
        assert stream is self._lane.stream, "Its library's workspace belongs to one stream."
        self._queue(self.rounds)

    def lead_in(self) -> None:
        """A few untimed calls, so that the aggressor finds the product already running."""
        self._queue(max(1, self.rounds // 10))

    def _queue(self, calls: int) -> None:
        with self._lane.use(), stress.nvtx_range(f"{self._product.library} matmul"):
            mark = stress.kernel("mark")
            try:
                self._blocker.hold(_LONGEST_HOLD)
                mark((1,), (1,), (self._marks,))
                for _ in range(calls):
                    self._multiply()
                mark((1,), (1,), (self._marks[1:],))
            finally:
                self._blocker.release()

    def stamps(self) -> np.ndarray:
        start, end = self._marks.get()
        return np.array([(start, end, self.rounds, UNKNOWN_SM, UNKNOWN_SM)], STAMP)

    def rounds_done(self, stamps: np.ndarray) -> float:
        return 0 if self._blocker.gave_up else self.rounds


def _why_not_runnable(job: Stress | designs.Product, lane: Lane) -> str:
    """Why the job's library fails on this card, or "" if it does not."""
    if isinstance(job, designs.Product):
        try:
            with lane.use():
                _multiplication(dataclasses.replace(job, side=_TRIAL_SIDE), lane)()
                lane.stream.synchronize()
        except Exception as error:  # An old or broken library can raise anything.
            return f"{job.library} cannot run here: {reason_of(error)}"
    return ""


def _multiplication(product: designs.Product, lane: Lane) -> Work:
    values = np.random.default_rng(0).standard_normal((3, product.side, product.side), np.float32)
    if product.library == "PyTorch":
        import torch

        a, b, out = torch.as_tensor(values, device=f"cuda:{lane.card.ordinal}")
        return lambda: torch.mm(a, b, out=out)
    a, b, out = lane.card.xp.asarray(values)
    return lambda: a.dot(b, out=out)


def span(stamps: np.ndarray) -> tuple[int, int]:
    return int(stamps["start"].min()), int(stamps["end"].max())


def sms_of(stamps: np.ndarray) -> set[int]:
    return {*stamps["first_sm"].tolist(), *stamps["last_sm"].tolist()} - {UNKNOWN_SM}


def why_rejected(
    premise: str, stamps: list[np.ndarray], sms: int, finished: bool, launching: float | None
) -> str:
    """Why a sample does not count, or "" if it does.

    `stamps` has each job's, a's first. `finished` says whether each did all its rounds.
    `launching` is the seconds that the host took to launch both, if they were to run together.
    """
    if fault := max(_placement_fault(premise, each, sms) for each in stamps):
        return fault
    if not finished:
        return "a time limit was reached"
    return "" if launching is None else _overlap_fault(premise, stamps[0], stamps[1], launching)


def _placement_fault(premise: str, stamps: np.ndarray, sms: int) -> str:
    if (stamps["first_sm"] != stamps["last_sm"]).any():
        return "a block moved to another SM"
    if premise != SPLIT:
        fullest = np.unique(stamps["first_sm"], return_counts=True)[1].max()
        if fullest > -(-len(stamps) // sms):
            return "a kernel's blocks were spread unevenly"
    return ""


def _overlap_fault(premise: str, a: np.ndarray, b: np.ndarray, launching: float) -> str:
    (a_start, a_end), (b_start, b_end) = span(a), span(b)
    slack = _SLACK * min(a_end - a_start, b_end - b_start)
    if premise == COVERED:
        covered = b["start"].max() <= a_start and b["end"].min() >= a_end
        return "" if covered else "the aggressor did not run throughout"
    if premise == QUEUED:
        return "" if launching * 1e9 <= slack else "the host launched the second too late"
    if premise == SPLIT and sms_of(a) & sms_of(b):
        return "they had an SM in common"
    if premise == SHARED and sms_of(a) != sms_of(b):
        return "they did not share every SM"
    # Sharing needs every block in place. A partition may take its blocks in several waves.
    starts = [a_start, b_start] if premise == SPLIT else [a["start"].max(), b["start"].max()]
    in_time = int(max(starts)) - min(a_start, b_start) <= slack
    return "" if in_time else "one started well after the other"
