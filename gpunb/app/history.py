"""`gpunb history`: turns stored runs into the table that `history_of` searches."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpunb import git
from gpunb.app.comparing.stored_runs import conditions_of, measurements_by_name
from gpunb.comparison import History, history_of
from gpunb.comparison.stored import mean_clock
from gpunb.comparison.verdict import SLOW
from gpunb.display import counted, one_line
from gpunb.errors import InputError
from gpunb.record import Runs
from gpunb.record.format import Record
from gpunb.record.labels import contents_of
from gpunb.record.loading import without_replaced

_NOT_CONDITIONS = (
    "benchmark",
    "run_id",
    "samples",
    "source",
    "git_revision",
    "git_modified",
    "date",
)

Case = tuple[tuple[str, str], ...]  # The first pair names the experiment.


class Commit(NamedTuple):
    revision: str
    modified: bool
    date: int = 0  # in Unix seconds, if the record has it


def history_of_runs(
    runs: Runs, *, branch: str | None = None, include_modified: bool = False, **rule: float
) -> History:
    """Of every benchmark that was timed at two commits or more. Raises if there is none."""
    records = without_replaced(runs).records
    complete = [record for record in records if record["status"] == "complete"]
    known = list(_with_commits(complete))
    counts = {"not complete": len(records) - len(complete), "no commit": len(complete) - len(known)}
    notes = [f"Left out: {counted(n, 'run')} ({why})." for why, n in counts.items() if n]
    revisions = {commit.revision for _, commit in known}
    table = pd.DataFrame(_rows(known) if len(revisions) > 1 else [])
    if len(table):
        table = table[table.groupby("benchmark")["git_revision"].transform("nunique") > 1]
    if table.empty:
        problem = (
            f"No benchmark in {counted(len(records), 'run')} was timed at two commits or more."
        )
        raise InputError(" ".join([problem, *notes, "Run it again at another commit."]))
    if not include_modified and table["git_revision"][~table["git_modified"]].nunique() < 2:
        include_modified = True
        notes.append("Runs with uncommitted changes count too, since there are too few others.")
    options: dict[str, Any] = rule | {
        "by": ["benchmark"],
        "conditions": [column for column in table if column not in _NOT_CONDITIONS],
        "include_modified": include_modified,
    }
    if branch or _latest_of(revisions):
        history = history_of(table, branch=branch or _usual_branch(revisions), **options)
    else:
        has_dates = table["date"].all()
        in_order = table.sort_values("date", kind="stable") if has_dates else table
        history = history_of(in_order, repository=None, **options)
        notes.append(
            "The current folder has no repository with these commits, so they are ordered by "
            f"{'their dates' if has_dates else 'when they were measured'}, and a step may lie in "
            "one that was not measured."
        )
    history.warnings[:0] = notes
    return history


def code_is_slower(history: History) -> bool:
    """Whether anything became slower without a change of conditions to account for it."""
    changes = history.to_frame()
    return bool(((changes["verdict"] == SLOW) & (changes["conditions"] == "")).any())


def to_text(history: History) -> str:
    lines = []
    for name, steps in history.items():
        if reasons := [f"  {reason}" for reason in steps.findings().values()]:
            lines += [name, *reasons, ""]
    return "\n".join([*lines, *remarks_on(history)])


def remarks_on(history: History) -> list[str]:
    """How many benchmarks changed, and then the warnings."""
    title, rows = history.describe()
    return [
        f"{title}.",
        *(one_line(rows[key]) for key in rows if re.fullmatch(r"warning \d+", key)),
    ]


def to_list(history: History) -> list[dict[str, Any]]:
    """An object for each benchmark, with commits in place of their places."""

    def described(change: Any) -> dict[str, Any]:
        facts = {key: getattr(change, key) for key in ("verdict", "ratio", "interval")}
        return facts | {
            key: history.commits[getattr(change, key)] for key in ("earliest", "latest")
        }

    return [
        {
            "name": name,
            "measured_commits": len(steps.levels),
            "steps": [
                {"commit": history.commits[s.index], **described(s), "conditions": s.conditions}
                for s in steps
            ],
            "creep": list(map(described, steps.creep)),
            "warnings": steps.warnings,
        }
        for name, steps in history.items()
    ]


def _with_commits(records: list[Record]) -> Iterator[tuple[Record, Commit]]:
    """The working tree's, unless an experiment's subject lies in a repository that moved more."""
    experiments = defaultdict(list)
    for record in records:
        experiments[record["experiment"]].append(record)
    for runs in experiments.values():
        names = dict.fromkeys(part["name"] for run in runs for part in run["subject"])
        choices = [[_commit_of(run, subject) for run in runs] for subject in (None, *names)]
        chosen = max(choices, key=lambda found: len({each.revision for each in found if each}))
        yield from ((run, commit) for run, commit in zip(runs, chosen, strict=True) if commit)


def _commit_of(record: Record, subject: str | None) -> Commit | None:
    parts = [part for part in record["subject"] if part["name"] == subject]
    for state in parts if subject else [record.get("git")]:
        if state and state["revision"]:
            return Commit(state["revision"], bool(state.get("modified")), state.get("committed", 0))
    return None


def _rows(known: list[tuple[Record, Commit]]) -> Iterator[dict[str, Any]]:
    """One for each benchmark of each run. Benchmarks are named as `gpunb compare` names them."""
    cases = [_case_of(record) for record, _ in known]
    prefixes = _names_of(set(cases))
    for (record, commit), case in zip(known, cases, strict=True):
        about = _setting_of(record) | {"run_id": record["run_id"], "date": commit.date}
        about |= {"git_revision": commit.revision, "git_modified": commit.modified}
        for name, parts in measurements_by_name(record).items():
            clock = mean_clock(np.concatenate([part.sm_clocks for part in parts]))
            yield about | {
                "benchmark": f"{prefixes[case]}: {contents_of(name)}",
                "samples": np.concatenate([part.samples for part in parts]),
                "source": parts[0].source,
                "mode": parts[0].mode,
                "SM clock in MHz": clock / 1e6 if clock else np.nan,
            }


def _case_of(record: Record) -> Case:
    """What makes runs different work, rather than the same work under other conditions."""
    labels = [(key, record.get(key)) for key in ("experiment", "variant", "protocol")]
    values = sorted(pair for pair in record["parameters"].items() if pair[0] != "device")
    pairs = [*labels, ("device", record["device"]["kind"]), *values]
    return tuple((k, contents_of(v if isinstance(v, str) else json.dumps(v))) for k, v in pairs)


def _names_of(cases: set[Case]) -> dict[Case, str]:
    """The experiment, and whatever differs among its cases."""
    shared: dict[str, set[tuple[str, str]]] = {}
    for case in cases:
        shared[case[0][1]] = shared.get(case[0][1], set(case)) & set(case)
    return {
        case: " ".join([name, *(f"{k}={v}" for k, v in case if (k, v) not in shared[name])])
        for case in cases
        for name in [case[0][1]]
    }


def _setting_of(record: Record) -> dict[str, str | None]:
    names = {"device.name": "device", "device.uuid": "card"}
    return {
        names.get(key, key.removeprefix("environment.")): None if value is None else str(value)
        for key, value in conditions_of(record).items()
        if key.startswith(("device.", "environment.", "inputs."))
    }


def _usual_branch(revisions: set[str]) -> str:
    """HEAD, unless measuring old commits has left it detached, before the later ones."""
    if git.ask(Path(), "symbolic-ref", "--quiet", "HEAD"):
        return "HEAD"
    return _latest_of(revisions, "--ancestry-path", "^HEAD") or "HEAD"


def _latest_of(revisions: set[str], *limits: str) -> str | None:
    """Among those that the current repository has."""
    hashes = "".join(f"{revision}\n" for revision in sorted(revisions) if revision.isalnum())
    options = "--topo-order", "--max-count=1", "--ignore-missing", "--stdin"
    return git.ask(Path(), "rev-list", *limits, *options, stdin=hashes)
