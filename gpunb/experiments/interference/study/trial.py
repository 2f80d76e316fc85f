"""Profiles each workload of a zoo, and measures each pair."""

import itertools
import time

import pandas as pd

from gpunb.device import Device
from gpunb.device.selection import pytorch_has_gpu
from gpunb.errors import InputError
from gpunb.experiments.interference.colocating import colocate
from gpunb.experiments.interference.kernels.stress import Sizes
from gpunb.experiments.interference.profiling import profile
from gpunb.experiments.interference.study import zoo
from gpunb.experiments.interference.study.zoo import Workload
from gpunb.inputs.names import repeated_names


def workloads_of(name: str, card: Device) -> list[Workload]:
    sms = Sizes.of(card).sms
    with card.use():
        models = zoo.models(name, f"cuda:{card.ordinal}", sms) if pytorch_has_gpu() else []
        return zoo.kernels(name, card.xp, sms) + models


def profile_each(workloads: list[Workload], card: Device) -> pd.DataFrame:
    _require_distinct_names(workloads)
    frames = []
    for each in workloads:
        began = time.perf_counter()
        try:
            frame = profile(each.fn, device=card).to_frame()
        except InputError as error:
            raise type(error)(f"Profiling {each.name!r}: {error}") from error
        about = {"workload": each.name, "bound": each.bound, "is_model": each.is_model}
        frames.append(frame.assign(**about, profiling_seconds=time.perf_counter() - began))
    return pd.concat(frames, ignore_index=True)


def measure_pairs(workloads: list[Workload], card: Device, max_time: float) -> pd.DataFrame:
    """Two rows for each pair: one for each workload beside the other."""
    _require_distinct_names(workloads)
    frames = [
        colocate(a.fn, b.fn, max_time=max_time, device=card)
        .to_frame()
        .assign(workload=[a.name, b.name], beside=[b.name, a.name])
        for a, b in itertools.combinations(workloads, 2)
    ]
    return pd.concat(frames, ignore_index=True)


def _require_distinct_names(workloads: list[Workload]) -> None:
    """The tables are joined by name, so namesakes would be scored as one workload."""
    names = [each.name for each in workloads]
    if repeated := repeated_names(names):
        name, count = repeated[0], names.count(repeated[0])
        raise InputError(f"{count} workloads are named {name!r}. Give each a name of its own.")
