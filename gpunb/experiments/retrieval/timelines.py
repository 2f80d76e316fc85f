"""The links "time" and "episode", which join memories that are close in order of time.

Each modality has a timeline, on which a memory links to the next. Each two modalities also have a
merged one, on which a memory links to those of the other modality within `REACH` places. So a dense
stream never comes between two others, and no memory has many links. The links depend only on which
memories there are, and not on how they came and went.
"""

import bisect
import itertools
from typing import Final

import numpy as np

from gpunb.experiments.retrieval.layout import NO_EPISODE, ROW_MASK

REACH = 3

# A memory's timestamp, the name of its episode or "", its tag and its modality. These sort in order
# of time, and keep an episode's memories of one moment together.
Moment = tuple[float, str, int, int]
Edges = list[tuple[int, int]]  # of rows

_EPISODE: Final = 1
_TAG: Final = 2
_MODALITY: Final = 3


class Timelines:
    """Those of the whole index, or with `by_episode` those of each episode."""

    def __init__(self, moments: list[Moment], by_episode: bool) -> None:
        """`moments` must be sorted."""
        self._by_episode = by_episode
        self._groups: dict[str, dict[int, list[Moment]]] = {}
        for moment in moments:
            if (group := self._group_of(moment)) is not None:
                self._groups.setdefault(group, {}).setdefault(moment[_MODALITY], []).append(moment)

    def join(self, moment: Moment) -> tuple[Edges, Edges]:
        """Add a memory. Returns its edges, and those of others that it now holds apart."""
        if (group := self._group_of(moment)) is None:
            return [], []
        lines = self._groups.setdefault(group, {})
        line = lines.setdefault(moment[_MODALITY], [])
        edges = _edges_around(moment, lines)
        bisect.insort(line, moment)
        return edges

    def leave(self, moment: Moment) -> tuple[Edges, Edges]:
        """Remove a memory. Returns the edges that it had, and those that close the gap."""
        if (group := self._group_of(moment)) is None:
            return [], []
        lines = self._groups[group]
        line = lines[moment[_MODALITY]]
        del line[bisect.bisect_left(line, moment)]
        edges = _edges_around(moment, lines)
        if not any(lines.values()):
            del self._groups[group]
        return edges

    def _group_of(self, moment: Moment) -> str | None:
        return (moment[_EPISODE] or None) if self._by_episode else ""


def timeline_edges(rows: np.ndarray, memories: np.ndarray, by_episode: bool) -> np.ndarray:
    """All the edges at once. `memories` are those of `rows`, in the order of their moments."""
    groups = memories["episode"] if by_episode else np.zeros(len(rows), int)
    order = np.argsort(groups, kind="stable")
    order = order[groups[order] != NO_EPISODE]
    rows, groups, modalities = rows[order], groups[order], memories["modality"][order]
    edges = [np.empty((0, 2), np.int64)]
    for one, other in itertools.combinations_with_replacement(np.unique(modalities), 2):
        line = np.flatnonzero((modalities == one) | (modalities == other))
        for step in range(1, 2 if one == other else REACH + 1):
            earlier, later = line[:-step], line[step:]
            is_edge = groups[earlier] == groups[later]
            if one != other:
                is_edge &= modalities[earlier] != modalities[later]
            edges.append(np.column_stack([rows[earlier[is_edge]], rows[later[is_edge]]]))
    return np.concatenate(edges)


def _edges_around(moment: Moment, lines: dict[int, list[Moment]]) -> tuple[Edges, Edges]:
    """The edges that exist only with this memory, and only without it. It is not in `lines`."""
    modality = moment[_MODALITY]
    own_before, own_after = _around(moment, lines[modality])
    partners = own_before[-1:] + own_after[:1]
    parted = list(zip(own_before[-1:], own_after[:1], strict=False))
    for other in lines.keys() - {modality}:
        before, after = _around(moment, lines[other])
        before, after = sorted(before + own_before)[-REACH:], sorted(after + own_after)[:REACH]
        partners += [each for each in before + after if each[_MODALITY] == other]
        window = before + after  # Any two that are REACH apart in it lie on either side.
        spans = zip(window, window[REACH:], strict=False)
        parted += [(first, last) for first, last in spans if first[_MODALITY] != last[_MODALITY]]
    row = moment[_TAG] & ROW_MASK
    return (
        [(row, partner[_TAG] & ROW_MASK) for partner in partners],
        [(first[_TAG] & ROW_MASK, last[_TAG] & ROW_MASK) for first, last in parted],
    )


def _around(moment: Moment, line: list[Moment]) -> tuple[list[Moment], list[Moment]]:
    place = bisect.bisect_left(line, moment)
    return line[max(place - REACH, 0) : place], line[place : place + REACH]
