"""A card that the simulator plays, on which the host's side of tracing and learning can run.

It says nothing of real hardware.
"""

import contextlib
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from gpunb.device import Device
from gpunb.experiments.scheduling.hardware import learning, settling, tracing
from gpunb.experiments.scheduling.hardware.launching import LAUNCH_GAP, Launched
from gpunb.experiments.scheduling.hardware.probes import STAMP
from gpunb.experiments.scheduling.model.numbering import Numbering
from gpunb.experiments.scheduling.model.simulation import Simulation
from gpunb.experiments.scheduling.simulating import play


class PretendCard(Device):
    xp = SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(memGetInfo=lambda: [2**33])))

    def use(self):
        return contextlib.nullcontext()


def _clusters(gpu, blocks, size):
    groups = gpu.tpcs if size == 2 else gpu.gpcs
    windows = [group[i : i + size] for group in groups for i in range(len(group) - size + 1)]
    return np.resize(windows, blocks)


@pytest.fixture
def pretend(monkeypatch):
    """Gives a function that turns a `Gpu` into a device."""

    def card_like(gpu):
        numbering = Numbering(gpu)  # It remembers whose turn is next, as Hopper does.

        def launch(kernels, cluster=1):
            simulation = Simulation(kernels, gpu, round(LAUNCH_GAP * 1e9))
            simulation._numbering = numbering
            blocks = play(simulation, kernels)
            stamps = np.zeros(len(blocks), STAMP)
            stamps["sm"] = blocks["sm"] if cluster == 1 else _clusters(gpu, len(blocks), cluster)
            for key in ("start", "end"):
                stamps[key] = 10**18 + np.rint(blocks[key] * 1e9).astype(int)
            built = [
                SimpleNamespace(num_regs=k.registers, local_size_bytes=k.local) for k in kernels
            ]
            return Launched(stamps, built, LAUNCH_GAP * np.arange(len(kernels)))

        guesses = {"order": tuple(range(gpu.sms)), "tpcs": (), "gpcs": (), "lone": ()}
        limits = dataclasses.replace(gpu, **guesses, numbering="singly", channels=None)
        for module in (learning, settling, tracing):
            monkeypatch.setattr(module, "limits_of", lambda card: limits)
        for module in (settling, tracing):
            monkeypatch.setattr(module, "launch", launch)
        monkeypatch.setattr(learning, "attribute", lambda card, name: 1)
        monkeypatch.setattr(tracing, "in_fresh_process", lambda call, *given: call(*given))
        return PretendCard("gpu", gpu.name, capability=(9 if gpu.gpcs else 8, 0))

    yield card_like
    settling._blocks_to_reach_sm_0.cache_clear()
