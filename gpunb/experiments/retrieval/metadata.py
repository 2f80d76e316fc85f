"""All that an index knows except its vectors: attributes, ids, episodes and the graph's edges.

It lives on the host, and a GPU has a copy to search.
"""

import bisect
import math
from dataclasses import dataclass, field

import numpy as np

from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.layout import NO_EPISODE, ROW, ROW_BITS, ROW_MASK, VACANT
from gpunb.experiments.retrieval.lists import Groups, Lists, edge_lists, edges_among

Label = int | str

_ROW_WORDS = ROW.itemsize // 8
_WORD_OF = {"timestamp": 0, "importance": 1}


@dataclass(frozen=True)
class Contents:
    """A snapshot of the metadata, from which a new `Metadata` or a file is made."""

    memories: np.ndarray = field(default_factory=lambda: np.empty(0, ROW))  # by id
    edges: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))  # of rows
    labels: list[Label] = field(default_factory=list)  # by the memories' episode codes
    next_id: int = 0
    newest: float = -math.inf  # no memory's timestamp is later
    similar: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))  # more edges

    @property
    def rows(self) -> np.ndarray:
        return layout.rows_of(self.memories["tag"])


class Metadata:
    """Changes one memory at a time, and notes which words changed so that a GPU can follow.

    To change many memories, make a new one from its `contents`. A row is a memory's place in the
    arrays, and `room` is how many rows there are.
    """

    def __init__(self, room: int, contents: Contents) -> None:
        memories, rows = contents.memories, contents.rows
        self.room, self.next_id, self.newest = room, contents.next_id, contents.newest
        self.heaviest = float(memories["importance"].max(initial=0))  # No importance is greater.
        self.rows = np.zeros(room, ROW)
        self.rows["modality"] = VACANT
        self.rows[rows] = memories
        self.extent = int(rows.max(initial=-1)) + 1  # Searches look at the rows below it.
        self._vacant = np.flatnonzero(self.rows["modality"][: self.extent] == VACANT).tolist()
        self._bytes = self.rows.view(np.uint8).data
        self._words = self.rows.view(np.int64).data
        self._changed_words: dict[int, int] = {}

        # The tags by id, in a window that slides along as old ones leave and new ones come.
        self._tags = np.zeros(2 * room, np.uint64)
        self._tags[: len(rows)] = memories["tag"]
        self._tag_at, self._first, self._end = self._tags.data, 0, len(rows)

        members = rows[memories["episode"] != NO_EPISODE]
        used, codes = np.unique(self.rows["episode"][members], return_inverse=True)
        self.rows["episode"][members] = codes
        self._labels = [contents.labels[code] for code in used.tolist()]
        self.codes = {label: code for code, label in enumerate(self._labels)}
        self._spare_codes: list[int] = []

        self.episodes = Groups(room, codes, members, room)
        self.modalities = Groups(layout.MOST_MODALITIES, memories["modality"], rows, room)
        self._set_links(edge_lists(room, contents.edges))

    def __len__(self) -> int:
        return self._end - self._first

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The arrays that a search reads."""
        return self.rows.view(np.int64), self.links.spans, self.links.pool, self.episodes.pool

    @property
    def tags(self) -> np.ndarray:
        """The memories' tags, in order of id."""
        return self._tags[self._first : self._end]

    @property
    def held_rows(self) -> np.ndarray:
        """The memories' rows, in order of id."""
        return layout.rows_of(self.tags)

    def row_at(self, position: int) -> int:
        """The row of the memory at this position in order of id."""
        return self._tag_at[self._first + position] & ROW_MASK

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Their rows; −1 for an id that is not here."""
        if not len(self):
            return np.full(len(ids), -1)
        tags = self.tags.take(np.searchsorted(self.tags, layout.tags_of(ids, 0)), mode="clip")
        return np.where(layout.ids_of(tags) == ids, layout.rows_of(tags), -1)

    def next_row(self) -> int:
        return self._vacant[-1] if self._vacant else self.extent

    def add(
        self, timestamp: float, importance: float, modality: int, label: Label | None, to: set[int]
    ) -> int:
        """Fills `next_row`, links it `to` those rows, and returns its id."""
        row, id_ = self.next_row(), self.next_id
        if self._vacant:
            self._vacant.pop()
        else:
            self.extent += 1
        self.next_id += 1
        self.newest, self.heaviest = max(self.newest, timestamp), max(self.heaviest, importance)
        code, tag = NO_EPISODE, id_ << ROW_BITS | row
        if label is not None:
            code = self.codes[label] if label in self.codes else self._new_code(label)
            self.episodes.join(code, row)
        self._write(row, timestamp, importance, tag, code, modality)
        if self._end == len(self._tags):
            self._tags[: len(self)] = self.tags
            self._first, self._end = 0, len(self)
        self._tag_at[self._end] = tag
        self._end += 1
        self.modalities.join(modality, row)
        self.links.fill(row, to)
        self.links.append(to, row)
        return id_

    def remove(self, row: int) -> None:
        _, _, tag, code, modality = layout.ROW_FIELDS.unpack_from(self._bytes, row * ROW.itemsize)
        self._write(row, 0.0, 0.0, 0, NO_EPISODE, VACANT)
        self._vacant.append(row)
        if self._tag_at[self._first] != tag:
            place = bisect.bisect_left(self._tag_at, tag, self._first, self._end)
            self._tag_at[self._first + 1 : place + 1] = self._tag_at[self._first : place]
        self._first += 1
        self.modalities.leave(modality, row)
        if code != NO_EPISODE:
            self.episodes.leave(code, row)
            if not self.episodes.lengths[code]:
                del self.codes[self._labels[code]]
                self._spare_codes.append(code)
        self.links.discard(self.links[row].tolist(), row)
        self.links.clear(row)

    def set_importances(self, rows: np.ndarray, importances: np.ndarray) -> None:
        self.heaviest = float(importances.max(initial=self.heaviest))
        self._set("importance", rows, importances)

    def set_timestamps(self, rows: np.ndarray, timestamps: np.ndarray) -> None:
        self.newest = float(timestamps.max(initial=self.newest))
        self._set("timestamp", rows, timestamps)

    def forget_changes(self) -> None:
        self._changed_words.clear()
        self.links.forget_changes()
        self.episodes.forget_changes()
        self.modalities.forget_changes()

    def contents(self, without: np.ndarray | None = None) -> Contents:
        """A snapshot. It trusts only the rows, so it is sound even after an interrupted change."""
        is_kept = self.rows["modality"] != VACANT
        if without is not None:
            is_kept[without] = False
        return self._snapshot(is_kept, self.links)

    def edges(self) -> np.ndarray:
        """The distinct pairs of ids that are linked, sorted, with the lower id first."""
        rows = edges_among(self.links, self.rows["modality"] != VACANT)
        pairs = np.sort(layout.ids_of(self.rows["tag"])[rows], axis=1)
        pairs = pairs[np.lexsort(pairs.T[::-1])]
        return pairs[np.diff(pairs, axis=0, prepend=-1).any(axis=1)]

    def labels_of(self, codes: np.ndarray) -> list[Label | None]:
        return [None if code == NO_EPISODE else self._labels[code] for code in codes.tolist()]

    def _snapshot(self, is_kept: np.ndarray, links: Lists) -> Contents:
        memories = self.rows[is_kept]
        return Contents(
            memories[np.argsort(memories["tag"], kind="stable")],
            edges_among(links, is_kept),
            list(self._labels),
            self.next_id,
            self.newest,
        )

    def _set_links(self, links: Lists) -> None:
        self.links = links
        # What a copy of each of `arrays` lacks, as 64-bit words of rows and spans, or as slots.
        self.changes = (
            self._changed_words,
            links.changed_spans,
            links.changed_slots,
            self.episodes.changed_slots,
        )

    def _set(self, name: str, rows: np.ndarray, values: np.ndarray) -> None:
        self.rows[name][rows] = values
        words = _ROW_WORDS * rows + _WORD_OF[name]
        self._changed_words.update(zip(words.tolist(), self.arrays[0][words].tolist(), strict=True))

    def _write(self, row: int, *fields: float) -> None:
        layout.ROW_FIELDS.pack_into(self._bytes, row * ROW.itemsize, *fields)
        first = _ROW_WORDS * row
        self._changed_words.update(enumerate(self._words[first : first + _ROW_WORDS], first))

    def _new_code(self, label: Label) -> int:
        code = self._spare_codes.pop() if self._spare_codes else len(self._labels)
        self._labels[code : code + 1] = [label]
        self.codes[label] = code
        return code
