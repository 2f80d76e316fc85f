"""Scores `find_steps` on simulated machines that are noisier than the recorded GPU.

Usage: python tools/history_stress.py [HISTORIES]

Processes differ by 1% throughout. Each history has 60 revisions, and is searched both as it is
and with a step of 5% at a random revision.
"""

import sys
from collections.abc import Callable

import numpy as np
from scipy.signal import lfilter

from gpunb import find_steps
from gpunb.display import markdown_table

REVISIONS, NOISE, STEP = 60, 0.01, 0.05
rng = np.random.default_rng(0)


def plain(processes: int = 3, revisions: int = REVISIONS) -> np.ndarray:
    return rng.normal(0, NOISE, (revisions, processes))


def disturbed(processes: int) -> np.ndarray:
    shape = REVISIONS, processes
    return plain(processes) + (rng.random(shape) < 0.05) * rng.uniform(0.1, 0.3, shape)


def wandering(correlation: float) -> np.ndarray:
    shocks = plain(1, 2 * REVISIONS) * np.sqrt(1 - correlation**2)
    return plain() + lfilter([1], [1, -correlation], shocks, axis=0)[REVISIONS:]


# Each gives the log times, by revision and process.
MACHINES: dict[str, Callable[[], np.ndarray]] = {
    "Three processes a revision": plain,
    "One process": lambda: plain(1),
    "Three processes, and only 10 revisions": lambda: plain(3, 10),
    "Three processes, which share another 1% of noise": lambda: plain() + plain(1),
    "The same, correlated at 0.5 between revisions": lambda: wandering(0.5),
    "The same, correlated at 0.9": lambda: wandering(0.9),
    "Three processes, and one in 20 is 10 to 30% slower": lambda: disturbed(3),
    "One process, disturbed in that way": lambda: disturbed(1),
    "Three processes, all 10% slower at one revision in seven": lambda: (
        plain() + 0.1 * (rng.random((REVISIONS, 1)) < 1 / 7)
    ),
    "Three processes, and the last third is three times as noisy": lambda: (
        plain() * np.where(np.arange(REVISIONS) < 40, 1, 3)[:, None]
    ),
}


def trial(logs: np.ndarray) -> tuple[bool, bool]:
    """Whether the history raises a false alarm, and whether a step in it is found."""
    unchanged = find_steps(list(np.exp(logs)[..., None]))
    place = rng.integers(1, len(logs))
    logs[place:] += np.log1p(STEP)
    steps = find_steps(list(np.exp(logs)[..., None]))
    is_found = any(abs(step.index - place) <= 1 and step.ratio > 1 for step in steps)
    return bool(unchanged or unchanged.creep), is_found


def main(histories: int = 1000) -> None:
    lines = [["Simulated machine", "False alarms", "Found"]]
    for name, draw in MACHINES.items():
        alarms, found = np.mean([trial(draw()) for _ in range(histories)], axis=0)
        lines.append([name, f"{alarms:.1%}", f"{found:.1%}"])
    print(markdown_table(lines))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
