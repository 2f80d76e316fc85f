"""Times the scheduling simulator on 100,000 blocks. Usage: python tools/simulator_speed.py"""

import time

import numpy as np

from gpunb.experiments.scheduling import simulate

BLOCKS = 100_000


def scenario(kernels: int, equal: bool) -> list[dict[str, object]]:
    draws, blocks = np.random.default_rng(0), BLOCKS // kernels
    return [
        {
            "blocks": blocks,
            "threads": int(draws.integers(1, 1025)),
            "shared": int(draws.integers(0, 20_000)),
            "priority": -int(draws.integers(0, 3)),
            "duration": 1e-3 if equal else draws.uniform(1e-3, 2e-3, blocks),
        }
        for _ in range(kernels)
    ]


if __name__ == "__main__":
    for gpu in ("A100", "H100"):
        for count, equal in ((1, True), (5, True), (5, False), (2000, False)):
            kernels, began = scenario(count, equal), time.perf_counter()
            simulate(kernels, gpu)
            seconds, durations = time.perf_counter() - began, "equal" if equal else "random"
            print(f"{gpu}, {count} kernels, {durations} durations: {seconds:.1f} s")
