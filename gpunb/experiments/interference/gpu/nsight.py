"""Nsight Compute's counters for stress launches, each run alone in another process."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from gpunb.device import Device, resolve_device
from gpunb.display import one_line
from gpunb.experiments.interference.gpu.stress import Launcher, Sizes, Stress, leaving_the_gpu_free

METRICS = {
    "sm__inst_issued.avg.per_cycle_active": "ipc",
    "l1tex__t_sector_hit_rate.pct": "l1_hit_percent",
    "lts__t_sector_hit_rate.pct": "l2_hit_percent",
    "dram__bytes.sum.per_second": "dram_bytes_per_second",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed": "dram_percent",
    "sm__inst_executed_pipe_fma.avg.pct_of_peak_sustained_active": "fma_pipe_percent",
    "sm__inst_executed_pipe_fp64.avg.pct_of_peak_sustained_active": "fp64_pipe_percent",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "occupancy_percent",
    "launch__occupancy_limit_warps": "blocks_by_warps",
    "launch__occupancy_limit_registers": "blocks_by_registers",
}
_SHAPE = ["kernel", "blocks", "threads", "array_bytes", "hospitable", "rounds"]
_TIMEOUT = 300


class NoCounters(RuntimeError):
    """Nsight Compute gave no counters, for the reason in the message. The timings still hold."""


def collect_counters(launches: pd.DataFrame, card: Device) -> pd.DataFrame:
    """Run each row of an experiment's table `launches` under `ncu`, and give a row of counters.

    Each launch runs alone on the whole of `card`, even if the experiment split it, and with clocks
    unlocked. Identical jobs run once. Raises `NoCounters` if `ncu` is missing or fails.
    """
    if not (program := shutil.which("ncu")):
        raise NoCounters("Nsight Compute's `ncu` is not on PATH.")
    distinct = launches.drop_duplicates(["point", *_SHAPE]).reset_index(drop=True)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "counters.csv")
        # By default, ncu would lock the card's clocks.
        options = ["--clock-control", "none", "--profile-from-start", "off", "--csv"]
        options += ["--print-units", "base", "--metrics", ",".join(METRICS), "--log-file", str(log)]
        target = [sys.executable, "-m", __name__, f"gpu:{card.uuid}"]
        said = _run([program, *options, *target, distinct[_SHAPE].to_json(orient="records")])
        text = log.read_text(errors="replace") if log.exists() else ""
    values = parse(text)
    if len(values) != len(distinct):
        raise NoCounters(_why_not(text, said))
    return distinct[["point", "job", "kernel"]].join(values)


def parse(log: str) -> pd.DataFrame:
    """A row for each kernel, in the order in which they ran."""
    lines = [line for line in log.splitlines() if line.startswith('"')]
    kernels: dict[str, dict[str, str]] = {}
    for row in csv.DictReader(lines):
        if (name := METRICS.get(row.get("Metric Name") or "")) and row.get("Metric Value"):
            kernels.setdefault(row.get("ID", ""), {})[name] = row["Metric Value"].replace(",", "")
    table = pd.DataFrame(list(kernels.values()), columns=list(METRICS.values()))
    return table.apply(pd.to_numeric, errors="coerce").astype(float)


def _run(command: list[str]) -> str:
    # In some locales ncu writes decimal commas.
    environment = os.environ | {"LC_ALL": "C"}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
    ) as ncu:
        try:
            return ncu.communicate(timeout=_TIMEOUT)[0].decode(errors="replace")
        except BaseException as error:
            os.killpg(ncu.pid, signal.SIGKILL)  # With its child, which holds the GPU.
            if isinstance(error, subprocess.TimeoutExpired):
                raise NoCounters(f"Nsight Compute took over {_TIMEOUT} s.") from None
            raise


def _why_not(log: str, said: str) -> str:
    if "ERR_NVGPUCTRPERM" in log + said:
        return "This user may not read the card's counters (ERR_NVGPUCTRPERM)."
    errors = [line for line in (log + "\n" + said).splitlines() if line.startswith("==ERROR==")]
    cause = errors[0] if errors else said.strip().rpartition("\n")[2] or "it gave no reason"
    return f"Nsight Compute did not profile every launch: {one_line(cause, 300)}"


def _launch_each(device: str, shapes: str) -> None:
    card = resolve_device(device)
    cuda = card.xp.cuda
    with card.use():
        for shape in json.loads(shapes):
            rounds = shape.pop("rounds")
            launcher = Launcher(Stress(**shape), Sizes.of(card))
            cuda.runtime.profilerStart()
            with leaving_the_gpu_free():
                launcher.start(cuda.get_current_stream(), rounds=rounds)
            cuda.runtime.profilerStop()


if __name__ == "__main__":
    _launch_each(*sys.argv[1:])
