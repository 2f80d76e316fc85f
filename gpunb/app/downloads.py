"""An open Colab notebook is no file on its machine, so its evidence is handed to the browser."""

import sys
from pathlib import Path

from gpunb.files import runs_folder
from gpunb.record import Runs
from gpunb.record.jupyter import current_case
from gpunb.record.run import SavedRun, new_run_id


def offer(saved: SavedRun) -> SavedRun:
    """On Colab, download a run's record and its report. Elsewhere, do nothing.

    Args:
        saved: What `Run.finish` gave.

    Returns:
        `saved`, so that the cell still shows it.

    Example:
        >>> downloads.offer(run.finish())
    """
    if _is_open_in_colab():
        _download(saved.path)  # First, since the report can wait and the machine may not.
        _download_report(Runs([saved.record]), saved.path.with_suffix(".html"))
    return saved


def offer_report(runs: Runs) -> None:
    """On Colab, download a report of some runs. Elsewhere, do nothing.

    Args:
        runs: What `load_runs` gave.

    Example:
        >>> downloads.offer_report(gpunb.load_runs("data/runs"))
    """
    if _is_open_in_colab() and runs.records:
        _download_report(runs, runs_folder() / f"report-{new_run_id()}.html")


def _is_open_in_colab() -> bool:
    return "google.colab" in sys.modules and not current_case()


def _download_report(runs: Runs, file: Path) -> None:
    from gpunb.app.report import write_report  # It loads every experiment, and only Colab needs it.

    _download(write_report(runs, file))


def _download(file: Path) -> None:
    from google.colab import files

    files.download(str(file))
