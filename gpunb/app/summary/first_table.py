"""The first screen of a summary or report: did each experiment pass, how fast, and against what."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

import pandas as pd

from gpunb.app.running.resume.folder import failure_named
from gpunb.app.summary.presenter import Presenter
from gpunb.display import counted, one_line
from gpunb.record import Runs
from gpunb.record.format import Record
from gpunb.record.loading import code_version, without_replaced

MOST_DEVICES, MOST_EXPERIMENTS = 10, 30
WITHOUT_RECORD = "Without a record"
_COLUMNS = ["experiment", "result", "seconds", "what", "figure", "against"]
_LONGEST_CELL = 80


def first_tables(runs: Runs) -> Iterator[tuple[str, pd.DataFrame]]:
    """Say of each experiment whether it passed, with one figure beside its strongest peer.

    Args:
        runs: What `gather` gave.

    Returns:
        A title and a DataFrame for each model of device, GPUs first. Cases that left no record
        come before them.

    Example:
        >>> dict(summary.first_tables(runs))
    """
    if len(lost := _without_record(runs)):
        yield WITHOUT_RECORD, lost.head(MOST_EXPERIMENTS)
    devices: dict[tuple[str, str], dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    failed_later = {run for _, run in filter(None, map(failure_named, runs.problems))}
    for record in without_replaced(runs).records:
        if record["run_id"] in failed_later:  # after `run.finish()`
            record = record | {"status": "failed"}
        devices[record["device"]["kind"], record["device"]["name"]][_label(record)].append(record)
    for kind, name in sorted(devices, key=lambda key: (key[0] != "gpu", key[1]))[:MOST_DEVICES]:
        failures_first = sorted(devices[kind, name].items(), key=lambda e: (_passed(e[1]), e[0]))
        rows = [_row(*each) for each in islice(failures_first, MOST_EXPERIMENTS)]
        rest = len(failures_first) - len(rows)
        title = f"{kind.upper()}: {name}" + (f" ({rest:,} more are left out)" if rest else "")
        index = [row_of(records[0]) for _, records in failures_first[: len(rows)]]
        yield title, pd.DataFrame(rows, index, _COLUMNS)


def row_of(record: Record) -> str:
    """The index of the row that counts this run."""
    return f"{_label(record)} on {record['device']['name']}"


def _label(record: Record) -> str:
    return ", ".join(filter(None, (record["experiment"], record.get("variant"))))


def _code_of(record: Record) -> tuple[int, str]:
    """A headline is of the latest code alone."""
    return record["protocol"], code_version(record)


def _passed(records: list[Record]) -> bool:
    return all(record["status"] == "complete" for record in records)


def _row(name: str, records: list[Record]) -> list[str]:
    complete = [record for record in records if record["status"] == "complete"]
    result = f"{len(records) - len(complete):,} of {counted(len(records), 'run')} FAILED"
    if _passed(records):
        checked = any(record["checks"] for record in records)
        result = f"{counted(len(records), 'run')} {'passed' if checked else 'without checks'}"
    figures = ["", "", ""]
    if complete:
        last = max(reversed(complete), key=lambda record: record["protocol"])
        alike = Runs([record for record in complete if _code_of(record) == _code_of(last)])
        presenter = Presenter(alike)
        what, figure, against, source = presenter.headline()
        origin = "" if source in ("", last["device"]["kind"]) else f" ({source})"
        figures = [one_line(what, _LONGEST_CELL) + origin, figure, against]
        figures[0] = " ".join([figures[0], *presenter.notes]).strip()
    return [name, result, f"{sum(record['seconds'] for record in records):,.0f}", *figures]


def _without_record(runs: Runs) -> pd.DataFrame:
    """Their device is unknown, but a batch starts a file's name with its notebook's."""
    recorded = {record["run_id"] for record in runs.records}
    counts: Counter[tuple[str, str]] = Counter()
    for failure in map(failure_named, runs.problems):
        if failure is None:
            counts["", "unreadable"] += 1
        elif failure[1] not in recorded:
            counts[failure[0], "FAILED"] += 1
    rows = [(name, f"{counted(count, 'file')} {how}") for (name, how), count in counts.items()]
    return pd.DataFrame(rows, columns=["notebook", "result"])
