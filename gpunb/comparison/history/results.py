"""What `find_steps` returns, and how it is shown."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

from gpunb import charts, display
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
        rows = [("step", step.index, step, _said(step.conditions)) for step in self]
        changes = [*rows, *(("creep", None, creep, "") for creep in self.creep)]
        table = [
            (kind, at, c.earliest, c.latest, c.verdict, c.ratio, *c.interval, said, self._reason(c))
            for kind, at, c, said in changes
        ]
        return pd.DataFrame(table, columns=_COLUMNS.split()).astype({"index": "Int64"})

    def describe(self) -> tuple[str, dict[str, str]]:
        """The title and the rows of text that a notebook displays."""
        found = display.counted(len(self), "step") if self else "No step"
        title = f"{found}{', and creep,' if self.creep else ''} in "
        title += display.counted(len(self.labels), "revision")
        if len(self.levels) < len(self.labels):
            title += f" ({len(self.levels):,} measured)"
        rows = display.numbered("step", map(self._reason, self))
        rows |= display.numbered("creep", map(self._reason, self.creep))
        return title, rows | display.numbered("warning", self.warnings)

    def chart(self, title: "str | alt.Title" = "Time by revision") -> "alt.TopLevelMixin":
        """Chart the time of each revision, with the fitted line and a rule at each step.

        Args:
            title: Text, or what `gpunb.charts.title` gives.

        Returns:
            An Altair chart.

        Example:
            >>> gpunb.find_steps(history).chart("Time to sort")
        """
        import altair as alt

        data = self.levels.assign(
            time=self.levels["seconds"] * 1e6,
            fitted=self.levels["fitted"] * 1e6,
            stretch=self.levels["index"].isin([step.index for step in self]).cumsum(),
        )
        x = alt.X("index:Q", title="revision").axis(tickMinStep=1)
        y: dict[str, Any] = {"title": "time (µs)", "scale": alt.Scale(zero=False)}
        dots = alt.Chart(data).mark_point().encode(x, alt.Y("time:Q", **y), tooltip="label:N")
        line = alt.Chart(data.dropna()).mark_line()
        layers = [dots, line.encode(x, alt.Y("fitted:Q", **y), detail="stretch:N")]
        if self:
            causes = [", ".join(map(str, step.conditions)) or "code" for step in self]
            cuts = pd.DataFrame({"index": [step.index - 0.5 for step in self], "cause": causes})
            colour = charts.series("cause", causes)["color"]
            layers.append(alt.Chart(cuts).mark_rule(strokeDash=[4, 4]).encode(x, color=colour))
        return alt.layer(*layers, title=title)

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
    def shown(value: Any) -> str:
        return f"{value:g}" if isinstance(value, float) else str(value)

    changes = (f"{name} ({shown(old)} to {shown(new)})" for name, (old, new) in conditions.items())
    return display.one_line(", ".join(changes))
