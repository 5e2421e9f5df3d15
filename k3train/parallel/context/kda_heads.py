"""KDA under context parallelism for short segments, by exchanging tokens for heads as Ulysses does for MLA.

An all-to-all gives each rank whole sequences of some heads, and another returns their outputs. Unlike `StateScan`, it
scans nothing at twice the width. But its messages grow with the length, and so does the scan's serial part.
"""

from __future__ import annotations

import torch
from torch import Tensor

from k3train.config.context_methods import is_short_kda_segment
from k3train.kernels.documents import Documents
from k3train.model.kda import Decay, InnerKDA
from k3train.parallel.all_to_all import start_exchange
from k3train.parallel.context.kda import StateScan
from k3train.parallel.context.segments import segments_in_order
from k3train.parallel.sequence_layout import segments_by_rank


class HeadExchange(StateScan):
    """KDA over a context-parallel group whose size divides this rank's heads. Long segments go to `StateScan`."""

    def __call__(
        self,
        inputs: list[Tensor],
        weights: list[Tensor],
        forget: Tensor,
        write: Tensor,
        decay: Decay,
        documents: Documents,
    ) -> Tensor:
        if not is_short_kda_segment(write.shape[1] // 2, decay.dt_bias.shape[1]):
            return super().__call__(inputs, weights, forget, write, decay, documents)
        *inputs, forget, write = self._to_heads([*inputs, forget, write])
        *weights, dt_bias, A_log = (
            x.chunk(self._group.size)[self._group.rank] for x in (*weights, decay.dt_bias, decay.A_log)
        )
        own_decay = Decay(dt_bias, A_log, decay.lower_bound)
        return self._to_tokens(InnerKDA.__call__(self, inputs, weights, forget, write, own_decay, documents))

    def _all_to_all(self, x: Tensor) -> Tensor:
        one_each = [1] * self._group.size
        return start_exchange(self._group, x, one_each, one_each)()

    def _to_heads(self, tensors: list[Tensor]) -> list[Tensor]:
        """Turns each of `tensors` [B, T / cp, C] into [B, T, C / cp], with one message to each rank."""
        by_rank = [x.unflatten(-1, (self._group.size, -1)).movedim(-2, 0) for x in tensors]
        arrived = self._all_to_all(torch.cat(by_rank, -1)).unflatten(2, (2, -1))
        return list(torch.cat(segments_in_order(arrived), 1).split([x.shape[-1] for x in by_rank], -1))

    def _to_tokens(self, output: Tensor) -> Tensor:
        """Turns `output` [B, T, H / cp, D] into [B, T / cp, H, D]."""
        ranks = self._group.size
        segments = output.chunk(2 * ranks, 1)
        leaving = torch.stack([segments[n] for n in segments_by_rank(ranks)]).unflatten(0, (ranks, 2))
        # From [cp, 2, B, L, H / cp, D].
        return self._all_to_all(leaving).permute(2, 1, 3, 0, 4, 5).flatten(3, 4).flatten(1, 2)
