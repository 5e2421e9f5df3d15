"""MLA under context parallelism by DeepSpeed's Ulysses.

An all-to-all turns all heads of this rank's tokens into some heads of all tokens, and another turns them back. This is
the one file that uses DeepSpeed's private `_SeqAllToAll`.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from k3train.config import ModelConfig
from k3train.kernels.documents import Documents
from k3train.kernels.registry import ops
from k3train.model.mla import InnerAttention
from k3train.parallel.comm_timer import waits
from k3train.parallel.context.segments import in_rank_order, in_sequence_order
from k3train.parallel.group import Group

_TOKEN_DIM = 1
_HEAD_DIM = 2


def import_deepspeed() -> Any:
    """Imports DeepSpeed. That takes seconds, so it is put off until a layout needs it."""
    import deepspeed
    import deepspeed.sequence.layer

    return deepspeed


@functools.cache
def _all_to_all() -> Any:
    deepspeed = import_deepspeed()
    # On a CPU it would otherwise spend a minute compiling an all-reduce that is not used.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist_init_required=False, verbose=False)
    return deepspeed.sequence.layer._SeqAllToAll.apply


class Ulysses(InnerAttention):
    """MLA's attention over a context-parallel `group`, whose size must divide this rank's heads."""

    def __init__(self, config: ModelConfig, group: Group) -> None:
        super().__init__(config)
        self._group = group

    def _exchange(self, x: Tensor, split: int, join: int) -> Tensor:
        """Scatters dimension `split` of `x` over the ranks and gathers dimension `join`. Both passes count as waits."""
        self._group.sent_bytes += x.nbytes - x.nbytes // self._group.size
        with waits:
            # The last argument is the index of the batch dimension.
            exchanged = _all_to_all()(self._group.process_group, x, split, join, 0)
        if exchanged.grad_fn is not None:
            exchanged.grad_fn.register_prehook(lambda _: waits.__enter__())
            exchanged.grad_fn.register_hook(lambda *_: waits.__exit__())
        return exchanged

    def __call__(
        self, q: Tensor, latent: Tensor, expansion: Tensor, documents: Documents, peak: Tensor | None
    ) -> Tensor:
        ranks = self._group.size
        # Each rank has an early and a late segment (the zigzag split), so the gathered tokens have to be reordered.
        by_segment = (
            self._exchange(x, _HEAD_DIM, _TOKEN_DIM).unflatten(1, (2 * ranks, -1))
            for x in (q, *self.expand(latent, expansion))
        )
        q, k, v = (in_sequence_order(x).flatten(1, 2) for x in by_segment)
        # `peak` [H] records each head's maximum attention logit for QK-Clip. This rank computes only some heads.
        own_peak = None if peak is None else peak.chunk(ranks)[self._group.rank]
        output = ops.causal_attention(q, k, v, documents, own_peak)
        return self._exchange(in_rank_order(output.unflatten(1, (2 * ranks, -1))).flatten(1, 2), _TOKEN_DIM, _HEAD_DIM)
