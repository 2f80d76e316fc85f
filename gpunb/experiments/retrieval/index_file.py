"""An index as one .npz file: a JSON header and plain arrays, each with its CRC-32."""

import dataclasses
import math
from typing import Any

import numpy as np

from gpunb.errors import real_number, whole_number
from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.arguments import LATEST_TIME
from gpunb.experiments.retrieval.metadata import Contents
from gpunb.experiments.retrieval.settings import FIRST_ADDED, Settings, checked_settings
from gpunb.inputs.archives import ArchiveFormat, require
from gpunb.inputs.text import PathLike

FORMAT = ArchiveFormat("gpunb.index", 2, "index", "MemoryIndex")

_FIELDS = {"timestamp": "<f8", "importance": "<f8", "modality": "u1", "episode": "<i4"}
_ARRAYS = _FIELDS | {"id": "<i8", "vectors": "<f4", "edges": "<i4"}
_ARRAYS_OF_VERSION = {1: _ARRAYS, 2: _ARRAYS | {"similar": "<i4"}}


# A header and arrays: what a file holds. Copies and pickles are made from it too.
Packed = tuple[dict[str, Any], dict[str, np.ndarray]]


def pack(settings: Settings, contents: Contents, vectors: np.ndarray) -> Packed:
    """Memories go by id, and edges name them by that position."""
    memories, rows = contents.memories, contents.rows
    positions = np.zeros(rows.max(initial=0) + 1, np.int32)
    positions[rows] = np.arange(len(rows))
    used, episodes = np.unique(np.r_[layout.NO_EPISODE, memories["episode"]], return_inverse=True)
    version, stored = 2, dataclasses.asdict(settings)
    if settings.evict == FIRST_ADDED and not settings.has_meaningful_links:
        version = 1  # Earlier releases can open it.
        del stored["evict"], stored["eviction_decay"]
    header = {
        "version": version,
        "settings": stored,
        "episodes": [contents.labels[code] for code in used[1:].tolist()],
        "next_id": contents.next_id,
        "newest": contents.newest if math.isfinite(contents.newest) else None,
    }
    arrays: dict[str, Any] = {name: memories[name] for name in _FIELDS}
    arrays |= {"id": layout.ids_of(memories["tag"]), "episode": episodes[1:] - 1}
    arrays |= {"vectors": vectors, "edges": positions[contents.edges]}
    arrays |= {"similar": positions[contents.similar]}
    kinds = _ARRAYS_OF_VERSION[version]
    return header, {name: np.asarray(arrays[name], kind) for name, kind in kinds.items()}


def unpack(
    header: dict[str, Any], arrays: dict[str, np.ndarray], source: PathLike
) -> tuple[Settings, Contents, np.ndarray]:
    FORMAT.require_known_version(header, source)
    try:
        settings = checked_settings(**header["settings"])
        return settings, _contents(settings, header, arrays), arrays["vectors"]
    except (KeyError, TypeError, ValueError) as error:
        raise FORMAT.damaged(source, error) from None


def _contents(
    settings: Settings, header: dict[str, Any], arrays: dict[str, np.ndarray]
) -> Contents:
    """Kernels follow these numbers without looking, so each is checked."""
    ids, vectors, edges = arrays["id"], arrays["vectors"], arrays["edges"]
    similar = arrays["similar"] if header["version"] > 1 else edges[:0]
    count, labels = len(ids), list(header["episodes"])
    next_id = whole_number("next_id", header["next_id"], 0)
    newest = -math.inf if header["newest"] is None else real_number("newest", header["newest"])
    shapes = {
        "vectors": (count, settings.dim),
        "edges": (len(edges), 2),
        "similar": (len(similar), 2),
    }
    ranges = {
        "timestamp": (-LATEST_TIME, min(newest, LATEST_TIME)),
        "importance": (0, np.finfo(float).max),
        "modality": (0, layout.MOST_MODALITIES - 1),
        "episode": (layout.NO_EPISODE, len(labels) - 1),
        "id": (0, next_id - 1),
        "edges": (0, count - 1),
        "similar": (0, count - 1),
    }
    for name, kind in _ARRAYS_OF_VERSION[header["version"]].items():
        array = arrays[name]
        require(array.dtype == kind and array.shape == shapes.get(name, (count,)), name)
        if name in ranges and array.size:
            require(ranges[name][0] <= array.min() and array.max() <= ranges[name][1], name)
    require((np.diff(ids) > 0).all() and next_id <= layout.MOST_IDS, "id")
    require(count <= (settings.capacity or layout.MOST_ROWS), "capacity")
    require((edges[:, 0] != edges[:, 1]).all(), "edges")
    require((similar[:, 0] != similar[:, 1]).all(), "similar")
    require({*map(type, labels)} <= {int, str} and len({*labels}) == len(labels), "episodes")
    require((abs(np.einsum("ij,ij->i", vectors, vectors) - 1) < 1e-3).all(), "vectors")
    memories = np.empty(count, layout.ROW)
    for name in _FIELDS:
        memories[name] = arrays[name]
    memories["tag"] = layout.tags_of(ids, np.arange(count))
    return Contents(memories, edges, labels, next_id, newest, similar)
