"""Records of runs: making them, their format, and reading them back."""

from gpunb.record.loading import Runs, load_runs
from gpunb.record.run import Run, start_run

__all__ = ["Run", "Runs", "load_runs", "start_run"]
