"""From the samples of a history to one level for each revision, and how noisy that level is."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunb.comparison.stored import TRIM, UNKNOWN_CLOCK_NOISE, checked_samples
from gpunb.errors import InputError

_LEAST_NOISE = 1e-4  # Times that repeat exactly would otherwise weigh infinitely.
_FAR_OFF = 3.5  # standard deviations
_ENOUGH_CHANGES = 5  # between neighbours, to show the noise
_PLAIN_STEP = 10  # times the noise
_LEAST_PLAIN_STEP = 0.05
_ASSUMED_DEGREES = 4  # of freedom, that a guess at the noise is worth
_WINDOW = 21  # revisions that show the noise of one part of a history
_WINDOW_CHANCE = 1.25  # So much more noise than the whole history's is often luck.
_LONGEST_SPIKE = 4  # revisions


@dataclass(frozen=True)
class Revisions:
    """The revisions that were measured."""

    places: np.ndarray  # in the history
    levels: np.ndarray  # log seconds
    variances: np.ndarray  # of the levels
    processes: np.ndarray  # how many each had
    degrees: float  # of freedom of the variances
    is_noise_assumed: bool = False

    @classmethod
    def of(cls, history: Any) -> "Revisions":
        """A level's variance has a part that more processes shrink, and a part that they share."""
        owners, logs = _process_logs(history)
        places, firsts, counts = np.unique(owners, return_index=True, return_counts=True)
        within, within_degrees = _variance_from(np.diff(logs)[np.diff(owners) == 0])
        ordered = logs[np.lexsort((logs, owners))]
        medians = (ordered[firsts + (counts - 1) // 2] + ordered[firsts + counts // 2]) / 2
        centres, reach = np.repeat(medians, counts), _FAR_OFF * math.sqrt(within)
        levels = np.add.reduceat(np.clip(logs, centres - reach, centres + reach), firsts) / counts

        own = within / counts
        is_plain = _plain_steps(np.diff(levels), float(own.max()))
        changes = np.diff(levels)[~is_plain]
        is_short = len(changes) < _ENOUGH_CHANGES
        if is_short and not is_plain.any():  # Too few to tell a step by its size, so allow for one.
            changes = np.sort(np.abs(changes))[:-1]
        total, degrees = _variance_from(changes)
        shared = max(total - float(own.mean()), 0)
        if is_short and not within_degrees:
            assumed = np.full(len(levels), max(total, UNKNOWN_CLOCK_NOISE**2))
            return cls(places, levels, assumed, counts, _ASSUMED_DEGREES, is_noise_assumed=True)
        if within_degrees:  # Satterthwaite's rule
            share = shared / total if shared else 0
            degrees = 1 / (share**2 / max(degrees, 1) + (1 - share) ** 2 / within_degrees)
        variances = np.maximum(shared + own, _LEAST_NOISE**2)
        variances *= _local_excess(levels, variances, is_plain)
        return cls(places, levels, variances, counts, degrees)

    def spikes(self, alpha: float, margin: float) -> np.ndarray:
        """The log ratio of each brief excursion to the level around it, and 0 elsewhere."""
        count = len(self.levels)
        if count < 3:
            return np.zeros(count)
        single = self._excursions(1, "nearest", margin)
        rate = np.count_nonzero(single) / count
        # Where spikes are common, some will fall side by side and look like two steps.
        longest = 1
        while longest < _LONGEST_SPIKE and count * rate ** (longest + 1) > alpha:
            longest += 1
        spikes = self._excursions(longest, "mirror", margin)
        # An end has one neighbour. It stands if several processes agree and such spikes are rare.
        for end, neighbour in ((0, 1), (-1, -2)):
            is_beside_spike = longest == 1 and single[neighbour]
            is_rare = np.mean(np.abs(single) > abs(spikes[end]) / 2) < alpha / 2
            if is_beside_spike or (self.processes[end] > 1 and is_rare):
                spikes[end] = 0
        return spikes if np.count_nonzero(spikes) < count - 1 else np.zeros(count)

    def only(self, kept: np.ndarray) -> "Revisions":
        arrays = ("places", "levels", "variances", "processes")
        return dataclasses.replace(self, **{name: getattr(self, name)[kept] for name in arrays})

    def _excursions(self, longest: int, ends: str, margin: float) -> np.ndarray:
        from scipy.ndimage import median_filter

        # A running median keeps the edge of a step.
        off = self.levels - median_filter(self.levels, 2 * longest + 1, mode=ends)
        limit = np.maximum(_FAR_OFF * np.sqrt(self.variances), math.log1p(margin))
        return np.where(np.abs(off) > limit, off, 0)


def _plain_steps(changes: np.ndarray, variance: float) -> np.ndarray:
    """Which changes between neighbours are too large for noise, however many of them there are.

    Noise goes up and comes straight down again, which a lasting step does not. So the depth of
    such turns shows the noise even in a history where most commits change the time.
    """
    sizes = np.abs(changes)
    depths = np.minimum(sizes[1:], sizes[:-1])[changes[1:] * changes[:-1] < 0]
    deep = np.quantile(depths, 0.9, method="higher") if len(depths) else 0
    return sizes > max(_PLAIN_STEP * max(deep, math.sqrt(variance)), _LEAST_PLAIN_STEP)


def _variance_from(changes: np.ndarray) -> tuple[float, float]:
    """Of values, with its degrees of freedom, from the changes between neighbours.

    A step or a spike spoils only one or two changes, and those are left out.
    """
    if not len(changes):
        return 0.0, 0.0
    sizes = np.abs(changes)
    # Three quarters of normal values lie within 1.15 standard deviations.
    deviation = np.quantile(sizes, 0.75, method="lower") / 1.15
    for _ in range(3):
        kept = sizes[sizes <= _FAR_OFF * deviation]
        deviation = math.sqrt(np.mean(kept**2))
    # Neighbouring changes share a value, which makes each worth two thirds of a degree.
    return deviation**2 / 2, max(len(kept) * 2 / 3, 1)


def _local_excess(levels: np.ndarray, variances: np.ndarray, is_step: np.ndarray) -> np.ndarray:
    """How many times its variance each level has, where part of a history is noisier."""
    from scipy.ndimage import maximum_filter1d, median_filter, uniform_filter1d

    if len(levels) <= _WINDOW:
        return np.ones(len(levels))
    sizes = np.abs(np.diff(levels)) / np.sqrt(variances[1:] + variances[:-1])
    sizes[is_step] = 1  # as if it were usual noise
    # Half of normal values lie within 0.6745 standard deviations.
    rough = maximum_filter1d(median_filter(sizes, _WINDOW, mode="mirror") / 0.6745, _WINDOW)
    is_noise = sizes <= _FAR_OFF * np.maximum(rough, 1)
    squares, shares = uniform_filter1d(
        np.array([sizes**2, np.ones(len(sizes))]) * is_noise, _WINDOW
    )
    # A window notices a noisy part in full only some way into it.
    local = maximum_filter1d(squares / shares, _WINDOW // 2)
    return np.maximum(np.append(local, local[-1]) / _WINDOW_CHANCE**2, 1)


def is_list(value: Any) -> bool:
    """Whether it has items in order, as a list, a tuple or an array does."""
    is_scalar = getattr(value, "ndim", 1) == 0
    is_other = isinstance(value, str | bytes | Mapping | set) or hasattr(value, "columns")
    return isinstance(value, Sized) and not is_scalar and not is_other


def _process_logs(history: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each process, the place of its revision and the logarithm of its trimmed mean."""
    if not is_list(history):
        raise InputError(
            f"history must be a list of revisions, oldest first, not {type(history).__name__}. "
            "Each revision is a list of 1-D arrays of seconds, one for each process."
        )
    owners, runs = [], []
    for place, revision in enumerate(history):
        if revision is not None and not is_list(revision):
            raise InputError(
                f"history[{place}] must be a list with an array of seconds for each process, not "
                f"{type(revision).__name__}. Write [samples] for one process, [[seconds]] for a "
                "single time, and [] for a revision that was not measured."
            )
        for number, run in enumerate(() if revision is None else revision):
            if type(run) is not np.ndarray or run.ndim != 1 or run.dtype != float or not run.size:
                run = checked_samples(run, _name(place, number), "revision")
            owners.append(place)
            runs.append(run)
    if not runs:
        raise InputError("history has no measured revision. Give at least one array of seconds.")

    # A suite has too many processes to check and sort one at a time.
    by_length = defaultdict(list)
    for at, run in enumerate(runs):
        by_length[len(run)].append(at)
    logs = np.empty(len(runs))
    for length, members in by_length.items():
        ordered = np.sort([runs[at] for at in members], axis=1)
        is_good = (ordered[:, 0] > 0) & np.isfinite(ordered[:, -1])
        if not is_good.all():
            at = members[is_good.argmin()]
            checked_samples(runs[at], _name(owners[at], at - owners.index(owners[at])))
        cut = int(TRIM * length)
        logs[members] = np.log(ordered[:, cut : length - cut].mean(axis=1))
    return np.array(owners), logs


def _name(place: int, number: int) -> str:
    return f"history[{place}][{number}]"
