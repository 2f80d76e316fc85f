"""Timing of GPU and CPU functions."""

from gpunb.timing.limits import read_bandwidth
from gpunb.timing.measurement import Measurement
from gpunb.timing.measuring import measure

__all__ = ["Measurement", "measure", "read_bandwidth"]
