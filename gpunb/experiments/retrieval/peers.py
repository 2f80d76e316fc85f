"""The same search by other libraries: host array in, ids and scores on the host out."""

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from gpunb.device import Device
from gpunb.device.arrays import to_card, to_host
from gpunb.device.selection import pytorch_has_gpu
from gpunb.experiments.retrieval.arguments import blocks_of, unit_rows
from gpunb.experiments.retrieval.corpus import Corpus

Search = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def has_pytorch(device: Device) -> bool:
    return pytorch_has_gpu() if device.is_gpu else bool(importlib.util.find_spec("torch"))


def has_faiss(device: Device) -> bool:
    if not importlib.util.find_spec("faiss"):
        return False
    import faiss

    return not device.is_gpu or hasattr(faiss, "StandardGpuResources")


def installed_peers(corpus: Corpus, device: Device, k: int, decay: float) -> dict[str, Search]:
    """Those that can run on `device`. They expect queries of unit length, and check nothing."""
    vectors = np.empty(corpus.vectors.shape, np.float32)
    for block in blocks_of(len(corpus), corpus.dim):
        vectors[block] = unit_rows(corpus.vectors[block], np, "vectors", block.start)
    weights = np.exp(corpus.log_weights(decay)).astype(np.float32)
    k = min(k, len(corpus))
    peers: dict[str, Search] = {}
    if has_pytorch(device):
        peers |= _pytorch(corpus, vectors, weights, device, k, decay)
    if has_faiss(device):
        peers |= _faiss(vectors, weights, device, k)
    library = "CuPy" if device.is_gpu else "NumPy"
    return peers | {f"{library}, fixed weights": _arrays(vectors, weights, device, k)}


def places_of_highest(scores: Any, k: int) -> Any:
    """Along the last axis of a NumPy or CuPy array, in no particular order."""
    if isinstance(scores, np.ndarray):
        return scores.argpartition(-k, axis=-1)[..., -k:]
    # CuPy's argpartition would sort too, then check the indices: two waits for the card in each
    # call, and seconds of compiling for each new size.
    return scores.argsort(axis=-1)[..., -k:]


def _pytorch(
    corpus: Corpus, vectors: np.ndarray, weights: np.ndarray, device: Device, k: int, decay: float
) -> dict[str, Search]:
    import torch

    where = torch.device(f"cuda:{device.ordinal}" if device.is_gpu else "cpu")
    matrix, fixed, ages, importances = (
        torch.as_tensor(array, dtype=torch.float32, device=where)
        for array in (vectors, weights, corpus.now - corpus.timestamps, corpus.importances)
    )
    has_importance = bool((corpus.importances != 1).any())

    def best(query: np.ndarray, weight: Any) -> tuple[np.ndarray, np.ndarray]:
        scores, ids = torch.topk(torch.mv(matrix, torch.from_numpy(query).to(where)) * weight, k)
        return ids.cpu().numpy(), scores.cpu().numpy()

    def with_decay(query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weight = torch.exp(-decay * ages)
        return best(query, weight * importances if has_importance else weight)

    return {"PyTorch": with_decay, "PyTorch, fixed weights": lambda query: best(query, fixed)}


def _faiss(vectors: np.ndarray, weights: np.ndarray, device: Device, k: int) -> dict[str, Search]:
    import faiss

    if device.is_gpu and k > 2048:
        return {}
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors * weights[:, None])  # FAISS has no weights, so they go into the vectors.
    if device.is_gpu:
        index = faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), device.ordinal, index)

    def search(query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores, ids = index.search(query[None], k)
        return ids[0], scores[0]

    return {"FAISS Flat, fixed weights": search}


def _arrays(vectors: np.ndarray, weights: np.ndarray, device: Device, k: int) -> Search:
    xp = device.xp
    with device.use():
        matrix, fixed = to_card(vectors) if device.is_gpu else vectors, xp.asarray(weights)

    def search(query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with device.use():
            scores = (matrix @ xp.asarray(query)) * fixed
            best = places_of_highest(scores, k)
            ids, top = to_host(best), to_host(scores[best])
        order = np.argsort(-top)
        return ids[order], top[order]

    return search
