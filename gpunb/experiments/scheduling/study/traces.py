"""Stores traces in a record, and reads them back beside their simulations.

A trace's simulation is not stored, so an old trace is compared with the current simulator.
"""

import functools
import json
import time
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpunb.device import Device
from gpunb.errors import InputError
from gpunb.experiments.scheduling.gpu.launcher import LAUNCH_GAP
from gpunb.experiments.scheduling.gpu.tracing import trace
from gpunb.experiments.scheduling.gpu_spec import Gpu
from gpunb.experiments.scheduling.scenario import (
    NANOSECONDS,
    Scenario,
    entries_of,
    read_scenario,
    same_launches,
)
from gpunb.experiments.scheduling.simulator.dispatch import simulate
from gpunb.experiments.scheduling.study.questions import QUESTIONS
from gpunb.record import Run, Runs

MINE = "mine"
SIMULATED_TESTS = "simulated_tests"
_OF_A_KERNEL = ["registers", "local", "launched"]


@dataclass(frozen=True)
class Case:
    """A scenario, with its trace and its simulation.

    Attributes:
        kernels: The scenario.
        gpu: What was learned of the card.
        measured: The trace, with a row for each block. None if it was only simulated.
        seconds: How long tracing took.
        unit: The notebook's parameter `unit`, if it is known.
    """

    kernels: list[dict[str, Any]]
    gpu: Gpu
    measured: pd.DataFrame | None = None
    seconds: float = 0.0
    unit: float | None = None

    @functools.cached_property
    def simulated(self) -> pd.DataFrame:
        """The simulator's prediction, given the registers that the probes really had."""
        kernels = self.kernels
        if self.measured is not None:
            built = self.measured.groupby("kernel")["registers"].first().tolist()
            kernels = [each | {"registers": n} for each, n in zip(kernels, built, strict=True)]
        return simulate(kernels, self.gpu, launch_gap=LAUNCH_GAP)

    @property
    def tables(self) -> tuple[pd.DataFrame, ...]:
        """The trace, if there is one, and the prediction, as `timeline` takes them."""
        return (self.simulated,) if self.measured is None else (self.measured, self.simulated)

    def is_original(self, number: int | str) -> bool:
        """Whether these are the kernels of the test of this `number`, and no edit of them."""
        if not isinstance(number, int) or number not in QUESTIONS:
            return False
        question, first = QUESTIONS[number], read_scenario(self.kernels[:1], self.gpu)[0]
        units = question.kernels(self.gpu)[0]["duration"]
        unit = self.unit or first.durations[0] / NANOSECONDS / units
        return same_launches(self.kernels, question.scenario(self.gpu, unit), self.gpu)


def trace_into(run: Run, part: str, kernels: Scenario, card: Device) -> None:
    """Trace the scenario `kernels` on `card`, and add it to `run` under the name `part`.

    The rows go into the tables `blocks` and `kernels`, and `cases_in` reads them back.
    """
    entries, began = entries_of(kernels), time.perf_counter()
    blocks = trace(entries, device=card)
    seconds = time.perf_counter() - began
    run.add("blocks", blocks[["kernel", "block", "sm", "start", "end"]], part=part)
    built = blocks.groupby("kernel", as_index=False)[_OF_A_KERNEL].first()
    run.add("kernels", built.assign(launch=_as_json(entries), trace_seconds=seconds), part=part)


def simulate_into(run: Run, part: str, kernels: Scenario, gpu: Gpu) -> None:
    """Simulate the scenario `kernels` on `gpu`, and add it to `run` under the name `part`.

    Each kernel gets a row in the table `simulated_tests`, which `simulated_cases` reads back.
    """
    case = Case(entries_of(kernels), gpu)
    columns = {"start": "min", "end": "max", "source": "first", "device": "first"}
    spans = case.simulated.groupby("kernel", as_index=False).agg(columns)
    run.add(SIMULATED_TESTS, spans.assign(launch=_as_json(case.kernels)), part=part)


def simulated_cases(run: Run, recorded: dict[str, Case], *, unit: float) -> dict[str, Case]:
    """Read what `simulate_into` added to `run`, as a `Case` for each part's name.

    A part gets its trace from `recorded` only if it launches just what was recorded. `unit` is
    the notebook's parameter.
    """
    try:
        table = run.table(SIMULATED_TESTS)
    except InputError:  # No test was chosen.
        return {}
    gpu, cases = next(iter(recorded.values())).gpu, {}
    for part, rows in table.groupby("part", sort=False):
        kernels, known = list(map(json.loads, _last_added(rows)["launch"])), recorded.get(part)
        if known and same_launches(kernels, known.kernels, gpu):
            cases[str(part)] = known
        else:
            cases[str(part)] = Case(kernels, gpu, unit=unit)
    return cases


def cases_in(results: Run | Runs, *, unit: float | None = None) -> dict[str, Case]:
    """Read the traces of one run, live or loaded, as a `Case` for each part's name.

    A part that was traced twice gives its last trace. `unit` is the notebook's parameter, which a
    loaded run knows. Without it, a test whose blocks were all lengthened alike counts as unedited.
    """
    if unit is None and isinstance(results, Runs) and results.records:
        unit = results.records[-1]["parameters"].get("unit")
    gpu = Gpu.from_frame(results.table("gpu").drop_duplicates("field", keep="last"))
    blocks = results.table("blocks").groupby("part")
    cases = {}
    for part, rows in results.table("kernels").groupby("part", sort=False):
        built = _last_added(rows)
        kernels = list(map(json.loads, built["launch"]))
        count = sum(kernel.blocks for kernel in read_scenario(kernels, gpu))
        measured = blocks.get_group(part).tail(count).join(built[_OF_A_KERNEL], on="kernel")
        seconds = built["trace_seconds"].iloc[0]
        cases[str(part)] = Case(kernels, gpu, measured.reset_index(drop=True), seconds, unit)
    return cases


def _last_added(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.tail(rows["kernel"].iloc[-1] + 1).set_index("kernel")


def _as_json(entries: list[dict[str, Any]]) -> list[str]:
    return [json.dumps(entry, default=_listed) for entry in entries]


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
