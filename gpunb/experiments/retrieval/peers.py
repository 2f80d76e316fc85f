"""The same search by other libraries: host array in, ids and scores on the host out.

The notebook has its own copy of each function in `PEERS`, and a test keeps the two the same.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpunb.device import Device
from gpunb.device.arrays import to_card, to_host
from gpunb.device.peers import can_import, pytorch_has_gpu
from gpunb.experiments.retrieval.arguments import blocks_of, unit_rows
from gpunb.experiments.retrieval.corpus import Corpus

Search = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Task(NamedTuple):
    """What a peer is given before the clock starts. The arrays are NumPy's, a row per memory."""

    vectors: np.ndarray  # float32, of unit length, as the queries are
    ages: np.ndarray
    importances: np.ndarray
    weights: np.ndarray  # float32: importance × exp(−decay × age)
    decay: float
    k: int
    device: Device


PeerMaker = Callable[[Task], dict[str, Search]]


def has_pytorch(device: Device) -> bool:
    return pytorch_has_gpu() if device.is_gpu else can_import("PyTorch", "torch")


def has_faiss(device: Device) -> bool:
    if not can_import("FAISS", "faiss"):
        return False
    import faiss

    return not device.is_gpu or hasattr(faiss, "StandardGpuResources")


def task_of(corpus: Corpus, device: Device, k: int, decay: float) -> Task:
    vectors = np.empty(corpus.vectors.shape, np.float32)
    for block in blocks_of(len(corpus), corpus.dim):
        vectors[block] = unit_rows(corpus.vectors[block], np, "vectors", block.start)
    weights = np.exp(corpus.log_weights(decay)).astype(np.float32)
    ages = corpus.now - corpus.timestamps
    return Task(vectors, ages, corpus.importances, weights, decay, min(k, len(corpus)), device)


def places_of_highest(scores: Any, k: int) -> Any:
    """Along the last axis of a NumPy or CuPy array, in no particular order."""
    if isinstance(scores, np.ndarray):
        return scores.argpartition(-k, axis=-1)[..., -k:]
    # CuPy's argpartition would sort too, then check the indices: two waits for the card in each
    # call, and seconds of compiling for each new size.
    return scores.argsort(axis=-1)[..., -k:]


def array_peers(task: Task) -> dict[str, Search]:
    card, xp, k = task.device, task.device.xp, task.k
    with card.use():
        matrix = to_card(task.vectors) if card.is_gpu else task.vectors
        weights = xp.asarray(task.weights)

    def search(query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with card.use():
            scores = (matrix @ xp.asarray(query)) * weights
            best = scores.argpartition(-k)[-k:] if xp is np else scores.argsort()[-k:]
            ids, top = to_host(best), to_host(scores[best])
        order = np.argsort(-top)
        return ids[order], top[order]

    return {"CuPy, fixed weights" if card.is_gpu else "NumPy, fixed weights": search}


def pytorch_peers(task: Task) -> dict[str, Search]:
    if not has_pytorch(task.device):
        return {}
    import torch

    where = torch.device(f"cuda:{task.device.ordinal}" if task.device.is_gpu else "cpu")
    matrix, fixed, ages, importances = (
        torch.as_tensor(array, dtype=torch.float32, device=where)
        for array in (task.vectors, task.weights, task.ages, task.importances)
    )
    k, decay, has_importance = task.k, task.decay, bool((task.importances != 1).any())

    def best(query: np.ndarray, weight: Any) -> tuple[np.ndarray, np.ndarray]:
        scores, ids = torch.topk(torch.mv(matrix, torch.from_numpy(query).to(where)) * weight, k)
        return ids.cpu().numpy(), scores.cpu().numpy()

    def with_decay(query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weight = torch.exp(-decay * ages)
        return best(query, weight * importances if has_importance else weight)

    return {"PyTorch": with_decay, "PyTorch, fixed weights": lambda query: best(query, fixed)}


def faiss_peers(task: Task) -> dict[str, Search]:
    card, k = task.device, task.k
    if not has_faiss(card) or (card.is_gpu and k > 2048):
        return {}
    import faiss

    flat = faiss.IndexFlatIP(task.vectors.shape[1])
    flat.add(task.vectors * task.weights[:, None])  # It has no weights, so they go into the rows.
    if card.is_gpu:
        flat = faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), card.ordinal, flat)

    def search(query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores, ids = flat.search(query[None], k)
        return ids[0], scores[0]

    return {"FAISS Flat, fixed weights": search}


PEERS = (pytorch_peers, faiss_peers, array_peers)
