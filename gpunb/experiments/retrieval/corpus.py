"""What the retrieval notebook searches: MARS's synthetic memories, or real embeddings."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpunb.device import Device
from gpunb.errors import InputError, whole_number
from gpunb.experiments.retrieval import attributes
from gpunb.experiments.retrieval.embeddings import read_embeddings
from gpunb.experiments.retrieval.index import MemoryIndex
from gpunb.experiments.retrieval.vectors import unit_rows

SAMPLE = Path(__file__).with_name("sample_embeddings.npz")
_TIME_SPAN = 1e7


@dataclass(frozen=True)
class Corpus:
    name: str
    vectors: np.ndarray
    queries: np.ndarray
    timestamps: np.ndarray
    modalities: np.ndarray
    importances: np.ndarray
    now: float

    def __len__(self) -> int:
        return len(self.vectors)

    @property
    def dim(self) -> int:
        return int(self.vectors.shape[1])

    def log_weights(self, decay_per_second: float) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.importances) - decay_per_second * (self.now - self.timestamps)

    def rows(self, chosen: slice | np.ndarray) -> "Corpus":
        columns = ("vectors", "timestamps", "modalities", "importances")
        return dataclasses.replace(self, **{name: getattr(self, name)[chosen] for name in columns})

    def index(self, device: str | Device) -> MemoryIndex:
        index = MemoryIndex(self.dim, device=device)
        index.add(
            self.vectors,
            timestamp=self.timestamps,
            modality=self.modalities,
            importance=self.importances,
        )
        return index


def load_corpora(
    embeddings: str, *, sizes: list[int], dim: int, n_queries: int, seed: int, columns: str = ""
) -> list[Corpus]:
    """One corpus for each size. `embeddings` is "" for synthetic ones, "sample", or a file.

    A file gives its first rows for each size that it exceeds, and then all of them.
    """
    sizes = checked_sizes(sizes, may_be_empty=bool(embeddings))
    n_queries = whole_number("n_queries", n_queries, 1)
    if not embeddings:
        return [synthetic(size, whole_number("dim", dim, 1), n_queries, seed) for size in sizes]
    whole = from_file(path_of(embeddings), n_queries, seed, columns)
    return [*(whole.rows(slice(size)) for size in sizes if size < len(whole)), whole]


def checked_sizes(sizes: list[int], *, may_be_empty: bool = False) -> list[int]:
    if not isinstance(sizes, list | tuple) or not (sizes or may_be_empty):
        raise InputError(f"sizes must be a list such as [1000, 2000], not {sizes!r}.")
    return sorted({whole_number("Each size", size, 1) for size in sizes})


def path_of(embeddings: str) -> Path:
    return SAMPLE if embeddings == "sample" else Path(embeddings)


def synthetic(size: int, dim: int, n_queries: int, seed: int) -> Corpus:
    """Half text, a quarter audio and a quarter images, each scattered about a mean of its own."""
    rng = np.random.default_rng(seed)
    queries = rng.standard_normal((n_queries, dim), np.float32)
    bounds = [size // 2, size * 3 // 4]
    vectors = rng.standard_normal((size, dim), np.float32)
    for block in np.split(vectors, bounds):
        block += rng.normal(0, 0.5, dim).astype(np.float32)
    modalities = np.searchsorted(bounds, np.arange(size), side="right")
    timestamps = rng.uniform(0, _TIME_SPAN, size)
    return Corpus("synthetic", vectors, queries, timestamps, modalities, np.ones(size), _TIME_SPAN)


def from_file(path: Path, n_queries: int, seed: int, columns: str = "") -> Corpus:
    """If the file has no queries, up to a tenth of its rows are held out to serve as them."""
    found = read_embeddings(path, columns)
    vectors = found["vectors"]
    count = len(vectors)
    # Now, while rows still have the numbers that they have in the file.
    if (unusable := ~vectors.any(axis=1) | ~np.isfinite(vectors).all(axis=1)).any():
        row = int(unusable.argmax())
        unit_rows(vectors[row : row + 1], np, f"the vectors in {path} (counting from 0)", row)
    timestamps = attributes.timestamps(found.get("timestamp", 0), count)
    corpus = Corpus(
        path.name,
        vectors,
        found.get("queries", vectors)[:n_queries],
        timestamps,
        attributes.modalities(found.get("modality"), count),
        attributes.importances(found.get("importance"), count),
        float(timestamps.max()),
    )
    if "queries" in found or count == 1:
        return corpus
    held = np.random.default_rng(seed).permutation(count)[: min(n_queries, max(count // 10, 1))]
    return dataclasses.replace(
        corpus.rows(np.delete(np.arange(count), held)), queries=vectors[held]
    )
