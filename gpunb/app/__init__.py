"""The command line, plans and batch runs, and the summary."""

from gpunb.app import downloads
from gpunb.app.comparing import compare_runs
from gpunb.lazy import lazy_modules

__all__ = ["compare_runs", "downloads", "summary"]
__getattr__ = lazy_modules(__name__, "summary")
