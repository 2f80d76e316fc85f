"""Records of runs: making them, their format, and reading them back."""

from gpunb.record.loading import Runs, load_runs, recording_of
from gpunb.record.run import Run, start_run

__all__ = ["Run", "Runs", "load_runs", "recording_of", "start_run"]
