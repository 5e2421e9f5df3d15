"""Packs whole conversations into rows and orders the rows, with no table that grows with the corpus.

A row is one training sequence. Rows are planned by best-fit bin packing of the histogram of lengths, many identical
rows at a time. The plan names no conversation, only slots for them: a length with n conversations has slots 0 to n − 1.
An epoch interleaves the groups of identical rows evenly, and permutes the conversations of each length over their
slots. So the unread rest of an epoch is a few ranges of slots, which are packed anew when the row length changes.

The results are part of the checkpoint format. Any change here changes the data of every run that resumes.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from k3train.data.sampler import Mixture, SamplerPhase, permuted, salted

# Lengths of up to 1/16 of a row are packed in a scrambled order, so that a row holds conversations of many lengths.
_SHORT = 16


class LengthRange(NamedTuple):
    """A range of the slots for conversations of one `length`: `size` of them, from `first` on."""

    length: int
    first: int
    size: int


@dataclass(frozen=True, slots=True)
class _Filling:
    """The contents of a group of identical rows, as a linked list with one node for each length in them.

    A node says that row r of the group holds `each` conversations of `length` tokens, in the slots from `first` +
    r·`each` on. `under` is the filling that those rows had before these were added. They may have been split off the
    end of a larger group, so row r here is row r + `shift` of `under`.
    """

    length: int
    first: int
    each: int
    under: _Filling | None
    shift: int

    def slots(self, row: int, rows: int) -> Iterator[LengthRange]:
        """Yields the slots that `rows` rows hold, from `row` on."""
        filling: _Filling | None = self
        while filling:
            yield LengthRange(filling.length, filling.first + row * filling.each, rows * filling.each)
            row += filling.shift
            filling = filling.under


class _RowGroup(NamedTuple):
    """A number of rows that all hold the same lengths."""

    filling: _Filling
    rows: int


class PackingPlan:
    """Packs ranges of slots into rows of `seq_len` tokens by best fit, the long ones first.

    The result is `groups`, which have `rows` rows in all. The ranges that fit no row are in `too_long`.
    """

    def __init__(self, ranges: Sequence[LengthRange], seq_len: int) -> None:
        self.too_long = [slots for slots in ranges if slots.length > seq_len]
        self._seq_len = seq_len
        self._by_room: dict[int, list[_RowGroup]] = {}  # By the tokens that each of their rows has free.
        self._rooms: list[int] = []  # The keys of `_by_room`, sorted.
        for slots in sorted((slots for slots in ranges if slots.length <= seq_len), key=self._packing_order):
            self._pack(slots)
        self.groups = [group for room in self._rooms for group in self._by_room[room]]
        self.rows = sum(group.rows for group in self.groups)

    def _packing_order(self, slots: LengthRange) -> tuple[bool, int, int]:
        """Returns a sort key: long conversations first, by falling length, and then short ones in a scrambled order."""
        is_short = slots.length * _SHORT <= self._seq_len
        return is_short, salted(slots.length, slots.first) if is_short else -slots.length, slots.first

    def _pack(self, slots: LengthRange) -> None:
        """Puts the slots into the best-fitting rows, or else into new ones, as many to a row as fit.

        If a group has more rows than are needed, it is split, and its first rows stay as they were.
        """
        length, first, left = slots
        while left:
            room, group = self._take_best_fit(length)
            each = min(room // length, left)
            filled = left // each
            untouched = 0
            if group:
                filled = min(filled, group.rows)
                untouched = group.rows - filled
                if untouched:
                    self._put(room, _RowGroup(group.filling, untouched))
            filling = _Filling(length, first, each, under=group.filling if group else None, shift=untouched)
            self._put(room - each * length, _RowGroup(filling, filled))
            first += each * filled
            left -= each * filled

    def _take_best_fit(self, length: int) -> tuple[int, _RowGroup | None]:
        """Removes the group with the least free room that fits `length`, and returns that room and the group.

        If no group fits, it returns the room of an empty row, and None.
        """
        index = bisect.bisect_left(self._rooms, length)
        if index == len(self._rooms):
            return self._seq_len, None
        room = self._rooms[index]
        group = self._by_room[room].pop()
        if not self._by_room[room]:
            del self._by_room[room]
            del self._rooms[index]
        return room, group

    def _put(self, room: int, group: _RowGroup) -> None:
        if room not in self._by_room:
            bisect.insort(self._rooms, room)
        self._by_room.setdefault(room, []).append(group)


class _Epoch:
    """A plan's rows in the order that `seed` gives them.

    `key` seeds the permutation of conversations over slots. It is kept when the rest of the epoch is packed anew.
    """

    def __init__(self, plan: PackingPlan, number: int, key: int, seed: int) -> None:
        self.plan = plan
        self.number = number
        self.key = key
        # Even salts order the groups of rows. Odd ones make `key`, in `Packing._new_epoch`.
        shuffle = salted(seed, 2 * number)
        order = sorted(range(len(plan.groups)), key=lambda index: salted(shuffle, index))
        self._groups = [plan.groups[index] for index in order]
        self._mixture = Mixture([group.rows for group in self._groups])

    def row(self, position: int) -> Iterator[LengthRange]:
        """Yields the slots of the row that comes after `position` rows."""
        index, row = self._mixture.deal(position)
        return self._groups[index].filling.slots(row, 1)

    def unread(self, position: int) -> list[LengthRange]:
        """Returns the slots that are left after `position` rows, with those that were too long for this plan."""
        unread = list(self.plan.too_long)
        rows_read = self._mixture.counts(position) if self._groups else []
        for group, done in zip(self._groups, rows_read, strict=True):
            if done < group.rows:
                unread += group.filling.slots(done, group.rows - done)
        return unread


class Packing:
    """Finds the rows of a source in the last of `phases`. `counts` has its number of conversations of each length.

    The earlier phases are replayed to find what they left unread of the epoch in which the last one begins.
    """

    def __init__(self, counts: dict[int, int], phases: Sequence[SamplerPhase]) -> None:
        self._counts = counts
        self._phase = phases[0]
        ranges = [LengthRange(length, 0, count) for length, count in counts.items()]
        self._plan = functools.lru_cache(maxsize=1)(lambda seq_len: PackingPlan(ranges, seq_len))
        self._whole_epoch = functools.lru_cache(maxsize=2)(self._new_epoch)
        # What was unread of the current epoch when `_phase` began.
        self._rest = self._whole_epoch(0, self._phase)
        for phase in phases[1:]:
            if (phase.seq_len, phase.seed) != (self._phase.seq_len, self._phase.seed):
                epoch, position = self._locate(phase.offset)
                self._rest = _Epoch(
                    PackingPlan(epoch.unread(position), phase.seq_len), epoch.number, epoch.key, phase.seed
                )
                self._phase = phase

    @property
    def rows(self) -> int:
        """The number of rows in a whole epoch."""
        return self._plan(self._phase.seq_len).rows

    def _new_epoch(self, number: int, phase: SamplerPhase) -> _Epoch:
        return _Epoch(self._plan(phase.seq_len), number, salted(phase.seed, 2 * number + 1), phase.seed)

    def _locate(self, offset: int) -> tuple[_Epoch, int]:
        """Returns the epoch that is reached after `offset` tokens of rows, and how many of its rows are read."""
        read = (offset - self._phase.offset) // self._phase.seq_len
        if read < self._rest.plan.rows:
            return self._rest, read
        later, position = divmod(read - self._rest.plan.rows, self.rows)
        return self._whole_epoch(self._rest.number + 1 + later, self._phase), position

    def row(self, offset: int) -> list[tuple[int, int]]:
        """Returns the conversations of the row that comes after `offset` tokens of rows.

        Each is given as its length, and its number among the conversations of that length.
        """
        epoch, position = self._locate(offset)
        return [
            (length, permuted(slot, self._counts[length], salted(epoch.key, length)))
            for length, first, size in epoch.row(position)
            for slot in range(first, first + size)
        ]
