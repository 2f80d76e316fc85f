"""Exact retrieval over a multimodal memory, after MARS (github.com/antonellof/MARS).

`MemoryIndex` is the engine. The notebook `retrieval` measures it with `study` and shows the results
with `present`. `realtime` has the same two modules for the notebook `retrieval_realtime`.
"""

from gpunb.experiments.retrieval.index import MemoryIndex
from gpunb.experiments.retrieval.search import Hits, Ranking
from gpunb.lazy import lazy_modules

__all__ = ["Hits", "MemoryIndex", "Ranking", "present", "realtime", "study"]
__getattr__ = lazy_modules(__name__, "present", "realtime", "study")
