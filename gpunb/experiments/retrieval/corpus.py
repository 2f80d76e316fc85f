"""What the notebooks search: MARS's synthetic memories, or the embeddings in a user's file."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpunb.device import Device
from gpunb.display import Described, counted, numbered
from gpunb.errors import InputError, whole_number
from gpunb.experiments.retrieval import arguments
from gpunb.experiments.retrieval.embeddings import read_embeddings
from gpunb.experiments.retrieval.index import MemoryIndex
from gpunb.inputs.table_layout import TextFormat

SAMPLE = Path(__file__).with_name("sample_embeddings.npz")
_TIME_SPAN = 1e7


@dataclass(frozen=True, repr=False)
class Corpus(Described):
    """Vectors with their attributes, the queries to ask of them, and the time of asking."""

    name: str
    vectors: np.ndarray
    queries: np.ndarray
    timestamps: np.ndarray
    modalities: np.ndarray
    importances: np.ndarray
    now: float
    source: str = ""  # how its file was understood
    notes: list[str] = field(default_factory=list)  # what was left out of the file

    def __len__(self) -> int:
        return len(self.vectors)

    @property
    def dim(self) -> int:
        return int(self.vectors.shape[1])

    def describe(self) -> tuple[str, dict[str, str]]:
        rows = {"read from": self.source} if self.source else {}
        rows |= {"dimension": f"{self.dim:,}", "queries": f"{len(self.queries):,}"}
        return f"{self.name}, {counted(len(self), 'vector')}", rows | numbered("note", self.notes)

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
    embeddings: str,
    *,
    sizes: list[int],
    dim: int,
    n_queries: int,
    seed: int,
    columns: str = "",
    header: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> list[Corpus]:
    """Make a corpus for each of `sizes`, smallest first, with up to `n_queries` queries.

    `embeddings` is "" for synthetic vectors of length `dim`, "sample", or a file. A file gives its
    first rows for each size that it exceeds, and then all of them. `seed` draws the synthetic
    vectors, or the rows held out as queries.

    `columns` says where a file's vectors are: a name, a pattern such as "e*" or a range such as
    "column2:column385". A CSV file may hold 1 GiB, and have a title, a header or neither. Its dates
    may be written as 2026-01-31 09:30, 20260131, 31.01.2026, 1/31/2026 9:30 AM or 31 Jan 2026. With
    slashes, some day in the column must exceed 12, to show the order. A year needs four digits, and
    either every date has a time zone or none has.

    `header` (True or False), `delimiter`, `decimal` and `encoding` say how a CSV file is written.
    What is None is found from the file, and asked for if the file does not show it. Each corpus
    shows how the file was understood.
    """
    sizes = checked_sizes(sizes, may_be_empty=bool(embeddings))
    n_queries = whole_number("n_queries", n_queries, 1)
    if not embeddings:
        return [synthetic(size, whole_number("dim", dim, 1), n_queries, seed) for size in sizes]
    told = TextFormat(header, delimiter, decimal, encoding)
    whole = from_file(path_of(embeddings), n_queries, seed, columns, told)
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


def from_file(
    path: Path, n_queries: int, seed: int, columns: str = "", told: TextFormat | None = None
) -> Corpus:
    """If the file has no queries, up to a tenth of its rows are held out to serve as them."""
    found, source, notes = read_embeddings(path, columns, told)
    vectors = found["vectors"]
    count = len(vectors)
    # Now, while rows still have the numbers that they have in the file.
    if (unusable := ~vectors.any(axis=1) | ~np.isfinite(vectors).all(axis=1)).any():
        row = int(unusable.argmax())
        arguments.unit_rows(
            vectors[row : row + 1], np, f"the vectors in {path} (counting from 0)", row
        )
    timestamps = arguments.timestamps(found.get("timestamp", 0), count)
    corpus = Corpus(
        path.name,
        vectors,
        found.get("queries", vectors)[:n_queries],
        timestamps,
        arguments.modalities(found.get("modality"), count),
        arguments.importances(found.get("importance"), count),
        float(timestamps.max()),
        source,
        notes,
    )
    if "queries" in found or count == 1:
        return corpus
    held = np.random.default_rng(seed).permutation(count)[: min(n_queries, max(count // 10, 1))]
    notes = [*notes, f"Held out as queries: {len(held):,} of its {counted(count, 'row')}."]
    rest = corpus.rows(np.delete(np.arange(count), held))
    return dataclasses.replace(rest, queries=vectors[held], notes=notes)
