"""Compiling, loading and launching kernels. Importing this package needs no GPU."""
