"""Tells how many cases are done and how long the rest will take."""

import os
import sys
import time
from collections import Counter

import click
from tqdm import tqdm

from gpunb.app.running.plan.case import Case, Outcome
from gpunb.display import one_line

_LONGEST_ERROR = 500


def say(text: str, err: bool = False) -> None:
    """Print a line if it can be printed. A batch outlives its reader, such as `| head`."""
    try:
        click.echo(text, err=err)
    except OSError:  # Python would fail again when it flushes the stream at exit.
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), (sys.stderr if err else sys.stdout).fileno())


class Progress:
    """A line for each case, and in a terminal a bar as well."""

    def __init__(self, cases: list[Case], skipped: int = 0, err: bool = False) -> None:
        self._err = err  # whether its lines go to the standard error
        self._done, self._total = skipped, skipped + len(cases)
        self._started = time.monotonic()
        self._waiting = Counter(case.name for case in cases)
        self._seconds: dict[str, list[float]] = {}
        self._said: set[str] = set()
        self._bar = tqdm(
            total=self._total,
            initial=skipped,
            bar_format="{desc} {bar} {n}/{total} [{elapsed}{postfix}]",
            leave=False,
            disable=None,
        )

    def now(self, activity: str) -> None:
        self._bar.set_description_str(one_line(activity))

    def tick(self) -> None:
        self._bar.refresh()

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)
        self.tick()

    def say(self, text: str) -> None:
        self._bar.clear()
        say(text, self._err)
        self._bar.refresh()

    def ended(self, case: Case, outcome: Outcome, seconds: float) -> None:
        self._done += 1
        self._waiting[case.name] -= 1
        self._seconds.setdefault(case.name, []).append(seconds)
        left = f"about {tqdm.format_interval(self._time_left())} left"
        timing = f"{seconds:.0f} s" + (f"; {left}" if self._done < self._total else "")
        error = one_line(outcome.error, _LONGEST_ERROR)
        ending = f"FAILED. {error}\n    See {outcome.path}" if outcome.error else "ok"
        self.say(f"[{self._done}/{self._total}] {one_line(case.label)} ({timing}): {ending}")
        self._bar.set_postfix_str(left)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()

    def _time_left(self) -> float:
        """A case should take as long as its repeats did, or else as long as the average one."""
        totals = {name: sum(times) for name, times in self._seconds.items()}
        spent = sum(totals.values())
        mean = spent / sum(map(len, self._seconds.values()))
        work = sum(
            count * (totals[name] / len(self._seconds[name]) if name in totals else mean)
            for name, count in self._waiting.items()
        )
        # On a cluster, several cases share each second.
        return work * min((time.monotonic() - self._started) / spent, 1) if spent else 0.0
