"""How traces go into a record, and come back beside their simulations, which are not stored."""

import functools
import json
import time
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpunb.device import Device
from gpunb.display import counted
from gpunb.experiments.scheduling.gpus import Gpu
from gpunb.experiments.scheduling.hardware.launching import LAUNCH_GAP
from gpunb.experiments.scheduling.hardware.tracing import trace
from gpunb.experiments.scheduling.scenario import Scenario, entries_of, read_scenario
from gpunb.experiments.scheduling.simulating import simulate
from gpunb.record import Run, Runs

MINE = "mine"
_OF_A_KERNEL = ["registers", "local", "launched"]


@dataclass(frozen=True)
class Case:
    kernels: list[dict[str, Any]]
    gpu: Gpu
    measured: pd.DataFrame
    seconds: float  # that tracing it took

    @functools.cached_property
    def simulated(self) -> pd.DataFrame:
        """With the registers that the probes really had."""
        built = self.measured.groupby("kernel")["registers"].first().tolist()
        kernels = [each | {"registers": n} for each, n in zip(self.kernels, built, strict=True)]
        return simulate(kernels, self.gpu, launch_gap=LAUNCH_GAP)

    @property
    def tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        return self.measured, self.simulated

    def agreement(self) -> str:
        measured, simulated = (blocks.groupby("kernel")["start"].min() for blocks in self.tables)
        tolerance = 0.1 * (self.simulated["end"] - self.simulated["start"]).min()
        right = ((measured - simulated).abs() <= tolerance).sum()
        same = (self.measured["sm"].to_numpy() == self.simulated["sm"].to_numpy()).sum()
        return (
            f"The simulator has the start of {right} of {counted(len(measured), 'kernel')} to a "
            f"tenth of a block, and the very SM of {same:,} of "
            f"{counted(len(self.measured), 'block')}."
        )


def trace_into(run: Run, part: str, kernels: Scenario, card: Device) -> None:
    entries, began = entries_of(kernels), time.perf_counter()
    blocks = trace(entries, device=card)
    seconds = time.perf_counter() - began
    run.add("blocks", blocks[["kernel", "block", "sm", "start", "end"]], part=part)
    launches = [json.dumps(entry, default=_listed) for entry in entries]
    built = blocks.groupby("kernel", as_index=False)[_OF_A_KERNEL].first()
    run.add("kernels", built.assign(launch=launches, trace_seconds=seconds), part=part)


def cases_in(results: Run | Runs) -> dict[str, Case]:
    """Of one run, by part. A part that was traced twice gives its last trace."""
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
