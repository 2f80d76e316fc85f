"""Seeded scenarios of two to six kernels, sized from the card so that they compete for it."""

from typing import Any

import numpy as np

from gpunb.experiments.scheduling.gpus import WARP, Gpu
from gpunb.experiments.scheduling.model.needs import needs_of
from gpunb.experiments.scheduling.scenario import Kernel, read_scenario

_REGISTERS = (24, 32, 40, 41, 48, 56, 64, 72, 80, 96, 128, 168, 224, 255)
_DURATIONS = (0.004, 0.012)
_WAVES = (0.02, 1.6)
_WITH_SHARED, _WITH_PRIORITIES, _IN_AN_EARLIER_STREAM = 0.6, 0.5, 0.2


def random_scenario(gpu: Gpu, seed: int, number: int) -> list[dict[str, Any]]:
    draws = np.random.default_rng([seed, number])
    count = int(draws.integers(2, 7))
    priorities = -draws.integers(0, 3, count) * (draws.random() < _WITH_PRIORITIES)
    kernels: list[dict[str, Any]] = []
    for index in range(count):
        earlier = index and draws.random() < _IN_AN_EARLIER_STREAM
        stream = kernels[draws.integers(index)]["stream"] if earlier else index
        priority = max(int(priorities[stream]), gpu.highest_priority)
        kernels.append(_random_kernel(gpu, draws) | {"stream": stream, "priority": priority})
    return kernels


def _random_kernel(gpu: Gpu, draws: np.random.Generator) -> dict[str, Any]:
    def log_uniform(low: int, high: int) -> int:
        return round(np.exp(draws.uniform(np.log(low), np.log(high))))

    def read() -> Kernel:
        return read_scenario([kernel], gpu)[0]

    shared = log_uniform(512, min(2**17, gpu.shared_per_block))
    kernel: dict[str, Any] = {
        "blocks": 1,
        "threads": WARP,
        "registers": int(draws.choice(_REGISTERS)),
        "shared": shared if draws.random() < _WITH_SHARED else 0,
        "duration": round(draws.uniform(*_DURATIONS), 6),
    }
    kernel["threads"] = min(log_uniform(WARP, 1024), WARP * read().warps_by_registers(gpu))
    wave = gpu.sms * needs_of(read(), gpu).blocks_alone
    return kernel | {"blocks": max(1, round(draws.uniform(*_WAVES) * wave))}
