"""All that an index knows except its vectors: attributes, ids, episodes and the graph's edges.

It lives on the host, and a GPU has a copy to search.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.layout import NO_EPISODE, ROW, ROW_BITS, ROW_MASK, VACANT

_LONGEST_PLAIN_SEARCH = 64

Label = int | str

_LEAST_LINK_ROOM = 16
_ROW_WORDS = ROW.itemsize // 8
_WORD_OF = {"timestamp": 0, "importance": 1}


class Lists:
    """Many short lists of rows in one pool, so that kernels can read them and changes are cheap.

    A list's span is its (start, length). It has room up to the next power of two, and moves when it
    outgrows that. Rooms that fall empty are used again, so a steady stream needs no new memory.
    Single items go through memoryviews, which are several times faster at that than NumPy.
    """

    def __init__(
        self, count: int, owners: np.ndarray, items: np.ndarray, least_room: int, least_pool: int
    ) -> None:
        """`owners` must be ascending."""
        lengths = np.bincount(owners, minlength=count)
        powers = 2 ** np.ceil(np.log2(np.maximum(lengths, least_room))).astype(np.int64)
        rooms = np.where(lengths > 0, powers, 0)
        starts = np.cumsum(rooms) - rooms
        self._used = int(rooms.sum())
        self.spans = np.column_stack([starts, lengths])
        self.pool = np.zeros(max(least_pool, self._used * 9 // 8), np.int32)
        self.pool[slots_of(starts, lengths)] = items
        # By flat index, the new values of the words that a copy of the arrays lacks.
        self.changed_spans: dict[int, int] = {}
        self.changed_slots: dict[int, int] = {}
        self._least_room = least_room
        self._rooms = rooms.astype(np.uint32).data
        self._words, self._slots = self.spans.ravel().data, self.pool.data
        self.lengths = self._words[1::2]
        self._empty_rooms: dict[int, list[int]] = defaultdict(list)

    def __getitem__(self, owner: int) -> memoryview:
        start = self._words[2 * owner]
        return self._slots[start : start + self._words[2 * owner + 1]]

    def span(self, owner: int) -> tuple[int, int]:
        return self._words[2 * owner], self._words[2 * owner + 1]

    def append(self, owners: Iterable[int], item: int) -> None:
        """To each of these lists."""
        words, slots, rooms = self._words, self._slots, self._rooms
        changed_spans, changed_slots = self.changed_spans, self.changed_slots
        for owner in owners:
            word = 2 * owner + 1
            length = words[word]
            if length == rooms[owner]:
                self._move(owner, length + 1)
                slots = self._slots
            slot = words[word - 1] + length
            slots[slot] = changed_slots[slot] = item
            words[word] = changed_spans[word] = length + 1

    def fill(self, owner: int, items: Collection[int]) -> None:
        """The list must be empty."""
        if items:
            self._move(owner, len(items))
            slots, changed_slots = self._slots, self.changed_slots
            for slot, item in enumerate(items, self._words[2 * owner]):
                slots[slot] = changed_slots[slot] = item
            self._words[2 * owner + 1] = self.changed_spans[2 * owner + 1] = len(items)

    def discard(self, owners: Iterable[int], item: int, position: int | None = None) -> None:
        """From each of these lists. Its last item takes the place, which is found if not given."""
        words, slots = self._words, self._slots
        changed_spans, changed_slots = self.changed_spans, self.changed_slots
        for owner in owners:
            word = 2 * owner + 1
            start, length = words[word - 1], words[word]
            end = start + length
            if position is not None:
                slot = start + position
            elif length <= _LONGEST_PLAIN_SEARCH:
                slot = start + slots[start:end].tolist().index(item)
            else:
                slot = start + int((self.pool[start:end] == item).argmax())
            slots[slot] = changed_slots[slot] = slots[end - 1]
            words[word] = changed_spans[word] = length - 1
            if length == 1:
                self._give_up_room(owner)

    def clear(self, owner: int) -> None:
        self._words[2 * owner + 1] = self.changed_spans[2 * owner + 1] = 0
        self._give_up_room(owner)

    def forget_changes(self) -> None:
        self.changed_spans.clear()
        self.changed_slots.clear()

    def _move(self, owner: int, needed: int) -> None:
        room = max(1 << (needed - 1).bit_length(), self._least_room)
        empty = self._empty_rooms[room]
        start = empty.pop() if empty else self._new_room(room)
        if length := self._words[2 * owner + 1]:
            items = self[owner]
            self._slots[start : start + length] = items
            self.changed_slots.update(enumerate(items, start))
            self._give_up_room(owner)
        self._words[2 * owner] = self.changed_spans[2 * owner] = start
        self._rooms[owner] = room

    def _new_room(self, room: int) -> int:
        start = self._used
        if start + room > len(self.pool):
            pool = np.concatenate([self.pool, np.zeros(room + start // 2, np.int32)])
            self.pool, self._slots = pool, pool.data
        self._used += room
        return start

    def _give_up_room(self, owner: int) -> None:
        if room := self._rooms[owner]:
            self._empty_rooms[room].append(self._words[2 * owner])
            self._rooms[owner] = 0


class Groups(Lists):
    """Lists in which each row appears once at most, so that it can leave without a search."""

    SLOTS_PER_ROW = 4

    def __init__(self, count: int, groups: np.ndarray, rows: np.ndarray, room: int) -> None:
        order = np.argsort(groups, kind="stable")
        groups, rows = groups[order], rows[order]
        super().__init__(count, groups, rows, 1, self.SLOTS_PER_ROW * room)
        positions = np.zeros(room, np.int32)
        positions[rows] = slots_of(np.zeros(count, np.int64), self.spans[:, 1])
        self._positions = positions.data

    def join(self, group: int, row: int) -> None:
        self._positions[row] = self.lengths[group]
        self.append((group,), row)

    def leave(self, group: int, row: int) -> None:
        self._positions[self[group][-1]] = position = self._positions[row]
        self.discard((group,), row, position)


def slots_of(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `range(start, start + length)` for each pair."""
    before = np.cumsum(lengths) - lengths
    return np.repeat(starts - before, lengths) + np.arange(lengths.sum())


@dataclass(frozen=True)
class Contents:
    """A snapshot of the metadata, from which a new `Metadata` or a file is made."""

    memories: np.ndarray = field(default_factory=lambda: np.empty(0, ROW))  # by id
    edges: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))  # of rows
    labels: list[Label] = field(default_factory=list)  # by the memories' episode codes
    next_id: int = 0
    newest: float = -math.inf  # no memory's timestamp is later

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
            room, *_both_ways(contents.edges), _LEAST_LINK_ROOM, layout.LINK_SLOTS_PER_ROW * room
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
        """The arrays that a search reads."""
        return self.rows.view(np.int64), self.links.spans, self.links.pool, self.episodes.pool

    @property
    def tags(self) -> np.ndarray:
        """The memories' tags, in order of id."""
        return self._tags[self._first : self._end]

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

    def set_importances(self, rows: np.ndarray, importances: np.ndarray) -> None:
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


def _both_ways(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sources, ascending, and their targets, with no pair twice."""
    one, other = edges.astype(np.int64, copy=False).T
    pairs = np.sort(np.concatenate([one << 32 | other, other << 32 | one]))
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    return pairs >> 32, pairs.astype(np.int32)
