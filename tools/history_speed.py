"""Times the search of simulated histories, and shows how that grows with their length.

Usage: python tools/history_speed.py

Each suite has 100 benchmarks, and each revision three processes of 100 samples. Half of the
benchmarks have a step about every 100 revisions. The others never change, which is the slowest
case for most searches. `history_of` also reads a real git repository.
"""

import subprocess
import tempfile
import time
from collections.abc import Callable

import numpy as np
import pandas as pd

from gpunb import find_steps, history_of
from gpunb.display import markdown_table

BENCHMARKS, PROCESSES, SAMPLES = 100, 3, 100
rng = np.random.default_rng(0)


def simulated(revisions: int, has_steps: bool) -> list[list[np.ndarray]]:
    jumps = rng.choice([-0.05, 0, 0.05], revisions, p=[0.005, 0.99, 0.005]) * has_steps
    logs = jumps.cumsum()[:, None, None] + rng.normal(0, 0.003, (revisions, PROCESSES, 1))
    return [list(runs) for runs in 1e-4 * np.exp(logs + rng.normal(0, 0.01, SAMPLES))]


def make_commits(folder: str, count: int) -> list[str]:
    git = ["git", "-C", folder]
    commit = "commit refs/heads/main\ncommitter A <a@example.org> 0 +0000\ndata 1\nx\n"
    subprocess.run([*git, "init", "-q", "-b", "main"], check=True)
    subprocess.run([*git, "fast-import", "--quiet"], input=commit * count, text=True, check=True)
    return subprocess.check_output([*git, "rev-list", "--reverse", "main"], text=True).split()


def search_each(suite: list[list[list[np.ndarray]]]) -> None:
    for history in suite:
        find_steps(history, suite_size=len(suite))


def timed(work: Callable[[], object]) -> str:
    wall, processor = time.perf_counter(), time.process_time()
    work()
    return f"{time.perf_counter() - wall:.1f} s ({time.process_time() - processor:.1f} s)"


def row(revisions: int) -> list[str]:
    suite = [simulated(revisions, number % 2 == 0) for number in range(BENCHMARKS)]
    with tempfile.TemporaryDirectory() as folder:
        commits = make_commits(folder, revisions)
        table = pd.DataFrame(
            [
                (number, commit, "simulated", "cold", "580", samples)
                for number, history in enumerate(suite)
                for commit, runs in zip(commits, history, strict=True)
                for samples in runs
            ],
            columns=["n", "git_revision", "device", "mode", "driver", "samples"],
        )
        whole = timed(lambda: history_of(table, repository=folder))
    return [f"{revisions:,}", timed(lambda: search_each(suite)), whole]


if __name__ == "__main__":
    find_steps(simulated(30, False))  # It imports SciPy on first use.
    header = ["Revisions", "find_steps: wall (CPU)", "history_of: wall (CPU)"]
    print(markdown_table([header, *map(row, (250, 500, 1000, 2000, 4000))]))
