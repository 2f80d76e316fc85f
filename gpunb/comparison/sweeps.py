"""`sweep`: contenders measured or compared over a grid of sizes and other axes."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gpunb import charts
from gpunb.comparison.live import compare
from gpunb.comparison.outputs import ATOL, RTOL
from gpunb.comparison.present import sweep_chart, sweep_table
from gpunb.comparison.verdict import CONFIDENCE, MARGIN, Comparison
from gpunb.device import Device, resolve_device
from gpunb.device.memory import release_memory
from gpunb.errors import InputError, suggest
from gpunb.timing import Measurement, measure
from gpunb.timing.gpu import Work

if TYPE_CHECKING:
    import altair as alt

Point = dict[str, Any]
_OUT_OF_MEMORY = "out of memory"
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
            where memory ran out.

    Example:
        >>> result = sweep(lambda n: {"ones": lambda: np.ones(n)}, device="cpu", n=[10, 1000])
        >>> result.table["status"].tolist()
        ['ok', 'ok']
    """

    axes: list[str]
    results: list[tuple[Point, Measurement | Comparison | None]]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each point and contender: the axes, "status", and the result's `summary()`."""
        rows = []
        for point, result in self.results:
            row = point | {"status": "ok" if result else _OUT_OF_MEMORY}
            if result:
                timed = result.new if isinstance(result, Comparison) else result
                row |= {"source": timed.source, "device": timed.device} | result.summary()
            rows.append(row)
        return pd.DataFrame(rows)

    def parts(self) -> list[tuple[Point, Measurement | Comparison | pd.DataFrame]]:
        """`results` as a record keeps them, with a table of one status where memory ran out."""
        failure = pd.DataFrame({"status": [_OUT_OF_MEMORY]})
        return [(point, result or failure) for point, result in self.results]

    def chart(self) -> "alt.TopLevelMixin":
        """Draw the median time against the first axis.

        Returns:
            An Altair chart, with a line for each contender and each setting of the other axes.

        Raises:
            InputError: If every point ran out of memory.
        """
        return sweep_chart(self.table, self.axes)

    def __repr__(self) -> str:
        return sweep_table(self.table, self.axes).to_string(index=False)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(sweep_table(self.table, self.axes))
        if any(result for _, result in self.results):
            charts.show(self.chart())


def sweep(
    make_case: Callable[..., Mapping[str, Work]],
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

    A point or a contender that runs out of memory gets that status, and the rest go on.

    Args:
        make_case: Takes one value of each axis, by name, and returns a dict of contenders:
            functions of no arguments, by name.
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
        rtol: The check's relative tolerance.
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
    grid = _checked_grid(make_case, axes)
    if check and baseline is None:
        raise InputError("check needs a baseline to check against. Name one contender as baseline.")
    chosen = resolve_device(device)
    timing: dict[str, Any] = {"mode": mode, "device": chosen, "max_time": max_time, "setup": setup}
    rule: dict[str, Any] = {"margin": margin, "confidence": confidence}
    rule |= {"check": check, "rtol": rtol, "atol": atol}
    results: list[tuple[Point, Measurement | Comparison | None]] = []

    def run_point(point: Point) -> None:
        contenders = _unless_out_of_memory(lambda: _checked(make_case(**point), baseline))
        if contenders is None:
            results.append((point | {"contender": None}, None))
            return
        judge: Callable[[Work], Any] = functools.partial(measure, **timing)
        first = len(results)
        for name in sorted(contenders, key=lambda name: name != baseline):
            result = _unless_out_of_memory(functools.partial(judge, contenders[name]))
            results.append((point | {"contender": name}, result))
            if name == baseline and result:  # If it did not fit, the others are measured alone.
                judge = functools.partial(compare, contenders[name], **timing, **rule)
        compared = [each for _, each in results[first:] if isinstance(each, Comparison)]
        if compared:  # Timed alone, it may have drifted from the base that a verdict used.
            results[first] = results[first][0], compared[0].base

    with chosen.use():
        for values in itertools.product(*grid.values()):
            run_point(dict(zip(grid, values, strict=True)))
            release_memory(chosen)
    return Sweep(list(grid), results)


def _checked_grid(make_case: Callable[..., Any], axes: dict[str, Any]) -> dict[str, list[Any]]:
    grid = {}
    for name, values in axes.items():
        listed = isinstance(values, Iterable) and not isinstance(values, str)
        grid[name] = list(values) if listed else []
        if not grid[name]:
            raise InputError(f"The axis {name} must be a list of values, such as {name}=[1, 2].")
        if name in _COLUMNS:
            raise InputError(f"The table already has a column {name!r}. Rename the axis.")
    try:
        inspect.signature(make_case).bind(**grid)
    except TypeError as error:
        raise InputError(f"make_case must take the axes {list(grid)} by name: {error}.") from None
    return grid


def _checked(contenders: Any, baseline: str | None) -> Mapping[str, Work]:
    if not isinstance(contenders, Mapping) or not contenders:
        raise InputError(
            'make_case must return a dict of functions, such as {"mine": lambda: f(x)}.'
        )
    if baseline is not None and baseline not in contenders:
        raise InputError(
            f"No contender is called {baseline!r}. {suggest(baseline, map(str, contenders))}"
        )
    return contenders


def _unless_out_of_memory(attempt: Callable[[], Any]) -> Any:
    try:
        return attempt()
    except (MemoryError, RuntimeError) as error:  # PyTorch's and the driver's are RuntimeErrors.
        if isinstance(error, MemoryError) or re.search(
            "out.of.memory|can't allocate", str(error), re.I
        ):
            return None
        raise
