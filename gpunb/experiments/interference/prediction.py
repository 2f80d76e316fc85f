"""`predict` and its result: two profiles played against each other in a model of the card's queue.

A call is a series of turns, one for each kernel. In the closed part of a turn its blocks are being
dispatched, and nothing else can start. In the open part the other job may start, in the room that
is left. While both run, a resource for which they ask more than there is slows them alike.
Without a trace, every turn is the average one that the stressors found.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpunb import display
from gpunb.errors import InputError
from gpunb.experiments.interference.colocation import IN_TURNS, JOBS, SCOPE, describe_gain, gain_of
from gpunb.experiments.interference.deployment import TURNS
from gpunb.experiments.interference.launches import Launch
from gpunb.experiments.interference.profiles import RESOURCES, SCHEDULER, Profile

NOTHING, TIME_SLICES = "nothing", "time slices"
_NOTICEABLE = 1.05  # Below this slowdown, no resource is blamed.
_TURNS, _CALLS = 300, 10  # that each job plays, if the steps allow
_MOST_STEPS = 60_000
# Turns of one exact length would lock into a phase that real ones drift out of.
_JITTER = 0.1
# What the scheduler's rules leave out, fitted to 124 pairs of the design zoo.
_DRAINING = 0.12  # of the last of several waves, by when most of its blocks have left
_PILING = 0.58  # of the room that blocks would leave if they piled up, and did not spread evenly
_CROWDING = 0.34  # by which a kernel slows beside a full wave of another
_HANDOVER = 1e-6  # seconds that each kernel starts later, on a card that is shared
# After a long kernel, the next takes this long to come. A short one's takes this share of it.
_PAUSE, _PAUSE_SHARE = 5e-6, 0.05
# Nine in ten of the design zoo's slowdowns lie within these factors of the predicted.
_SPREAD, _TRACED_SPREAD = (0.75, 2.0), (0.75, 1.4)
# The driver does not tell its time slice. This is the reported one, and the range that is allowed.
_SLICE, _SLICES = 2e-3, np.geomspace(0.5e-3, 4e-3, 7)
_SWITCH = 0.065  # of a slice; on an H100, a kernel of 5.6 ms took 12.0 ms in each of two processes

Interval = tuple[float, float]
_UNKNOWN = (math.nan, math.nan)


@dataclass(frozen=True, repr=False)
class Prediction(display.Described):
    """What two functions, a and b, are expected to do to each other. `predict` makes it.

    Attributes:
        slowdowns: For a and b, the time of a call beside the other, over its time alone.
        resource: The resource that costs the pair most time, or "nothing" if neither slows by 5%.
        device: The name of the GPU on which both were profiled.
        warnings: Those of the two profiles.
        intervals: For a and b, the range in which the slowdown is likely to lie. For streams, it
            held nine in ten of those that the model was designed on. For processes, it spans time
            slices from 0.5 to 4 ms.
        scope: Whether it describes two streams, or two processes that take turns.

    Example:
        >>> import gpunb
        >>> table = gpunb.recording_of("interference").runs.table("profiles")
        >>> a, b = (Profile.from_frame(table[table["workload"] == w]) for w in ("matmul", "sum"))
        >>> predict(a, b).to_frame()["job"].tolist()
        ['a', 'b']
    """

    slowdowns: tuple[float, float]
    resource: str
    device: str
    warnings: list[str]
    intervals: tuple[Interval, Interval] = (_UNKNOWN, _UNKNOWN)
    scope: str = SCOPE

    @property
    def gain(self) -> float:
        """The work done together, over that done by taking turns. Above 1, sharing pays."""
        return gain_of(self.slowdowns)

    def to_frame(self) -> pd.DataFrame:
        """Each function's slowdown with its `low` and `high`, in a table marked "simulated"."""
        low, high = zip(*self.intervals, strict=True)
        common = {"resource": self.resource, "source": "simulated", "device": self.device}
        return pd.DataFrame({"job": JOBS, "slowdown": self.slowdowns} | common).assign(
            low=low, high=high
        )

    def describe(self) -> tuple[str, dict[str, str]]:
        """The title and the rows of text that a notebook shows."""
        rows = {
            f"{job}: slowdown": f"{slowdown:.2f}× (likely {low:.2f}× to {high:.2f}×)"
            for job, slowdown, (low, high) in zip(JOBS, self.slowdowns, self.intervals, strict=True)
        }
        rows |= {"contended": self.resource, "sharing": describe_gain(self.gain)}
        rows |= {"describes": self.scope}
        rows |= display.numbered("warning", self.warnings)
        return f"Predicted, not measured, on shared SMs of {self.device}", rows


def predict(profile_a: Profile, profile_b: Profile, *, processes: str | None = None) -> Prediction:
    """Estimate what `colocate` would measure on shared SMs, without running the pair.

    It needs no GPU. It follows each job kernel by kernel if both profiles have a trace, and
    otherwise treats a call's kernels as equally long. It knows nothing of power limits, or of a
    cache that the other job empties. Confirm a small gain with `colocate`.

    Args:
        profile_a: The `profile` of one function.
        profile_b: That of the other, taken on the same model of GPU.
        processes: None for two streams of one process, or "turns" for two processes without MPS,
            each of which waits for one call before it makes the next.

    Returns:
        A `Prediction`, with each function's slowdown and interval, and the resource most to blame.

    Raises:
        InputError: An argument is not a profile, or the two are from different models of GPU.

    Example:
        >>> import gpunb
        >>> table = gpunb.recording_of("interference").runs.table("profiles")
        >>> a, b = (Profile.from_frame(table[table["workload"] == w]) for w in ("matmul", "sum"))
        >>> predict(a, b).resource
        'block scheduler'
    """
    profiles = dict(zip(JOBS, (profile_a, profile_b), strict=True))
    for job, given in profiles.items():
        if not isinstance(given, Profile):
            raise InputError(
                f"profile_{job} must be a profile, not {type(given).__name__}. Pass `profile(fn)`."
            )
    if profile_a.device != profile_b.device:
        raise InputError(
            f"The profiles are of {profile_a.device} and {profile_b.device}. "
            "Take both on the card that the pair is to share."
        )
    if processes not in (None, TURNS):
        raise InputError(f'processes must be None or "{TURNS}". Only `colocate` takes "mps".')
    doubts = [f"profile_{job}: {text}" for job in JOBS for text in profiles[job].warnings]
    if processes:
        seconds = profile_a.seconds, profile_b.seconds
        by_slice = np.array([_in_turns(seconds, each) for each in (_SLICE, *_SLICES)])
        a, b = by_slice[0].tolist()
        of_a, of_b = by_slice.T.tolist()
        intervals = (min(of_a), max(of_a)), (min(of_b), max(of_b))
        return Prediction((a, b), TIME_SLICES, profile_a.device, doubts, intervals, IN_TURNS)
    is_traced = profile_a.launches and profile_b.launches
    turns_of, spread = (_traced_turns, _TRACED_SPREAD) if is_traced else (_average_turn, _SPREAD)
    played = {job: _Job(given, turns_of(given)) for job, given in profiles.items()}
    # In a fixed order, so that swapping the arguments only swaps the answer.
    elapsed, lost = _play(*sorted(played.values(), key=lambda job: job.key))
    a, b = (max(1.0, elapsed / max(played[job].progress, 1e-12)) for job in JOBS)
    resource = max(lost, key=lost.__getitem__) if max(a, b) >= _NOTICEABLE else NOTHING
    return Prediction(
        (a, b), resource, profile_a.device, doubts, (_likely(a, spread), _likely(b, spread))
    )


def _likely(slowdown: float, spread: Interval) -> Interval:
    return max(1.0, spread[0] * slowdown), spread[1] * slowdown


def _in_turns(seconds: tuple[float, float], time_slice: float) -> np.ndarray:
    """A process keeps the card until its call ends or its slice does."""
    turns = np.divide(seconds, np.ceil(np.divide(seconds, time_slice)))
    return np.asarray((turns.sum() + 2 * _SWITCH * time_slice) / turns)


class _Turn(NamedTuple):
    seconds: float
    closed: float = 0.0  # the share of that time
    holds: float = 0.0  # the share of a wave, in the open part
    launch: Launch | None = None
    is_gap: bool = False  # between two kernels, when the job is not in the queue


def _average_turn(profile: Profile) -> list[_Turn]:
    holds = (profile.occupied - profile.closed) / max(1 - profile.closed, 1e-9)
    return [_Turn(profile.seconds / profile.turns, profile.closed, holds)]


def _traced_turns(profile: Profile) -> list[_Turn]:
    """Less the handovers, they add up to a busy job's call. A trace's gaps are an idle card's."""
    busy, turns = sum(each.seconds for each in profile.launches), []
    scale = min(1, profile.seconds / busy)
    gap = max(0, profile.seconds - busy) / len(profile.launches)
    for each in profile.launches:
        pause = max(0, min(_PAUSE, _PAUSE_SHARE * scale * each.seconds) - gap) if each.waves else 0
        seconds = scale * each.seconds - pause
        drained = _DRAINING * (1 - each.closed) if each.waves > 1 else 0.0
        closed = each.closed / (1 - drained)
        turns.append(_Turn((1 - drained) * seconds, closed, each.last_wave, each))
        idle = drained * seconds + pause + gap + (_HANDOVER if each.waves else 0)
        turns += [_Turn(idle, is_gap=True)] if idle else []
    return turns


class _Job:
    """One function's progress through its turns."""

    def __init__(self, profile: Profile, turns: list[_Turn]) -> None:
        self._turns, self.turn = itertools.cycle(turns), turns[0]
        self._demands = np.nan_to_num([profile.presses[name] for name in RESOURCES]).tolist()
        self.key = ([each[:3] for each in turns], self._demands, profile.launches)
        self.turns_left = max(_TURNS, _CALLS * len(turns))
        self.progress = 0.0  # in seconds alone
        self._useful = (
            profile.seconds / sum(each.seconds for each in turns) if turns[0].launch else 1
        )
        self.closed_left = self.open_left = 0.0

    @property
    def demands(self) -> list[float]:
        return [0.0] * len(RESOURCES) if self.turn.is_gap else self._demands

    def begin_turn(self, length: float) -> None:
        self.turn = turn = next(self._turns)
        self.closed_left = turn.closed * length * turn.seconds
        self.open_left = (1 - turn.closed) * length * turn.seconds

    def pace_behind(self, ahead: "_Job") -> float:
        own, other = self.turn, ahead.turn
        if own.is_gap or (own.launch and not own.launch.waves):  # A copy waits for no block.
            return 1.0
        if ahead.closed_left:
            return 0.0
        needs = 1.0 if self.closed_left else own.holds
        if not needs:
            return 1.0
        if own.launch and other.launch:
            room = own.launch.room_beside(other.launch)
            return min(1.0, (room + _PILING * max(0, 1 - other.holds - room)) / needs)
        return min(1.0, (1 - other.holds) / needs)

    def crowded_by(self, other: "_Job", pace: float) -> float:
        """Its kernel's slowdown from the blocks of the other's, which runs at that pace."""
        if not (self.turn.launch and self.turn.holds):
            return 1.0
        return 1 + _CROWDING * pace * (1.0 if other.closed_left else other.turn.holds)

    def until_change(self, pace: float) -> float:
        return (self.closed_left or self.open_left) / pace if pace > 0 else math.inf

    def advance(self, pace: float, seconds: float) -> None:
        left = self.closed_left or self.open_left
        # Not by subtraction alone, whose rounding could leave a remainder.
        done = left if self.until_change(pace) <= seconds else min(left, pace * seconds)
        self.progress += self._useful * done
        if self.closed_left:
            self.closed_left -= done
        else:
            self.open_left -= done


def _play(behind: _Job, ahead: _Job) -> tuple[float, dict[str, float]]:
    """The seconds played, and those that each cause cost."""
    draws = np.random.default_rng(0)
    for job in (ahead, behind):
        job.begin_turn(1.0)
    elapsed, lost = 0.0, dict.fromkeys((SCHEDULER, *RESOURCES), 0.0)
    for _ in range(_MOST_STEPS):
        if max(ahead.turns_left, behind.turns_left) <= 0:
            break
        pace = behind.pace_behind(ahead)
        loads = [
            own + pace * other for own, other in zip(ahead.demands, behind.demands, strict=True)
        ]
        load = max(1.0, *loads)
        paces = (
            (ahead, 1 / load / ahead.crowded_by(behind, pace)),
            (behind, pace / load / behind.crowded_by(ahead, 1)),
        )
        step = min(job.until_change(each) for job, each in paces)
        elapsed += step
        lost[SCHEDULER] += (1 - pace) * step
        lost[RESOURCES[loads.index(max(loads))]] += (1 + pace) * (1 - 1 / load) * step
        for job, each in paces:
            job.advance(each, step)
            if not (job.closed_left or job.open_left):
                job.turns_left -= 1
                job.begin_turn(1 + _JITTER * draws.uniform(-1, 1))
                if job is ahead:
                    ahead, behind = behind, ahead
    return elapsed, lost
