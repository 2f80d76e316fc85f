"""A card that the simulator plays, on which the host's side of tracing and learning can run.

It says nothing of real hardware.
"""

import contextlib
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from gpunb.device import Device
from gpunb.experiments.scheduling.gpu import launcher, tracing
from gpunb.experiments.scheduling.gpu.launcher import LAUNCH_GAP, STAMP, Launched
from gpunb.experiments.scheduling.simulator.dispatch import Numbering, Simulation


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
            blocks = simulation.run()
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
        monkeypatch.setattr(launcher, "limits_of", lambda card: limits)
        monkeypatch.setattr(launcher, "launch", launch)
        monkeypatch.setattr(launcher, "attribute", lambda card, name: 1)
        monkeypatch.setattr(tracing, "in_fresh_process", lambda call, *given: call(*given))
        return PretendCard("gpu", gpu.name, capability=(9 if gpu.gpcs else 8, 0))

    yield card_like
    launcher._blocks_to_reach_sm_0.cache_clear()
