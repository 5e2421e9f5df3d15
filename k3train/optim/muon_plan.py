"""Who orthogonalises what. Every rank works out the same plan from the layout, without a message.

A task is a range of whole units (heads or experts, or a whole matrix) of one weight. Its owner is the least busy
of the ranks that hold some of it, so each unit is computed once and what a rank holds whole does not travel.
Weights that are cut alike are planned together, so the cost is that of the ranks plus the tasks, not their product.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from k3train.parallel.rank_grid import RankGrid

# The most values that a rank supplies, assembles or takes back in a round, unless one unit alone is larger.
ROUND_VALUES = 1 << 26


@dataclass(frozen=True)
class MuonJob:
    name: str
    start: int
    stop: int
    rows: tuple[int, ...]


@dataclass(frozen=True)
class Transfer:
    """A box of a task, and the other rank concerned. Its holder is number `copy` of the ranks with that box."""

    task: MuonJob
    peer: int
    offset: tuple[int, ...]
    size: tuple[int, ...]
    copy: int
    relay: int | None  # The rank through which it travels, unless it goes directly.

    @property
    def neighbour(self) -> int:
        """The rank that this one sends it to or receives it from."""
        return self.peer if self.relay is None else self.relay

    @property
    def values(self) -> int:
        return math.prod(self.size)


@dataclass(frozen=True)
class Relayed:
    """A move between two other ranks, as its relay sees it."""

    source: int
    target: int
    values: int
    copy: int


@dataclass
class Round:
    """One rank's view. All ranks list their moves in the order of the tasks. Those with the rank itself are copies."""

    owned: list[MuonJob] = field(default_factory=list)
    supplies: list[Transfer] = field(default_factory=list)  # Momentum that this rank gives to owners.
    fetches: list[Transfer] = field(default_factory=list)  # Momentum that it takes, as an owner.
    returns: list[Transfer] = field(default_factory=list)  # Updates that it gives, as an owner, to every holder.
    updates: list[Transfer] = field(default_factory=list)  # Updates that it takes.
    relayed_supplies: list[Relayed] = field(default_factory=list)
    relayed_returns: list[Relayed] = field(default_factory=list)
    waves: int = 1  # A large update goes to a few of its replicas at a time.


@dataclass
class _Pool:
    """A run of units that the same ranks hold, in each of some weights that are cut alike."""

    names: list[str]
    rows: tuple[int, ...]
    shape: list[int]
    edges: list[int]  # Of its tasks.
    holders: np.ndarray
    boxes: np.ndarray  # Of the holders.

    @property
    def cost_of_a_row(self) -> int:
        return math.prod(self.shape[1:]) * min(max(self.rows), self.shape[-1])

    @cached_property
    def replicas(self) -> dict[tuple[int, ...], list[int]]:
        """The holders of each box, which is given as start, stop, start, stop..."""
        found = defaultdict(list)
        for holder, box in zip(self.holders.tolist(), self.boxes.reshape(len(self.boxes), -1).tolist(), strict=True):
            found[tuple(box)].append(holder)
        return found


def _pools(names: list[str], boxes: np.ndarray, rows: tuple[int, ...]) -> Iterator[_Pool]:
    shape = boxes[..., 1].max(0).tolist()
    unit = 1 if len(shape) == 3 else sum(rows)
    filled = np.flatnonzero((boxes[..., 1] > boxes[..., 0]).all(1))
    starts, stops = boxes[filled, 0].T
    edges = np.unique(np.concatenate([starts // unit, -(-stops // unit), -(-starts // unit), stops // unit]))
    runs: list[list[int]] = [[] for _ in edges[1:]]
    spans = np.searchsorted(edges, [starts // unit, -(-stops // unit)]).tolist()
    for rank, first, last in zip(filled.tolist(), *spans, strict=True):
        for holders in runs[first:last]:
            holders.append(rank)
    most = max(1, ROUND_VALUES // (unit * math.prod(shape[1:])))
    for (first, last), holders in zip(itertools.pairwise(edges.tolist()), runs, strict=True):
        count = min(last - first, max(len(holders), -((first - last) // most)))
        tasks = [(first + (last - first) * index // count) * unit for index in range(count + 1)]
        yield _Pool(names, rows, shape, tasks, np.array(holders), boxes[holders])


def _cut_alike(boxes: Mapping[str, np.ndarray], rows: Mapping[str, tuple[int, ...]]) -> list[list[str]]:
    contents = {key: array.tobytes() for key, array in {id(array): array for array in boxes.values()}.items()}
    alike = defaultdict(list)
    for name, blocks in rows.items():
        alike[contents[id(boxes[name])], blocks].append(name)
    return list(alike.values())


def _room(used: int, values: int) -> int:
    """The first round that takes `values` more. `used` counts the rounds before as full."""
    return used // ROUND_VALUES + (used % ROUND_VALUES + min(values, ROUND_VALUES) > ROUND_VALUES)


def _after(used: int, number: int, values: int) -> int:
    return max(used, number * ROUND_VALUES) + min(values, ROUND_VALUES)


def plan_rounds(
    boxes: Mapping[str, np.ndarray], rows: Mapping[str, tuple[int, ...]], me: int
) -> tuple[list[Round], np.ndarray]:
    """This rank's rounds, and each rank's share of the arithmetic."""
    ranks = len(next(iter(boxes.values())))
    pools = [pool for names in _cut_alike(boxes, rows) for pool in _pools(names, boxes[names[0]], rows[names[0]])]
    # Tasks without a choice of owner go first, then the dearest.
    pools.sort(key=lambda pool: (len(pool.holders) > 1, (pool.edges[0] - pool.edges[1]) * pool.cost_of_a_row))

    grid = RankGrid.of(ranks)
    my_row = grid.row(me)
    work = [0] * ranks
    as_owner = [0] * ranks
    as_holder = np.zeros(ranks, np.int64)
    rounds: dict[int, Round] = defaultdict(Round)
    for pool in pools:
        idlest = [(work[holder], holder) for holder in pool.holders.tolist()]
        heapq.heapify(idlest)
        held = int(as_holder[pool.holders].max())
        cost = pool.cost_of_a_row
        width = math.prod(pool.shape[1:])
        copies = int((pool.boxes == pool.boxes[0]).all((1, 2)).sum())
        longest, *others = np.diff(pool.boxes)[..., 0].max(0).tolist()
        mine = tuple(pool.boxes[pool.holders == me].flatten().tolist())
        # The holders for which this rank is the relay, whenever another rank of its row is the owner.
        in_my_column = (pool.holders - me) % grid.width == 0
        relays_for = [
            index for index in np.flatnonzero(in_my_column).tolist() if int(pool.holders[index]) not in my_row
        ]
        tasks = [
            (start, stop, (stop - start) * width * copies, min(stop - start, longest) * math.prod(others))
            for start, stop in itertools.pairwise(pool.edges)
        ]
        for name, (start, stop, returned, share) in itertools.product(pool.names, tasks):
            owner = idlest[0][1]
            work[owner] += (stop - start) * cost
            heapq.heapreplace(idlest, (work[owner], owner))
            number = max(_room(as_owner[owner], returned), _room(held, share))
            as_owner[owner] = _after(as_owner[owner], number, returned)
            held = _after(held, number, share)
            current = rounds[number]
            if returned > ROUND_VALUES:
                current.waves = max(current.waves, -(-copies // max(1, ROUND_VALUES * copies // returned)))
            if mine:
                _add_moves(current, MuonJob(name, start, stop, pool.rows), pool, grid, mine, owner, me)
            if relays_for and owner in my_row and grid.relay(int(pool.holders[relays_for[0]]), owner) == me:
                _add_relayed(current, MuonJob(name, start, stop, pool.rows), pool, grid, relays_for, owner)
        as_holder[pool.holders] = held
    return [rounds[number] for number in sorted(rounds)], np.array(work, np.float64)


def _part(box: tuple[int, ...], task: MuonJob) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The offset and the size of the part of `box` that is in `task`."""
    starts = (max(box[0], task.start), *box[2::2])
    stops = (min(box[1], task.stop), *box[3::2])
    return starts, tuple(stop - start for start, stop in zip(starts, stops, strict=True))


def _supplier(holders: list[int], owner: int, grid: RankGrid) -> int:
    """Of the ranks with the same box, one in the row nearest to the owner's.

    Its column is the one most like the owner's, so that the owners of a row do not all use the same relay.
    """
    if len(holders) == 1:
        return holders[0]
    width = grid.width
    return min(holders, key=lambda holder: (abs(holder // width - owner // width), (holder ^ owner) % width))


def _add_moves(
    current: Round, task: MuonJob, pool: _Pool, grid: RankGrid, mine: tuple[int, ...], owner: int, me: int
) -> None:
    copies = pool.replicas[mine]
    current.updates.append(Transfer(task, owner, *_part(mine, task), copies.index(me), grid.relay(me, owner)))
    if _supplier(copies, owner, grid) == me:
        current.supplies.append(current.updates[-1])
    if owner == me:
        current.owned.append(task)
        for box, holders in pool.replicas.items():
            part = _part(box, task)
            moves = [Transfer(task, holder, *part, copy, grid.relay(holder, me)) for copy, holder in enumerate(holders)]
            current.returns += moves
            current.fetches.append(moves[holders.index(_supplier(holders, owner, grid))])


def _add_relayed(current: Round, task: MuonJob, pool: _Pool, grid: RankGrid, indices: list[int], owner: int) -> None:
    """Adds the moves between `owner` and the pool's holders at `indices`."""
    boxes = pool.boxes[indices].reshape(len(indices), -1).tolist()
    for holder, box in zip(pool.holders[indices].tolist(), map(tuple, boxes), strict=True):
        copies = pool.replicas[box]
        values = math.prod(_part(box, task)[1])
        copy = copies.index(holder)
        current.relayed_returns.append(Relayed(owner, holder, values, copy))
        if _supplier(copies, owner, grid) == holder:
            current.relayed_supplies.append(Relayed(holder, owner, values, copy))
