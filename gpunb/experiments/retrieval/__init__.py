"""Exact retrieval over a multimodal memory, after MARS (github.com/antonellof/MARS)."""

from gpunb.experiments.retrieval.hits import Hits, Ranking
from gpunb.experiments.retrieval.index import MemoryIndex

__all__ = ["Hits", "MemoryIndex", "Ranking"]
