"""Is the new version faster? Verdicts for live functions and for stored samples."""

from gpunb.comparison.cost import Cost
from gpunb.comparison.live import compare
from gpunb.comparison.outputs import difference
from gpunb.comparison.stored import compare_samples
from gpunb.comparison.sweeps import Sweep, sweep
from gpunb.comparison.verdict import Comparison

__all__ = ["Comparison", "Cost", "Sweep", "compare", "compare_samples", "difference", "sweep"]
