"""`sweep`: contenders measured or compared over a grid of sizes and other axes."""

import inspect
import itertools
import math
import re
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gpunb import charts
from gpunb.comparison.live import compare
from gpunb.comparison.present import sweep_chart, sweep_table, sweep_warnings
from gpunb.comparison.tolerance import ATOL, RTOL
from gpunb.comparison.verdict import CONFIDENCE, MARGIN, Comparison
from gpunb.device import Device, resolve_device
from gpunb.device.memory import release_memory
from gpunb.display import one_line
from gpunb.errors import CheckFailed, InputError, suggest
from gpunb.timing import Measurement, measure
from gpunb.timing.gpu import Work

if TYPE_CHECKING:
    import altair as alt

Point = dict[str, Any]
_OUT_OF_MEMORY = "out of memory"
_CARRIED = ("inputs", "backward")
_LONGEST_ERROR = 200
MOST_POINTS = 10**6
_ANY = Measurement(np.ones(1), "", "", "")
_COLUMNS = {
    *_ANY.summary(),
    *Comparison("", 1, (1, 1), "", _ANY, _ANY).summary(),
    *("contender", "status", "source", "run_id", "experiment"),
}


@dataclass(frozen=True, repr=False)
class Sweep:
    """What `sweep` found. A notebook displays it as a table and a chart, and `run.add` keeps it.

    Attributes:
        axes: The names of the axes, in the order given.
        results: Pairs of a point and its result. The point is a dict of the axes' values and the
            "contender". The result is a `Measurement`, a `Comparison` with the baseline, or None
            where memory ran out or the contender raised.
        errors: What each contender that raised said, by its place in `results`.

    Example:
        >>> result = sweep(lambda n: {"ones": lambda: np.ones(n)}, device="cpu", n=[10, 1000])
        >>> result.table["status"].tolist()
        ['ok', 'ok']
    """

    axes: list[str]
    results: list[tuple[Point, Measurement | Comparison | None]]
    errors: dict[int, str] = field(default_factory=dict)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each point and contender: the axes, "status", and the result's `summary()`."""
        rows = []
        for place, (point, result) in enumerate(self.results):
            row = point | {"status": self._status(place)}
            if result is not None:
                timed = result.new if isinstance(result, Comparison) else result
                row |= {"source": timed.source, "device": timed.device} | result.summary()
            rows.append(row)
        return pd.DataFrame(rows)

    def parts(self) -> list[tuple[Point, Measurement | Comparison | pd.DataFrame]]:
        """`results` as a record keeps them, with a table of one status for each failure."""
        return [
            (point, pd.DataFrame({"status": [self._status(place)]}) if result is None else result)
            for place, (point, result) in enumerate(self.results)
        ]

    def chart(self) -> "alt.TopLevelMixin":
        """Draw the median time against the first axis.

        Returns:
            An Altair chart, with a line for each contender and each setting of the other axes.

        Raises:
            InputError: If no point has a result.
        """
        return sweep_chart(self.table, self.axes)

    def _status(self, place: int) -> str:
        return self.errors.get(place, _OUT_OF_MEMORY) if self.results[place][1] is None else "ok"

    def __repr__(self) -> str:
        table = sweep_table(self.table, self.axes).to_string(index=False)
        return "\n".join([table, *sweep_warnings(self.table, self.axes)])

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(sweep_table(self.table, self.axes))
        if doubts := sweep_warnings(self.table, self.axes):
            print(*doubts, sep="\n")
        if any(result is not None for _, result in self.results):
            charts.show(self.chart())


def sweep(
    make_case: Callable[..., Mapping[str, Any]],
    /,
    *,
    baseline: str | None = None,
    mode: str = "cold",
    device: str | Device = "auto",
    max_time: float = 1.0,
    setup: Work | None = None,
    margin: float = MARGIN,
    confidence: float = CONFIDENCE,
    check: bool = False,
    rtol: float = RTOL,
    atol: float = ATOL,
    **axes: Iterable[Any],
) -> Sweep:
    """Time several functions, the contenders, at every combination of sizes or other settings.

    A contender that raises, or a point that runs out of memory, gets that as its status, and the
    rest go on. If nothing at all could be timed, the first error is raised.

    Args:
        make_case: Takes one value of each axis, by name, and returns a dict of contenders:
            functions by name. The dict may also hold "inputs", a tuple of their arguments, and
            "backward": True, which are as for `compare`.
        baseline: The contender that each of the others is compared with. None only measures them.
            Each is timed in turn with the baseline, so its row has a `base_median` of its own. The
            baseline's row holds the samples from the first of those comparisons.
        mode: "cold", "batch" or "wall", as for `measure`.
        device: "auto" (a GPU if one is usable, otherwise the CPU), "cpu", "gpu", "gpu:1",
            "gpu:<UUID>" or a `Device`.
        max_time: The seconds allowed for each contender at each point.
        setup: Runs untimed before every call.
        margin: A change from the baseline smaller than this fraction counts as none.
        confidence: Of each comparison's interval.
        check: Whether each contender must return the same as the baseline.
        rtol: The check's relative tolerance, as for `compare`.
        atol: The check's absolute tolerance.
        **axes: Every other keyword is an axis, with a list of its values.

    Returns:
        A `Sweep`, with `table` and `chart()`.

    Raises:
        CheckFailed: If `check` is set and a contender's outputs differ from the baseline's.
        InputError: If an axis is no list or is named as a column of the table is, or `make_case`
            does not take the axes or give the baseline.

    Example:
        >>> def make_case(n):
        ...     x = np.arange(n)
        ...     return {"python": lambda: sum(x), "numpy": lambda: x.sum()}
        >>> result = sweep(make_case, baseline="python", device="cpu", n=[1000, 10_000])
        >>> result.table["verdict"].dropna().tolist()
        ['FAST', 'FAST']
    """
    points = points_of(axes, make_case, "make_case")
    if check and baseline is None:
        raise InputError("check needs a baseline to check against. Name one contender as baseline.")
    chosen = resolve_device(device)
    timing: dict[str, Any] = {"mode": mode, "device": chosen, "max_time": max_time, "setup": setup}
    rule: dict[str, Any] = {"margin": margin, "confidence": confidence}
    rule |= {"check": check, "rtol": rtol, "atol": atol}
    results: list[tuple[Point, Measurement | Comparison | None]] = []
    errors: dict[int, Exception] = {}
    with chosen.use():
        for point in points:
            for name, outcome in _run_point(make_case, point, baseline, timing, rule).items():
                if isinstance(outcome, Exception) and not _is_out_of_memory(outcome):
                    errors[len(results)] = outcome
                result = None if isinstance(outcome, Exception) else outcome
                results.append((point | {"contender": name}, result))
            release_memory(chosen)
    if errors and not any(result is not None for _, result in results):
        raise errors[min(errors)]
    statuses = {place: status_of(error) for place, error in errors.items()}
    for place, status in statuses.items():
        warnings.warn(f"{results[place][0]} {status}", stacklevel=2)
    return Sweep(list(axes), results, statuses)


def _run_point(
    make_case: Callable[..., Any],
    point: Point,
    baseline: str | None,
    timing: dict[str, Any],
    rule: dict[str, Any],
) -> dict[Any, Any]:
    """For each contender, its result or the error that it raised."""
    try:
        contenders, options = _checked(make_case(**point), baseline)
    except (MemoryError, RuntimeError) as error:
        if _is_out_of_memory(error):
            return {None: without_locals(error)}
        raise

    def attempt(tool: Callable[..., Any], *names: str, **more: Any) -> Any:
        try:
            return tool(*(contenders[name] for name in names), **timing, **options, **more)
        except (CheckFailed, InputError) as fault:
            raise type(fault)(f"{names[-1]} at {point}: {fault}") from None
        except Exception as error:
            timing["device"].synchronize()  # This raises if the error has spoilt the context.
            return without_locals(error)

    outcomes: dict[Any, Any] = {} if baseline is None else {baseline: None}
    for name in (name for name in contenders if name != baseline):
        if baseline is not None and not isinstance(outcomes[baseline], Exception):
            outcomes[name] = attempt(compare, baseline, name, **rule)
            if not isinstance(outcomes[name], Exception):
                outcomes[baseline] = outcomes[baseline] or outcomes[name].base
            else:  # Either of the two may be at fault.
                outcomes[baseline] = outcomes[baseline] or attempt(measure, baseline)
        if baseline is None or isinstance(outcomes[baseline], Exception):
            outcomes[name] = attempt(measure, name)
            if rule["check"] and not isinstance(outcomes[name], Exception):
                outcomes[name].warnings.append("The baseline did not run, so this is unchecked.")
    if baseline is not None:
        outcomes[baseline] = outcomes[baseline] or attempt(measure, baseline)
    return outcomes


def status_of(error: Exception) -> str:
    if _is_out_of_memory(error):
        return _OUT_OF_MEMORY
    return f"failed: {one_line(f'{type(error).__name__}: {error}', _LONGEST_ERROR)}"


def points_of(axes: dict[str, Any], make: Callable[..., Any], maker: str) -> list[Point]:
    """Every combination of the axes' values. `maker` is what a message calls `make`."""
    grid = {}
    for name, values in axes.items():
        listed = isinstance(values, Iterable) and not isinstance(values, str)
        grid[name] = list(values) if listed else []
        if not grid[name]:
            raise InputError(f"The axis {name} must be a list of values, such as {name}=[1, 2].")
        if name in _COLUMNS:
            raise InputError(f"The table already has a column {name!r}. Rename the axis.")
    try:
        inspect.signature(make).bind(**grid)
    except TypeError as error:
        raise InputError(f"{maker} must take the axes {list(grid)} by name: {error}.") from None
    if (count := math.prod(map(len, grid.values()))) > MOST_POINTS:
        raise InputError(f"The axes make {count:,} points, and the limit is {MOST_POINTS:,}.")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _checked(case: Any, baseline: str | None) -> tuple[dict[str, Work], dict[str, Any]]:
    """The contenders, and the options that the case carries. A function is always a contender."""
    entries = case if isinstance(case, Mapping) else {}
    options = {key: entries[key] for key in _CARRIED if not callable(entries.get(key, callable))}
    contenders = {name: entry for name, entry in entries.items() if name not in options}
    if not contenders:
        raise InputError(
            'make_case must return a dict of functions, such as {"mine": lambda: f(x)}.'
        )
    if baseline is not None and baseline not in contenders:
        raise InputError(
            f"No contender is called {baseline!r}. {suggest(baseline, map(str, contenders))}"
        )
    return contenders, options


def _is_out_of_memory(error: Exception) -> bool:
    """PyTorch's and the driver's are RuntimeErrors."""
    says_so = re.search("out.of.memory|can't allocate", str(error), re.I)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(says_so))


def without_locals(error: Exception) -> Exception:
    """Its frames would keep the failed call's arrays alive."""
    traceback.clear_frames(error.__traceback__)
    return error
