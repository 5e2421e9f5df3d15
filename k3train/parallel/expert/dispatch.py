"""Sends each token to the ranks that compute its experts, and brings back the sum of their results.

A token crosses the network once for each node that needs it, to the rank with its sender's index in that node. That
rank sends it once to each rank of the node that needs it, where it is copied for each expert. The results return the
same way, and are summed at each of those three points. No token-expert *pair* is dropped: there is no capacity limit.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from k3train.kernels.reference.permute import RowMap
from k3train.kernels.registry import ops
from k3train.model.moe import Experts, TokenDispatcher
from k3train.parallel.activations.recompute import once
from k3train.parallel.activations.saved_tensors import active_manager, mark_recomputable
from k3train.parallel.all_to_all import Transport
from k3train.parallel.expert.deepep import DeepEP, DeepEPHop
from k3train.parallel.expert.hop import AllToAllHop, Hop, as_choices, slots_among
from k3train.parallel.expert.plan import Placement, Sizes, plan_dispatch
from k3train.parallel.expert.repeat import RepeatedDispatch
from k3train.parallel.expert.replication import ExpertReplicas
from k3train.parallel.group import Group


class ExpertParallel(TokenDispatcher):
    """The token dispatcher for an expert-parallel `group` that holds `experts` experts in all.

    Args:
        balanced: Whether a node's ranks all compute the same number of pairs, with temporary copies (replicas) of each
            other's experts where needed.
        nodes: The ranks of `group` at this rank's index in every node, and those in its own node. Without them, the
            group counts as one node.
        transport: Does the all-to-alls within the node, in place of its group.
        deepep: Sends the tokens in training, in place of the all-to-alls.
    """

    def __init__(
        self,
        group: Group,
        experts: int,
        *,
        balanced: bool,
        nodes: tuple[Group, Group] | None = None,
        transport: Transport | None = None,
        deepep: DeepEP | None = None,
    ) -> None:
        self._group = group
        self._across_nodes, in_node = nodes or (group, group)
        self._in_node = transport or in_node
        self._deepep = deepep
        self._placement = Placement(
            experts, group.size // in_node.size, in_node.size, group.rank, balanced and in_node.size > 1
        )
        self._computed = 0  # Pairs that this rank's experts have computed.
        self._routed = 0  # Pairs that this rank's tokens have made, which is the same on every rank.

    def take_load(self) -> float:
        """Returns the pairs computed here in training since the last call, over the mean of the ranks."""
        load = self._computed / max(self._routed, 1)
        self._computed = 0
        self._routed = 0
        return load

    def _hops(self, sizes: Sizes, tokens: int, training: bool) -> list[Hop]:
        """Returns the hops that take a token from its own rank to the ranks that compute it."""
        placement = self._placement
        # Only in training do all ranks have the same number of tokens, and so agree on whether DeepEP has room.
        if self._deepep and training and tokens <= self._deepep.most_tokens:
            return [DeepEPHop(self._deepep, placement)]
        node_slots = placement.node_slots
        hops: list[Hop] = []
        if placement.nodes > 1:
            hops.append(AllToAllHop(self._across_nodes, range(placement.nodes * node_slots), sizes.across_nodes))
        if placement.node_ranks > 1:
            first = placement.node * node_slots
            hops.append(AllToAllHop(self._in_node, range(first, first + node_slots), sizes.in_node))
        return hops

    def start(
        self, project: Callable[[], Tensor], ids: Tensor, weights: Tensor, experts: Experts
    ) -> Callable[[], Tensor]:
        placement = self._placement
        # Under activation checkpointing, `once` gives the recomputation the forward pass's plan.
        slots, read_sizes = once(lambda: plan_dispatch(ids, placement, self._group))
        # NCCL takes the sizes of an all-to-all from the host. This keeps the device busy while they are copied there.
        latent = project()
        choices = as_choices(weights, slots)
        sizes = read_sizes()
        hops = self._hops(sizes, len(latent), experts.training)
        under_way = [hops[0].start(latent, choices)]

        # The pairs for each of this rank's own experts, and then for each replica.
        counts = [sizes.quota[placement.local_rank].view(placement.node_ranks, -1)[placement.local_rank]]
        replicas = None
        if placement.balanced:
            replicas = ExpertReplicas(sizes.quota, placement.local_rank, self._in_node, latent.device)
            counts.append(replicas.counts)
        pairs = [int(part.sum()) for part in counts]
        if experts.training and not experts.activations.is_recomputing():
            self._computed += sum(pairs)
            self._routed += ids.numel()

        def finish() -> Tensor:
            # One name for all, so that each of these large tensors is freed as soon as the next is made.
            rows: Any
            rows, choices = under_way.pop()()
            for hop in hops[1:]:
                rows, choices = hop.start(rows, choices)()
            by_slot, pair_weights = self._sort_by_slot(choices, sum(pairs))
            rows = ops.spread(rows, by_slot, pairs[0] if replicas else None)
            repeated = RepeatedDispatch(hops, by_slot)
            mark_recomputable("dispatch", rows[0], repeated.finish)  # Its storage has the replicas' rows too.
            on_device = [part.to(latent.device, non_blocking=True) for part in counts]
            rows = experts(rows, pair_weights.split(pairs), on_device, replicas)
            rows = ops.collect(rows, by_slot)
            repeats = _repeats_dispatch()
            prefetch = _prefetcher(repeated if repeats else None, replicas)
            for hop in reversed(hops):
                rows = hop.send_back(rows, prefetch)
            return repeated.save_tokens(rows, latent) if repeats else rows

        return finish

    def _sort_by_slot(self, choices: Tensor, pairs: int) -> tuple[RowMap, Tensor]:
        """Returns the map from the rows that have arrived to this rank's `pairs` in slot order, and their weights."""
        first = self._placement.rank * self._placement.rank_slots
        slots = slots_among(choices, range(first, first + self._placement.rank_slots))
        chosen = slots.shape[1]
        order = slots.flatten().argsort(stable=True)[:pairs]
        sources = order // chosen
        # No weight is picked twice, so the gradient is exact although it is added with atomics.
        weights = choices.flatten().index_select(0, (order + sources * chosen).int())
        return RowMap.of(sources, len(choices)), weights


def _repeats_dispatch() -> bool:
    """Returns whether the pass under way drops the dispatched rows, so that its backward pass must send them again."""
    manager = active_manager()
    return manager is not None and torch.is_grad_enabled() and manager.memory.policy("dispatch") == "recompute"


def _prefetcher(repeated: RepeatedDispatch | None, replicas: ExpertReplicas | None) -> Callable[[], None]:
    """Returns the call that starts, behind each of the gradient's hops, what the experts' backward pass will need."""
    repeated_if_needed = weakref.ref(repeated) if repeated else lambda: None

    def prefetch() -> None:
        if needed := repeated_if_needed():
            needed.start_next_hop()
        if replicas:
            replicas.prefetch()

    return prefetch
