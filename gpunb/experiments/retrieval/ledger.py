"""All that an index knows but its vectors. It lives on the host; a GPU has a copy to search."""

import bisect
import math
from dataclasses import dataclass, field

import numpy as np

from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.layout import NO_EPISODE, ROW, ROW_BITS, ROW_MASK, VACANT
from gpunb.experiments.retrieval.lists import Groups, Lists, slots_of

Label = int | str

LINK_SLOTS_PER_ROW = 20
_LEAST_LINK_ROOM = 16
_ROW_WORDS = ROW.itemsize // 8
_IMPORTANCE_WORD = 1


@dataclass(frozen=True)
class Contents:
    memories: np.ndarray = field(default_factory=lambda: np.empty(0, ROW))  # by id
    edges: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))  # of rows
    labels: list[Label] = field(default_factory=list)  # by the memories' episode codes
    next_id: int = 0
    newest: float = -math.inf  # no memory's timestamp is later

    @property
    def rows(self) -> np.ndarray:
        return layout.rows_of(self.memories["tag"])


class Ledger:
    """It changes a memory at a time. To change many, make another from its `contents`."""

    def __init__(self, room: int, contents: Contents) -> None:
        memories, rows = contents.memories, contents.rows
        self.room, self.next_id, self.newest = room, contents.next_id, contents.newest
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
        self.links = Lists(
            room, *_both_ways(contents.edges), _LEAST_LINK_ROOM, LINK_SLOTS_PER_ROW * room
        )
        # What a copy of each of `arrays` lacks, as 64-bit words of rows and spans, or as slots.
        self.changes = (
            self._changed_words,
            self.links.changed_spans,
            self.links.changed_slots,
            self.episodes.changed_slots,
        )

    def __len__(self) -> int:
        return self._end - self._first

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """Those that a search reads."""
        return self.rows.view(np.int64), self.links.spans, self.links.pool, self.episodes.pool

    @property
    def tags(self) -> np.ndarray:
        """By id."""
        return self._tags[self._first : self._end]

    def row_at(self, position: int) -> int:
        """Positions count the memories by id."""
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
        self.newest = max(self.newest, timestamp)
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

    def set_importance(self, rows: np.ndarray, importances: np.ndarray) -> None:
        self.rows["importance"][rows] = importances
        words = _ROW_WORDS * rows + _IMPORTANCE_WORD
        self._changed_words.update(zip(words.tolist(), self.arrays[0][words].tolist(), strict=True))

    def forget_changes(self) -> None:
        self._changed_words.clear()
        self.links.forget_changes()
        self.episodes.forget_changes()
        self.modalities.forget_changes()

    def contents(self, without: np.ndarray | None = None) -> Contents:
        """It trusts only the rows, so it is sound even after a change was interrupted."""
        is_kept = self.rows["modality"] != VACANT
        if without is not None:
            is_kept[without] = False
        memories = self.rows[is_kept]
        starts, degrees = self.links.spans.T
        sources = np.repeat(np.arange(self.room), degrees)
        targets = self.links.pool[slots_of(starts, degrees)]
        joined = (sources < targets) & is_kept[sources] & is_kept[targets]
        return Contents(
            memories[np.argsort(memories["tag"], kind="stable")],
            np.column_stack([sources[joined], targets[joined]]),
            list(self._labels),
            self.next_id,
            self.newest,
        )

    def labels_of(self, codes: np.ndarray) -> list[Label | None]:
        return [None if code == NO_EPISODE else self._labels[code] for code in codes.tolist()]

    def _write(self, row: int, *fields: float) -> None:
        layout.ROW_FIELDS.pack_into(self._bytes, row * ROW.itemsize, *fields)
        first = _ROW_WORDS * row
        self._changed_words.update(enumerate(self._words[first : first + _ROW_WORDS], first))

    def _new_code(self, label: Label) -> int:
        code = self._spare_codes.pop() if self._spare_codes else len(self._labels)
        self._labels[code : code + 1] = [label]
        self.codes[label] = code
        return code


def _both_ways(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sources, ascending, and their targets, with no pair twice."""
    one, other = edges.astype(np.int64, copy=False).T
    pairs = np.sort(np.concatenate([one << 32 | other, other << 32 | one]))
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    return pairs >> 32, pairs.astype(np.int32)
