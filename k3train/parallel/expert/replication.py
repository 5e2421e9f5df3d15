"""Temporary replicas of busy experts, on the ranks that take over some of their tokens (``balanced_experts``).

The replicas exist only while their layer computes: they are freed after the forward pass and fetched again for the
backward pass. So all layers and micro-batches share the same spare memory, at most the size of one rank's experts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from k3train.parallel.activations.saved_tensors import active_manager
from k3train.parallel.all_to_all import Transport, start_exchange


class ExpertReplicas:
    """One MoE layer's all-to-all of expert weights, for one micro-batch.

    `quota` [ranks, E], on the host, says how many of each expert's token-expert pairs each rank computes. `experts` has
    the ids of the other ranks' experts that this rank computes with, and `rows` the number of their pairs.
    """

    def __init__(self, quota: Tensor, rank: int, transport: Transport, device: torch.device) -> None:
        ranks = len(quota)
        # The pairs that are computed away from their expert's owner: [computing rank, owner, the owner's expert].
        remote = quota.view(ranks, ranks, -1) * (1 - torch.eye(ranks, dtype=quota.dtype))[..., None]
        self.experts = remote[rank].flatten().nonzero()[:, 0]
        self.rows = int(remote[rank].sum())
        self._sent_experts = remote[:, rank].nonzero()[:, 1].to(device, non_blocking=True)
        self._send_sizes = remote[:, rank].count_nonzero(1).tolist()
        self._receive_sizes = remote[rank].count_nonzero(1).tolist()
        self._transport = transport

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
                for copy, stack in zip(copies, stacks, strict=True):
                    manager.recompute_from(copy, lambda stack: self._send(stack)(), stack)
            return copies

        return wait

    def _send(self, stack: Tensor) -> Callable[[], Tensor]:
        weights = stack.index_select(0, self._sent_experts)
        return start_exchange(self._transport, weights, self._send_sizes, self._receive_sizes)
