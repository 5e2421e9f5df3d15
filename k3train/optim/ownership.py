"""Who orthogonalises what. Every rank works out the same plan from the layout, without a message.

A task is a range of whole units (heads or experts, or a whole matrix) of one weight. Its owner is the least busy
of the ranks that hold some of it, so each unit is computed once and what a rank holds whole does not travel.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

# The most values of a task that can be divided, and about the most that an owner assembles at once.
ROUND_VALUES = 1 << 26


@dataclass(frozen=True)
class Task:
    name: str
    start: int
    stop: int
    rows: tuple[int, ...]


@dataclass(frozen=True)
class Move:
    """A box of a task, and the other rank concerned."""

    task: Task
    peer: int
    offset: tuple[int, ...]
    size: tuple[int, ...]


@dataclass
class Round:
    """One rank's view. Moves are sorted by peer; those with the rank itself are copies."""

    owned: list[Task] = field(default_factory=list)
    supplies: list[Move] = field(default_factory=list)  # Momentum that this rank gives to owners.
    fetches: list[Move] = field(default_factory=list)  # Momentum that it takes, as an owner.
    returns: list[Move] = field(default_factory=list)  # Updates that it gives, as an owner, to every holder.
    updates: list[Move] = field(default_factory=list)  # Updates that it takes.
    travels: bool = False  # Whether any rank has a move with another.


def _tasks(name: str, boxes: np.ndarray, rows: tuple[int, ...]) -> Iterator[tuple[Task, np.ndarray]]:
    """Runs of units that the same ranks hold, each divided among those ranks."""
    shape = boxes[..., 1].max(0).tolist()
    unit = 1 if len(shape) == 3 else sum(rows)
    starts, stops = boxes[:, 0, 0], boxes[:, 0, 1]
    edges = np.unique(np.concatenate([starts // unit, -(-stops // unit), -(-starts // unit), stops // unit])).tolist()
    filled = (boxes[..., 1] > boxes[..., 0]).all(1)
    for first, last in itertools.pairwise(edges):
        holders = np.flatnonzero(filled & (starts < last * unit) & (stops > first * unit))
        values = (last - first) * unit * math.prod(shape[1:])
        count = min(last - first, max(len(holders), -(-values // ROUND_VALUES)))
        for low, high in itertools.pairwise(first + (last - first) * index // count for index in range(count + 1)):
            yield Task(name, low * unit, high * unit, rows), holders


def plan_rounds(
    boxes: Mapping[str, np.ndarray], rows: Mapping[str, tuple[int, ...]], me: int
) -> tuple[list[Round], np.ndarray]:
    """This rank's rounds, and each rank's share of the arithmetic."""
    ranks = len(next(iter(boxes.values())))
    costed = []
    for name, blocks in rows.items():
        shape = boxes[name][..., 1].max(0).tolist()
        for task, holders in _tasks(name, boxes[name], blocks):
            values = (task.stop - task.start) * math.prod(shape[1:])
            costed.append((task, holders, values, values * min(max(blocks), shape[-1])))
    # Tasks without a choice of owner go first, then the dearest.
    costed.sort(key=lambda entry: (len(entry[1]) > 1, -entry[3]))

    work, assembled = np.zeros(ranks), np.zeros(ranks, np.int64)
    rounds: dict[int, Round] = {}
    for task, holders, values, cost in costed:
        owner = int(holders[work[holders].argmin()])
        current = rounds.setdefault(int(assembled[owner]) // ROUND_VALUES, Round())
        work[owner] += cost
        assembled[owner] += values
        current.travels |= len(holders) > 1
        if me in holders:
            _add_moves(current, task, boxes[task.name], holders, owner, me)
    for current in rounds.values():
        for moves in (current.supplies, current.fetches, current.returns, current.updates):
            moves.sort(key=lambda move: move.peer)
    return [rounds[number] for number in sorted(rounds)], work


def _add_moves(current: Round, task: Task, boxes: np.ndarray, holders: np.ndarray, owner: int, me: int) -> None:
    def move(holder: int, peer: int) -> Move:
        box = boxes[holder].copy()
        box[0] = box[0].clip(task.start, task.stop)
        return Move(task, peer, tuple(box[:, 0].tolist()), tuple((box[:, 1] - box[:, 0]).tolist()))

    def supplier(holder: int) -> int:
        """Of the ranks with the same box, the nearest to the owner."""
        copies = holders[(boxes[holders] == boxes[holder]).all((1, 2))]
        return int(copies[np.abs(copies - owner).argmin()])

    current.updates.append(move(me, owner))
    if supplier(me) == me:
        current.supplies.append(move(me, owner))
    if owner == me:
        current.owned.append(task)
        nearest_first = sorted(holders.tolist(), key=lambda holder: abs(holder - owner))
        suppliers = {boxes[holder].tobytes(): holder for holder in reversed(nearest_first)}
        current.fetches += [move(holder, holder) for holder in suppliers.values()]
        current.returns += [move(holder, holder) for holder in holders.tolist()]
