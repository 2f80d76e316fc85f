"""The history of every benchmark in a table of runs, in the order of their commits."""

import dataclasses
import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import median
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gpunb import charts, display
from gpunb.comparison.history.commits import Commits
from gpunb.comparison.history.results import Steps
from gpunb.comparison.history.steps import find_steps
from gpunb.comparison.stored import checked_samples
from gpunb.comparison.verdict import CONFIDENCE, MARGIN
from gpunb.errors import InputError, suggest
from gpunb.git import MODIFIED, REVISION
from gpunb.inputs.text import PathLike

if TYPE_CHECKING:
    import altair as alt

_USUAL_CONDITIONS = ("device", "mode", "driver", "clock")
# The columns of `Runs.table` that say nothing about which benchmark a row belongs to.
_NO_AXES = (
    "run_id status samples median low high mean p99 count overhead bytes_per_second "
    "flops_per_second peak_memory_bytes warnings verdict ratio ratio_low ratio_high reason "
    "base_median base_samples"
)


class History(display.Described, Mapping[str, Steps]):
    """What `history_of` returns: the `Steps` of each benchmark, by its name.

    Attributes:
        commits: Their full names, oldest first. The `index` of a step is a place in this list.
        warnings: What was left out or pooled, and why. Each benchmark has its own warnings too.

    Example:
        >>> history = gpunb.history_of(runs.table("time"))
        >>> {name: [history.commits[s.index] for s in steps] for name, steps in history.items()}
    """

    def __init__(
        self,
        steps: dict[str, Steps],
        commits: list[str],
        warnings: list[str],
        origins: dict[str, pd.DataFrame],
    ) -> None:
        self._steps, self._origins = steps, origins
        self.commits, self.warnings = commits, warnings

    def __getitem__(self, name: str) -> Steps:
        if name not in self._steps:
            raise KeyError(self._unknown(name))
        return self._steps[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def to_frame(self) -> pd.DataFrame:
        """`Steps.to_frame()` of every benchmark, with its name, and commits in place of places."""
        frames = {name: steps.to_frame() for name, steps in self.items() if steps or steps.creep}
        frames = frames or {name: steps.to_frame() for name, steps in list(self.items())[:1]}
        table = pd.concat(frames, names=["benchmark", None]).reset_index("benchmark")
        commit_at = dict(enumerate(self.commits))
        for column in ("index", "earliest", "latest"):
            table[column] = table[column].astype(object).map(commit_at).astype(object)
        return table.rename(columns={"index": "commit"}).reset_index(drop=True)

    def describe(self) -> tuple[str, dict[str, str]]:
        """The title and the rows of text that a notebook displays."""
        rows: dict[str, str] = {}
        doubted = defaultdict(list)
        for name, steps in self.items():
            rows |= {f"{name}: {key}": text for key, text in steps.findings().items()}
            for warning in steps.warnings:
                doubted[warning].append(name)
        doubts = [f"{display.listing(names)}: {warning}" for warning, names in doubted.items()]
        changed = sum(bool(steps or steps.creep) for steps in self.values())
        title = (
            f"{changed:,} of {display.counted(len(self), 'benchmark')} changed over "
            f"{display.counted(len(self.commits), 'commit')}"
        )
        return title, rows | display.numbered("warning", [*self.warnings, *doubts])

    def chart(self, name: str, *, unit: str = "s") -> "alt.TopLevelMixin":
        """Chart one benchmark's history, under a title that says where its numbers came from.

        Args:
            name: One of the names in `list(history)`.
            unit: What the figures count, if they are not seconds.

        Returns:
            An Altair chart.

        Example:
            >>> gpunb.charts.show(*map(history.chart, history))
        """
        if name not in self:
            raise InputError(self._unknown(name))
        origins = self._origins[name]
        title = charts.title(name, origins) if len(origins.columns) == 2 else name
        return self[name].chart(title, unit=unit)

    def _unknown(self, name: str) -> str:
        return f"No benchmark is called {name!r}. {suggest(name, self)}"


def history_of(
    table: pd.DataFrame,
    *,
    repository: PathLike | None = ".",
    branch: str = "HEAD",
    by: Sequence[str] | None = None,
    conditions: Sequence[str] | None = None,
    include_modified: bool = False,
    margin: float = MARGIN,
    confidence: float = CONFIDENCE,
) -> History:
    """Order runs by their commits, and find the steps and the creep in each benchmark.

    Args:
        table: A row for each process and benchmark, oldest run first, as `Runs.table` gives it.
            It needs the columns `git_revision` and `samples`, which holds arrays of seconds or
            single figures. Rows that share a `run_id` count as one process.
        repository: A folder of the git repository that gives the order. None takes the revisions
            in the order of the rows, and so cannot know of commits that were not measured.
        branch: The commit whose first parents make the history. Other runs are left out.
        by: The columns that tell benchmarks apart. None takes all but the results and conditions.
        conditions: The columns to which a step is put down, if they change with it. None takes
            any of `device`, `mode`, `driver` and `clock`.
        include_modified: Also count the rows in which a column `git_modified` is true. They are
            from a tree with uncommitted changes.
        margin: A change smaller than this fraction counts as none.
        confidence: That an unchanged suite raises no alarm, and that its intervals hold.

    Returns:
        A `History`, which maps each benchmark's name to its `Steps`.

    Raises:
        InputError: If a column is missing, git cannot read the repository, or no run is left.

    Example:
        >>> history = gpunb.history_of(gpunb.load_runs("data/runs").table("time"))
        >>> history.to_frame().query("verdict == 'SLOW' and conditions == ''")
    """
    by, conditions = _checked_columns(table, by, conditions)
    table, warnings = _usable_rows(table, include_modified)
    revisions = list(table[REVISION].unique())
    if repository is None:
        commits = Commits.as_given(revisions)
    else:
        commits = Commits.on_branch(revisions, repository, branch)
    table = table[table[REVISION].isin(list(commits.places))]
    table = table.assign(**{REVISION: table[REVISION].map(commits.places)})

    benchmarks = dict(_benchmarks(table, by))
    found, origins = {}, {}
    for name, rows in benchmarks.items():
        series = _Series.of(rows, name, conditions, commits)
        found[name] = find_steps(
            series.samples,
            labels=commits.labels,
            conditions=series.conditions,
            suite_size=len(benchmarks),
            margin=margin,
            confidence=confidence,
        )
        found[name].warnings += series.warnings
        origins[name] = rows.filter(["source", "device"]).drop_duplicates()
    return History(found, commits.names, warnings + commits.warnings, origins)


def _checked_columns(table: Any, by: Any, conditions: Any) -> tuple[list[str], list[str]]:
    if not isinstance(table, pd.DataFrame):
        raise InputError(
            f"table must be a DataFrame, not {type(table).__name__}. Pass runs.table(name), or "
            "give lists of samples to find_steps."
        )
    if REVISION not in table:
        raise InputError(
            f"The table has no column {REVISION!r}. Runs record it when they are made inside a git "
            "repository. For others, add the column yourself."
        )
    if "samples" not in table:
        raise InputError(
            "The table has no column 'samples'. If another holds the times, such as 'seconds', "
            "pass table.rename(columns={'seconds': 'samples'})."
        )

    def named(option: str, given: Any) -> list[str]:
        names = list(given) if isinstance(given, list | tuple) else [given]
        for name in names:
            if name not in list(table) or name in (REVISION, "samples"):
                others = [str(other) for other in table if other not in (REVISION, "samples")]
                raise InputError(f"{option} cannot name {name!r}. {suggest(name, others)}")
        return names

    by = None if by is None else named("by", by)
    usual = [name for name in _USUAL_CONDITIONS if name in table and name not in (by or ())]
    conditions = usual if conditions is None else named("conditions", conditions)
    if by is None:
        others = {REVISION, MODIFIED, "commit", "code hash", *_NO_AXES.split(), *conditions}
        by = [name for name in table if name not in others]
    return by, conditions


def _usable_rows(table: pd.DataFrame, include_modified: bool) -> tuple[pd.DataFrame, list[str]]:
    table = table[table["samples"].notna()].reset_index(drop=True)  # A failed point has none.
    revisions = table[REVISION].astype(object).where(table[REVISION].notna(), "").astype(str)
    is_unknown = revisions == ""
    is_modified = table.filter([MODIFIED]).isin([True]).any(axis=1) & (not include_modified)
    reasons = {
        "with no recorded commit": is_unknown,
        "made with uncommitted changes. Commit before measuring, or include them": is_modified,
    }
    runs = table["run_id"] if "run_id" in table else table.index.to_series()
    warnings = [
        f"Left out: {display.counted(runs[is_left_out].nunique(), 'run')} {reason}."
        for reason, is_left_out in reasons.items()
        if is_left_out.any()
    ]
    table = table.assign(**{REVISION: revisions, "run_id": runs})
    table = table[~(is_unknown | is_modified)]
    if table.empty:
        remedy = ["Pass include_modified=True."] if is_modified.any() else []
        raise InputError(" ".join(["The table has no times at a commit.", *warnings, *remedy]))
    return table, warnings


def _benchmarks(table: pd.DataFrame, by: list[str]) -> Iterator[tuple[str, pd.DataFrame]]:
    """The rows of each, under a name made of the columns that vary."""
    texts = table[by].astype(object).map(lambda value: "" if _is_missing(value) else str(value))
    shown = [name for name in by if texts[name].nunique() > 1]
    shown = shown or [name for name in by if name != "source"]
    names: set[str] = set()
    keys = [texts[name] for name in shown] or np.zeros(len(table))
    for _, rows in table.groupby(keys, sort=False):
        values = texts.loc[rows.index[0], shown].items()
        parts = [text if key == "benchmark" else f"{key}={text}" for key, text in values if text]
        for more, own in _side_by_side(rows):
            name = display.one_line(", ".join([*parts, *more])) or "time"
            while name in names:  # as when two differ only in their spaces
                name += "'"
            names.add(name)
            yield name, own


def _side_by_side(rows: pd.DataFrame) -> Iterator[tuple[list[str], pd.DataFrame]]:
    """A card or mode that follows another is a change of conditions. Concurrent ones stay apart."""
    concurrent = []
    for column in rows.columns.intersection(["device", "mode"]):
        places = rows.groupby(column, observed=True)[REVISION]
        spans = sorted(zip(places.min(), places.max(), strict=True))
        if any(one[1] > other[0] or one == other for one, other in pairwise(spans)):
            concurrent.append(column)
    if not concurrent:
        yield [], rows
        return
    for values, own in rows.groupby(concurrent, sort=False, dropna=False, observed=True):
        yield [f"{column}={value}" for column, value in zip(concurrent, values, strict=True)], own


@dataclasses.dataclass(frozen=True)
class _Series:
    """One benchmark's rows, as `find_steps` takes them."""

    samples: list[list[np.ndarray] | None]
    conditions: list[dict[str, Any] | None]
    warnings: list[str]

    @classmethod
    def of(cls, rows: pd.DataFrame, name: str, columns: list[str], commits: Commits) -> "_Series":
        at_place: dict[int, list[int]] = defaultdict(list)
        for row, place in enumerate(rows[REVISION].tolist()):
            at_place[place].append(row)
        values = {c: rows[c].astype(object).where(rows[c].notna(), None).tolist() for c in columns}
        readings = [column for column in columns if rows[column].dtype.kind == "f"]
        mixed = {
            column: [p for p, own in at_place.items() if len(_known(values[column], own)) > 1]
            for column in columns
            if column not in readings
        }
        # One that varies within most commits, such as a serial number in a fleet, is just noise.
        pooled = [column for column, places in mixed.items() if len(places) > len(at_place) / 2]
        settings = [column for column in mixed if column not in pooled]

        runs, times = rows["run_id"].tolist(), rows["samples"].tolist()
        series = cls([None] * len(commits.names), [None] * len(commits.names), [])
        for place, own in at_place.items():
            known: dict[str, Any] = {}
            for column in settings:  # A mixture of old and new conditions would fit neither.
                if seen := _known(values[column], own):
                    known[column] = seen[0]
                    own = [row for row in own if values[column][row] in (seen[0], None)]
            for column in readings:
                if seen := _known(values[column], own):
                    known[column] = median(seen)
            processes = defaultdict(list)
            for row in own:
                samples = [times[row]] if isinstance(times[row], numbers.Real) else times[row]
                where = f"The samples of {name} at {commits.labels[place]}"
                processes[runs[row]].append(checked_samples(samples, where))
            series.samples[place] = [np.concatenate(parts) for parts in processes.values()]
            series.conditions[place] = known
        for column in settings:
            if labels := [commits.labels[place] for place in mixed[column]]:
                series.warnings.append(
                    f"The runs differ in {column} at {display.listing(labels)}, so only those like "
                    "the latest count there."
                )
        series.warnings.extend(
            f"The runs of most commits differ in {column}, and are pooled. If that affects the "
            "time, search each value's runs apart."
            for column in pooled
        )
        return series


def _known(values: list[Any], rows: list[int]) -> list[Any]:
    """The different values in those rows, latest first."""
    return list(dict.fromkeys(values[row] for row in reversed(rows) if values[row] is not None))


def _is_missing(value: Any) -> bool:
    return pd.api.types.is_scalar(value) and pd.isna(value)
