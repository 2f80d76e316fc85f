"""`predict` and its result: two profiles played against each other in a model of the card's queue.

A call is a series of turns, about one for each kernel. In the closed part of a turn its blocks are
being dispatched, and nothing else can start. In the open part the other job may start, in the room
that is left. While both run, a resource for which they ask more than there is slows them alike.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpunb import display
from gpunb.errors import InputError
from gpunb.experiments.interference.colocation import JOBS, SCOPE, describe_gain, gain_of
from gpunb.experiments.interference.profiles import RESOURCES, SCHEDULER, Profile

NOTHING = "nothing"
_NOTICEABLE = 1.05  # Below this slowdown, no resource is blamed.
_TURNS = 300  # of the job whose turns are longer
_MOST_STEPS = 20_000
# Turns of one exact length would lock into a phase that real ones drift out of.
_JITTER = 0.1


@dataclass(frozen=True, repr=False)
class Prediction(display.Described):
    """What two functions, a and b, are expected to do to each other. `predict` makes it.

    Attributes:
        slowdowns: For a and b, the time of a call beside the other, over its time alone.
        resource: The resource that costs the pair most time, or "nothing" if neither slows by 5%.
        device: The name of the GPU on which both were profiled.
        warnings: Those of the two profiles.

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

    @property
    def gain(self) -> float:
        """The work done together, over that done by taking turns. Above 1, sharing pays."""
        return gain_of(self.slowdowns)

    def to_frame(self) -> pd.DataFrame:
        """A table with each function's slowdown, whose source is "simulated"."""
        common = {"resource": self.resource, "source": "simulated", "device": self.device}
        return pd.DataFrame({"job": JOBS, "slowdown": self.slowdowns} | common)

    def describe(self) -> tuple[str, dict[str, str]]:
        """The title and the rows of text that a notebook shows."""
        rows = {f"{j}: slowdown": f"{s:.2f}×" for j, s in zip(JOBS, self.slowdowns, strict=True)}
        rows |= {"contended": self.resource, "sharing": describe_gain(self.gain)}
        rows |= {"describes": SCOPE}
        rows |= display.numbered("warning", self.warnings)
        return f"Predicted, not measured, on shared SMs of {self.device}", rows


def predict(profile_a: Profile, profile_b: Profile) -> Prediction:
    """Estimate what `colocate` would measure on shared SMs, without running the pair.

    It needs no GPU. The model has no fitted constant. It treats a call's kernels as equally long,
    and knows nothing of power limits, or of a cache that the other job empties. Its slowdowns tend
    to be too low, so confirm a small gain with `colocate`.

    Args:
        profile_a: The `profile` of one function.
        profile_b: That of the other, taken on the same model of GPU.

    Returns:
        A `Prediction`, with the slowdown of each function and the resource most to blame.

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
    played = {job: _Job(given) for job, given in profiles.items()}
    # In a fixed order, so that swapping the arguments only swaps the answer.
    elapsed, lost = _play(*sorted(played.values(), key=lambda job: job.key))
    a, b = (max(1.0, elapsed / played[job].progress) for job in JOBS)
    resource = max(lost, key=lost.__getitem__) if max(a, b) >= _NOTICEABLE else NOTHING
    doubts = [f"profile_{job}: {text}" for job in JOBS for text in profiles[job].warnings]
    return Prediction((a, b), resource, profile_a.device, doubts)


class _Job:
    """One function's progress through its turns."""

    def __init__(self, profile: Profile) -> None:
        self.turn = profile.seconds / profile.turns
        self.closed = profile.closed
        # The share of the card's room that it holds in the open part.
        self.holds = (profile.occupied - self.closed) / max(1 - self.closed, 1e-9)
        self.demands = np.nan_to_num(list(profile.contends.values())).tolist()
        self.key = (self.turn, self.closed, self.holds, self.demands)
        self.progress = 0.0  # in seconds alone
        self.turns_done = 0
        self.closed_left = self.open_left = 0.0

    def begin_turn(self, length: float) -> None:
        self.closed_left = self.closed * length * self.turn
        self.open_left = (1 - self.closed) * length * self.turn

    def pace_behind(self, ahead: "_Job") -> float:
        if ahead.closed_left:
            return 0.0
        needs = 1.0 if self.closed_left else self.holds
        return min(1.0, (1 - ahead.holds) / needs) if needs else 1.0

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


def _play(behind: _Job, ahead: _Job) -> tuple[float, dict[str, float]]:
    """The seconds played, and those that each cause cost. `ahead` has the longer turns."""
    slow = ahead
    turns = int(np.clip(_MOST_STEPS * behind.turn / slow.turn, 2, _TURNS))
    draws = np.random.default_rng(0)
    for job in (ahead, behind):
        job.begin_turn(1.0)
    elapsed, lost = 0.0, dict.fromkeys((SCHEDULER, *RESOURCES), 0.0)
    while slow.turns_done < turns:
        pace = behind.pace_behind(ahead)
        loads = [
            own + pace * other for own, other in zip(ahead.demands, behind.demands, strict=True)
        ]
        load = max(1.0, *loads)
        paces = ((ahead, 1 / load), (behind, pace / load))
        step = min(job.until_change(each) for job, each in paces)
        elapsed += step
        lost[SCHEDULER] += (1 - pace) * step
        lost[RESOURCES[loads.index(max(loads))]] += (1 + pace) * (1 - 1 / load) * step
        for job, each in paces:
            job.advance(each, step)
            if not (job.closed_left or job.open_left):
                job.turns_done += 1
                job.begin_turn(1 + _JITTER * draws.uniform(-1, 1))
                if job is ahead:
                    ahead, behind = behind, ahead
    return elapsed, lost
