"""What the summary notebook shows of any set of runs."""

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import altair as alt
import pandas as pd

from gpunb.app.summary.first_table import first_tables
from gpunb.app.summary.presenter import Presenter
from gpunb.display import counted, markdown_text
from gpunb.files import runs_folder
from gpunb.record import Runs, load_runs

__all__ = ["check_counts", "first_tables", "gather", "markdown_text", "sections"]

# Drawing takes a fifth of a second a chart, so these bound its time however many runs there are.
MOST_CHARTS = 60
MOST_SECTIONS = 30
MOST_TABLES = 20


@dataclass
class Section:
    title: str
    runs: Runs
    charts: list[alt.TopLevelMixin] = field(default_factory=list)
    specifications: list[dict[str, Any]] = field(default_factory=list)  # the same, in Vega-Lite
    has_more: bool = True  # charts than there is room for

    @functools.cached_property
    def presenter(self) -> Presenter:
        return Presenter(self.runs)

    @functools.cached_property
    def tables(self) -> list[tuple[str, pd.DataFrame]]:
        """What the experiment makes of its runs together, such as means over folds."""
        return self.presenter.tables(MOST_TABLES)

    @property
    def faults(self) -> str:
        """What kept any of its tables or charts from being made."""
        _ = self.tables
        return " ".join(self.presenter.notes)

    @property
    def span(self) -> str:
        days = sorted({record["started"][:10] for record in self.runs.records})
        dates = " to ".join(dict.fromkeys((days[0], days[-1])))
        return f"{counted(len(self.runs), 'run')}, recorded {dates}."

    @property
    def omission(self) -> str:
        if not self.has_more:
            return "" if self.charts else "There is nothing that could be drawn."
        room = counted(len(self.charts), "chart")
        return f"There is room for {room}. Give fewer runs to see the rest."

    @property
    def heading(self) -> str:
        """In Markdown."""
        remarks = f"{self.span} {self.omission} {self.faults}"
        return f"### {markdown_text(self.title)}\n\n{markdown_text(remarks)}"


def gather(paths: Sequence[str]) -> Runs:
    """Load runs for a summary.

    Args:
        paths: Notebooks, records or folders. With none, the folder that runs are written to.

    Returns:
        The `Runs`, with their samples held as arrays.

    Example:
        >>> runs = summary.gather(["data/reference"])
    """
    default = [runs_folder()] if runs_folder().is_dir() else []
    return load_runs(*(paths or default), lean=True)


def check_counts(runs: Runs) -> pd.DataFrame:
    """Count how often each check passed and failed.

    Args:
        runs: What `gather` gave.

    Returns:
        A DataFrame indexed by experiment and check, failures first.

    Example:
        >>> summary.check_counts(runs).query("failed > 0")
    """
    checks = runs.checks().assign(passed=lambda t: t["ok"] * 1, failed=lambda t: 1 - t["passed"])
    counts = checks.groupby(["experiment", "check"], sort=False)[["passed", "failed"]].sum()
    return counts.sort_values("failed", ascending=False, kind="stable")


def sections(runs: Runs, most_charts: int = MOST_CHARTS) -> list[Section]:
    """Group the complete runs by experiment, protocol, device and variant, and chart each group.

    Args:
        runs: What `gather` gave.
        most_charts: How many charts all the sections may have together.

    Returns:
        The sections, each with a `.heading` in Markdown, `.tables` with titles, and `.charts`.

    Example:
        >>> gpunb.charts.show(*summary.sections(runs)[0].charts)
    """
    groups = defaultdict(list)
    for record in runs.records:
        if record["status"] == "complete":
            device, variant = record["device"], record.get("variant") or ""
            what = record["experiment"], device["name"], variant
            groups[what, record["protocol"], device["uuid"] or ""].append(record)
    alike = Counter(what for what, _, _ in groups)
    found = []
    for key, records in sorted(groups.items()):
        (experiment, name, variant), protocol, uuid = key
        which = f" (protocol {protocol} {uuid[:12]})" if alike[key[0]] > 1 else ""
        title = f"{experiment}{f', {variant},' if variant else ''} on {name}{which}"
        found.append(Section(title, Runs(records)))
    if most_charts:
        _deal_charts(found[:MOST_SECTIONS], most_charts)
    return found


def _deal_charts(sections: list[Section], room: int) -> None:
    """In turns, so that the room which one section does not need goes to the others."""
    turns = deque((section, section.presenter.charts()) for section in sections)
    while turns:
        section, charts = turns.popleft()
        if (chart := next(charts, None)) is None:
            section.has_more = False
        elif room:
            if spec := section.presenter.specification(chart):
                section.charts.append(chart)
                section.specifications.append(spec)
                room -= 1
            turns.append((section, charts))
