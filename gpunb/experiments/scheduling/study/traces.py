"""Stores traces in a record, and reads them back beside their simulations.

The simulations are not stored, so an old trace is compared with the current simulator.
"""

import functools
import json
import time
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpunb.device import Device
from gpunb.experiments.scheduling.gpu.launcher import LAUNCH_GAP
from gpunb.experiments.scheduling.gpu.tracing import trace
from gpunb.experiments.scheduling.gpu_spec import Gpu
from gpunb.experiments.scheduling.scenario import Scenario, entries_of, read_scenario
from gpunb.experiments.scheduling.simulator.dispatch import simulate
from gpunb.record import Run, Runs

MINE = "mine"
_OF_A_KERNEL = ["registers", "local", "launched"]


@dataclass(frozen=True)
class Case:
    """A scenario that was traced.

    Attributes:
        kernels: The scenario.
        gpu: What was learned of the card.
        measured: The trace, with a row for each block.
        seconds: How long tracing took.
    """

    kernels: list[dict[str, Any]]
    gpu: Gpu
    measured: pd.DataFrame
    seconds: float

    @functools.cached_property
    def simulated(self) -> pd.DataFrame:
        """The simulator's prediction, given the registers that the probes really had."""
        built = self.measured.groupby("kernel")["registers"].first().tolist()
        kernels = [each | {"registers": n} for each, n in zip(self.kernels, built, strict=True)]
        return simulate(kernels, self.gpu, launch_gap=LAUNCH_GAP)

    @property
    def tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The trace and the prediction, as `timeline` takes them."""
        return self.measured, self.simulated


def trace_into(run: Run, part: str, kernels: Scenario, card: Device) -> None:
    """Trace the scenario `kernels` on `card`, and add it to `run` under the name `part`.

    The rows go into the tables `blocks` and `kernels`, and `cases_in` reads them back.
    """
    entries, began = entries_of(kernels), time.perf_counter()
    blocks = trace(entries, device=card)
    seconds = time.perf_counter() - began
    run.add("blocks", blocks[["kernel", "block", "sm", "start", "end"]], part=part)
    launches = [json.dumps(entry, default=_listed) for entry in entries]
    built = blocks.groupby("kernel", as_index=False)[_OF_A_KERNEL].first()
    run.add("kernels", built.assign(launch=launches, trace_seconds=seconds), part=part)


def cases_in(results: Run | Runs) -> dict[str, Case]:
    """Read the traces of one run, live or loaded, as a `Case` for each part's name.

    A part that was traced twice gives its last trace.
    """
    gpu = Gpu.from_frame(results.table("gpu").drop_duplicates("field", keep="last"))
    blocks = results.table("blocks").groupby("part")
    cases = {}
    for part, rows in results.table("kernels").groupby("part", sort=False):
        built = rows.tail(rows["kernel"].iloc[-1] + 1).set_index("kernel")
        kernels = list(map(json.loads, built["launch"]))
        count = sum(kernel.blocks for kernel in read_scenario(kernels, gpu))
        measured = blocks.get_group(part).tail(count).join(built[_OF_A_KERNEL], on="kernel")
        seconds = built["trace_seconds"].iloc[0]
        cases[str(part)] = Case(kernels, gpu, measured.reset_index(drop=True), seconds)
    return cases


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
