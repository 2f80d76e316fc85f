"""Measures what `check=True` adds to a comparison of 512 MiB outputs, and its host memory.

Usage, on a GPU: python tools/check_cost.py
"""

import resource
import time
from typing import Any

import cupy
import torch

import gpunb

VALUES = 2**27  # of float32


def seconds_of(**options: Any) -> float:
    started = time.perf_counter()
    gpunb.compare(max_time=0, **options)
    return time.perf_counter() - started


def report(library: str, x: Any) -> None:
    forms: dict[str, dict[str, Any]] = {
        "closures": {"base_fn": lambda: x * 2, "new_fn": lambda: x + x},
        "inputs": {"base_fn": lambda x: x * 2, "new_fn": lambda x: x + x, "inputs": (x,)},
    }
    for form, options in forms.items():
        seconds_of(**options)
        added = [seconds_of(check=True, **options) - seconds_of(**options) for _ in range(4)]
        print(f"{library}, {form}: {added[0]:.3f} s the first time, then {max(added[1:]):.3f} s")


if __name__ == "__main__":
    print(gpunb.device_info("gpu").name)
    report("PyTorch", torch.randn(VALUES, device="cuda"))
    report("CuPy", cupy.random.standard_normal(VALUES, cupy.float32))
    print(f"Peak host memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")
