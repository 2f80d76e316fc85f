"""`predict` and its result: two profiles played against each other in a model of the card.

Profiles with traces are replayed kernel by kernel. The model here is for those without. It takes a
call to be a series of equal turns, as the stressors found them. In the closed part of a turn its
blocks are being dispatched, and nothing else can start. In the open part the other job may start,
in the room that is left. A resource for which they ask more than there is slows them alike.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpunb import display
from gpunb.errors import InputError
from gpunb.experiments.interference.colocation import IN_TURNS, JOBS, SCOPE, describe_gain, gain_of
from gpunb.experiments.interference.deployment import TURNS
from gpunb.experiments.interference.profiles import RESOURCES, SCHEDULER, Profile
from gpunb.experiments.interference.replay import replay

NOTHING, TIME_SLICES = "nothing", "time slices"
_NOTICEABLE = 1.05  # Below this slowdown, no resource is blamed.
_TURNS = 300  # that each job plays, if the steps allow
_MOST_STEPS = 60_000
# Turns of one exact length would lock into a phase that real ones drift out of.
_JITTER = 0.1
# Nine in ten of the design zoo's slowdowns lie within these factors of the predicted.
_SPREAD, _TRACED_SPREAD = (0.75, 2.0), (0.8, 1.3)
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
            held eight in ten of the held-out zoo's. For processes, it spans time slices from 0.5
            to 4 ms.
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
    cache that the other job empties. Confirm any gain with `colocate`.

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
    play, spread = (_by_kernels, _TRACED_SPREAD) if is_traced else (_by_equal_turns, _SPREAD)
    # In a fixed order, so that swapping the arguments only swaps the answer.
    step = 1 if _order(profile_a) <= _order(profile_b) else -1
    slowdowns, resource = play(*(profile_a, profile_b)[::step])
    a, b = slowdowns[::step]
    resource = resource if max(a, b) >= _NOTICEABLE else NOTHING
    return Prediction(
        (a, b), resource, profile_a.device, doubts, (_likely(a, spread), _likely(b, spread))
    )


def _order(profile: Profile) -> tuple[object, ...]:
    turn = profile.seconds / profile.turns, profile.closed, profile.occupied
    return *turn, _demands(profile), profile.seconds, profile.launches


def _demands(profile: Profile) -> list[float]:
    return list(np.nan_to_num([profile.presses[name] for name in RESOURCES]).tolist())


def _by_kernels(a: Profile, b: Profile) -> tuple[tuple[float, float], str]:
    slowdowns, queueing = replay(a, b)
    most_wanted = RESOURCES[np.add(_demands(a), _demands(b)).argmax()]
    return slowdowns, SCHEDULER if queueing >= 0.5 else most_wanted


def _likely(slowdown: float, spread: Interval) -> Interval:
    return max(1.0, spread[0] * slowdown), spread[1] * slowdown


def _in_turns(seconds: tuple[float, float], time_slice: float) -> np.ndarray:
    """A process keeps the card until its call ends or its slice does."""
    turns = np.divide(seconds, np.ceil(np.divide(seconds, time_slice)))
    return np.asarray((turns.sum() + 2 * _SWITCH * time_slice) / turns)


class _Job:
    """One function's progress through its equal turns."""

    def __init__(self, profile: Profile) -> None:
        self._seconds, self._closed = profile.seconds / profile.turns, profile.closed
        # The share of a wave that it holds in a turn's open part.
        self._holds = (profile.occupied - profile.closed) / max(1 - profile.closed, 1e-9)
        self.demands, self.turns_left = _demands(profile), _TURNS
        self.progress = 0.0  # in seconds alone
        self.begin_turn(1.0)

    def begin_turn(self, length: float) -> None:
        self.closed_left = self._closed * length * self._seconds
        self.open_left = (1 - self._closed) * length * self._seconds

    def pace_behind(self, ahead: "_Job") -> float:
        if ahead.closed_left:
            return 0.0
        needs = 1.0 if self.closed_left else self._holds
        return min(1.0, (1 - ahead._holds) / needs) if needs else 1.0

    def until_change(self, pace: float) -> float:
        return (self.closed_left or self.open_left) / pace if pace > 0 else math.inf

    def advance(self, pace: float, seconds: float) -> None:
        left = self.closed_left or self.open_left
        # Not by subtraction alone, whose rounding could leave a remainder.
        done = left if self.until_change(pace) <= seconds else min(left, pace * seconds)
        self.progress += done
        if self.closed_left:
            self.closed_left -= done
        else:
            self.open_left -= done


def _by_equal_turns(a: Profile, b: Profile) -> tuple[tuple[float, float], str]:
    behind, ahead = jobs = _Job(a), _Job(b)
    draws = np.random.default_rng(0)
    elapsed, lost = 0.0, dict.fromkeys((SCHEDULER, *RESOURCES), 0.0)
    for _ in range(_MOST_STEPS):
        if max(ahead.turns_left, behind.turns_left) <= 0:
            break
        pace = behind.pace_behind(ahead)
        loads = [
            own + pace * other for own, other in zip(ahead.demands, behind.demands, strict=True)
        ]
        load = max(1.0, *loads)
        paces = (ahead, 1 / load), (behind, pace / load)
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
    of_a, of_b = (max(1.0, elapsed / max(job.progress, 1e-12)) for job in jobs)
    return (of_a, of_b), max(lost, key=lost.__getitem__)
