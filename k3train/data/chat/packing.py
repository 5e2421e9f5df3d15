"""Which whole conversations share each row, and the order of the rows. No table grows with the corpus.

Rows are planned from the count of conversations of each length alone: best fit, many alike rows at a time. An epoch
deals the rows out evenly from all kinds, and permutes the conversations of each length over their places. So what is
left of an epoch is a few runs of places, and when the row length changes, those are packed anew.

The results are part of the checkpoint format. Any change here changes the data of every run that resumes.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from k3train.data.sampler import Mixture, SamplerPhase, permuted, salted

# Below this part of a row, lengths are taken in a scrambled order, so that a row holds conversations of many lengths.
_SHORT = 16


class LengthRange(NamedTuple):
    """Of the conversations of one length, `size` places from `first` on."""

    length: int
    first: int
    size: int


@dataclass(frozen=True, slots=True)
class _Filling:
    """Row r has `each` places from `first` + r·`each`, on top of what row r + `shift` of `under` has."""

    length: int
    first: int
    each: int
    under: _Filling | None
    shift: int

    def runs(self, row: int, rows: int) -> Iterator[LengthRange]:
        filling: _Filling | None = self
        while filling:
            yield LengthRange(filling.length, filling.first + row * filling.each, rows * filling.each)
            row = row + filling.shift
            filling = filling.under


class PackingPlan:
    """`kinds` are sets of alike rows, each with their count."""

    def __init__(self, runs: Sequence[LengthRange], seq_len: int) -> None:
        self.too_long = [run for run in runs if run.length > seq_len]
        self._by_room: dict[int, list[tuple[_Filling | None, int]]] = {}
        self._rooms: list[int] = []

        def turn(run: LengthRange) -> tuple[bool, int, int]:
            short = run.length * _SHORT <= seq_len
            return short, salted(run.length, run.first) if short else -run.length, run.first

        for length, first, left in sorted((run for run in runs if run.length <= seq_len), key=turn):
            while left:
                room, under, rows = self._take(length) or (seq_len, None, 0)
                each = min(room // length, left)
                filled = min(left // each, rows or left)
                if rows > filled:
                    self._put(room, under, rows - filled)
                self._put(room - each * length, _Filling(length, first, each, under, max(rows - filled, 0)), filled)
                first = first + each * filled
                left = left - each * filled
        self.kinds = [(filling, rows) for room in self._rooms for filling, rows in self._by_room[room] if filling]
        self.rows = sum(rows for _, rows in self.kinds)

    def _take(self, length: int) -> tuple[int, _Filling | None, int] | None:
        """The rows with the least room that is enough."""
        index = bisect.bisect_left(self._rooms, length)
        if index == len(self._rooms):
            return None
        room = self._rooms[index]
        filling, rows = self._by_room[room].pop()
        if not self._by_room[room]:
            del self._by_room[room], self._rooms[index]
        return room, filling, rows

    def _put(self, room: int, filling: _Filling | None, rows: int) -> None:
        if room not in self._by_room:
            bisect.insort(self._rooms, room)
        self._by_room.setdefault(room, []).append((filling, rows))


class _Epoch:
    """A plan's rows in a seeded order. `key` permutes the conversations, and stays when the rest is packed anew."""

    def __init__(self, plan: PackingPlan, number: int, key: int, seed: int) -> None:
        self.plan = plan
        self.number = number
        self.key = key
        shuffle = salted(seed, 2 * number)
        self._kinds = [plan.kinds[index] for index in sorted(range(len(plan.kinds)), key=lambda i: salted(shuffle, i))]
        self._blend = Mixture([rows for _, rows in self._kinds])

    def row(self, position: int) -> Iterator[LengthRange]:
        kind, row = self._blend.deal(position)
        return self._kinds[kind][0].runs(row, 1)

    def unread(self, position: int) -> list[LengthRange]:
        read = self._blend.counts(position) if self._kinds else []
        kinds = zip(self._kinds, read, strict=True)
        left = (filling.runs(done, rows - done) for (filling, rows), done in kinds if done < rows)
        return [*self.plan.too_long, *itertools.chain(*left)]


class Packing:
    """The rows of a source in the last of `phases`. `counts` has the number of conversations of each length."""

    def __init__(self, counts: dict[int, int], phases: Sequence[SamplerPhase]) -> None:
        self._counts = counts
        self._phase = phases[0]
        runs = [LengthRange(length, 0, count) for length, count in counts.items()]
        self._plan = functools.lru_cache(maxsize=1)(lambda seq_len: PackingPlan(runs, seq_len))
        self._whole_epoch = functools.lru_cache(maxsize=2)(self._new_epoch)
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
        """In a whole epoch."""
        return self._plan(self._phase.seq_len).rows

    def _new_epoch(self, number: int, phase: SamplerPhase) -> _Epoch:
        return _Epoch(self._plan(phase.seq_len), number, salted(phase.seed, 2 * number + 1), phase.seed)

    def _locate(self, offset: int) -> tuple[_Epoch, int]:
        read = (offset - self._phase.offset) // self._phase.seq_len
        if read < self._rest.plan.rows:
            return self._rest, read
        later, position = divmod(read - self._rest.plan.rows, self.rows)
        return self._whole_epoch(self._rest.number + 1 + later, self._phase), position

    def row(self, offset: int) -> list[tuple[int, int]]:
        """What the row after `offset` tokens of rows holds: each conversation's length, and number among those."""
        epoch, position = self._locate(offset)
        return [
            (length, permuted(place, self._counts[length], salted(epoch.key, length)))
            for length, first, size in epoch.row(position)
            for place in range(first, first + size)
        ]
