"""The metadata of an index that has "similar", "time" or "episode" among its links."""

import dataclasses
from collections.abc import Collection

import numpy as np

from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.lists import Lists, edge_lists, edges_among
from gpunb.experiments.retrieval.metadata import Contents, Label, Metadata
from gpunb.experiments.retrieval.timelines import Edges, Moment, Timelines, timeline_edges

# A memory with fewer "similar" links looks for new ones. That it starts with more spares most
# evictions a search.
LEAST_SIMILAR = 4


class LinkedMetadata(Metadata):
    """`links` lists a neighbour once for each kind that joins the two, so kinds part separately.

    A walk is none the worse for that: it meets a row twice anyway if two parents link to it.

    Attributes:
        similar: Each row's "similar" links alone.
        lonely: The rows for which `similar.link_lonely` has yet to search.
    """

    def __init__(self, room: int, contents: Contents, kinds: Collection[str]) -> None:
        super().__init__(room, contents)
        self._shortcuts, self.similar = self.links, edge_lists(room, contents.similar)
        self._has_similar = "similar" in kinds
        self.lonely: set[int] = set()
        edges = [contents.edges]
        if self._has_similar:
            edges.append(contents.similar)
            is_lonely = self.similar.spans[contents.rows, 1] < min(LEAST_SIMILAR, len(self) - 1)
            self.lonely.update(contents.rows[is_lonely].tolist())
        self._timelines: list[Timelines] = []
        if by_episode := [kind == "episode" for kind in kinds if kind in ("time", "episode")]:
            moments = sorted(self._moments(contents.rows))
            rows = layout.rows_of(np.array([tag for _, _, tag, _ in moments], np.uint64))
            self._timelines = [Timelines(moments, each) for each in by_episode]
            edges += [timeline_edges(rows, self.rows[rows], each) for each in by_episode]
        self._set_links(edge_lists(room, *edges))

    def add(
        self, timestamp: float, importance: float, modality: int, label: Label | None, to: set[int]
    ) -> int:
        row = self.next_row()
        id_ = super().add(timestamp, importance, modality, label, to)
        self._shortcuts.fill(row, to)
        self._shortcuts.append(to, row)
        if self._has_similar:
            self.lonely.add(row)
        for timelines in self._timelines:
            moment = (timestamp, _name_of(label), id_ << layout.ROW_BITS | row, modality)
            own, parted = timelines.join(moment)
            self._relink(parted, own)
        return id_

    def remove(self, row: int) -> None:
        (moment,) = self._moments([row])
        super().remove(row)
        _isolate(self._shortcuts, row)
        self._leave_similar(row)
        self.lonely.discard(row)
        for timelines in self._timelines:
            self._relink([], timelines.leave(moment)[1])

    def set_timestamps(self, rows: np.ndarray, timestamps: np.ndarray) -> None:
        before = self._moments(rows)
        super().set_timestamps(rows, timestamps)
        for old, new in zip(before, self._moments(rows), strict=True):
            for timelines in self._timelines:
                self._relink(*timelines.leave(old))
                own, parted = timelines.join(new)
                self._relink(parted, own)

    def link_similar(self, row: int, nearest: list[int]) -> None:
        new = set(nearest).difference(self.similar[row])
        for lists in (self.similar, self.links):
            lists.append(new, row)
            for other in new:
                lists.append((row,), other)
        self.lonely.discard(row)

    def unlink_similar(self, rows: np.ndarray) -> None:
        if self._has_similar:
            for row in rows.tolist():
                self._relink([(row, other) for other in self._leave_similar(row)], [])
                self.lonely.add(row)

    def forget_changes(self) -> None:
        super().forget_changes()
        self._shortcuts.forget_changes()
        self.similar.forget_changes()

    def _snapshot(self, is_kept: np.ndarray, links: Lists) -> Contents:
        """The links by time and episode follow from the memories, so they are left out."""
        contents = super()._snapshot(is_kept, self._shortcuts)
        return dataclasses.replace(contents, similar=edges_among(self.similar, is_kept))

    def _leave_similar(self, row: int) -> list[int]:
        others = _isolate(self.similar, row)
        self.lonely.update(each for each in others if self.similar.lengths[each] < LEAST_SIMILAR)
        return others

    def _relink(self, cut: Edges, made: Edges) -> None:
        for change, edges in ((self.links.discard, cut), (self.links.append, made)):
            for one, other in edges:
                change((one,), other)
                change((other,), one)

    def _moments(self, rows: np.ndarray | list[int]) -> list[Moment]:
        memories = self.rows[rows]
        names = map(_name_of, self.labels_of(memories["episode"]))
        times, tags, kinds = (memories[name].tolist() for name in ("timestamp", "tag", "modality"))
        return list(zip(times, names, tags, kinds, strict=True))


def _isolate(lists: Lists, row: int) -> list[int]:
    """Cut a row's edges. Returns the rows at their other ends."""
    others = lists[row].tolist()
    lists.discard(others, row)
    lists.clear(row)
    return others


def _name_of(label: Label | None) -> str:
    """Unlike codes, names outlast a rebuild, and unlike labels they can be sorted."""
    return "" if label is None else repr(label)
