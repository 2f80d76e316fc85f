"""Which of many functions is the fastest: a heat that drops clear losers, then a fresh final.

A round runs the entrants in a random order and back again, so for any two it is one of
`compare`'s blocks. Each is judged against the leader on the rounds that both ran.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpunb.comparison.live import FIRST_LOOK, MOST_BLOCKS, Blocks, Sampler
from gpunb.comparison.verdict import SLOW, Estimate
from gpunb.timing import sampling
from gpunb.timing.resolution import Calibration

_LEAST_ROUNDS = 3
_HEAT_SHARE = 0.6  # of the time


class Standing(NamedTuple):
    """One entrant against the leader."""

    estimate: Estimate
    alpha: float  # the chance of a false alarm that this look may spend
    places: tuple[np.ndarray, np.ndarray]  # of the samples used, the leader's and its own


class Race:
    """`rule` is the margin, and the chance of a false alarm in each entrant's verdict."""

    def __init__(
        self,
        samplers: Sequence[Sampler],
        reading: Calibration,
        rule: tuple[float, float],
        seed: int | None = None,
    ) -> None:
        self._samplers, self._reading, (self._margin, self._alpha) = samplers, reading, rule
        self._rng = np.random.default_rng(seed)
        self._samples: list[list[float]] = [[] for _ in samplers]
        self._rounds: list[list[int]] = [[] for _ in samplers]  # the round of each sample
        self._count = self._first_fresh = 0
        self.leader = 0
        self.standings: dict[int, Standing] = {}

    def run(self, seconds: float) -> None:
        deadline = sampling.now() + seconds
        everyone = list(range(len(self._samplers)))
        self._stage(everyone, _LEAST_ROUNDS, sampling.now() + _HEAT_SHARE * seconds)
        self._first_fresh = self._count
        runner_up = sorted(self.standings, key=lambda each: self.standings[each].estimate.centre)
        self._stage(list({self.leader, *self.ties(), *runner_up[:1]}), FIRST_LOOK, deadline)

    def ties(self) -> list[int]:
        """Those that have not been shown to be slower than the leader, the fastest first."""
        centres = {
            entrant: estimate.centre
            for entrant, (estimate, alpha, _) in self.standings.items()
            if estimate.verdict(self._margin, alpha) != SLOW
        }
        return sorted(centres, key=centres.__getitem__)

    def possible_gain(self) -> float:
        """By what fraction of its own time another entrant could still be faster."""
        lowest = [estimate.interval(alpha)[0] for estimate, alpha, _ in self.standings.values()]
        return 1 / min([*lowest, 1.0]) - 1

    def final_places(self) -> np.ndarray:
        """Which of the leader's samples are from the final."""
        return np.flatnonzero(np.array(self._rounds[self.leader]) >= self._first_fresh)

    def _stage(self, entrants: list[int], rounds: int, deadline: float) -> None:
        """Looks each time an entrant's rounds double. A new leader may bring a dropped one back."""
        ran = Counter[int]()
        while True:
            for count in range(rounds):
                if count >= _LEAST_ROUNDS and sampling.now() >= deadline:
                    break
                self._round(entrants)
                ran.update(entrants)
            self._judge(entrants)
            is_over = set(self.ties()) <= set(entrants) and self._is_settled()
            if is_over or sampling.now() >= deadline or max(ran.values()) >= MOST_BLOCKS:
                return
            entrants = [self.leader, *self.ties()]
            rounds = max(min(ran[each] for each in entrants), _LEAST_ROUNDS)

    def _round(self, entrants: list[int]) -> None:
        order = self._rng.permutation(entrants).tolist()
        for entrant in order + order[::-1]:
            self._samples[entrant].append(self._samplers[entrant]())
            self._rounds[entrant].append(self._count)
        self._count += 1

    def _judge(self, entrants: list[int]) -> None:
        centres = {
            entrant: self._standing(entrant).estimate.centre if entrant != self.leader else 0.0
            for entrant in entrants
        }
        self.leader = min(centres, key=centres.__getitem__)
        others = (each for each in range(len(self._samplers)) if each != self.leader)
        self.standings = {entrant: self._standing(entrant) for entrant in others}

    def _standing(self, entrant: int) -> Standing:
        """From the final alone, for those who ran in it: the heat flatters whoever led it."""
        pair = self.leader, entrant
        shared = np.intersect1d(self._rounds[self.leader], self._rounds[entrant])
        shared = fresh if len(fresh := shared[shared >= self._first_fresh]) else shared
        ahead, behind = (np.flatnonzero(np.isin(self._rounds[each], shared)) for each in pair)
        blocks = Blocks.read_by(self._samplers[self.leader], self._samplers[entrant], self._reading)
        for side, each, places in zip(blocks.samples, pair, (ahead, behind), strict=True):
            side.extend(np.take(self._samples[each], places))
        look = len(shared).bit_length() - 1
        return Standing(blocks.estimate(), self._alpha / (look * (look + 1)), (ahead, behind))

    def _is_settled(self) -> bool:
        """Nobody can be faster by more than the margin, or the timer is too coarse to show it."""
        return all(
            estimate.interval(alpha)[0] >= 1 / (1 + self._margin)
            or estimate.reach(alpha) < 1.2 * estimate.floor
            for estimate, alpha, _ in self.standings.values()
        )
