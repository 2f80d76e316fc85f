"""Stored runs, ours or NVBench's, reduced to what a comparison needs."""

import hashlib
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from gpunb.comparison import Cost
from gpunb.comparison.stored import Process, checked_samples
from gpunb.device.info import LOCKED_CLOCKS
from gpunb.display import counted
from gpunb.errors import InputError
from gpunb.inputs import nvbench
from gpunb.inputs.text import PathLike, as_path
from gpunb.record.format import Record
from gpunb.record.labels import stem_of
from gpunb.record.loading import CaseFailed, NoRecord, Reader, files_in, problem_with
from gpunb.record.results import cost_in, measurements_in
from gpunb.timing import Measurement
from gpunb.timing.resolution import COARSEST_STEP

# Without the samples, their correlation is unknown. This allows for one of 0.8 between neighbours.
_CORRELATION_ALLOWANCE = 3
# Nor is it known how much of their spread is drift. This share of it is taken to be.
_DRIFT_SHARE = 0.5
_MEASURED = ("gpu", "cpu")
_NVBENCH_DEVICE = ("name", "sm_version", "number_of_sms", "sm_default_clock_rate", "ecc_state")


@dataclass(frozen=True)
class Timing:
    typical: Process | None  # from the samples, if there are any
    mean: Process | None = None  # as NVBench summarised them
    mode: str = "cold"
    cost: Cost | None = None  # if it is no timing, but a single figure


@dataclass(frozen=True)
class StoredRun:
    """One process on one device."""

    identity: str
    experiment: str
    conditions: dict[str, Any]  # what must be equal for two runs to be comparable
    code: tuple[str, ...]  # hashes of the code under test, where known
    timings: dict[str, Timing]
    clocks: str = "unknown"
    program: str = ""  # that NVBench was built into
    untimed: tuple[str, ...] = ()  # benchmarks that it names, but has no figure to judge for


@dataclass(frozen=True)
class Side:
    runs: list[StoredRun]
    notes: list[str]  # on what was left out
    has_failures: bool


def load_sides(base: PathLike, new: PathLike) -> list[Side]:
    """Each is a file or a folder."""
    sides = [_load_side(base), _load_side(new)]
    # A program may be renamed between versions, but two on one side are no repeats of each other.
    if any(len({run.program for run in side.runs} - {""}) > 1 for side in sides):
        for side in sides:
            side.runs[:] = [replace(r, experiment=r.program or r.experiment) for r in side.runs]
    return sides


def _load_side(path: PathLike) -> Side:
    place = as_path(path)
    runs: list[StoredRun] = []
    reader, notes, failed = Reader(lean=True), [], False
    for file in files_in(place):
        try:  # A damaged file stops a gate: passing over it could hide a slowdown.
            foreign = reader.read(file, foreign_is_fine=True)
        except NoRecord as error:
            root = place if place.is_dir() else place.parent
            notes.append("{}: {}".format(*problem_with(file, root, error)))
            failed |= isinstance(error, CaseFailed)
        else:
            runs += _from_nvbench(foreign, file) if nvbench.is_nvbench(foreign) else []
    records = _without_superseded(reader.records())
    if older := len(reader.records()) - len(records):
        notes.append(
            f"{counted(older, 'run')} in {place.name} left out: the code has changed since."
        )
    for record in records:
        if record["status"] == "complete":
            runs.append(_from_record(record))
        else:
            failed = True
            notes.append(f"Run {record['run_id']} was left out: it is {record['status']}.")
    if not runs:
        raise InputError(" ".join([f"{path} holds no complete run.", *notes[:3]]))
    return Side(list({run.identity: run for run in runs}.values()), notes, failed)


def _without_superseded(records: list[Record]) -> list[Record]:
    """After an edit, both versions' results are there. Pooled, they would fit neither."""

    def case_of(record: Record) -> str:
        fields = [record.get(key) for key in ("experiment", "case", "variant", "parameters")]
        return repr([*fields, record["device"]["uuid"]])

    latest = {case_of(record): record.get("case_source") for record in records}
    continued = {run_id for record in records for run_id in record.get("continues", ())}
    current = (record for record in records if record.get("case_source") == latest[case_of(record)])
    return [record for record in current if record["run_id"] not in continued]


def conditions_of(record: Record) -> dict[str, Any]:
    """What must be equal for two runs to be comparable."""
    device, software = record["device"], record["software"]
    under_test = {"gpunb"} | {part["name"].partition(".")[0] for part in record["subject"]}
    environment = {
        name: version
        for name, version in software["packages"].items()
        if name.partition("-")[0] not in under_test
    }
    environment |= {"python": software["python"], "driver": device["driver_version"]}
    groups = {
        "parameters": {
            key: value for key, value in record["parameters"].items() if key != "device"
        },
        "inputs": {item["name"]: item["sha256"][:12] for item in record["inputs"]},
        "device": {key: device[key] for key in ("name", "uuid")},
        "environment": environment,
    }
    return {"protocol": record["protocol"]} | _flattened(groups)


def _from_record(record: Record) -> StoredRun:
    found = measurements_by_name(record)
    timings = {}
    for name, parts in found.items():
        together: dict[str, Any] = {
            field: np.concatenate([getattr(part, field) for part in parts])
            for field in ("samples", "sm_clocks")
        }
        checked_samples(together["samples"], f"{name} in run {record['run_id']}")
        process = Process.of_measurement(replace(parts[0], **together))
        timings[name] = Timing(process, mode=parts[0].mode)
    for name, cost in _costs_by_name(record).items():
        timings[f"{name} (cost)" if name in timings else name] = cost
    measurements = [part for parts in found.values() for part in parts]
    clocks = {float(clock) for part in measurements for clock in part.sm_clocks}
    locked = any(LOCKED_CLOCKS in part.throttle_reasons for part in measurements)
    state = "locked" if locked else ("unknown", "steady", "varying")[min(len(clocks), 2)]
    return StoredRun(
        record["run_id"],
        record["experiment"],
        conditions_of(record),
        tuple(part["source_hash"] for part in record["subject"] if part["source_hash"]),
        timings,
        state,
        untimed=tuple(filter(None, map(_untimed_name, record["results"]))),
    )


def _untimed_name(entry: dict[str, Any]) -> str | None:
    """Of a sweep's point that failed, or of a cost that this run did not measure."""
    axes = dict(entry["axes"])
    source = axes.pop("source", None)
    failed = entry["kind"] == "table" and "contender" in axes
    failed = failed and any(column["name"] == "status" for column in entry["columns"])
    if failed or (cost_in(entry) and source not in _MEASURED):
        return stem_of(_name(entry["name"], axes))
    return None


def measurements_by_name(record: Record) -> dict[str, list[Measurement]]:
    """The mode is part of a name only where the same thing was timed in several."""
    found: dict[str, dict[str, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
    for entry in record["results"]:
        for axes, measurement in measurements_in(entry):
            found[_name(entry["name"], axes)][measurement.mode].append(measurement)
    return {
        f"{name} ({mode})" if len(modes) > 1 else name: parts
        for name, modes in found.items()
        for mode, parts in modes.items()
    }


def _costs_by_name(record: Record) -> dict[str, Timing]:
    """One that a run added several times counts by its median."""
    found = defaultdict(list)
    for entry in record["results"]:
        axes = dict(entry["axes"])
        if (cost := cost_in(entry)) and axes.pop("source", None) in _MEASURED:
            found[_name(entry["name"], axes)].append(cost)
    return {
        name: Timing(Process(median(c.value for c in costs), 0), mode="cost", cost=costs[0])
        for name, costs in found.items()
    }


def _name(table: str, axes: dict[str, Any]) -> str:
    labels = ", ".join(f"{key}={value}" for key, value in sorted(axes.items()))
    return f"{table} [{labels}]" if labels else table


def _from_nvbench(document: dict[str, Any], file: Path) -> list[StoredRun]:
    states = nvbench.read_states(document, file)
    runs = []
    for number, device in {state.device["id"]: state.device for state in states}.items():
        own = [state for state in states if state.device["id"] == number]
        timings = {s.name: _nvbench_timing(s, s.mean, file) for s in own if s.mean}
        untimed = tuple(state.name for state in own if not state.mean)
        described = {key: device.get(key) for key in _NVBENCH_DEVICE} | {"id": number}
        identity = hashlib.sha256(repr((number, timings, untimed)).encode()).hexdigest()
        conditions, program = _flattened({"device": described}), nvbench.program_of(document)
        run = StoredRun(identity, "NVBench", conditions, (), timings)
        runs.append(replace(run, program=program, untimed=untimed))
    return runs


def _nvbench_timing(state: nvbench.State, mean: float, file: Path) -> Timing:
    if state.mode == "batch":  # One pair of events times all its launches, and shows no spread.
        return Timing(None, Process(mean, 0), state.mode)
    on_host = state.mode == "cpu_only"
    error = _CORRELATION_ALLOWANCE * state.deviation / math.sqrt(state.count)
    tick = COARSEST_STEP / mean
    beyond_ticks = math.sqrt(max(state.deviation - tick, 0) * (state.deviation + tick))
    drift = _DRIFT_SHARE * beyond_ticks if math.isfinite(error) else 0
    summarised = Process(mean, error, error > 0, state.clock, on_host, drift=drift)
    if state.samples is None:
        return Timing(None, summarised, state.mode)
    samples = checked_samples(state.samples, f"{state.name} in {file}")
    process = Process.on_hosts_clock(samples) if on_host else Process.of(samples, state.clock)
    return Timing(process, summarised, state.mode)


def _flattened(groups: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {f"{group}.{key}": value for group in groups for key, value in groups[group].items()}
