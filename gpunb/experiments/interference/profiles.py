"""`profile` and its result: which resources a function uses, judged by running it beside stressors.

There are two kinds of stressor. A *train* is a series of kernels that only hold room on the card,
and shows how the function uses the block scheduler. A *resident* is a small block on every SM that
loads one resource. It starts first, and only the calls within its run count. Its *twin* is a second
copy of it.
"""

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gpunb import charts, display
from gpunb.cuda.driver import capture_graph
from gpunb.device import Device
from gpunb.device.selection import require_gpu
from gpunb.display import quantity
from gpunb.errors import InputError, require_functions
from gpunb.experiments.interference.colocation import host_bound_warning
from gpunb.experiments.interference.gpu import streams, stress
from gpunb.experiments.interference.gpu.streams import HOST_BOUND, Tenant, keep_busy
from gpunb.experiments.interference.gpu.stress import SCHEDULER_THREADS, Launcher, Sizes, Stress
from gpunb.experiments.interference.launches import Launch, launches_of
from gpunb.timing.gpu import Work

if TYPE_CHECKING:
    import altair as alt

VERSION = 1  # of a profile's table
LONGEST_CALL = 0.2
SCHEDULER, MEMORY = "block scheduler", "memory bandwidth"
# Of two that are equally loaded, the earlier is named: traffic to memory also passes the caches.
RESOURCES = (MEMORY, "L2", "L1", "tensor cores", "FP64", "FP32 and issue slots")
PROFILED = [SCHEDULER, *RESOURCES]
# The trains. Long kernels let one of the function's kernels through at a time.
LONG, FILLING, TINY = "long kernels", "filling kernels", "tiny kernels"
# A sleeping block on each SM. It shows what a resident costs by taking registers and most of L1.
PRESENCE = "presence"

_NOTICEABLE = 1.1
_SHORTEST_FILLING = 50e-6
_SHORTEST_TINY = 3e-6
# Not longer at first, since a call may wait for one at each of a thousand turns.
_FIRST_LONG = 1e-3
# A kernel of a train must outlast a turn, or several could run in one.
_MARGIN = 1.5
_LEAST_TWIN_EFFECT = 0.5
_SPELL = 0.05
_CALIBRATION = 0.02
_CALLS_IN_A_SPELL = 24
_FILLING_THREADS = 256
_SHORTEST_WAVE = 4e-6
_MOST_WAVES = 64
# A graph lasts this long, so that Python can keep ahead of a train of short kernels.
_GRAPH_SECONDS = 3e-4


@dataclass(frozen=True)
class Encounter:
    """What was observed while the function ran beside one stressor."""

    suffers: float  # the function's slowdown
    inflicts: float  # the stressor's
    twin: float = math.nan  # the stressor's, beside another of its kind
    kernel_seconds: float = math.nan  # in a train, alone
    shut_out: bool = False  # no call finished, so `suffers` is only a lower bound

    @property
    def taken(self) -> float:
        """The share of its pace that the stressor would lose, if the function kept its own."""
        return max(0.0, (1 - 1 / self.inflicts) * self.suffers)

    def of_a_twin(self, harm: float) -> float:
        """`harm` as a share of what the stressor's twin does to it, up to 1."""
        return min(1.0, harm / max(self.twin - 1, _LEAST_TWIN_EFFECT))

    def turns(self, seconds: float) -> float:
        """How many kernels of the train ran in one call that takes `seconds` alone."""
        return seconds * self.suffers / (self.kernel_seconds * self.inflicts)


@dataclass(frozen=True, repr=False)
class Profile(display.Described):
    """How one function uses a GPU, and what slows it. `profile` makes it.

    The resources are "block scheduler", "memory bandwidth", "L2", "L1", "tensor cores", "FP64" and
    "FP32 and issue slots". A stressor is a kernel that loads one of them.

    Attributes:
        seconds: The mean time of a call alone.
        encounters: By stressor, how much it and the function slowed each other.
        device: The name of the GPU.
        ran_dry: The share of calls in which the GPU had caught up with the host.
        source: Where the numbers came from, such as "gpu" or "recorded".
        launches: The time and the room of each kernel in one call, in order. It is empty if the
            call could not be traced, or has over 5,000.

    Example:
        >>> import gpunb
        >>> table = gpunb.recording_of("interference").runs.table("profiles")
        >>> softmax = Profile.from_frame(table.query("workload == 'softmax'"))
        >>> round(softmax.turns)
        5
    """

    seconds: float
    encounters: dict[str, Encounter]
    device: str
    ran_dry: float = 0.0
    source: str = "gpu"
    launches: tuple[Launch, ...] = ()

    @property
    def turns(self) -> float:
        """How often a call queues for the block scheduler: about once for each kernel."""
        return max(1.0, self.encounters[LONG].turns(self.seconds))

    @property
    def occupied(self) -> float:
        """The share of the card's room and time that it takes from kernels that would fill it."""
        return min(1.0, self.encounters[FILLING].taken)

    @property
    def closed(self) -> float:
        """The share of its time in which not even a tiny kernel can start."""
        tiny = self.encounters[TINY]
        # One that waited starts at the end of each turn, however closed the turn was.
        let_in = tiny.turns(self.seconds) - self.turns * max(0.0, 1 - 1 / tiny.inflicts)
        return float(np.clip(1 - let_in * tiny.kernel_seconds / self.seconds, 0, self.occupied))

    @property
    def suffers(self) -> dict[str, float]:
        """By resource, its slowdown beside the stressor, less a sleeping one's. NaN if unknown."""
        presence = max(1.0, self.encounters[PRESENCE].suffers)
        known = {name: met.suffers / presence for name, met in self._met().items()}
        return {SCHEDULER: self.encounters[FILLING].suffers} | _with_unknown(known)

    @property
    def contends(self) -> dict[str, float]:
        """By resource, how much it and the stressor slowed each other, from 0 to 1.

        1 is what a second copy of the stressor does. A stressor can be slowed through any
        resource, so its loss counts only as far as the function is slowed in return.
        """
        suffers = self.suffers
        return _with_unknown(
            {
                name: met.of_a_twin(min(met.taken, max(0.0, suffers[name] - 1)))
                for name, met in self._met().items()
                if not met.shut_out
            }
        )

    @property
    def presses(self) -> dict[str, float]:
        """By resource, its demand from 0 to 1, where 1 is the stressor's own.

        This is `occupied` for the block scheduler, and `contends` for the rest except memory
        bandwidth, where the stressor's loss alone counts.
        """
        demands = {SCHEDULER: self.occupied} | self.contends
        if not math.isnan(demands[MEMORY]):
            # Memory serves whoever has more loads in flight, so a heavy user may lose nothing.
            met, presence = self.encounters[MEMORY], max(1.0, self.encounters[PRESENCE].inflicts)
            beyond_presence = dataclasses.replace(met, inflicts=met.inflicts / presence)
            demands[MEMORY] = met.of_a_twin(beyond_presence.taken)
        return demands

    @property
    def warnings(self) -> list[str]:
        """Whether the host set the pace, or no call finished beside some stressor."""
        doubts = [host_bound_warning("fn", self.ran_dry)] if self.ran_dry > HOST_BOUND else []
        shut_out = [name for name, met in self.encounters.items() if met.shut_out]
        if PRESENCE in shut_out:
            doubts.append(
                "No call finished beside even one small block on each streaming multiprocessor "
                "(SM). It needs whole SMs, or waits for the whole device, so only the block "
                "scheduler is profiled."
            )
        elif shut_out:
            doubts.append(
                f"No call finished beside the stressor of {', '.join(shut_out)}. Its slowdown "
                "there is a lower bound, and its pressure is unknown."
            )
        return doubts

    def in_words(self) -> str:
        """A few sentences on how it uses the card, what slows it most and what it loads most."""
        suffers, presses = (
            sorted(((v, name) for name, v in values.items() if name != SCHEDULER and v >= least))
            for values, least in ((self.suffers, _NOTICEABLE), (self.presses, 0.25))
        )
        sentences = [
            f"A call takes {quantity(self.seconds, 's')} alone, in about "
            f"{display.counted(round(self.turns), 'turn')} at the block scheduler.",
            f"It occupies {self.occupied:.0%} of the card, and keeps every other kernel waiting "
            f"for {self.closed:.0%} of its time.",
        ]
        if self._met():
            hurt = ", ".join(f"{name} ({value:.1f}×)" for value, name in suffers[::-1][:3])
            loaded = ", ".join(f"{name} ({value:.0%})" for value, name in presses[::-1][:3])
            sentences += [
                f"It suffers most from {hurt}." if hurt else "No stressor slows it by a tenth.",
                f"It presses most on {loaded}." if loaded else "It presses hard on nothing else.",
            ]
        return " ".join(sentences)

    def describe(self) -> tuple[str, dict[str, str]]:
        """The title and the rows of text that a notebook shows."""
        warnings = display.numbered("warning", self.warnings)
        return f"Profile ({self.source}: {self.device})", {"in words": self.in_words()} | warnings

    def chart(self) -> "alt.TopLevelMixin":
        """An Altair chart of `suffers` and `presses`, with a bar for each resource."""
        # Here, since `present` is slow to import and itself needs this module.
        from gpunb.experiments.interference.present.profile_chart import profile_chart

        return profile_chart(by_resource({"": self}))

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display({"text/html": self._repr_html_(), "text/plain": repr(self)}, raw=True)
        charts.show(self.chart())

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each stressor, which `run.add` stores and `from_frame` reads."""
        rows = [{"stressor": k} | dataclasses.asdict(met) for k, met in self.encounters.items()]
        if self.launches:
            rows[0]["launches"] = json.dumps(self.launches)
        common = {key: getattr(self, key) for key in ("seconds", "ran_dry", "device", "source")}
        return pd.DataFrame(rows).assign(**common, profile_version=VERSION)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> "Profile":
        """Read a profile back from its table.

        Args:
            frame: What `to_frame` gave, or the rows of one profile in a record's table.

        Returns:
            The profile.

        Raises:
            InputError: The table is incomplete, holds several profiles, or is from a later gpunb.

        Example:
            >>> import gpunb
            >>> table = gpunb.recording_of("interference").runs.table("profiles")
            >>> Profile.from_frame(table.query("workload == 'sum'")).source
            'recorded'
        """
        fields = [field.name for field in dataclasses.fields(Encounter)]
        needed = ["profile_version", "stressor", "seconds", "ran_dry", "device", "source", *fields]
        if "profile_version" in frame and (frame["profile_version"] > VERSION).any():
            raise InputError("This profile is from a later gpunb. Update gpunb to read it.")
        if missing := [column for column in needed if column not in frame]:
            raise InputError(f"This is not the table of a profile: it lacks {missing[0]!r}.")
        if frame["stressor"].duplicated().any():
            raise InputError("The table holds several profiles. Select the rows of one.")
        rows = {row["stressor"]: row for row in frame.to_dict("records")}
        if missing := [name for name in (LONG, FILLING, TINY, PRESENCE) if name not in rows]:
            raise InputError(f"The profile lacks the row of {missing[0]!r}. Select all its rows.")
        encounters = {name: Encounter(*(row[key] for key in fields)) for name, row in rows.items()}
        first = rows[LONG]
        traces = [row["launches"] for row in rows.values() if isinstance(row.get("launches"), str)]
        launches = tuple(Launch(*each) for text in traces for each in json.loads(text))
        about = first["device"], first["ran_dry"], first["source"]
        return cls(first["seconds"], encounters, *about, launches)

    def _met(self) -> dict[str, Encounter]:
        return {name: self.encounters[name] for name in RESOURCES if name in self.encounters}


def profile(fn: Work, *, device: str | Device = "auto") -> Profile:
    """Find which resources of the GPU a CuPy or PyTorch function uses, and which it is hurt by.

    The function runs beside a series of stressors: kernels that each load one resource. One call is
    then traced, as by `gpunb.explain`. It takes a few seconds. A function that needs whole SMs
    fits beside none of the stressors that stay on them, so its profile covers only the block
    scheduler, with a warning.

    Args:
        fn: A function without arguments that launches on the current stream and takes at most
            0.2 s. It is called many times from another thread, as in `colocate`.
        device: The GPU: "auto", "gpu", "gpu:1", "gpu:UUID" or a `Device`.

    Returns:
        A `Profile`, which shows as a chart and in words, and which `predict` takes.

    Raises:
        InputError: `fn` is not such a function, or launches too many kernels to finish a call.
        DeviceError: There is no usable GPU.

    Example:
        >>> import cupy
        >>> x = cupy.ones(2**26, "f4")
        >>> demand = profile(lambda: x.sum()).presses["memory bandwidth"]
    """
    require_functions(fn=fn)
    card = require_gpu(device, "profile")
    with card.use():
        stressors = Stressors(fn, card)
        if stressors.seconds > LONGEST_CALL:
            raise InputError(
                f"A call of fn takes {quantity(stressors.seconds, 's')}, and profile takes "
                f"calls of up to {quantity(LONGEST_CALL, 's')}. Profile one step of it."
            )
        ran_dry = stressors.run_alone()
        met = meet_stressors(stressors)
        return Profile(stressors.seconds, met, card.name, ran_dry, launches=launches_of(fn, card))


def residents(sizes: Sizes) -> dict[str, Stress]:
    """By resource. Each is one small block on every SM, so that most kernels fit beside it."""
    kernels = {
        PRESENCE: ("sleep", 16),
        "memory bandwidth": ("copy_wide", sizes.uncached_bytes),
        # Twins take a quarter of L2, which fits even where each half mirrors the other.
        "L2": ("copy_wide", sizes.l2_bytes // 256 * 16),
        "L1": ("reread", 4096),
        "tensor cores": ("tensor", 16),
        "FP64": ("multiply_fp64_4", 16),
        "FP32 and issue slots": ("fma_fp32_4", 16),
    }
    return {
        resource: Stress(name, sizes.sms, SCHEDULER_THREADS, size, hospitable=True)
        for resource, (name, size) in kernels.items()
    }


class Stressors:
    """One function in one lane, and each stressor in turn in the other."""

    def __init__(self, fn: Work, card: Device) -> None:
        self._sizes = Sizes.of(card)
        own, self._lane = streams.shared_lanes(card)
        self._tenant = Tenant.move_in("fn", fn, own)
        self.seconds = self._tenant.rough_seconds  # of a call; rough until `run_alone`

    def run_alone(self) -> float:
        """Sets `seconds`, and returns the share of calls in which the stream ran dry."""
        keep_busy([self._tenant], _SPELL)  # Until the clocks have risen.
        (calls,) = keep_busy([self._tenant], _SPELL)
        self.seconds = calls.mean
        return calls.ran_dry

    def beside_train(self, kernel_seconds: float, *, filling: bool) -> Encounter:
        count = math.ceil(_GRAPH_SECONDS / kernel_seconds)
        graph = self._capture_train(count, kernel_seconds, filling)
        train = Tenant.move_in("train", lambda: graph.launch(self._lane.stream), self._lane)
        (alone,) = keep_busy([train], _CALIBRATION)
        calls, beside = keep_busy([self._tenant, train], 2 * _SPELL)
        return Encounter(
            calls.mean / self.seconds, beside.mean / alone.mean, kernel_seconds=alone.mean / count
        )

    def beside_resident(self, resource: str) -> Encounter:
        resident = residents(self._sizes)[resource]
        stressor = Launcher(resident, self._sizes)
        solo_rate = self._rate(stressor)
        twin = solo_rate / self._rate(stressor, Launcher(resident, self._sizes))
        seconds = max(_SPELL, _CALLS_IN_A_SPELL * self.seconds)
        feeder = streams.Feeder(self._tenant)
        # The stressor starts on an idle card, so that its blocks spread evenly.
        with stress.leaving_the_gpu_free():
            began = self._lane.mark()
            stressor.start(self._lane.stream, rounds=stress.ENDLESS, limit=seconds)
            ended = self._lane.mark()
            with streams.feeding([feeder]) as wait_until:
                wait_until(lambda: ended.done)
        timeline = feeder.timeline(began)
        joined = min(max(timeline.marks[0], 0), seconds / 2)
        # Every block runs for `seconds` after `began`, so the window ends there.
        calls = timeline.within(timeline.marks[1], seconds)
        if not len(calls.seconds):
            return Encounter(max(1, (seconds - joined) / 2 / self.seconds), 1, twin, shut_out=True)
        rate = (stressor.rate() * seconds - solo_rate * joined) / (seconds - joined)
        return Encounter(calls.mean / self.seconds, solo_rate / max(rate, solo_rate / 1e3), twin)

    def _rate(self, *stressors: Launcher) -> float:
        """Their mean rounds a second, while they run together."""
        with stress.leaving_the_gpu_free():
            for stressor, lane in zip(stressors, (self._lane, self._tenant.lane), strict=False):
                stressor.start(lane.stream, rounds=stress.ENDLESS, limit=_CALIBRATION)
        return float(np.mean([stressor.rate() for stressor in stressors]))

    def _capture_train(self, count: int, seconds: float, filling: bool) -> Any:
        blocks, threads, waves = 1, SCHEDULER_THREADS, 1
        if filling:
            threads, waves = _FILLING_THREADS, min(round(seconds / _SHORTEST_WAVE), _MOST_WAVES)
            blocks = waves * self._sizes.sms * (self._sizes.threads_per_sm // threads)

        def launch() -> None:
            for _ in range(count):
                stress.kernel("occupy")((blocks,), (threads,), (np.uint64(seconds / waves * 1e9),))

        with self._lane.stream as stream:
            # Loading is not allowed in a capture.
            stress.kernel("occupy")((1,), (1,), (np.uint64(0),))
            return capture_graph(stream, launch)


def meet_stressors(bench: Stressors) -> dict[str, Encounter]:
    """The trains come first, with kernels whose length is fitted to the function's own."""

    def train(seconds: float, filling: bool) -> Encounter:
        shortest = _SHORTEST_FILLING if filling else _SHORTEST_TINY
        met = bench.beside_train(max(seconds, shortest), filling=filling)
        if math.isnan(met.suffers * met.inflicts):
            raise InputError(
                "A call of fn did not finish beside a stream of other kernels. It may launch "
                "thousands; profile one step of it."
            )
        return met

    length = min(_MARGIN * bench.seconds, _FIRST_LONG)
    while True:
        long = train(length, True)
        turn = bench.seconds / max(1.0, long.turns(bench.seconds))
        if length >= _MARGIN * turn:
            break
        length = min(4 * length, _MARGIN * bench.seconds)
    met = {LONG: long, FILLING: train(_MARGIN * turn, True), TINY: train(turn / 50, False)}
    met[PRESENCE] = bench.beside_resident(PRESENCE)
    if not met[PRESENCE].shut_out:
        met |= {resource: bench.beside_resident(resource) for resource in RESOURCES}
    return met


def by_resource(profiles: dict[str, Profile]) -> pd.DataFrame:
    """What each suffers from and presses on, with a row for each name and resource."""
    rows = [
        (name, resource, each.suffers[resource], each.presses[resource], each.source, each.device)
        for name, each in profiles.items()
        for resource in PROFILED
    ]
    columns = ["name", "resource", "suffers", "presses", "source", "device"]
    return pd.DataFrame(rows, columns=columns)


def _with_unknown(known: dict[str, float]) -> dict[str, float]:
    return dict.fromkeys(RESOURCES, math.nan) | known
