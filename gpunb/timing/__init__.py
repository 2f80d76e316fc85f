"""Timing of GPU and CPU functions."""

from gpunb.timing.limits import float32_rate, read_bandwidth
from gpunb.timing.measurement import Measurement
from gpunb.timing.measuring import measure

__all__ = ["Measurement", "float32_rate", "measure", "read_bandwidth"]
