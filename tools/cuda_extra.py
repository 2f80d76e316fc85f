"""Prints the extra that suits this machine's NVIDIA driver: cuda13, cuda12, or nothing.

It runs before gpunb is installed, so it uses the standard library alone.
"""

import ctypes
import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("gpunb needs Python 3.11 or later. Name one, as in `make run PYTHON=python3.12`.")

try:
    driver = ctypes.CDLL("libcuda.so.1")
except OSError:
    sys.exit()
version = ctypes.c_int()
if driver.cuDriverGetVersion(ctypes.byref(version)) == 0 and version.value >= 12000:
    print("cuda13" if version.value >= 13000 else "cuda12")
