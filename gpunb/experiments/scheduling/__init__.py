"""Where and when every thread block runs: traced on a GPU, or predicted by a simulator.

A GPU runs each block on one streaming multiprocessor (SM). Two SMs make a texture processing
cluster (TPC), and several TPCs make a graphics processing cluster (GPC).
"""

from gpunb.experiments.scheduling import present, study
from gpunb.experiments.scheduling.gpu.learning import learn_gpu
from gpunb.experiments.scheduling.gpu.tracing import trace
from gpunb.experiments.scheduling.gpu_spec import Gpu
from gpunb.experiments.scheduling.overlap import Overlap, will_overlap
from gpunb.experiments.scheduling.present import timeline
from gpunb.experiments.scheduling.scenario import kernel_of
from gpunb.experiments.scheduling.simulator.dispatch import simulate

__all__ = [
    "Gpu",
    "Overlap",
    "kernel_of",
    "learn_gpu",
    "present",
    "simulate",
    "study",
    "timeline",
    "trace",
    "will_overlap",
]
