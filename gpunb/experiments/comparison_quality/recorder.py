"""Records every benchmark in many fresh processes. `recordings.record` runs this as a program."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from gpunb.device import device_info, resolve_device
from gpunb.device.info import monitor_for
from gpunb.experiments.comparison_quality.kernels import KERNELS, Bench, compile_build
from gpunb.experiments.comparison_quality.recordings import SAMPLES, Recordings
from gpunb.timing.gpu import RESOLUTION, GpuTimer
from gpunb.timing.samplers import EventSampler, nothing
from gpunb.timing.throttling import ClockLog


def record_one_process(device: str, image: bytes) -> tuple[list[Any], list[Any]]:
    """Cold samples from the second call on, with no warm-up, so that any can be replayed."""
    card = resolve_device(device)
    seconds, clocks = [], []
    with card.use():
        bench, timer = Bench(), GpuTimer()
        module = bench.load(image=image)
        for kernel in KERNELS.values():
            launch = bench.launcher(module, kernel)
            launch()
            sampler = EventSampler(launch, timer, nothing, timer.flush_l2)
            log = ClockLog(sampler, monitor_for(card))
            raw = np.array([log() for _ in range(SAMPLES)])
            seconds.append(np.maximum(raw - sampler.overhead(), RESOLUTION))
            clocks.append(log.clocks)
    return seconds, clocks


def describe(device: str) -> dict[str, Any]:
    return device_info(device).to_dict()


def in_fresh_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main(path: str, processes: str, device: str) -> None:
    # Forking saves importing this for each. It is safe because this process never starts CUDA.
    import cupy  # noqa: F401

    card = in_fresh_process(describe, device)
    image = in_fresh_process(
        compile_build, "placebo", int(card["compute_capability"].replace(".", ""))
    )
    results = [in_fresh_process(record_one_process, device, image) for _ in range(int(processes))]
    seconds, clocks = (np.array(part) for part in zip(*results, strict=True))
    Recordings(seconds, clocks, list(KERNELS), card).save(Path(path))


if __name__ == "__main__":
    main(*sys.argv[1:])
