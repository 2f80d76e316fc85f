"""Where and when every thread block runs: traced on a card, or predicted without one."""

from gpunb.experiments.scheduling.advice import Overlap, will_overlap
from gpunb.experiments.scheduling.charts import timeline
from gpunb.experiments.scheduling.compiled import kernel_of
from gpunb.experiments.scheduling.gpus import Gpu
from gpunb.experiments.scheduling.hardware.learning import learn_gpu
from gpunb.experiments.scheduling.hardware.tracing import trace
from gpunb.experiments.scheduling.simulating import simulate

__all__ = [
    "Gpu",
    "Overlap",
    "kernel_of",
    "learn_gpu",
    "simulate",
    "timeline",
    "trace",
    "will_overlap",
]
