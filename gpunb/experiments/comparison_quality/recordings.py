"""Samples of unchanged kernels from many processes on a real GPU: their file, and making one.

`record` runs this module as a program, so that it can fork from a process that has not used CUDA.
"""

import datetime
import hashlib
import io
import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpunb.device import device_info, resolve_device
from gpunb.device.info import LOCKED_CLOCKS, monitor_for
from gpunb.display import markdown_text
from gpunb.errors import InputError, whole_number
from gpunb.experiments.comparison_quality.gpu import KERNELS, Benchmarks, compile_build
from gpunb.experiments.comparison_quality.rules import Samples, kept_samples
from gpunb.files import bundled, write_atomically
from gpunb.inputs.arrays import read_arrays
from gpunb.inputs.text import as_path
from gpunb.timing.gpu import RESOLUTION, GpuTimer
from gpunb.timing.sampling import ClockLog, EventSampler, nothing

VERSION = 1
SAMPLES = 300
FROZEN = ("tuning", "held-out")


@dataclass(frozen=True)
class Recordings:
    """Times of unchanged kernels in many processes, with the card that they were taken on."""

    seconds: np.ndarray  # (process, kernel, sample)
    clocks: np.ndarray  # the same, in Hz; NaN where unknown
    kernels: list[str]
    device: dict[str, Any]
    date: str = field(default_factory=lambda: datetime.date.today().isoformat())

    def banner(self) -> str:
        """Markdown that says where they came from."""
        origin = markdown_text(f"{self.device['name']} on {self.date}")
        clocks = np.unique(self.clocks[np.isfinite(self.clocks)]) / 1e6
        locked = LOCKED_CLOCKS in (self.device["throttle_reasons"] or ())
        span = f"{clocks[0]:.0f} to {clocks[-1]:.0f} MHz" if len(clocks) else "unknown"
        return (
            f"> **Recorded on {origin}**, in {len(self.seconds)} processes. SM clocks were "
            f"{'' if locked else 'not '}reported as locked: {span}."
        )

    def kept(self, warm_up: str, stop: str) -> dict[str, list[Samples]]:
        """By kernel and process, the samples that the rules `warm_up` and `stop` would keep."""
        return {
            kernel: [
                kept_samples(seconds[place], clocks[place], warm_up, stop)
                for seconds, clocks in zip(self.seconds, self.clocks, strict=True)
            ]
            for place, kernel in enumerate(self.kernels)
        }

    def save(self, path: Path) -> None:
        arrays = {
            "nanoseconds": np.round(self.seconds * 1e9).astype("<u4"),
            "megahertz": np.round(np.nan_to_num(self.clocks) / 1e6).astype("<u2"),
        }
        facts = {
            "version": VERSION,
            "kernels": self.kernels,
            "device": self.device,
            "date": self.date,
        }
        about = np.array(json.dumps(facts | {"sha256": _checksum(arrays)}))
        content = io.BytesIO()
        np.savez_compressed(
            content, about=about, nanoseconds=arrays["nanoseconds"], megahertz=arrays["megahertz"]
        )
        write_atomically(path, content.getvalue())


def find_recordings(name: str) -> Path:
    """The file of the bundled recordings "tuning" or "held-out". Any other name is a path."""
    return bundled("data/recordings") / f"{name}.npz" if name in FROZEN else as_path(name)


def load_recordings(name: str) -> Recordings:
    """Read "tuning", "held-out" or the path of a .npz file that `record` made.

    Returns `Recordings`, whose `seconds` and `clocks` are indexed by process, kernel and sample.
    """
    path = find_recordings(name)
    arrays = read_arrays(path)
    try:
        about = json.loads(str(arrays.pop("about")))
        if about["version"] != VERSION:
            raise InputError(f"{path} has format {about['version']}, not {VERSION}. Upgrade gpunb.")
        if about["sha256"] != _checksum(arrays):
            raise InputError(f"{path} does not match its checksum: it was edited or damaged.")
        clocks = np.where(arrays["megahertz"] > 0, arrays["megahertz"] * 1e6, np.nan)
        seconds = arrays["nanoseconds"] / 1e9
        return Recordings(seconds, clocks, about["kernels"], about["device"], about["date"])
    except (KeyError, TypeError, json.JSONDecodeError):
        raise InputError(f"{path} holds no recordings. Make some with record_processes.") from None


def record(name: str, processes: int, device: str) -> None:
    """Time every kernel in so many fresh `processes` on the GPU `device`, a second or two each.

    `name` is the path of the .npz file to write, which must not exist yet.
    """
    path = find_recordings(name)
    if path.exists() or path.suffix != ".npz":
        raise InputError(
            f"New recordings need a new .npz file, not {name!r}. Set recordings to one."
        )
    count = str(whole_number("record_processes", processes, 2))
    program = [sys.executable, "-m", __name__, str(path), count, device]
    done = subprocess.run(program, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"Recording failed:\n{done.stderr[-2000:]}")


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    content = (arrays[name].tobytes() for name in ("nanoseconds", "megahertz"))
    return hashlib.sha256(b"".join(content)).hexdigest()


def _record_one_process(device: str, image: bytes) -> tuple[list[Any], list[Any]]:
    """Cold samples from the second call on, with no warm-up, so that any can be replayed."""
    card = resolve_device(device)
    seconds, clocks = [], []
    with card.use():
        bench, timer = Benchmarks(), GpuTimer()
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


def _describe(device: str) -> dict[str, Any]:
    return device_info(device).to_dict()


def _in_fresh_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def _main(path: str, processes: str, device: str) -> None:
    # Forking saves importing CuPy in each. It is safe because this process never starts CUDA.
    import cupy  # noqa: F401

    card = _in_fresh_process(_describe, device)
    image = _in_fresh_process(
        compile_build, "placebo", int(card["compute_capability"].replace(".", ""))
    )
    results = [_in_fresh_process(_record_one_process, device, image) for _ in range(int(processes))]
    seconds, clocks = (np.array(part) for part in zip(*results, strict=True))
    Recordings(seconds, clocks, list(KERNELS), card).save(Path(path))


if __name__ == "__main__":
    _main(*sys.argv[1:])
