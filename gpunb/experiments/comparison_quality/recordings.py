"""Frozen samples of unchanged code from many processes on a real GPU, and their file format."""

import datetime
import hashlib
import io
import json
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpunb.device.monitor import LOCKED_CLOCKS
from gpunb.display import markdown_text
from gpunb.errors import InputError, whole_number
from gpunb.files import bundled, write_atomically
from gpunb.inputs.arrays import read_arrays
from gpunb.inputs.text import as_path

VERSION = 1
SAMPLES = 300
FROZEN = ("tuning", "held-out")


@dataclass(frozen=True)
class Recordings:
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
            f"{'locked' if locked else 'not locked'}: {span}."
        )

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
    """ "tuning", "held-out", or a path."""
    return bundled("data/recordings") / f"{name}.npz" if name in FROZEN else as_path(name)


def load_recordings(name: str) -> Recordings:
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
    """Write new recordings to the path `name`. It takes a second or two for each process."""
    path = find_recordings(name)
    if path.exists() or path.suffix != ".npz":
        raise InputError(
            f"New recordings need a new .npz file, not {name!r}. Set recordings to one."
        )
    count = str(whole_number("record_processes", processes, 2))
    program = [sys.executable, "-m", f"{__package__}.recorder", str(path), count, device]
    done = subprocess.run(program, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"Recording failed:\n{done.stderr[-2000:]}")


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    content = (arrays[name].tobytes() for name in ("nanoseconds", "megahertz"))
    return hashlib.sha256(b"".join(content)).hexdigest()
