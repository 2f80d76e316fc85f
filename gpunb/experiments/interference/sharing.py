"""`best_sharing` and its result: the way to share a card that keeps an urgent job's p99."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from gpunb import charts, display
from gpunb.device import Device
from gpunb.device.selection import require_gpu
from gpunb.display import quantity
from gpunb.errors import DeviceError, InputError, real_number, suggest
from gpunb.experiments.interference import deployment
from gpunb.experiments.interference.deployment import KINDS, Rates, Way, Ways
from gpunb.experiments.interference.gpu import mps, serving
from gpunb.experiments.interference.gpu.processes import JobFailed, Maker
from gpunb.experiments.interference.gpu.serving import Jobs
from gpunb.experiments.interference.gpu.stress import Stuck

if TYPE_CHECKING:
    import altair as alt

ALONE = "the urgent job alone"
_LEAST_REQUESTS = 300  # for a p99 that is more than the slowest
_CONFIRMING = 3  # times as long as a trial
_MOST_CONFIRMED = 3
_AIM = 0.96  # of the limit. A share that only just keeps it would miss on every other run.
_MOST_SHARES = 6  # tried for one way
_NEGLIGIBLE = 0.04  # of the background work, which is not worth another trial
_SHRINKING = 0.8, 0.96  # the least and the most that is left of a share that missed


@dataclass(frozen=True, repr=False, eq=False)
class Sharing(display.Described):
    """What `best_sharing` found. A notebook displays it with its chart, and `run.add` keeps it.

    Attributes:
        best: The name of the way that did most background work within the limit, and kept the
            limit again on a fresh, longer run. None if no way did.
        table: A DataFrame with a row for each run. It has the `way`, the `stage` ("trial" or
            "confirmation"), the urgent job's `p50_seconds`, `p99_seconds` and `per_second`, the
            `background_per_second`, whether it `keeps_limit`, and the lines of its `setup`.
        limit: The p99 that was asked for, in seconds.
        device: The name of the GPU.
        warnings: The ways that could not be tried here, and why.

    Example:
        >>> found = best_sharing("serve:make", "train:make", rate=200, p99=0.005)
        >>> print(found.best, found.setup, sep="\\n")
    """

    best: str | None
    table: pd.DataFrame
    limit: float
    device: str
    warnings: list[str]

    @property
    def setup(self) -> str | None:
        """The lines of Python or of the shell that set up the best way."""
        return None if self.best is None else str(self._latest(self.best)["setup"])

    def to_frame(self) -> pd.DataFrame:
        """`table` with the limit and whether each way is the best, which `run.add` stores."""
        return self.table.assign(limit=self.limit, is_best=self.table["way"] == self.best)

    def chart(self) -> "alt.TopLevelMixin":
        """Draw each way's p99 against its background throughput, under a line at the limit."""
        import altair as alt

        data = self.table.drop_duplicates("way", keep="last").drop(columns="setup")
        data = data.assign(p99=1e3 * data["p99_seconds"], source="gpu", device=self.device)
        y = alt.Y("p99:Q", title="the urgent job's p99 (ms)", scale=alt.Scale(type="log"))
        x = alt.X("background_per_second:Q", title="background calls a second")
        # A kind of way has one mark for all its shares, since there are too few marks for each.
        data["share"] = data["way"].str.extract(r"(\d+%)", expand=False).fillna("")
        data["kind"] = data["way"].str.replace(r"\d+%", "a share", regex=True)
        points = alt.Chart(data).encode(x, y)
        marks = charts.series("kind", data["kind"])
        line = alt.Chart(pd.DataFrame({"p99": [1e3 * self.limit]})).mark_rule(strokeDash=[4, 4])
        best = alt.Chart(data[data["way"] == self.best]).encode(x, y)
        return alt.layer(
            points.mark_point(filled=True, size=80, opacity=1).encode(tooltip="way:N", **marks),
            points.mark_text(align="right", dx=-12).encode(text="share:N"),
            best.mark_point(size=300, color="gray"),
            line.encode(y),
            title=charts.title("Ways to share the card", data, "dashed: the limit; ring: the best"),
        )

    def describe(self) -> tuple[str, dict[str, str]]:
        """The title and the rows of text that a notebook shows."""
        rows = {}
        for way in self.table["way"].unique():
            row = self._latest(way)
            work = f", with {row['background_per_second']:,.1f} background calls a second"
            rows[way] = f"p99 {quantity(row['p99_seconds'], 's')}{work * (way != ALONE)}"
        rows |= {"set-up": self.setup} if self.setup else {}
        limit = f"a p99 of {quantity(self.limit, 's')} on {self.device}"
        title = (
            f"Best within {limit}: {self.best}" if self.best else f"No way to share keeps {limit}"
        )
        return title, rows | display.numbered("warning", self.warnings)

    def _latest(self, way: str) -> pd.Series:
        return self.table[self.table["way"] == way].iloc[-1]

    def _ipython_display_(self) -> None:
        print(self)
        charts.show(self.chart())


def best_sharing(
    urgent: Maker,
    background: Maker,
    *,
    rate: float,
    p99: float,
    ways: str | Iterable[str] = KINDS,
    shares: Iterable[int] | None = None,
    seconds: float | None = None,
    device: str | Device = "auto",
) -> Sharing:
    """Find the way to share a card that does most background work within an urgent job's p99.

    Each way gets the same random arrivals. The best are then run again, on fresh arrivals and for
    three times as long, until one keeps the limit or three have failed. One that fails competes
    again with a smaller share of the card, if it has a share. It takes about a minute.

    Args:
        urgent: A function that makes the job and returns it, or its name, such as "serve:make". It
            is called here, and again in each new process. One from a notebook's cell will do.
        background: The same, for the job that is kept busy.
        rate: The urgent job's requests a second. They arrive at random, and queue if it is busy.
        p99: The seconds within which 99% of the requests must be answered.
        ways: Which to try, of "streams" (two of one process), "priorities", "splits" (of the SMs),
            "turns" (two processes) and "mps" (two processes under a private daemon, with shares).
        shares: The percentages of the SMs to try for the background job, in splits and under MPS.
            None looks for the largest that keeps the limit with 4% to spare.
        seconds: The length of each trial. By default 2, or enough for 300 requests. It is raised
            to the time of twelve calls of the slower job.
        device: The GPU: "auto", "gpu", "gpu:1", "gpu:UUID" or a `Device`.

    Returns:
        A `Sharing`, with `best`, `setup`, `table` and `chart()`.

    Raises:
        InputError: An argument is not valid.
        DeviceError: There is no usable GPU, or the jobs hang together.
        RuntimeError: A job failed in its process. The message has its traceback.

    Example:
        >>> best_sharing("serve:make", "train:make", rate=200, p99=0.005).best
    """
    deployment.require_makers(makers := {"urgent": urgent, "background": background})
    rates = deployment.checked_rates((real_number("rate", rate), None))
    limit = real_number("p99", p99, 1e-9)
    length = (
        max(2, _LEAST_REQUESTS / rate) if seconds is None else real_number("seconds", seconds, 0)
    )
    if length * rate * (1 - serving.SETTLING) < 10:
        raise InputError("A trial would have under ten requests. Raise seconds.")
    kinds = [ways] if isinstance(ways, str) else list(ways)
    for kind in kinds or [""]:
        if kind not in KINDS:
            raise InputError(f"There is no way {kind!r}. {suggest(kind, KINDS)}")
    percents = None if shares is None else list(map(_checked_share, shares))
    card, trials = require_gpu(device, "best_sharing"), _Trials(rates, limit, length)
    with card.use(), contextlib.closing(Ways(makers, card, trials.notes)) as possible:
        for way in possible.of(kinds):
            if not way.with_percent:
                trials.run(way)
            elif percents is None:
                _look_for_share(way, trials)
            else:  # Without a share, MPS is a way of its own.
                for percent in [100] * (way.percent == 100) + percents:
                    if not trials.lacks_mps:  # Its ways come last.
                        trials.run(way.with_percent(percent)._replace(with_percent=None))
        best = _confirmed(trials)
    if not trials.rows:
        raise DeviceError(f"None of these ways works here. {' '.join(trials.notes)}")
    if not trials.rows[0]["keeps_limit"]:
        trials.notes += [
            "The urgent job misses the limit even alone. Lower its rate, or raise p99."
        ]
    return Sharing(best, pd.DataFrame(trials.rows), limit, card.name, trials.notes)


class _Outcome(NamedTuple):
    way: Way
    work: float  # background calls a second
    tail: float  # the urgent job's p99 over the limit, or infinity if it fell behind


def _look_for_share(way: Way, trials: "_Trials") -> None:
    """Halve the range of the background job's share, until more could not be worth the trial."""
    fits, misses, most_work = 0, 100, math.inf
    for _ in range(_MOST_SHARES):
        if not (way.with_percent and (outcome := trials.run(way))):
            return
        if outcome.tail <= _AIM:
            fits = way.percent
        else:
            misses, most_work = way.percent, outcome.work
        best_work = max((each.work for each in _contenders(trials)), default=0)
        if misses - fits <= 1 or most_work <= (1 + _NEGLIGIBLE) * best_work:
            return
        if not (fits or trials.rows[0]["keeps_limit"]):  # No share can do better than alone.
            return
        way = way.with_percent((fits + misses) // 2)


def _contenders(trials: "_Trials") -> list[_Outcome]:
    return [each for each in trials.outcomes if each.tail <= (_AIM if each.way.with_percent else 1)]


def _confirmed(trials: "_Trials") -> str | None:
    """A way that misses on the longer run competes again, with its share cut by as much."""
    contenders = _contenders(trials) or [each for each in trials.outcomes if each.tail <= 1]
    for _ in range(_MOST_CONFIRMED):
        if not contenders:
            break
        way, work, _ = max(contenders, key=lambda each: each.work)
        contenders = [each for each in contenders if each.way.name != way.name]
        if not (outcome := trials.run(way, again=True)):
            continue
        if outcome.tail <= 1:
            return way.name
        left = float(np.clip(_AIM / outcome.tail, *_SHRINKING))
        if way.with_percent and (percent := int(left * way.percent)):
            contenders.append(_Outcome(way.with_percent(percent), left * work, _AIM))
    return None


def _checked_share(share: object) -> int:
    return round(real_number("Each share, in percent,", share, 1, 99))


class _Trials:
    """Runs ways, and keeps the rows of the table. The first is of the urgent job alone."""

    def __init__(self, rates: Rates, limit: float, seconds: float) -> None:
        self._rates, self._limit, self._seconds = rates, limit, seconds
        self.rows: list[dict[str, Any]] = []
        self.outcomes: list[_Outcome] = []
        self.notes: list[str] = []
        self.lacks_mps = False

    def run(self, way: Way, again: bool = False) -> _Outcome | None:
        """None if the way does not work here, and a note then says why."""
        try:
            self.outcomes.append(self._set_up_and_run(way, again))
            return self.outcomes[-1]
        except Stuck:
            raise
        except mps.NoMps as obstacle:
            self.lacks_mps, note = True, f"Not tried: MPS, since {obstacle}."
        except (InputError, JobFailed) as error:
            if not (self.rows or isinstance(error, DeviceError)):
                raise  # The job has worked in no way, so the fault is probably its own.
            cause = str(error).strip().splitlines()[-1]
            note = f"Not {'confirmed' if again else 'tried'}: {way.name}. {cause}"
        self.notes += [note] * (note not in self.notes)
        return None

    def _set_up_and_run(self, way: Way, again: bool) -> _Outcome:
        with way.jobs() as jobs:
            if not self.rows:
                self._seconds = serving.long_enough(jobs, self._seconds)
            serving.run_spell(jobs, (0, 1), (None, None), self._seconds / 10, 0)  # Clocks rise.
            if not self.rows:
                whole = way.unconfined() if way.unconfined else contextlib.nullcontext(jobs)
                with whole as alone:
                    self._measure(Way(ALONE, "", way.jobs), alone, [0], again)
            return self._measure(way, jobs, [0, 1], again)

    def _measure(self, way: Way, jobs: Jobs, places: list[int], again: bool) -> _Outcome:
        length, draw = (_CONFIRMING, len(self.rows)) if again else (1, 0)
        seconds = length * self._seconds
        seed = serving.typical_seed(self._rates[0] or 0, seconds, draw)
        urgent, *other = serving.run_spell(jobs, places, self._rates, seconds, seed)
        p50, p99 = np.quantile(urgent.seconds, [0.5, 0.99], method="higher")
        work = float(np.nansum([each.per_second for each in other]))
        falls_behind = serving.is_overloaded(urgent.unserved, len(urgent.seconds))
        tail = math.inf if falls_behind else float(p99 / self._limit)
        self.rows.append(
            {
                "way": way.name,
                "stage": "confirmation" if again else "trial",
                "p50_seconds": p50,
                "p99_seconds": p99,
                "per_second": urgent.per_second,
                "background_per_second": work,
                "keeps_limit": tail <= 1,
                "setup": way.setup,
            }
        )
        return _Outcome(way, work, tail)
