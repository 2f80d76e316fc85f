"""The simulator against the card, on random scenarios in which kernels have to wait."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import pandas as pd

from gpunb.device import Device
from gpunb.display import counted
from gpunb.errors import DeviceError, whole_number
from gpunb.experiments.scheduling.gpus import Gpu
from gpunb.experiments.scheduling.hardware.launching import LAUNCH_GAP
from gpunb.experiments.scheduling.hardware.tracing import trace
from gpunb.experiments.scheduling.model.simulation import Simulation
from gpunb.experiments.scheduling.scenario import NANOSECONDS, read_scenario
from gpunb.experiments.scheduling.simulating import play
from gpunb.experiments.scheduling.study.baselines import PlainRoundRobin, RoundRobin
from gpunb.experiments.scheduling.study.random_scenarios import random_scenario

MEASURED, RERUN, OURS = "measured", "the card's rerun", "simulate"
MODELS = {OURS: Simulation, "round-robin": RoundRobin, "round-robin, plain limits": PlainRoundRobin}
_TOLERANCE = 0.1  # of the scenario's shortest block
_MOST_DRAWS = 20  # for each scenario that is wanted


def run_trial(card: Device, gpu: Gpu, count: int, seed: int) -> pd.DataFrame:
    """A row for each kernel and method, of `count` scenarios in which at least half waited.

    The card says which kernels waited, so the simulator has no part in the choice.
    """
    count, seed = whole_number("random_scenarios", count, 1), whole_number("seed", seed, 0)

    def attempt(number: int) -> pd.DataFrame | None:
        kernels = random_scenario(gpu, seed, number)
        measured = trace(kernels, device=card)
        about = _about(kernels, measured).assign(scenario=number)
        if 2 * about["waited"].sum() < len(kernels):
            return None
        traces = {MEASURED: measured, RERUN: trace(kernels, device=card)}
        traces |= {name: predicted(kernels, gpu, name) for name in MODELS}
        return pd.concat(
            about.join(_by_kernel(blocks, measured)).assign(
                method=name, source="simulated" if name in MODELS else "gpu"
            )
            for name, blocks in traces.items()
        )

    kept = (rows for rows in map(attempt, range(_MOST_DRAWS * count)) if rows is not None)
    if len(found := list(itertools.islice(kept, count))) < count:
        raise DeviceError(f"On {card.name}, kernels waited in only {len(found)} random scenarios.")
    starts = pd.concat(found).reset_index(names="kernel")
    return starts.assign(launch=starts["launch"].where(starts["method"] == MEASURED, ""))


def predicted(kernels: Sequence[dict[str, Any]], gpu: Gpu, method: str = OURS) -> pd.DataFrame:
    read = read_scenario(kernels, gpu)
    return play(MODELS[method](read, gpu, round(LAUNCH_GAP * NANOSECONDS)), read)


def kernels_in(starts: pd.DataFrame) -> list[dict[str, Any]]:
    """The scenario of which these are the rows."""
    return [json.loads(text) for text in starts.query("method == @MEASURED")["launch"]]


def _about(kernels: list[dict[str, Any]], measured: pd.DataFrame) -> pd.DataFrame:
    """A kernel waited if it did not start once it was launched and its stream was free."""
    spans = measured.groupby("kernel").agg({"start": "min", "end": "max", "launched": "first"})
    given = pd.DataFrame(kernels)
    stream_free = spans["end"].groupby(given["stream"]).shift(fill_value=0)
    ready = stream_free.clip(lower=spans["launched"])
    tolerance = _TOLERANCE * given["duration"].min()
    columns = {"launch": list(map(json.dumps, kernels)), "blocks": given["blocks"]}
    return pd.DataFrame(columns).assign(
        tolerance=tolerance, waited=spans["start"] - ready > tolerance
    )


def _by_kernel(blocks: pd.DataFrame, measured: pd.DataFrame) -> pd.DataFrame:
    groups = blocks.assign(same_sm=blocks["sm"] == measured["sm"]).groupby("kernel")
    return groups.agg(start=("start", "min"), end=("end", "max"), same_sm=("same_sm", "sum"))


def scores(starts: pd.DataFrame) -> pd.DataFrame:
    """Of one run: for each method, the shares that it has as they were measured."""
    table = starts.set_index(["scenario", "kernel"])
    truth = table.loc[table["method"] == MEASURED, "start"]
    rows = []
    for method, own in table[table["method"] != MEASURED].groupby("method", sort=False):
        right = (own["start"] - truth).abs() <= own["tolerance"]
        exact = own["same_sm"] == own["blocks"]
        shares = (
            right[own["waited"]].mean(),
            right.mean(),
            own["same_sm"].sum() / own["blocks"].sum(),
        )
        rows.append((method, *shares, exact.mean()))
    columns = ["waiting_starts", "all_starts", "blocks_on_their_sm", "kernels_placed_exactly"]
    return pd.DataFrame(rows, columns=["method", *columns])


def reading(starts: pd.DataFrame) -> str:
    measured, shares = starts[starts["method"] == MEASURED], scores(starts).set_index("method")

    def listing(column: str) -> str:
        others = (f"{shares[column][name]:.1%} for {name}" for name in shares.index.drop(OURS))
        return f"{shares[column][OURS]:.1%}, against {'; '.join(others)}"

    return (
        f"In {counted(measured['scenario'].nunique(), 'scenario')}, kept of "
        f"{measured['scenario'].max() + 1} drawn, {measured['waited'].sum()} of {len(measured)} "
        "kernels waited. The share of their starts that is right to a tenth of the shortest block "
        f"is {listing('waiting_starts')}. The share of blocks on the very SM is "
        f"{listing('blocks_on_their_sm')}."
    )
