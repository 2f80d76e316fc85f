"""Checks sampled answers against a float64 brute force that shares no code with any contender."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpunb.device.arrays import to_host
from gpunb.experiments.retrieval.realtime.contenders import Contender, Ours, Peer
from gpunb.experiments.retrieval.realtime.workload import EPISODE, LoopData
from gpunb.experiments.retrieval.search import Hits
from gpunb.experiments.retrieval.study import NEAR_TIE, unit_length

_TEXT_AND_AUDIO = {0, 1}
_MOST_WALKED = 200_000  # Listing the edges of more takes seconds.


class Answer(NamedTuple):
    query: int
    now: float
    oldest: int  # the lowest id that the contender held
    episode: int | None
    ids: np.ndarray
    neighbours: np.ndarray | None  # how many of each modality, if it has a graph


def answer_of(
    contender: Contender,
    data: LoopData,
    found: Any,
    query: int,
    now: float,
    oldest: int,
    episode: Any,
) -> Answer:
    """Keep only what checking needs, so that a loop's own notes do not look like a leak."""
    has_graph = isinstance(found, Hits)
    neighbours = np.bincount(data.modalities[found.related.ids]) if has_graph else None
    ids = contender.ids_in(found, oldest, episode).copy()
    return Answer(query, now, oldest, episode, ids, neighbours)


def sample_of(count: int, most: int) -> set[int]:
    """Evenly spread, from the first to the last."""
    return set(np.linspace(0, count - 1, min(most, count)).round().astype(int).tolist())


def judge(contender: Contender, data: LoopData, answers: list[Answer]) -> pd.DataFrame:
    """One row of means. An answer is `exact` if it has the true best, in the true order."""
    rows = []
    # Peers weigh negative cosines too, and are held to their own formula.
    weighed_above = -np.inf if isinstance(contender, Peer) else 0
    for answer, best in zip(answers, _best_scores(data, answers, weighed_above), strict=True):
        ids, best = answer.ids, best[best > -np.inf]
        scores = _scores_of(data, answer, ids, weighed_above)
        distinct = scores[np.unique(ids, return_index=True)[1]]
        is_whole = len(ids) == len(distinct) == len(best)
        row = {
            "recall": min(1, (distinct >= best[-1] - NEAR_TIE).sum() / len(best)),
            "exact": is_whole and bool((abs(scores - best) <= NEAR_TIE).all()),
        }
        rows.append(row | _usefulness(data, answer))
    means = pd.DataFrame(rows, dtype=float).mean().to_frame().T
    ages = [answer.now - data.timestamps[answer.oldest] for answer in answers]
    return means.assign(checked=len(answers), oldest_weight=np.exp(-data.decay * min(ages)))


def walk_is_right(ours: Ours, data: LoopData, hops: int) -> float:
    """1 if a search now finds the neighbours that a plain walk over the edges does, else 0."""
    if data.n > _MOST_WALKED:
        return np.nan
    hits, edges = ours.search(data.queries[0], 0.0, None), ours.index.edges()
    reached = hits.ids
    for _ in range(min(hops, data.n)):
        reached = np.union1d(reached, edges[np.isin(edges, reached).any(axis=1)])
    return float(np.array_equal(np.sort(hits.related.ids), np.setdiff1d(reached, hits.ids)))


def _usefulness(data: LoopData, answer: Answer) -> dict[str, float]:
    ids = answer.ids
    found = dict.fromkeys(("precision", "hit", "neighbours", "all_modalities"), np.nan)
    if data.labels is not None and data.query_labels is not None:
        is_relevant = data.labels[ids] == data.query_labels[answer.query]
        has_episodes = data.workload.has_episodes
        found["precision"] = is_relevant[: len(EPISODE) if has_episodes else None].mean()
        if has_episodes:
            found["hit"] = set(data.modalities[ids[is_relevant]]) >= _TEXT_AND_AUDIO
    if answer.neighbours is not None:
        held = np.bincount(data.modalities[answer.oldest : answer.oldest + data.n])
        met = {*data.modalities[ids], *np.flatnonzero(answer.neighbours)}
        found["neighbours"] = answer.neighbours.sum()
        found["all_modalities"] = len(met) == np.count_nonzero(held)
    return found


def _best_scores(data: LoopData, answers: list[Answer], above: float) -> np.ndarray:
    """Shape (answers, k), falling, and −inf where fewer qualify."""
    xp = data.device.xp
    queries = xp.asarray(unit_length(data.queries[[answer.query for answer in answers]]))
    facts = np.array([(answer.now, *_ids_in_scope(data, answer)) for answer in answers])
    now, first, end = xp.asarray(np.ascontiguousarray(facts.T))[:, :, None]
    best = xp.full((len(answers), data.k), -np.inf)
    for block, rows in data.unit_blocks(int(facts[:, 2].max())):
        ids, ages = xp.arange(block.start, block.stop), now - xp.asarray(data.timestamps[block])
        scores = _weighted(xp, queries @ rows.T, ages, data.decay, above)
        scores = xp.where((ids >= first) & (ids < end), scores, -np.inf)
        best = xp.sort(xp.concatenate([best, scores], axis=1), axis=1)[:, -data.k :]
    return to_host(best)[:, ::-1]


def _scores_of(data: LoopData, answer: Answer, ids: np.ndarray, above: float) -> np.ndarray:
    rows = unit_length(to_host(data.vectors[data.device.xp.asarray(ids)]))
    cosines = rows @ unit_length(data.queries[answer.query])
    scores = _weighted(np, cosines, answer.now - data.timestamps[ids], data.decay, above)
    first, end = _ids_in_scope(data, answer)
    return np.where((ids >= first) & (ids < end), scores, -np.inf)


def _ids_in_scope(data: LoopData, answer: Answer) -> tuple[int, int]:
    if answer.episode is None:
        return answer.oldest, answer.oldest + data.n
    return answer.episode * len(EPISODE), (answer.episode + 1) * len(EPISODE)


def _weighted(xp: Any, cosines: Any, ages: Any, decay: float, above: float) -> Any:
    return xp.where(cosines > above, cosines * xp.exp(-decay * xp.maximum(ages, 0)), cosines)
