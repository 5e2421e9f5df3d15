"""Temporary replicas of busy experts, on the ranks of their node that take over some tokens (``balanced_experts``).

The replicas exist only while their layer computes: they are freed after the forward pass and fetched again for the
backward pass. So all layers and micro-batches share the same spare memory, at most the size of one rank's experts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from k3train.parallel.activations.saved_tensors import active_manager
from k3train.parallel.all_to_all import Transport, start_exchange
from k3train.parallel.weight_gradients import add_to_gradient_rows


class ExpertReplicas:
    """One MoE layer's all-to-all of expert weights within a node, for one micro-batch.

    `quota` [node's rank, node's expert], on the host, says how many of each expert's token-expert pairs each rank
    computes. `counts` has that number for each replica that this rank computes with.
    """

    def __init__(self, quota: Tensor, rank: int, transport: Transport, device: torch.device) -> None:
        ranks = len(quota)
        # The pairs that are computed away from their expert's owner: [computing rank, owner, the owner's expert].
        remote = quota.view(ranks, ranks, -1) * (1 - torch.eye(ranks, dtype=quota.dtype))[..., None]
        self.counts = remote[rank][remote[rank] > 0]
        lent = remote[:, rank].nonzero()[:, 1]
        self._lent = lent.tolist()
        self._lent_on_device = lent.to(device, non_blocking=True)
        self._send_sizes = remote[:, rank].count_nonzero(1).tolist()
        self._receive_sizes = remote[rank].count_nonzero(1).tolist()
        self._transport = transport
        self._to_send_again: Sequence[Tensor] = ()
        self._under_way: dict[int, Callable[[], Tensor]] = {}  # The backward pass's, by the index of their stack.

    def start(self, stacks: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Starts an all-to-all for each of `stacks`, and returns a call that waits and gives the replicas.

        A stack is one weight matrix of all this rank's experts. A replica's gradient returns to its owner by the same
        all-to-all in reverse.
        """
        waits = [self._send(stack) for stack in stacks]

        def wait() -> list[Tensor]:
            copies = [wait_for_one() for wait_for_one in waits]
            # Autograd does not keep the replicas: the backward pass fetches them again.
            if manager := active_manager():
                self._to_send_again = stacks
                for index, copy in enumerate(copies):
                    manager.recompute_from(copy, partial(self._fetch_again, index))
            return copies

        return wait

    def prefetch(self) -> None:
        """Starts the backward pass's all-to-alls early, unless FSDP has freed the stacks.

        It has under ``zero3``, and between the uses of a layer that runs several times. That is so on all ranks alike.
        """
        if all(stack.untyped_storage().size() for stack in self._to_send_again):
            self._start_again()

    def _start_again(self) -> None:
        """Starts the all-to-alls for the backward pass, unless that has been done or the replicas were kept."""
        self._under_way |= {index: self._send(stack) for index, stack in enumerate(self._to_send_again)}
        self._to_send_again = ()

    def _fetch_again(self, index: int) -> Tensor:
        self._start_again()
        return self._under_way.pop(index)()

    def _send(self, stack: Tensor) -> Callable[[], Tensor]:
        weights = _SelectExperts.apply(stack, self._lent, self._lent_on_device)
        return start_exchange(self._transport, weights, self._send_sizes, self._receive_sizes)


class _SelectExperts(torch.autograd.Function):
    """Copies some `experts` of a stack. The backward pass adds to their rows of its gradient, and touches no others."""

    @staticmethod
    def forward(ctx: Any, stack: nn.Parameter, experts: list[int], experts_on_device: Tensor) -> Tensor:
        ctx.stack = stack
        ctx.experts = experts
        return stack.index_select(0, experts_on_device)

    @staticmethod
    def backward(ctx: Any, d_copies: Tensor) -> tuple[None, None, None]:
        add_to_gradient_rows(ctx.stack, ctx.experts, d_copies)
        return None, None, None
