"""What the summary notebook shows of any set of runs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import altair as alt
import pandas as pd

from gpunb.display import markdown_text
from gpunb.experiments.catalogue import charts_for
from gpunb.files import runs_folder
from gpunb.record import Runs, load_runs


@dataclass(frozen=True)
class Section:
    heading: str  # Markdown
    charts: list[alt.TopLevelMixin]


def gather(paths: Sequence[str]) -> Runs:
    """With no paths, the folder that runs are written to."""
    default = [runs_folder()] if runs_folder().is_dir() else []
    return load_runs(*(paths or default))


def check_counts(runs: Runs) -> pd.DataFrame:
    """How often each check passed and failed, failures first."""
    checks = runs.checks().assign(passed=lambda t: t["ok"] * 1, failed=lambda t: 1 - t["passed"])
    counts = checks.groupby(["experiment", "check"], sort=False)[["passed", "failed"]].sum()
    return counts.sort_values("failed", ascending=False, kind="stable")


def sections(runs: Runs) -> Iterator[Section]:
    """One for each experiment, protocol and device, since these are never pooled."""
    groups = defaultdict(list)
    for record in runs.records:
        if record["status"] == "complete":
            device = record["device"]
            key = record["experiment"], record["protocol"], device["name"], device["uuid"] or ""
            groups[key].append(record)
    alike = Counter((experiment, name) for experiment, _, name, _ in groups)
    for (experiment, protocol, name, uuid), records in sorted(groups.items()):
        which = f" (protocol {protocol} {uuid[:12]})" if alike[experiment, name] > 1 else ""
        days = " to ".join(sorted({records[0]["started"][:10], records[-1]["started"][:10]}))
        heading = f"### {markdown_text(f'{experiment} on {name}{which}')}\n\n"
        heading += markdown_text(f"{len(records)} run{'s' * (len(records) > 1)}, recorded {days}.")
        yield Section(heading, charts_for(experiment, protocol, Runs(records)))
