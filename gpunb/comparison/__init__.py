"""Is the new version faster? Verdicts for live functions, stored samples and histories."""

from gpunb.comparison.cost import Cost
from gpunb.comparison.history.results import Creep, Step, Steps
from gpunb.comparison.history.steps import find_steps
from gpunb.comparison.history.suite import History, history_of
from gpunb.comparison.live import compare
from gpunb.comparison.outputs import difference
from gpunb.comparison.stored import compare_samples
from gpunb.comparison.sweeps import Sweep, sweep
from gpunb.comparison.tuning import Tuned, tune
from gpunb.comparison.verdict import Comparison

__all__ = [
    "Comparison",
    "Cost",
    "Creep",
    "History",
    "Step",
    "Steps",
    "Sweep",
    "Tuned",
    "compare",
    "compare_samples",
    "difference",
    "find_steps",
    "history_of",
    "sweep",
    "tune",
]
