"""Lists of rows in the form that kernels read: a row's neighbours, or a group's members."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np

from gpunb.experiments.retrieval import layout

_LONGEST_PLAIN_SEARCH = 64
_LEAST_LINK_ROOM = 16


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


def edge_lists(room: int, *kinds: np.ndarray) -> Lists:
    """Each row's neighbours, from an array of edges for each kind. Only two kinds repeat a pair."""
    pairs, *others = map(_both_ways, kinds)
    if others:
        pairs = np.sort(np.concatenate([pairs, *others]))
    slots = layout.LINK_SLOTS_PER_ROW * room * len(kinds)
    return Lists(room, pairs >> 32, pairs.astype(np.int32), _LEAST_LINK_ROOM, slots)


def edges_among(links: Lists, is_kept: np.ndarray) -> np.ndarray:
    """Pairs of rows, the lower first."""
    starts, degrees = links.spans.T
    sources = np.repeat(np.arange(len(starts)), degrees)
    targets = links.pool[slots_of(starts, degrees)]
    joined = (sources < targets) & is_kept[sources] & is_kept[targets]
    return np.column_stack([sources[joined], targets[joined]])


def _both_ways(edges: np.ndarray) -> np.ndarray:
    """Ascending, each source above its target in one number, with no pair twice."""
    one, other = edges.astype(np.int64, copy=False).T
    pairs = np.sort(np.concatenate([one << 32 | other, other << 32 | one]))
    return pairs[np.diff(pairs, prepend=-1) != 0]
