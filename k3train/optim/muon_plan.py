"""Assigns Muon's orthogonalizations to ranks. Every rank computes the same plan from the layout, without messages.

Terms:
    unit: The rows that must be orthogonalized together: a head, an expert or a whole matrix.
    job: A range of whole units of one weight.
    holder: A rank whose shard overlaps a job. Holders with the same slice are replicas of each other.
    owner: The holder that orthogonalizes a job. It fetches the momentum and returns the update to every holder.
    round: The jobs that are exchanged and computed together. `ROUND_VALUES` bounds a round's temporaries.
    relay: A third rank that forwards the messages between a holder and an owner. `RankGrid` chooses it.
    pool: Jobs with the same holders, in weights that are sharded alike.

The owner is the least busy holder, so each unit is computed once, and a job that one rank holds whole is never sent.
Weights that are sharded alike are planned together, so the cost grows with ranks plus jobs, not with their product.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from k3train.parallel.rank_grid import RankGrid

# The most values that a rank supplies, assembles or takes back in a round, unless one unit alone is larger.
ROUND_VALUES = 1 << 26


@dataclass(frozen=True)
class MuonJob:
    """Rows (or experts) `start` to `stop` of the weight `name`.

    `rows` is the weight's `muon_blocks`: the numbers of rows in the blocks of one unit, each orthogonalized separately.
    """

    name: str
    start: int
    stop: int
    rows: tuple[int, ...]


@dataclass(frozen=True)
class Transfer:
    """One holder's slice of a job, sent between that holder and the job's owner."""

    job: MuonJob
    peer: int  # The rank at the other end.
    offset: tuple[int, ...]  # Within the whole weight.
    size: tuple[int, ...]
    replica: int  # The holder's index among the ranks with this slice.
    relay: int | None  # The rank through which it travels, unless it goes directly.

    @property
    def neighbour(self) -> int:
        """The rank to which this rank sends it, or from which it receives it: the relay or else the peer."""
        return self.peer if self.relay is None else self.relay

    @property
    def values(self) -> int:
        return math.prod(self.size)


@dataclass(frozen=True)
class Relayed:
    """A transfer between two other ranks, as its relay sees it."""

    source: int
    target: int
    values: int
    replica: int


@dataclass
class Round:
    """One rank's part in a round. All ranks list transfers in the order of the jobs. One to itself is a local copy."""

    owned: list[MuonJob] = field(default_factory=list)  # The jobs that this rank orthogonalizes.
    supplies: list[Transfer] = field(default_factory=list)  # Momentum that this rank gives to owners.
    fetches: list[Transfer] = field(default_factory=list)  # Momentum that it takes, as an owner.
    returns: list[Transfer] = field(default_factory=list)  # Updates that it gives, as an owner, to every holder.
    updates: list[Transfer] = field(default_factory=list)  # Updates that it takes.
    relayed_supplies: list[Relayed] = field(default_factory=list)
    relayed_returns: list[Relayed] = field(default_factory=list)
    waves: int = 1  # The updates are returned in this many parts, so a large one goes to a few replicas at a time.


class _JobSize(NamedTuple):
    """The extent of one job, which is the same in each weight of a pool."""

    start: int
    stop: int
    returned: int  # The values that its owner sends back, counting every replica.
    largest_slice: int  # The most values that one holder has of it.


@dataclass
class _JobPool:
    """A range of units that the same ranks hold, in each of the weights `names`, which are sharded alike."""

    names: list[str]
    rows: tuple[int, ...]
    shape: list[int]
    job_edges: list[int]  # The rows at which its jobs start, and the row at which the last one stops.
    holders: np.ndarray
    slices: np.ndarray  # Each holder's slice, as [holders, dimensions, 2].

    @property
    def cost_of_a_row(self) -> int:
        """An estimate of the Newton-Schulz arithmetic for one row, or for one expert of a stack."""
        return math.prod(self.shape[1:]) * min(max(self.rows), self.shape[-1])

    def job_sizes(self, replica_count: int) -> list[_JobSize]:
        row_values = math.prod(self.shape[1:])
        most_rows, *other_sides = np.diff(self.slices)[..., 0].max(0).tolist()
        return [
            _JobSize(
                start,
                stop,
                returned=(stop - start) * row_values * replica_count,
                largest_slice=min(stop - start, most_rows) * math.prod(other_sides),
            )
            for start, stop in itertools.pairwise(self.job_edges)
        ]

    @cached_property
    def replicas(self) -> dict[tuple[int, ...], list[int]]:
        """The holders of each slice, keyed by the slice's bounds: start, stop, start, stop and so on."""
        found = defaultdict(list)
        for holder, bounds in zip(
            self.holders.tolist(), self.slices.reshape(len(self.slices), -1).tolist(), strict=True
        ):
            found[tuple(bounds)].append(holder)
        return found


def _pools(names: list[str], slices: np.ndarray, rows: tuple[int, ...]) -> Iterator[_JobPool]:
    """Divides weights that are sharded alike into ranges of units with the same holders, and each range into jobs."""
    shape = slices[..., 1].max(0).tolist()
    unit_rows = 1 if len(shape) == 3 else sum(rows)  # In a stack of experts, dimension 0 counts experts.
    nonempty = np.flatnonzero((slices[..., 1] > slices[..., 0]).all(1))
    starts, stops = slices[nonempty, 0].T
    first_units = starts // unit_rows
    end_units = -(-stops // unit_rows)
    # The set of holders can change only on either side of a unit in which a shard starts or stops.
    edges = np.unique(np.concatenate([first_units, end_units, -(-starts // unit_rows), stops // unit_rows]))
    holders_by_range: list[list[int]] = [[] for _ in edges[1:]]
    spans = np.searchsorted(edges, [first_units, end_units]).tolist()
    for rank, first, last in zip(nonempty.tolist(), *spans, strict=True):
        for holders in holders_by_range[first:last]:
            holders.append(rank)
    units_per_round = max(1, ROUND_VALUES // (unit_rows * math.prod(shape[1:])))
    for (first, last), holders in zip(itertools.pairwise(edges.tolist()), holders_by_range, strict=True):
        units = last - first
        # A job for each holder, or more if those would not fit in a round.
        jobs = min(units, max(len(holders), -(-units // units_per_round)))
        job_edges = [(first + units * index // jobs) * unit_rows for index in range(jobs + 1)]
        yield _JobPool(names, rows, shape, job_edges, np.array(holders), slices[holders])


def _sharded_alike(slices: Mapping[str, np.ndarray], rows: Mapping[str, tuple[int, ...]]) -> list[list[str]]:
    """Groups the weights that have the same slices and the same blocks. Many share one array, which is read once."""
    contents = {key: array.tobytes() for key, array in {id(array): array for array in slices.values()}.items()}
    alike = defaultdict(list)
    for name, blocks in rows.items():
        alike[contents[id(slices[name])], blocks].append(name)
    return list(alike.values())


def _first_round_with_room(used: int, values: int) -> int:
    """Returns the first round in which a rank has room for `values` more.

    `used` is the rank's position in its rounds laid end to end: the earlier rounds count as full.
    """
    current, used_of_current = divmod(used, ROUND_VALUES)
    return current if used_of_current + min(values, ROUND_VALUES) <= ROUND_VALUES else current + 1


def _used_after(used: int, round_index: int, values: int) -> int:
    """Returns `used` after a rank has taken on `values` in that round."""
    return max(used, round_index * ROUND_VALUES) + min(values, ROUND_VALUES)


def plan_rounds(
    slices: Mapping[str, np.ndarray], rows: Mapping[str, tuple[int, ...]], rank: int
) -> tuple[list[Round], np.ndarray]:
    """Returns the rounds of `rank`, and the amount of arithmetic that each of the stage's ranks gets.

    `slices` has every rank's slice of each weight, as `ParallelModel.slices` does. `rows` has the `muon_blocks` of the
    weights that Muon updates.
    """
    ranks = len(next(iter(slices.values())))
    pools = [pool for names in _sharded_alike(slices, rows) for pool in _pools(names, slices[names[0]], rows[names[0]])]
    # Jobs without a choice of owner go first, then the costliest.
    pools.sort(key=lambda pool: (len(pool.holders) > 1, (pool.job_edges[0] - pool.job_edges[1]) * pool.cost_of_a_row))

    grid = RankGrid.of(ranks)
    own_row = grid.row(rank)
    work = [0] * ranks
    # How much of its rounds each rank has used, as an owner and as a holder. See `_first_round_with_room`.
    as_owner = [0] * ranks
    as_holder = np.zeros(ranks, np.int64)
    rounds: dict[int, Round] = defaultdict(Round)
    for pool in pools:
        holders_by_work = [(work[holder], holder) for holder in pool.holders.tolist()]
        heapq.heapify(holders_by_work)
        held = int(as_holder[pool.holders].max())
        cost = pool.cost_of_a_row
        replica_count = int((pool.slices == pool.slices[0]).all((1, 2)).sum())
        # This rank's slice as (start, stop, start, stop, …). It is empty if this rank is not a holder.
        own_bounds = tuple(pool.slices[pool.holders == rank].flatten().tolist())
        # The holders for which this rank is the relay, whenever another rank of its row is the owner.
        in_own_column = (pool.holders - rank) % grid.width == 0
        relayed_holders = [
            index for index in np.flatnonzero(in_own_column).tolist() if int(pool.holders[index]) not in own_row
        ]
        sizes = pool.job_sizes(replica_count)
        for name, (start, stop, returned, largest_slice) in itertools.product(pool.names, sizes):
            owner = holders_by_work[0][1]
            work[owner] += (stop - start) * cost
            heapq.heapreplace(holders_by_work, (work[owner], owner))
            round_index = max(
                _first_round_with_room(as_owner[owner], returned), _first_round_with_room(held, largest_slice)
            )
            as_owner[owner] = _used_after(as_owner[owner], round_index, returned)
            held = _used_after(held, round_index, largest_slice)
            current = rounds[round_index]
            if returned > ROUND_VALUES:
                replicas_per_wave = max(1, ROUND_VALUES * replica_count // returned)
                current.waves = max(current.waves, -(-replica_count // replicas_per_wave))
            if own_bounds:
                _add_transfers(current, MuonJob(name, start, stop, pool.rows), pool, grid, own_bounds, owner, rank)
            may_relay = relayed_holders and owner in own_row
            if may_relay and grid.relay(int(pool.holders[relayed_holders[0]]), owner) == rank:
                _add_relayed(current, MuonJob(name, start, stop, pool.rows), pool, grid, relayed_holders, owner)
        as_holder[pool.holders] = held
    return [rounds[round_index] for round_index in sorted(rounds)], np.array(work, np.float64)


def _part_in_job(bounds: tuple[int, ...], job: MuonJob) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the offset and the size of the part of a slice that lies within `job`."""
    starts = (max(bounds[0], job.start), *bounds[2::2])
    stops = (min(bounds[1], job.stop), *bounds[3::2])
    return starts, tuple(stop - start for start, stop in zip(starts, stops, strict=True))


def _supplier(holders: list[int], owner: int, grid: RankGrid) -> int:
    """Returns which of the replicas `holders` sends the momentum to `owner`: one in the nearest row of the grid.

    Its column is the one most like the owner's, so that the owners in a row do not all use the same relay.
    """
    if len(holders) == 1:
        return holders[0]
    width = grid.width
    # The width is a power of two, so the second key is the XOR of the two columns, which is 0 for the same column.
    return min(holders, key=lambda holder: (abs(holder // width - owner // width), (holder ^ owner) % width))


def _add_transfers(
    current: Round, job: MuonJob, pool: _JobPool, grid: RankGrid, own_bounds: tuple[int, ...], owner: int, rank: int
) -> None:
    """Adds the transfers of `job` for `rank`, which holds the slice `own_bounds` and may be the owner."""
    replicas = pool.replicas[own_bounds]
    own = Transfer(job, owner, *_part_in_job(own_bounds, job), replicas.index(rank), grid.relay(rank, owner))
    current.updates.append(own)
    if _supplier(replicas, owner, grid) == rank:
        current.supplies.append(own)
    if owner == rank:
        current.owned.append(job)
        for bounds, holders in pool.replicas.items():
            part = _part_in_job(bounds, job)
            transfers = [
                Transfer(job, holder, *part, replica, grid.relay(holder, rank))
                for replica, holder in enumerate(holders)
            ]
            current.returns += transfers
            current.fetches.append(transfers[holders.index(_supplier(holders, owner, grid))])


def _add_relayed(current: Round, job: MuonJob, pool: _JobPool, grid: RankGrid, indices: list[int], owner: int) -> None:
    """Adds the transfers that this rank relays, between `owner` and the pool's holders at `indices`."""
    slices = pool.slices[indices].reshape(len(indices), -1).tolist()
    for holder, bounds in zip(pool.holders[indices].tolist(), map(tuple, slices), strict=True):
        replicas = pool.replicas[bounds]
        values = math.prod(_part_in_job(bounds, job)[1])
        replica = replicas.index(holder)
        current.relayed_returns.append(Relayed(owner, holder, values, replica))
        if _supplier(replicas, owner, grid) == holder:
            current.relayed_supplies.append(Relayed(holder, owner, values, replica))
