"""What the notebooks search: MARS's synthetic memories, or the embeddings in a user's file."""

import dataclasses
import fnmatch
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpunb.device import Device
from gpunb.errors import InputError, suggest, whole_number
from gpunb.experiments.retrieval import arguments
from gpunb.experiments.retrieval.index import MemoryIndex
from gpunb.inputs.arrays import read_arrays
from gpunb.inputs.tables import Table, read_table

SAMPLE = Path(__file__).with_name("sample_embeddings.npz")
_TIME_SPAN = 1e7

_ROLES = {
    "vectors": ("vectors", "vector", "embeddings", "embedding"),
    "queries": ("queries", "query"),
    "timestamp": ("timestamp", "timestamps"),
    "importance": ("importance", "importances"),
    "modality": ("modality", "modalities"),
}
_LABEL = re.compile(r"(.*[ _])?(id|index|row|label|class|episode)|unnamed: 0", re.IGNORECASE)
_TABLES = (".parquet", ".pq", ".csv", ".tsv", ".txt", ".gz")
_CHOOSE = 'Set vector_columns to a name, a pattern such as "e*" or a range such as "a:z".'

Found = dict[str, np.ndarray]


@dataclass(frozen=True)
class Corpus:
    """Vectors with their attributes, the queries to ask of them, and the time of asking."""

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
    """Make a corpus for each of `sizes`, smallest first, with up to `n_queries` queries.

    `embeddings` is "" for synthetic vectors of length `dim`, "sample", or a file. A file gives its
    first rows for each size that it exceeds, and then all of them. `seed` draws the synthetic
    vectors, or the rows held out as queries.

    `columns` says where a file's vectors are: a name, a pattern such as "e*" or a range such as
    "column2:column385". A CSV file may hold 1 GiB, and have a title, a header or neither. Its dates
    may be written as 2026-01-31 09:30, 20260131, 31.01.2026, 1/31/2026 9:30 AM or 31 Jan 2026. With
    slashes, some day in the column must exceed 12, to show the order. A year needs four digits, and
    either every date has a time zone or none has.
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
    )
    if "queries" in found or count == 1:
        return corpus
    held = np.random.default_rng(seed).permutation(count)[: min(n_queries, max(count // 10, 1))]
    return dataclasses.replace(
        corpus.rows(np.delete(np.arange(count), held)), queries=vectors[held]
    )


def read_embeddings(path: Path, columns: str = "") -> Found:
    """A file's "vectors", and its "queries", "timestamp", "importance" and "modality" if any."""
    if path.suffix.lower() in (".npy", ".npz"):
        found = _from_arrays(read_arrays(path), path, columns)
    elif path.suffix.lower() in _TABLES:
        found = _from_table(read_table(path), columns)
    else:
        raise InputError(
            f'embeddings must be "sample" or a .npy, .npz, .parquet or .csv file, not {path}.'
        )
    dim = found["vectors"].shape[-1:]
    for role in found.keys() & {"vectors", "queries"}:
        matrix = found[role]
        if (
            matrix.ndim != 2
            or not matrix.size
            or matrix.dtype.kind not in "fiu"
            or matrix.shape[1:] != dim
        ):
            raise InputError(
                f"The {role} in {path} are {matrix.dtype} of shape {matrix.shape}. "
                "They must be numbers of shape (rows, dimension), with one dimension throughout."
            )
    return found


def _roles(names: list[str]) -> dict[str, str]:
    return {role: name for role in _ROLES for name in names if name.strip().lower() in _ROLES[role]}


def _from_arrays(arrays: Found, path: Path, chosen: str) -> Found:
    if len(arrays) == 1 and not chosen:
        return {"vectors": next(iter(arrays.values()))}
    roles = _roles(list(arrays))
    matrices = [name for name in arrays if arrays[name].ndim == 2 and name != roles.get("queries")]
    if chosen and chosen not in arrays:
        raise InputError(f"{path} has no array {chosen!r}. {suggest(chosen, arrays)}")
    if not chosen and "vectors" not in roles and len(matrices) != 1:
        raise InputError(
            f"Which array of {path} holds the vectors? Set vector_columns to one of {list(arrays)}."
        )
    roles["vectors"] = chosen or roles.get("vectors") or matrices[0]
    for name in roles.values():
        if arrays[name].dtype == object:
            raise InputError(f"{name} in {path} holds Python objects. Save it as numbers or str.")
    return {role: arrays[name] for role, name in roles.items()}


def _from_table(table: Table, pattern: str) -> Found:
    names = list(table.cells.columns)
    roles = _roles(names)
    facts = {roles.get(role) for role in ("timestamp", "importance", "modality")}
    chosen = (
        _matching(names, pattern)
        if pattern
        else _guess(table, [n for n in names if n not in facts])
    )
    if len(chosen) == 1 and table.holds_lists(chosen[0]):
        found = {"vectors": table.lists(chosen[0])}
    else:
        found = {"vectors": np.column_stack([table.numbers(name) for name in chosen])}
    if "timestamp" in roles:
        found["timestamp"] = table.unix_seconds(roles["timestamp"])
    if "importance" in roles:
        found["importance"] = table.numbers(roles["importance"])
    if "modality" in roles:
        labels = table.cells[roles["modality"]]
        found["modality"] = labels.map(lambda x: x.strip() if isinstance(x, str) else x).to_numpy()
    return found


def _matching(names: list[str], pattern: str) -> list[str]:
    first, _, last = pattern.partition(":")
    if first in names and last in names:
        chosen = names[names.index(first) : names.index(last) + 1]
    else:
        chosen = [pattern] if pattern in names else fnmatch.filter(names, pattern)
    if not chosen:
        raise InputError(f"No column matches {pattern!r}; the first are {names[:8]}. {_CHOOSE}")
    return chosen


def _guess(table: Table, names: list[str]) -> list[str]:
    """A column of lists, else a family such as e0, e1, ..., else every column of numbers."""
    if lists := [name for name in names if table.holds_lists(name)]:
        named = _roles(lists).get("vectors")
        if len(lists) > 1 and not named:
            raise InputError(f"{table.origin} has several columns of lists: {lists}. {_CHOOSE}")
        return [named or lists[0]]
    numeric = [n for n in names if not _LABEL.fullmatch(n.strip()) and table.holds_numbers(n)]
    families = defaultdict(list)
    for name in names:
        if (numbered := re.fullmatch(r"(.*?)\d+", name)) and numbered[1] != "column":
            families[numbered[1].lower()].append(name)
    families_of_numbers = [f for f in families.values() if len(set(f) & set(numeric)) > 1]
    if families_of_numbers:
        family = families_of_numbers[0]
        others = [name for name in numeric if name not in family]
        if len(families_of_numbers) > 1 or len(others) >= len(family):
            raise InputError(
                f"{table.origin} has the columns {family[0]} to {family[-1]}, but also "
                f"{others[0]} to {others[-1]}. {_CHOOSE}"
            )
        return sorted(family, key=lambda name: int(re.findall(r"\d+", name)[-1]))
    if numeric and len(table.cells) > 2 and (np.diff(table.numbers(numeric[0])) == 1).all():
        numeric = numeric[1:]  # It counts the rows.
    if not numeric:
        raise InputError(f"{table.origin} has no columns of numbers. {_CHOOSE}")
    _refuse_odd_columns(table, numeric)
    return numeric


def _refuse_odd_columns(table: Table, names: list[str]) -> None:
    """An id, a label or a time among the coordinates would change every answer without a sign."""
    values = np.column_stack([table.numbers(name) for name in names])
    whole = (values % 1 == 0).all(axis=0)
    sizes = np.median(np.abs(values), axis=0)
    usual = np.median(np.abs(values[values != 0])) if values.any() else 0
    for strange, how in (
        (whole & values.any(axis=0) & ~whole.all(), "whole numbers"),
        (sizes > 1000 * usual, "far larger numbers"),
    ):
        if strange.any():
            raise InputError(
                f"Column {names[strange.argmax()]!r} of {table.origin} holds {how}, unlike others, "
                f"so it may be an id or a label. The last column of numbers is {names[-1]!r}. "
                f"{_CHOOSE}"
            )
