"""An index as one .npz file: a JSON header and plain arrays, each with its CRC-32."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from gpunb.errors import InputError, real_number, whole_number
from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.attributes import LATEST_TIME
from gpunb.experiments.retrieval.ledger import Contents
from gpunb.experiments.retrieval.settings import Settings, checked_settings
from gpunb.files import atomic_file
from gpunb.inputs.arrays import read_arrays
from gpunb.inputs.text import PathLike, as_path, parse_json

FORMAT, VERSION = "gpunb.index", 1

_FIELDS = {"timestamp": "<f8", "importance": "<f8", "modality": "u1", "episode": "<i4"}
_ARRAYS = _FIELDS | {"id": "<i8", "vectors": "<f4", "edges": "<i4"}


def save(path: PathLike, settings: Settings, contents: Contents, vectors: np.ndarray) -> Path:
    """Memories go by id, and edges name them by that position."""
    file, memories, rows = as_path(path), contents.memories, contents.rows
    if file.is_dir():
        raise InputError(f"{file} is a folder. Name a file, such as index.npz.")
    positions = np.zeros(rows.max(initial=0) + 1, np.int32)
    positions[rows] = np.arange(len(rows))
    used, episodes = np.unique(np.r_[layout.NO_EPISODE, memories["episode"]], return_inverse=True)
    header = {
        "format": FORMAT,
        "version": VERSION,
        "settings": dataclasses.asdict(settings),
        "episodes": [contents.labels[code] for code in used[1:].tolist()],
        "next_id": contents.next_id,
        "newest": contents.newest if math.isfinite(contents.newest) else None,
    }
    arrays: dict[str, Any] = {name: memories[name] for name in _FIELDS}
    arrays |= {"id": layout.ids_of(memories["tag"]), "episode": episodes[1:] - 1}
    arrays |= {"vectors": vectors, "edges": positions[contents.edges]}
    arrays = {name: np.asarray(arrays[name], kind) for name, kind in _ARRAYS.items()}
    arrays["header"] = np.frombuffer(json.dumps(header, sort_keys=True).encode(), np.uint8)
    with atomic_file(file) as output:
        np.savez(output, **arrays)
    return file


def load(path: PathLike) -> tuple[Settings, Contents, np.ndarray]:
    arrays = read_arrays(path, "It is no whole index from `save`.")
    text = arrays["header"].tobytes().decode(errors="replace") if "header" in arrays else "{}"
    header = parse_json(text, str(path))
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise InputError(f"{path} is no MemoryIndex. Give a file that `save` wrote.")
    if header.get("version") != VERSION:
        raise InputError(
            f"{path} is an index of format {header.get('version')!r}, and this gpunb reads "
            f"{VERSION}. Upgrade gpunb."
        )
    try:
        settings = checked_settings(**header["settings"])
        return settings, _contents(settings, header, arrays), arrays["vectors"]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is a damaged index ({error}). Copy or save it again.") from None


def _contents(
    settings: Settings, header: dict[str, Any], arrays: dict[str, np.ndarray]
) -> Contents:
    """Kernels follow these numbers without looking, so each is checked."""
    ids, vectors, edges = arrays["id"], arrays["vectors"], arrays["edges"]
    count, labels = len(ids), list(header["episodes"])
    next_id = whole_number("next_id", header["next_id"], 0)
    newest = -math.inf if header["newest"] is None else real_number("newest", header["newest"])
    shapes = {"vectors": (count, settings.dim), "edges": (len(edges), 2)}
    ranges = {
        "timestamp": (-LATEST_TIME, min(newest, LATEST_TIME)),
        "importance": (0, np.finfo(float).max),
        "modality": (0, layout.MOST_MODALITIES - 1),
        "episode": (layout.NO_EPISODE, len(labels) - 1),
        "id": (0, next_id - 1),
        "edges": (0, count - 1),
    }
    for name, kind in _ARRAYS.items():
        array = arrays[name]
        _require(array.dtype == kind and array.shape == shapes.get(name, (count,)), name)
        if name in ranges and array.size:
            _require(ranges[name][0] <= array.min() and array.max() <= ranges[name][1], name)
    _require((np.diff(ids) > 0).all() and next_id <= layout.MOST_IDS, "id")
    _require(count <= (settings.capacity or layout.MOST_ROWS), "capacity")
    _require((edges[:, 0] != edges[:, 1]).all(), "edges")
    _require({*map(type, labels)} <= {int, str} and len({*labels}) == len(labels), "episodes")
    _require((abs(np.einsum("ij,ij->i", vectors, vectors) - 1) < 1e-3).all(), "vectors")
    memories = np.empty(count, layout.ROW)
    for name in _FIELDS:
        memories[name] = arrays[name]
    memories["tag"] = layout.tags_of(ids, np.arange(count))
    return Contents(memories, edges, labels, next_id, newest)


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"wrong {what}")
