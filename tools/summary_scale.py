"""Times the summary notebook and the HTML report on many runs, on two cores.

Usage: python tools/summary_scale.py [--like PATTERN] [COUNT]...

The runs are copies of those in data/reference under new ids, each both as a record and inside an
executed notebook, as `gpunb run` leaves them.
"""

import argparse
import contextlib
import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

from gpunb import load_runs
from gpunb.files import RUNS_VARIABLE, bundled
from gpunb.inputs.notebooks import outputs, read_notebook
from gpunb.record import format


def write_runs(folder: Path, count: int, pattern: str) -> None:
    reference = bundled("data/reference")
    records = load_runs(list(reference.glob(f"*/{pattern}.json.gz"))).records
    notebook = read_notebook(next(reference.glob("*/retrieval*.ipynb")))
    (holder,) = (o["data"] for o in outputs(notebook) if format.MIME_TYPE in o.get("data", ()))
    for number, record in zip(range(count), itertools.cycle(records)):
        text = format.to_text(format.seal(record | {"run_id": f"copy-{number:06}"}))
        holder[format.MIME_TYPE] = text
        (folder / f"{number}.json").write_text(text)
        (folder / f"{number}.ipynb").write_text(json.dumps(notebook))


def cost_of(folder: Path, *arguments: object) -> str:
    """Wall time, and the peak of the resident memory of all its processes together."""
    started, peak = time.monotonic(), 0
    command = [sys.executable, "-m", *map(str, arguments)]
    with tempfile.TemporaryFile() as log:
        env = os.environ | {RUNS_VARIABLE: str(folder)}
        process = psutil.Popen(command, env=env, stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.05)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read().decode())
    return f"{time.monotonic() - started:.1f} s, {peak / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[100, 1000])
    parser.add_argument("--like", default="*", help="copy only the records so named")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for count in options.counts:
        with tempfile.TemporaryDirectory() as name:
            runs, out = Path(name, "runs"), Path(name)
            runs.mkdir()
            write_runs(runs, count, options.like)
            size = sum(file.stat().st_size for file in runs.iterdir())
            summary = cost_of(
                runs, "papermill", bundled("notebooks/summary.ipynb"), out / "s.ipynb"
            )
            report = cost_of(runs, "gpunb", "report", runs, "--out", out / "r.html")
            print(f"{count} runs, {size / 1e6:,.0f} MB: summary {summary}; report {report}")


if __name__ == "__main__":
    main()
