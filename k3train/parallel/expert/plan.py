"""Decides where each token-expert pair is computed, and counts the rows of the all-to-alls that take it there.

A rank has a *slot* for each of its own experts and, if the experts are balanced, one for each expert of the rank that
it borrows from. The slots of all ranks are numbered in the ranks' order, so a pair's slot also tells its rank and node.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from k3train.kernels.reference.permute import count, inverse_permutation
from k3train.parallel.activations.offload import read_later
from k3train.parallel.expert.quota import balanced_quota, home_quota, overlap
from k3train.parallel.group import Group


@dataclass(frozen=True)
class Placement:
    """How `experts` experts lie on `nodes` nodes of `node_ranks` ranks each, as seen from the group's rank `rank`."""

    experts: int
    nodes: int
    node_ranks: int
    rank: int
    balanced: bool

    @property
    def node(self) -> int:
        return self.rank // self.node_ranks

    @property
    def local_rank(self) -> int:
        return self.rank % self.node_ranks

    @property
    def rank_experts(self) -> int:
        return self.experts // (self.nodes * self.node_ranks)

    @property
    def rank_slots(self) -> int:
        return self.rank_experts * (2 if self.balanced else 1)

    @property
    def node_slots(self) -> int:
        return self.rank_slots * self.node_ranks


class Splits(NamedTuple):
    """The rows that this rank sends to each peer in an all-to-all, and receives from it."""

    send: list[int]
    receive: list[int]


class Sizes(NamedTuple):
    """What the host must know of one dispatch."""

    across_nodes: Splits
    in_node: Splits
    quota: Tensor  # [node's rank, node's expert]: the pairs that each computes.


class Plan(NamedTuple):
    slots: Tensor  # [tokens, k]: where each of this rank's pairs is computed.
    read_sizes: Callable[[], Sizes]  # Its first call waits for a copy to the host.


def distinct(peers: Tensor, filler: int) -> Tensor:
    """Returns each row of `peers` sorted, with `filler` in place of its repeats."""
    peers = peers.sort(dim=1).values
    peers[:, 1:].masked_fill_(peers[:, 1:] == peers[:, :-1], filler)
    return peers


def plan_dispatch(ids: Tensor, placement: Placement, group: Group) -> Plan:
    """Plans the dispatch of this rank's tokens to their experts `ids` [tokens, k]. All of `group` call it together."""
    nodes = placement.nodes
    node_ranks = placement.node_ranks
    ids = ids.int()
    pairs = count(ids, placement.experts)
    if placement.balanced:
        # A token's rows depend on the quota, and the quota on every rank's pairs. So it takes two all-gathers.
        wanted = group.stack(pairs)
        quotas = balanced_quota(wanted.sum(0).view(nodes, -1), node_ranks)
        slots = _balanced_slots(ids, wanted, quotas, placement)
        rows = group.stack(count_rows(slots, placement))
        quota = quotas[placement.node]
    else:
        slots = ids
        table = group.stack(torch.cat([pairs, count_rows(slots, placement)]))
        wanted, rows = table.tensor_split([placement.experts], 1)
        quota = home_quota(wanted.unflatten(1, (nodes, -1))[:, placement.node].sum(0), node_ranks)

    to_nodes, to_ranks = rows.unflatten(0, (nodes, node_ranks)).tensor_split([nodes], 2)
    # A row enters a node at its sender's local rank, which passes it on: [that rank, the rank that computes it].
    in_node = to_ranks.unflatten(2, (nodes, node_ranks))[:, :, placement.node].sum(0)
    local = placement.local_rank
    splits = [to_nodes[placement.node, local], to_nodes[:, local, placement.node], in_node[local], in_node[:, local]]
    read = read_later(torch.cat([*splits, quota.flatten()]))
    lengths = [nodes, nodes, node_ranks, node_ranks, quota.numel()]

    @functools.cache
    def read_sizes() -> Sizes:
        *on_host, quota = read().split(lengths)
        lists = [part.tolist() for part in on_host]
        return Sizes(Splits(*lists[:2]), Splits(*lists[2:]), quota.view(node_ranks, -1))

    return Plan(slots, read_sizes)


def count_rows(slots: Tensor, placement: Placement) -> Tensor:
    """Returns how many of this rank's tokens go to each node, and then how many go to each rank."""
    ranks = placement.nodes * placement.node_ranks
    counts = [
        count(distinct(slots // span, peers), peers + 1)[:peers]
        for span, peers in ((placement.node_slots, placement.nodes), (placement.rank_slots, ranks))
    ]
    return torch.cat(counts)


def _balanced_slots(ids: Tensor, wanted: Tensor, quotas: Tensor, placement: Placement) -> Tensor:
    """Returns each pair's slot, given `wanted` [source rank, expert] and `quotas` [node, its rank, its expert]."""
    each = placement.rank_experts
    quota = quotas.mT.flatten(0, 1)  # [expert, node's rank]
    # An expert's pairs are ordered by source rank, and the node's ranks take consecutive ranges of them.
    own_ends = wanted[: placement.rank + 1].sum(0)
    leaving = overlap(own_ends[:, None], wanted[placement.rank, :, None], quota.cumsum(1), quota)
    position = inverse_permutation(ids.flatten().argsort(stable=True)).view_as(ids)
    taker = torch.searchsorted(leaving.flatten().cumsum(0), position, right=True, out_int32=True) % placement.node_ranks
    home = ids // each
    rank = home - home % placement.node_ranks + taker
    return (2 * rank + (rank != home)) * each + ids % each
