"""Scores methods of comparison on unchanged code, and on changes of known size.

`study` runs the trials and scores them, and `present` shows the scores.
"""

from gpunb.lazy import lazy_modules

__all__ = ["present", "study"]
__getattr__ = lazy_modules(__name__, *__all__)
