"""What a report says, in order."""

import json
from collections.abc import Iterator

from gpunb.app import summary
from gpunb.app.report.blocks import Block, Charts, Heading, Table, Text
from gpunb.app.report.results import as_table, result_blocks
from gpunb.display import counted, labelled
from gpunb.record import Runs
from gpunb.record.format import Record

_MOST_DEVICES = 10
_CARD_FIELDS = (
    "compute_capability",
    "sm_count",
    "memory_visible_bytes",
    "sm_clock_max_hz",
    "power_limit_watts",
    "mig_enabled",
    "driver_version",
    "runtime_version",
)


def blocks_of(runs: Runs, with_charts: bool) -> Iterator[Block]:
    checks = runs.checks()
    passed = f"{checks['ok'].sum():,} of {counted(len(checks), 'check')} passed."
    yield Heading("gpunb report", 1)
    yield Text(f"{runs.describe()[0]}. {passed} All figures come from stored records.")
    for device, table in summary.first_tables(runs):
        yield Heading(device, 3)
        yield as_table(table)
    if runs.problems:
        yield Heading("Failed cases and unreadable files", 2)
        yield Table(["file", "why"], [list(pair) for pair in runs.problems.items()])
    if not runs.records:
        return
    yield from _devices(runs.records)
    if len(checks):
        yield Heading("Checks", 2)
        yield as_table(summary.check_counts(runs).reset_index())
    if len(failed := checks[~checks["ok"].astype(bool)]):
        yield as_table(failed.drop(columns="ok").rename(columns={"check": "failed check"}))
    sections = summary.sections(runs, summary.MOST_CHARTS * with_charts)
    for section in sections[: summary.MOST_SECTIONS]:
        yield Heading(section.title, 2)
        yield Text(f"{section.span} {section.faults}")
        yield from _conditions(section.runs.records)
        for title, table in section.tables:
            yield Heading(title, 3)
            yield as_table(table)
        yield Charts(section)
        yield from result_blocks(section.runs)
    if rest := len(sections[summary.MOST_SECTIONS :]):
        yield Text(f"There is no room for {counted(rest, 'more section')}. Give fewer runs.")
    yield Heading("Runs", 2)
    yield as_table(runs.overview())


def _devices(records: list[Record]) -> Iterator[Block]:
    distinct = list(dict.fromkeys(tuple(_device_facts(record).items()) for record in records))
    yield Heading("Device" if len(distinct) == 1 else "Devices", 2)
    for title, *facts in distinct[:_MOST_DEVICES]:
        yield Table(list(title), [list(fact) for fact in facts])
    if rest := len(distinct[_MOST_DEVICES:]):
        yield Text(f"There is no room for {counted(rest, 'more device')}.")


def _device_facts(record: Record) -> dict[str, str]:
    device, software = record["device"], record["software"]
    facts = {device["kind"].upper(): device["name"]}
    for key in (*_CARD_FIELDS, "cpu") if device["kind"] == "gpu" else ("cpu_count",):
        try:
            facts.update([labelled(key, device.get(key))])
        except (TypeError, ValueError):
            facts[key] = str(device[key])
    packages = ", ".join(f"{name} {version}" for name, version in software["packages"].items())
    system = f"{software.get('system')}, Python {software['python']}"
    return facts | {"system": system, "packages": packages}


def _conditions(records: list[Record]) -> Iterator[Block]:
    """What the runs have in common. Parameters that vary are columns of the results."""
    common = [
        f"{name}={json.dumps(value, ensure_ascii=False)}"
        for name, value in records[0]["parameters"].items()
        if all(record["parameters"].get(name) == value for record in records)
    ]
    code = dict.fromkeys(_version(part) for record in records for part in record["subject"])
    for label, items in (("Parameters", common), ("Code under test", list(code))):
        if items:
            yield Text(f"{label}: {', '.join(items)}")


def _version(subject: dict[str, str | None]) -> str:
    if subject["revision"]:
        changes = " with changes" if subject.get("modified") else ""
        return f"{subject['name']} at {subject['revision'][:10]}{changes}"
    source = subject["source_hash"]
    return f"{subject['name']} (source {source[:10]})" if source else str(subject["name"])
