"""NVBench's JSON, old layouts and new, with its sample files where they can be found."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from gpunb.errors import InputError

_MOST_SAMPLES = 2**26
# Each kind of measurement with its clock. A state is judged by the first that it has.
_CLOCKS = {"cold": "gpu", "cpu_only": "cpu", "batch": "gpu"}
_NO_DEVICE = {"id": None, "name": "CPU"}


@dataclass(frozen=True)
class State:
    """One benchmark at one point of its axes. Times are seconds."""

    name: str
    device: dict[str, Any]
    mean: float | None  # None if it was skipped, or has no time
    deviation: float  # relative; infinite if unknown
    count: int
    clock: float | None  # the mean SM clock, which old files lack
    samples: np.ndarray | None
    mode: str  # cold, cpu_only or batch


def is_nvbench(document: Any) -> bool:
    return isinstance(document, dict) and {"benchmarks", "devices"} <= document.keys()


def program_of(document: dict[str, Any]) -> str:
    meta = document.get("meta")
    argv = meta.get("argv") if isinstance(meta, dict) else None
    return PureWindowsPath(str(argv[0])).name if argv and isinstance(argv, list) else ""


def read_states(document: dict[str, Any], file: Path) -> list[State]:
    try:
        devices = {device["id"]: device for device in document["devices"] or ()}
        devices.setdefault(None, _NO_DEVICE)
        seen: Counter[tuple[str, int]] = Counter()
        states = []
        for benchmark in document["benchmarks"]:
            for state in benchmark.get("states") or ():
                axes = [
                    f"{axis['name']}={axis['value']}" for axis in state.get("axis_values") or ()
                ]
                name = f"{benchmark['name']} [{', '.join(sorted(axes))}]".removesuffix(" []")
                seen[name, state["device"]] += 1
                if (occurrence := seen[name, state["device"]]) > 1:
                    name += f" #{occurrence}"
                states.append(_state(name, devices[state["device"]], state, file))
    except InputError:
        raise
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise InputError(
            f"{file} is not in NVBench's layout ({error!r}). Write it again."
        ) from None
    return states


def _state(name: str, device: dict[str, Any], state: dict[str, Any], file: Path) -> State:
    summaries = {
        summary["tag"]: {datum["name"]: datum["value"] for datum in summary.get("data") or ()}
        for summary in state.get("summaries") or ()
    }

    timed = (mode for mode, clock in _CLOCKS.items() if f"nv/{mode}/time/{clock}/mean" in summaries)
    mode = next(timed, "cold")
    time = f"time/{_CLOCKS[mode]}"

    def number(tag: str) -> float | None:
        value = summaries.get(f"nv/{mode}/{tag}", {}).get("value")
        return None if value is None else float(value)

    mean = None if state.get("is_skipped") else number(f"{time}/mean")
    if mean is not None and not 0 < mean < math.inf:
        raise InputError(f"{file}: the mean time of {name} is {mean}. Measure it again.")
    deviation = number(f"{time}/stdev/relative")
    deviation = deviation if deviation is not None and deviation >= 0 else math.inf
    reference = summaries.get(f"nv/json/bin:nv/{mode}/sample_times", {})
    samples = _samples(reference, file, mean) if mean else None
    clock = number("sm_clock_rate/mean")
    clock = clock if clock and 0 < clock < math.inf else None
    count = max(int(number("sample_size") or 1), 1)
    return State(name, device, mean, deviation, count, clock, samples, mode)


def _samples(reference: dict[str, Any], file: Path, mean: float) -> np.ndarray | None:
    if not reference.get("filename"):
        return None
    written, count = PurePosixPath(reference["filename"].replace("\\", "/")), int(reference["size"])

    def read(place: Path) -> np.ndarray | None:
        whole = place.is_file() and place.stat().st_size == 4 * count <= 4 * _MOST_SAMPLES
        return np.fromfile(place, "<f4").astype(float) if whole and count else None

    own = file.with_name(f"{file.name}-bin") / written.name
    if own.is_file():
        if (samples := read(own)) is None:
            raise InputError(
                f"{own} has {own.stat().st_size:,} bytes, where {file.name} promises {count:,} "
                "samples of 4. Copy it again, or remove its folder to compare means alone."
            )
        return samples
    # A renamed copy of the JSON names a folder that a later run may have overwritten.
    beside = file.parent.joinpath(*written.parts[-2:])
    for samples in map(read, (file.parent / written, beside, file.parent.parent / written)):
        if samples is not None and math.isclose(samples.mean(), mean, rel_tol=1e-4):
            return samples
    return None
