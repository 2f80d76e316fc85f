"""GPU experiments as notebooks: time, record and chart them."""

from gpunb import charts
from gpunb.device import DeviceInfo, device_info
from gpunb.errors import CheckFailed, DeviceError, InputError
from gpunb.record import Run, Runs, load_runs, start_run
from gpunb.timing import Measurement, measure, read_bandwidth
from gpunb.version import __version__

__all__ = [
    "CheckFailed",
    "DeviceError",
    "DeviceInfo",
    "InputError",
    "Measurement",
    "Run",
    "Runs",
    "__version__",
    "charts",
    "device_info",
    "load_runs",
    "measure",
    "read_bandwidth",
    "start_run",
]
