"""What `find_steps` returns, and how it is shown."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

from gpunb import display
from gpunb.comparison.history.chart import history_chart
from gpunb.comparison.verdict import FAST, SLOW, describe_interval

if TYPE_CHECKING:
    import altair as alt

_COLUMNS = "kind index earliest latest verdict ratio ratio_low ratio_high conditions reason"


@dataclass(frozen=True)
class Step:
    """A lasting change of time between two neighbouring measured revisions.

    Attributes:
        index: The place in the history of the first revision that was measured as changed.
        ratio: The time after the step over the time before it. Above 1 is slower.
        interval: The confidence interval of the ratio, as (low, high).
        earliest: The first place that may hold the cause. It lies before `index` if the revisions
            between were not measured, or if noise blurs the edge.
        latest: The last such place.
        conditions: Those that changed with the step, as {name: (old, new)}. If it is empty,
            the step is put down to the code.
    """

    index: int
    ratio: float
    interval: tuple[float, float]
    earliest: int
    latest: int
    conditions: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        """Either "SLOW" or "FAST"."""
        return SLOW if self.ratio > 1 else FAST


@dataclass(frozen=True)
class Creep:
    """A gradual change of time, for which no one revision is to blame.

    Attributes:
        earliest: The place in the history at which it starts, roughly.
        latest: The place at which it ends.
        ratio: The time at the end over the time at the start. Above 1 is slower.
        interval: The confidence interval of the ratio, as (low, high).
    """

    earliest: int
    latest: int
    ratio: float
    interval: tuple[float, float]

    @property
    def verdict(self) -> str:
        """Either "SLOW" or "FAST"."""
        return SLOW if self.ratio > 1 else FAST


class Steps(display.Described, list[Step]):
    """The list of each `Step` that `find_steps` found, oldest first, with what else it saw.

    Attributes:
        creep: A list with a `Creep` for each gradual change.
        warnings: Reasons to doubt the result, each with a remedy.
        labels: The name of each revision.
        levels: A DataFrame with a row for each measured revision: its index, label, processes,
            seconds and fitted seconds. The last is NaN for a spike that was left out.

    Example:
        >>> steps = gpunb.find_steps(history)
        >>> [step.index for step in steps if step.verdict == "SLOW" and not step.conditions]
    """

    def __init__(
        self,
        steps: Iterable[Step],
        creep: list[Creep],
        warnings: list[str],
        labels: list[str],
        levels: pd.DataFrame,
    ) -> None:
        super().__init__(steps)
        self.creep, self.warnings, self.labels, self.levels = creep, warnings, labels, levels

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with a row for each step and then each creep, and the reason in words."""
        rows = [("step", step.index, *self._row(step, _said(step.conditions))) for step in self]
        rows += [("creep", None, *self._row(creep, "")) for creep in self.creep]
        return pd.DataFrame(rows, columns=_COLUMNS.split()).astype({"index": "Int64"})

    def findings(self) -> dict[str, str]:
        """Each change in words, under keys such as "step 1" and "creep 1"."""
        rows = display.numbered("step", map(self._reason, self))
        return rows | display.numbered("creep", map(self._reason, self.creep))

    def describe(self) -> tuple[str, dict[str, str]]:
        """The title and the rows of text that a notebook displays."""
        found = display.counted(len(self), "step") if self else "No step"
        creep = f", {'and' if self else 'but'} creep," if self.creep else ""
        title = f"{found}{creep} in {display.counted(len(self.labels), 'revision')}"
        if len(self.levels) < len(self.labels):
            title += f" ({len(self.levels):,} measured)"
        return title, self.findings() | display.numbered("warning", self.warnings)

    def chart(
        self, title: "str | alt.Title" = "Time by revision", *, unit: str = "s"
    ) -> "alt.TopLevelMixin":
        """Chart the time of each revision, with the fitted line and a band at each step.

        Args:
            title: Text, or what `gpunb.charts.title` gives.
            unit: What the figures count, if they are not seconds.

        Returns:
            An Altair chart.

        Example:
            >>> gpunb.find_steps(history).chart("Time to sort")
        """
        steps = self.to_frame()[: len(self)].assign(
            index=[step.index for step in self],
            label=[self.labels[step.index] for step in self],
            cause=[", ".join(map(str, step.conditions)) or "code" for step in self],
        )
        return history_chart(self.levels, steps, title, unit)

    def _row(self, change: Step | Creep, conditions: str) -> tuple[Any, ...]:
        size = change.verdict, change.ratio, *change.interval
        return change.earliest, change.latest, *size, conditions, self._reason(change)

    def _reason(self, change: Step | Creep) -> str:
        size = f"{change.verdict}: {change.ratio - 1:+.2%} ({describe_interval(change.interval)})"
        span = f"from {self.labels[change.earliest]} to {self.labels[change.latest]}"
        if isinstance(change, Creep):
            return f"{size}, little by little {span}."
        text = f"{size} at {self.labels[change.index]}."
        if change.earliest < change.latest:
            text += f" The cause may lie anywhere {span}."
        if change.conditions:
            text += (
                f" It came with a change of {_said(change.conditions)}. To judge the code, run "
                "both sides under the same conditions."
            )
        return text


def _said(conditions: dict[str, tuple[Any, Any]]) -> str:
    def shown(name: str, value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return f"{value / 1e6:.0f} MHz" if name == "clock" and value > 1e6 else f"{value:g}"

    changes = (
        f"{name} ({shown(name, old)} to {shown(name, new)})"
        for name, (old, new) in conditions.items()
    )
    return display.one_line(", ".join(changes))
