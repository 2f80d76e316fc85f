"""The real-time notebook: paced loops that search and insert, judged against a deadline."""

from gpunb.lazy import lazy_modules

__all__ = ["present", "study"]
__getattr__ = lazy_modules(__name__, "present", "study")
