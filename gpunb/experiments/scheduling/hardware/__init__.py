"""Probe kernels on a real card."""
