"""How an experiment tells the summary and the report what to show of its runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from gpunb.display import quantity
from gpunb.record import Runs
from gpunb.record.format import Record

if TYPE_CHECKING:
    import altair as alt

OURS = "gpunb"  # as records name it


class Headline(NamedTuple):
    """An experiment's row in the first table of a summary or a report.

    Args:
        what: What was measured, in a few words.
        figure: The result, with its unit.
        against: The strongest peer of the same run, with its result.
        source: Where the figure came from, if that is not the run's device.

    Example:
        >>> Headline("One copy of 1 GiB", "350 µs", against="CuPy: 420 µs")
    """

    what: str
    figure: str = ""
    against: str = ""
    source: str = ""


@dataclass(frozen=True, kw_only=True)
class Presentation:
    """What the summary and the report show of one experiment.

    Name it in an entry point of the group "gpunb.experiments", under the name that its notebook
    gives to `start_run`. Each function gets a `Runs` of complete runs, from one model of device
    and one version of the code.

    Args:
        headline: Gives a `Headline`. Without it, or if it gives None, the last timing is shown.
        charts: Gives Altair charts, most important first. Without it, each result gets a plain one.
        tables: Gives pairs of a title and a DataFrame.
        results: The names of results that mark a run as this experiment's. A run with none of
            them is shown plainly, since it may be from a user's notebook of the same name.
        protocol: The protocol of the runs that the functions understand.

    Example:
        >>> PRESENTATION = Presentation(charts=lambda runs: [speed_chart(runs.table("speed"))])
    """

    headline: Callable[[Runs], Headline | None] | None = None
    charts: Callable[[Runs], Iterable["alt.TopLevelMixin"]] | None = None
    tables: Callable[[Runs], Iterable[tuple[str, pd.DataFrame]]] | None = None
    results: tuple[str, ...] = ()
    protocol: int = 1


def entries_named(record: Record, name: str) -> list[dict[str, Any]]:
    return [entry for entry in record["results"] if entry["name"] == name]


def best_table(runs: Runs, name: str, merit: Callable[[Record], Any] = lambda _: 0) -> pd.DataFrame:
    """That table of one run: the one with most merit, and of those the last."""
    having = [record for record in reversed(runs.records) if entries_named(record, name)]
    return Runs([max(having, key=merit)]).table(name)


def timed_headline(what: str, seconds: float, peers: pd.Series, source: str) -> Headline:
    """A time beside that of the fastest of `peers`, which are seconds by name."""
    against = time_beside(peers.idxmin(), peers.min(), seconds) if len(peers) else ""
    return Headline(what, quantity(seconds, "s"), against, source)


def time_beside(name: str, seconds: float, ours: float) -> str:
    ratio = f" ({seconds / ours:#.3g}×)".replace(".×", "×") if ours else ""
    return f"{name}: {quantity(seconds, 's')}{ratio}"


def scored_headline(
    what: str, table: pd.DataFrame, costs: pd.Series, ours: str, show: Callable[[float], str]
) -> Headline:
    """Our cost beside the lowest of the others. `table` says where the numbers came from."""
    peers = costs.drop(ours)
    against = f"{peers.idxmin()}: {show(peers.min())}" if len(peers) else ""
    return Headline(what, show(costs[ours]), against, table["source"].iloc[0])
