"""Sends each token-expert pair to the rank that computes it by all-to-all, and brings the result back.

A *pair* is one token with one of its top-k experts, and is one row of the all-to-all. No pair is dropped: there is no
capacity limit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from k3train.kernels.reference.permute import count, inverse_permutation, permute
from k3train.kernels.registry import ops
from k3train.model.moe import Experts, TokenDispatcher
from k3train.parallel.activations.offload import read_later
from k3train.parallel.activations.recompute import once
from k3train.parallel.activations.saved_tensors import mark_recomputable
from k3train.parallel.all_to_all import Transport, start_exchange
from k3train.parallel.expert.plan import balanced_quota, home_quota, overlap
from k3train.parallel.expert.replication import ExpertReplicas
from k3train.parallel.group import Group


def _sorted_by(keys: Tensor, sizes: Tensor, total: int) -> Tensor:
    """Returns the stable permutation that sorts `total` rows by their keys.

    The rows come in consecutive runs, whose lengths are `sizes` [a, b] in row-major order. All rows of run (i, j) have
    the key ``keys[j]``.
    """
    return keys.repeat(len(sizes)).repeat_interleave(sizes.flatten(), output_size=total).argsort(stable=True)


class _Plan(NamedTuple):
    """The numbers of pairs in one dispatch. The tensors are [rank, expert], on the device."""

    leaving: Tensor  # That this rank sends to each rank.
    arriving: Tensor  # That this rank receives from each rank.
    quota: Tensor  # That each rank computes.
    # Waits for a copy on the host, [rank, 2 + experts]: the row sums of `leaving` and `arriving`, and then `quota`.
    read_sizes: Callable[[], Tensor]


class ExpertParallel(TokenDispatcher):
    """The token dispatcher for an expert-parallel `group` that holds `experts` experts in all.

    If `balanced`, every rank computes the same number of pairs, with temporary copies (replicas) of other ranks'
    experts where needed. `transport` does the all-to-alls, and is the group itself by default.
    """

    def __init__(self, group: Group, experts: int, *, balanced: bool, transport: Transport | None = None) -> None:
        self._group = group
        self._experts = experts
        self._balanced = balanced
        self._transport = transport or group
        self._computed = 0  # Pairs that this rank's experts have computed.
        self._routed = 0  # Pairs that this rank's tokens have made, which is the same on every rank.

    def take_load(self) -> float:
        """Returns the pairs computed here in training since the last call, over the mean of the ranks."""
        load = self._computed / max(self._routed, 1)
        self._computed = 0
        self._routed = 0
        return load

    def _plan(self, ids: Tensor) -> _Plan:
        """All-gathers the ranks' counts for each expert, and decides where this rank's pairs go."""
        ranks = self._group.size
        rank = self._group.rank
        wanted = self._group.stack(count(ids, self._experts))  # [source rank, expert]
        assign = balanced_quota if self._balanced else home_quota
        quota = assign(wanted.sum(0), ranks)  # [computing rank, expert]
        # An expert's pairs are ordered by source rank, and the computing ranks take consecutive ranges of them.
        wanted_ends = wanted.cumsum(0)
        quota_ends = quota.cumsum(0)
        leaving = overlap(wanted_ends[rank], wanted[rank], quota_ends, quota)
        arriving = overlap(wanted_ends, wanted, quota_ends[rank], quota[rank])
        sizes = torch.cat([leaving.sum(1, keepdim=True), arriving.sum(1, keepdim=True), quota], 1)
        return _Plan(leaving, arriving, quota, read_later(sizes))

    def start(
        self, project: Callable[[], Tensor], ids: Tensor, weights: Tensor, experts: Experts
    ) -> Callable[[], Tensor]:
        ranks = self._group.size
        rank = self._group.rank
        # Under activation checkpointing, `once` gives the recomputation the forward pass's plan.
        leaving, arriving, quota, read_sizes = once(lambda: self._plan(ids))
        # Sort the pairs by the rank that computes them. Without balancing, sorting by expert does that.
        order = ids.flatten().argsort(stable=True)
        if self._balanced:
            order = order[_sorted_by(torch.arange(ranks, device=order.device), leaving.T, len(order))]
        inverse = inverse_permutation(order)
        latent = project()
        outgoing = ops.permute(latent, order, inverse)
        # NCCL takes the sizes of an all-to-all from the host. The work above keeps the device busy while they are
        # copied there.
        sizes = read_sizes()
        send = sizes[:, 0].tolist()
        receive = sizes[:, 1].tolist()
        if experts.training and not experts.activations.is_recomputing():
            self._computed += sum(receive)
            self._routed += ids.numel()

        wait = start_exchange(self._transport, outgoing, send, receive)
        # The routing weights have their own all-to-all. Joining them to the rows would copy every row twice more.
        wait_for_weights = start_exchange(self._transport, permute(weights.flatten(), order, inverse), send, receive)

        # Rows arrive by source rank and must be sorted by slot: this rank's own experts, and then the replicas.
        experts_per_rank = self._experts // ranks
        expert_ids = torch.arange(rank * experts_per_rank, (rank + 1) * experts_per_rank)
        replicas = None
        if self._balanced:
            replicas = ExpertReplicas(sizes[:, 2:], rank, self._transport, latent.device)
            expert_ids = torch.cat([expert_ids, replicas.experts])
        slots = expert_ids.to(latent.device, non_blocking=True)
        slot_of = torch.zeros_like(quota[0]).scatter_(0, slots, torch.arange(len(slots), device=slots.device))
        by_slot = _sorted_by(slot_of, arriving, sum(receive))
        by_source = inverse_permutation(by_slot)

        # Under memory.dispatch=recompute, the backward pass calls this in place of saving the dispatched rows.
        def dispatch_again(latent: Tensor) -> Tensor:
            arrived = start_exchange(self._transport, ops.permute(latent, order, inverse), send, receive)()
            return ops.permute(arrived, by_slot, by_source)

        def finish() -> Tensor:
            # One name for all, so that each of these large tensors is freed as soon as the next is made.
            rows = mark_recomputable("dispatch", ops.permute(wait(), by_slot, by_source), dispatch_again, latent)
            rows = experts(rows, permute(wait_for_weights(), by_slot, by_source), quota[rank, slots], replicas)
            rows = ops.permute(rows, by_source, by_slot)
            rows = start_exchange(self._transport, rows, receive, send)()
            return ops.combine(rows, order, inverse, ids.shape[1])

        return finish
