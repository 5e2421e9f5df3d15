"""Sends each token-expert pair to the rank that computes it, and brings the result back. No pair is dropped."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from k3train.kernels.reference.experts import count, inverse_permutation, permute
from k3train.kernels.registry import ops
from k3train.model.moe import Experts, TokenDispatcher
from k3train.parallel.activations.offload import read_later
from k3train.parallel.activations.recompute import once
from k3train.parallel.activations.saved_tensors import derived
from k3train.parallel.all_to_all import Transport, start_exchange
from k3train.parallel.expert.plan import balanced_quota, home_quota, overlap
from k3train.parallel.expert.replication import ExpertReplicas
from k3train.parallel.group import Group


def _sorted_by(keys: Tensor, sizes: Tensor, total: int) -> Tensor:
    """For `total` rows in runs of `sizes` [a, b]: the stable permutation that orders them by `keys` [b]."""
    return keys.repeat(len(sizes)).repeat_interleave(sizes.flatten(), output_size=total).argsort(stable=True)


class ExpertParallel(TokenDispatcher):
    def __init__(self, group: Group, experts: int, *, balanced: bool, transport: Transport | None = None) -> None:
        self._group = group
        self._experts = experts
        self._balanced = balanced
        self._transport = transport or group
        self._computed = self._routed = 0

    def take_load(self) -> float:
        """The pairs computed here in training since the last call, over the mean of the ranks."""
        load = self._computed / max(self._routed, 1)
        self._computed = 0
        self._routed = 0
        return load

    def _plan(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor, Callable[[], Tensor]]:
        """The pairs that leave for, arrive from and are computed by each rank, [rank, expert]; and the host's copy."""
        ranks = self._group.size
        me = self._group.rank
        wanted = self._group.stack(count(ids, self._experts))  # [source rank, expert]
        quota = (balanced_quota if self._balanced else home_quota)(wanted.sum(0), ranks)  # [computing rank, expert]
        # An expert's pairs stand in line by source rank, and the computing ranks take them from the line in turn.
        wanted_ends = wanted.cumsum(0)
        quota_ends = quota.cumsum(0)
        leaving = overlap(wanted_ends[me], wanted[me], quota_ends, quota)
        arriving = overlap(wanted_ends, wanted, quota_ends[me], quota[me])
        sizes = torch.cat([leaving.sum(1, keepdim=True), arriving.sum(1, keepdim=True), quota], 1)
        return leaving, arriving, quota, read_later(sizes)

    def start(
        self, project: Callable[[], Tensor], ids: Tensor, weights: Tensor, experts: Experts
    ) -> Callable[[], Tensor]:
        ranks = self._group.size
        me = self._group.rank
        leaving, arriving, quota, read_plan = once(lambda: self._plan(ids))
        order = ids.flatten().argsort(stable=True)
        if self._balanced:
            order = order[_sorted_by(torch.arange(ranks, device=order.device), leaving.T, len(order))]
        inverse = inverse_permutation(order)
        latent = project()
        spread = ops.permute(latent, order, inverse)
        # NCCL takes the sizes of an exchange from the host. While they get there, the device has the work above.
        plan = read_plan()
        send = plan[:, 0].tolist()
        receive = plan[:, 1].tolist()
        if experts.training:
            self._computed, self._routed = self._computed + sum(receive), self._routed + ids.numel()

        wait = start_exchange(self._transport, spread, send, receive)
        # Apart from the rows: joining the two and parting them again would copy every row twice more.
        wait_for_weights = start_exchange(self._transport, permute(weights.flatten(), order, inverse), send, receive)

        each = self._experts // ranks
        own = torch.arange(me * each, (me + 1) * each)
        loan = None
        if self._balanced:
            loan = ExpertReplicas(plan[:, 2:], me, self._transport, latent.device)
            own = torch.cat([own, loan.borrowed])
        slots = own.to(latent.device, non_blocking=True)
        slot_of = torch.zeros_like(quota[0]).scatter_(0, slots, torch.arange(len(slots), device=slots.device))
        by_slot = _sorted_by(slot_of, arriving, sum(receive))
        by_source = inverse_permutation(by_slot)

        def dispatch_again(latent: Tensor) -> Tensor:
            arrived = start_exchange(self._transport, ops.permute(latent, order, inverse), send, receive)()
            return ops.permute(arrived, by_slot, by_source)

        def finish() -> Tensor:
            # One name for all, so that each of these large tensors is freed as soon as the next is made.
            rows = derived("dispatch", ops.permute(wait(), by_slot, by_source), dispatch_again, latent)
            rows = experts(rows, permute(wait_for_weights(), by_slot, by_source), quota[me, slots], loan)
            rows = ops.permute(rows, by_source, by_slot)
            rows = start_exchange(self._transport, rows, receive, send)()
            return ops.combine(rows, order, inverse, ids.shape[1])

        return finish
