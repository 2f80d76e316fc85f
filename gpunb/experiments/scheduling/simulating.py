"""`simulate`: a scenario on the model of a card."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpunb.errors import real_number
from gpunb.experiments.scheduling.gpus import Gpu
from gpunb.experiments.scheduling.model.simulation import Simulation
from gpunb.experiments.scheduling.presets import resolve_gpu
from gpunb.experiments.scheduling.scenario import (
    NANOSECONDS,
    Kernel,
    Scenario,
    block_table,
    read_scenario,
)


def simulate(kernels: Scenario, gpu: str | Gpu, *, launch_gap: float = 0.0) -> pd.DataFrame:
    """Predict where and when each block runs, and why it waited. It needs no GPU.

    gpu: a preset's name, or `learn_gpu()`.
    launch_gap: the seconds from one launch to the next.
    """
    card = resolve_gpu(gpu)
    gap = round(real_number("launch_gap", launch_gap, 0, 1e3) * NANOSECONDS)
    read = read_scenario(kernels, card)
    return play(Simulation(read, card, gap), read).assign(source="simulated", device=card.name)


def play(simulation: Simulation, kernels: Sequence[Kernel]) -> pd.DataFrame:
    rows = [row for job in simulation.run() for row in job.placed]
    placed = pd.DataFrame(rows, columns=["sm", "start", "waited_for", "held_by"])
    start = placed["start"].to_numpy(np.int64)
    end = start + np.concatenate([kernel.durations for kernel in kernels])
    held_by = placed["held_by"].astype("Int64")
    return block_table(kernels, placed["sm"], start, end).assign(
        waited_for=placed["waited_for"], held_by=held_by.mask(held_by < 0)
    )
