"""`tune`: the fastest setting of a function that computes the right answer."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gpunb import charts
from gpunb.comparison.live import Contest, less_overhead
from gpunb.comparison.outputs import Check, OutputsDiffer
from gpunb.comparison.present import ranking, ranking_chart, setting_name
from gpunb.comparison.race import Race
from gpunb.comparison.sweeps import Point, Sweep, points_of, status_of, without_locals
from gpunb.comparison.tolerance import ATOL, RTOL, Tolerance
from gpunb.comparison.verdict import CONFIDENCE, MARGIN, SLOW, Comparison, checked_rule
from gpunb.device import Device, resolve_device
from gpunb.display import counted, one_line, quantity
from gpunb.errors import DeviceError, InputError, real_number, require_functions
from gpunb.timing import Measurement, sampling
from gpunb.timing.inputs import Call, Work, restoring
from gpunb.timing.measurement import first_call, require_mode
from gpunb.timing.sampling import THROTTLE_THRESHOLD, EventSampler, WallSampler, nothing

if TYPE_CHECKING:
    import altair as alt

Results = dict[int, Measurement | Comparison]  # by the places of their points
_MOST_LISTED, _MOST_REASONS = 20, 5


@dataclasses.dataclass(frozen=True, repr=False)
class Tuned(Sweep):
    """What `tune` found: a `Sweep` in which the best setting is the baseline of all the others.

    A notebook displays it as a ranking and a chart, and `run.add` keeps it.

    Example:
        >>> tuned = tune(lambda n: lambda: np.ones(n), device="cpu", n=[10, 10**6])
        >>> tuned.best, tuned.ties, tuned.table["outcome"].tolist()
        ({'n': 10}, [], ['best', 'slower'])
    """

    @property
    def best(self) -> Point:
        """The fastest setting, so that `make(**tuned.best)` gives its function."""
        return self._points()[self._winner()[0]]

    @property
    def ties(self) -> list[Point]:
        """The other settings that were not shown to be slower than it, the fastest first."""
        points, tied = self._points(), self.table.query("outcome == 'tie'")
        return [points[place] for place in tied.sort_values("ratio").index]

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt the choice."""
        return self._winner()[1].warnings

    @property
    def table(self) -> pd.DataFrame:
        """`Sweep.table`, with an "outcome": best, tie, slower, wrong, failed or out of memory."""
        table, best = super().table, self._winner()[0]
        outcomes = [
            ("slower" if result.verdict == SLOW else "tie")
            if isinstance(result, Comparison)
            else self._status(place).partition(":")[0]
            for place, (_, result) in enumerate(self.results)
        ]
        table.insert(len(self.axes), "outcome", outcomes)
        table.loc[best, "outcome"] = "best"
        table.loc[best, ["ratio", "ratio_low", "ratio_high"]] = 1.0
        return table

    def chart(self) -> "alt.TopLevelMixin":
        """Draw the runner-up and the settings that take up to twice the best time, 30 at most.

        Returns:
            An Altair chart of each one's time over the best one's, with its interval.
        """
        return ranking_chart(self.table, self._points())

    def _points(self) -> list[Point]:
        return [{axis: point[axis] for axis in self.axes} for point, _ in self.results]

    def _winner(self) -> tuple[int, Measurement]:
        results = enumerate(result for _, result in self.results)
        return next((at, result) for at, result in results if isinstance(result, Measurement))

    def _headline(self) -> str:
        timed, ties = self._winner()[1], len(self.ties)
        lines = [
            f"Best of {counted(len(self.results), 'setting')}: {setting_name(self.best)}, at "
            f"{quantity(timed.median, 's')} ({timed.source}: {timed.device}).",
            f"{counted(ties, 'other')} cannot be told from it." * bool(ties),
        ]
        points, by_reason = self._points(), defaultdict(list)
        for place, reason in sorted(self.errors.items()):
            by_reason[reason].append(setting_name(points[place]))
        faults = [f"{one_line('; '.join(names), 80)}: {why}" for why, names in by_reason.items()]
        if len(faults) > _MOST_REASONS:
            faults[_MOST_REASONS:] = ['The column "status" of `table` gives the other reasons.']
        warnings = [f"Warning: {text}" for text in self.warnings]
        return "\n".join([" ".join(filter(None, lines)), *faults, *warnings])

    def __repr__(self) -> str:
        table = ranking(self.table, self.axes).to_string(index=False, max_rows=_MOST_LISTED)
        return f"{self._headline()}\n{table}"

    def _ipython_display_(self) -> None:
        from IPython.display import display

        print(self._headline())
        display(ranking(self.table, self.axes))
        charts.show(self.chart())


def tune(
    make: Callable[..., Callable[..., Any]],
    /,
    reference: Callable[..., Any] | None = None,
    inputs: Sequence[Any] | None = None,
    *,
    mode: str = "cold",
    setup: Work | None = None,
    device: str | Device = "auto",
    margin: float = MARGIN,
    confidence: float = CONFIDENCE,
    max_time: float = 2.0,
    rtol: float = RTOL,
    atol: float = ATOL,
    backward: bool = False,
    **axes: Iterable[Any],
) -> Tuned:
    """Find the fastest setting of a function, such as a kernel's block size.

    The settings are timed in turn, and clear losers are dropped after three rounds or more. Those
    that are left, and always the runner-up, then run a final on fresh samples. It ends once no
    other could be faster than its leader by more than the margin. A setting that fails to compile
    or launch is listed with its reason, and the rest go on.

    Args:
        make: Takes one value of each axis, by name, and returns the function to time. It is called
            once for each setting, and all the functions are kept until the end.
        reference: A function that gives the right answer. Each setting is checked against it as by
            `compare(..., check=True)`, and a wrong one takes no part. None checks nothing.
        inputs: A tuple of arguments for every function. All are timed on one copy of the arrays.
        mode: "cold", "batch" or "wall", as for `measure`. If any setting has to be timed by the
            wall clock, all are.
        setup: Runs untimed before every call.
        device: "auto" (a GPU if one is usable, otherwise the CPU), "cpu", "gpu", "gpu:1",
            "gpu:<UUID>" or a `Device`.
        margin: A difference smaller than this fraction counts as none.
        confidence: Of each setting's interval against the best.
        max_time: The seconds allowed for the whole race. Compiling and checking do not count, and
            every setting gets six samples in any case.
        rtol: The check's relative tolerance, as for `compare`.
        atol: The check's absolute tolerance.
        backward: Whether to time, and to check, PyTorch's backward pass with the forward one.
        **axes: Every other keyword is an axis, with a list of its values.

    Returns:
        A `Tuned`, with `best`, `ties`, `table` and `chart()`.

    Raises:
        CheckFailed: If every setting that ran is wrong. If none ran, the first error is raised.
        DeviceError: If a setting leaves the GPU unusable, as an illegal address does.
        InputError: If an axis is no list, or `make` does not take the axes or return a function.

    Example:
        >>> def make(chunk):
        ...     return lambda x: sum(x[at : at + chunk].sum() for at in range(0, len(x), chunk))
        >>> x = np.ones(10_000)
        >>> tune(make, reference=np.sum, inputs=(x,), device="cpu", chunk=[0, 10, 10_000]).best
        {'chunk': 10000}
    """
    if not axes or "outcome" in axes:
        raise InputError('tune needs axes, such as block=[64, 128], and none named "outcome".')
    points, rule = points_of(axes, make, "make"), checked_rule(margin, confidence)
    seconds, chosen = real_number("max_time", max_time, 0), resolve_device(device)
    require_functions(setup=nothing if setup is None else setup)
    require_mode(mode)
    with chosen.use():
        field = _Field(points, reference, inputs, backward, setup, chosen, Tolerance(rtol, atol))
        for place in range(len(points)):
            field.enter(place, make)
        results = field.race(mode, rule, seconds)
    label = {"contender": getattr(make, "__name__", "make")}
    rows = [(point | label, results.get(place)) for place, point in enumerate(points)]
    return Tuned(list(axes), rows, {at: _status(error) for at, error in field.errors.items()})


@dataclasses.dataclass
class _Field:
    """The settings that may still win, and why the others may not."""

    points: list[Point]
    reference: Callable[..., Any] | None
    inputs: Sequence[Any] | None
    backward: bool
    setup: Work | None
    device: Device
    tolerance: Tolerance

    def __post_init__(self) -> None:
        self.errors: dict[int, Exception] = {}
        self._calls: dict[int, Call] = {}
        self._doubts: dict[int, list[str]] = {}
        self._shared = Call("reference", self.reference or _anything, self.inputs, self.backward)
        if self.reference:  # Its own faults must not be blamed on each setting in turn.
            self._try(self._shared)

    def enter(self, place: int, make: Callable[..., Any]) -> None:
        name = setting_name(self.points[place])
        try:
            call = self._shared.with_function(f"make({name})", make(**self.points[place]))
            self._doubts[place] = self._try(call)
            if self.reference:
                self._doubts[place] += self._checked(call).warnings
            self._calls[place] = call
        except InputError:
            raise
        except Exception as error:  # A user's kernel may fail in any way.
            self._require_device(name, error)
            self.errors[place] = without_locals(error)

    def race(self, mode: str, rule: tuple[float, float], seconds: float) -> Results:
        """Again, without it, if the winner is no longer right after being timed."""
        while self._calls:
            results = self._one_race(mode, rule, seconds)
            best, timed = next(each for each in results.items() if isinstance(each[1], Measurement))
            try:
                if self.reference:
                    self._checked(self._calls[best]).after_timing()
            except OutputsDiffer as fault:
                self._drop(best, fault)
            else:
                timed.warnings.extend(self._doubts[best])
                return results
        wrong = [place for place, error in self.errors.items() if isinstance(error, OutputsDiffer)]
        error = self.errors[place := min(wrong or self.errors)]
        error.add_note(f"No setting worked. This is from {setting_name(self.points[place])}.")
        raise error

    def _try(self, call: Call) -> list[str]:
        try:
            doubts = first_call(call.work, self.setup or nothing, call.name)
            self.device.synchronize()
            return doubts
        finally:
            for copy in call.copies:
                copy.restore()

    def _checked(self, call: Call) -> Check:
        base, new = (
            Call(each.name, each.fn, self.inputs, self.backward) for each in (self._shared, call)
        )
        check = Check((base, new), self.setup, self.device, True, self.tolerance)
        check.before_timing()
        return check

    def _require_device(self, name: str, cause: Exception) -> None:
        try:
            self.device.synchronize()
        except Exception:  # Each library has its own class for a spoilt context.
            raise DeviceError(
                f"The setting {name} left the GPU unusable ({one_line(str(cause), 200)}). "
                "Restart the process, and leave that setting out."
            ) from cause

    def _drop(self, place: int, error: Exception) -> None:
        del self._calls[place]
        self.errors[place] = error

    def _one_race(self, mode: str, rule: tuple[float, float], seconds: float) -> Results:
        calls = list(self._calls.values())
        before = restoring(calls, self.setup) or nothing
        contest = Contest([call.work for call in calls], before, self.device, mode)
        places, notes = list(self._calls), []
        if self.device.is_gpu and mode != "wall":
            events, found = contest.event_samplers([call.name for call in calls])
            idle = [at for at, why in found.items() if isinstance(why, sampling.NoGpuWork)]
            if 0 < len(idle) < len(calls):  # Doing nothing would always win.
                for at in idle:
                    self._drop(places[at], found[at])
                return self._one_race(mode, rule, seconds)
            try:
                if not found:
                    return _results(contest, dict(zip(places, events, strict=True)), rule, seconds)
            except sampling.Unholdable as obstacle:
                found[0] = obstacle
            if idle:
                contest = dataclasses.replace(contest, device=resolve_device("cpu"))
            reason = found[min(found)]
            notes = [f"All were timed by the wall clock, host time included, because {reason}."]
        walls = dict(zip(places, contest.wall_samplers(), strict=True))
        return _results(contest, walls, rule, seconds, notes)


def _results(
    contest: Contest,
    by_place: dict[int, EventSampler] | dict[int, WallSampler],
    rule: tuple[float, float],
    seconds: float,
    notes: Sequence[str] = (),
) -> Results:
    places, samplers = list(by_place), list[EventSampler | WallSampler](by_place.values())
    began, calls = time.perf_counter(), min(sampler.calls for sampler in samplers)
    for sampler in samplers:
        sampler.calls = calls
    early = sampling.ClockLog(min(samplers, key=lambda sampler: sampler()), None)
    sampling.warm_up(early, seconds / 8)
    reading = samplers[0].calibrate(min(early.samples, default=0.0), seconds / 8)
    logs = [sampling.ClockLog(less_overhead(each, reading), contest.monitor) for each in samplers]
    race = Race(logs, reading, rule)
    race.run(seconds - (time.perf_counter() - began))

    def measured(entrant: int, used: np.ndarray) -> Measurement:
        log = logs[entrant]
        return dataclasses.replace(
            contest.blank(samplers[entrant], reading),
            samples=np.take(log.samples, used),
            sm_clocks=sampling.known_clocks(np.take(log.clocks, used)),
            throttle_reasons=sorted(log.reasons),
        )

    best = measured(race.leader, race.final_places())
    best.warnings.extend([*notes, *logs[race.leader].throttled(THROTTLE_THRESHOLD)[1]])
    if (gain := race.possible_gain()) > rule[0]:
        best.warnings.append(
            f"Another setting could still be {gain:.1%} faster. Raise max_time or margin, or use "
            'mode="batch" for a short kernel.'
        )
    results: Results = {places[race.leader]: best}
    for entrant, (estimate, alpha, (ahead, behind)) in race.standings.items():
        sides = measured(race.leader, ahead), measured(entrant, behind)
        data = len(behind), "samples"
        results[places[entrant]] = Comparison.of(estimate, (rule[0], alpha), data, sides, [])
    return results


def _status(error: Exception) -> str:
    is_wrong = isinstance(error, OutputsDiffer)
    return f"wrong: {one_line(str(error), 200)}" if is_wrong else status_of(error)


def _anything(*inputs: Any) -> None:
    """Stands in for a reference, to hold the copies of the inputs."""
