"""Timing of GPU and CPU functions."""

from gpunb.timing.measurement import Measurement, float32_rate, measure, read_bandwidth

__all__ = ["Measurement", "float32_rate", "measure", "read_bandwidth"]
