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
_SHOWN = ("contender", "status", "verdict", "ratio", "median (µs)", "source")


@dataclass(frozen=True, repr=False)
class Sweep:
    axes: list[str]
    # The point with its contender, and the result; None where memory ran out.
    results: list[tuple[Point, Measurement | Comparison | None]]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each point and contender."""
        rows = []
        for point, result in self.results:
            row = point | {"status": "ok" if result else _OUT_OF_MEMORY}
            if result:
                timed = result.new if isinstance(result, Comparison) else result
                row |= {"source": timed.source, "device": timed.device} | result.summary()
            rows.append(row)
        return pd.DataFrame(rows)

    def parts(self) -> list[tuple[Point, Measurement | Comparison | pd.DataFrame]]:
        """What a record keeps of it."""
        failure = pd.DataFrame({"status": [_OUT_OF_MEMORY]})
        return [(point, result or failure) for point, result in self.results]

    def chart(self) -> "alt.TopLevelMixin":
        """Median time against the first axis, with a line for each contender and other setting."""
        import altair as alt

        table = self.table.query("status == 'ok'")
        if table.empty:
            raise InputError("Every point ran out of memory, so there is nothing to draw.")
        first, *others = self.axes or ["contender"]
        mixed = ["source"] if table["source"].nunique() > 1 else []
        labels = table[["contender", *others, *mixed]].astype(str).agg(", ".join, axis=1)
        numeric = table[first].dtype.kind in "iuf" and (table[first] > 0).all()
        x = table[first] if numeric else table[first].astype(str)
        data = pd.DataFrame({"x": x, "line": labels, "time": table["median"] * 1e6})
        log = alt.Scale(type="log", nice=False, padding=15)
        axis = (
            alt.Axis(values=sorted(set(x.tolist())), format=".3~s", labelOverlap="greedy")
            if numeric
            else None
        )
        base = alt.Chart(data).encode(
            x=alt.X("x:Q", title=first, scale=log, axis=axis)
            if numeric
            else alt.X("x:N", title=first, sort=None),
            y=alt.Y("time:Q", title="median time (µs)", scale=log),
        )
        return charts.lines(base, "line", labels, charts.title(f"Time against {first}", table))

    def __repr__(self) -> str:
        return self._brief().to_string(index=False)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self._brief())
        if any(result for _, result in self.results):
            charts.show(self.chart())

    def _brief(self) -> pd.DataFrame:
        table = self.table
        if "median" in table:
            table["median (µs)"] = (table["median"] * 1e6).round(2)
        return table[[name for name in (*self.axes, *_SHOWN) if name in table]].fillna("")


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
    """Call `make_case(**point)` at each point of the axes, and time the `{name: fn}` it returns.

    With `baseline`, the name of one contender, each of the others is compared with it, and with
    `check` must return the same. A point or a contender that runs out of memory is noted.
    The other options are those of `compare`.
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
        for name in sorted(contenders, key=lambda name: name != baseline):
            result = _unless_out_of_memory(functools.partial(judge, contenders[name]))
            results.append((point | {"contender": name}, result))
            if name == baseline and result:  # If it did not fit, the others are measured alone.
                judge = functools.partial(compare, contenders[name], **timing, **rule)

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
