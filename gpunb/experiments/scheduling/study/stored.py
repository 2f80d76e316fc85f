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
from gpunb.experiments.scheduling.scenario import Scenario, entries_of
from gpunb.experiments.scheduling.simulating import simulate
from gpunb.record import Run, Runs

MINE = "mine"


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
        same = (self.measured["sm"].to_numpy() == self.simulated["sm"].to_numpy()).mean()
        return (
            f"The simulator has the start of {right} of {counted(len(measured), 'kernel')} to a "
            f"tenth of a block, and {same:.0%} of the blocks on the very SM."
        )


def trace_into(run: Run, part: str, kernels: Scenario, card: Device) -> None:
    entries, began = entries_of(kernels), time.perf_counter()
    run.add("blocks", trace(entries, device=card).drop(columns=["source", "device"]), part=part)
    text = json.dumps(entries, default=lambda value: value.tolist())
    about = {"kernels": [text], "seconds": [time.perf_counter() - began]}
    run.add("scenarios", pd.DataFrame(about), part=part)


def cases_in(results: Run | Runs) -> dict[str, Case]:
    """Of one run, by part. A part that was traced twice gives its last trace."""
    gpu = Gpu.from_frame(results.table("gpu").drop_duplicates("field", keep="last"))
    blocks = results.table("blocks").groupby("part")
    cases = {}
    for row in results.table("scenarios").to_dict("records"):
        kernels = json.loads(row["kernels"])
        measured = blocks.get_group(row["part"]).tail(int(sum(k["blocks"] for k in kernels)))
        cases[row["part"]] = Case(kernels, gpu, measured.reset_index(drop=True), row["seconds"])
    return cases
