"""How far `measure` can be trusted: against known durations, other timers and CUPTI."""

from gpunb.lazy import lazy_modules

__all__ = ["present", "study"]
__getattr__ = lazy_modules(__name__, "present", "study")
