"""MLA across ranks by DeepSpeed's Ulysses: an all-to-all trades this rank's tokens for some heads of all tokens.

The one place that uses DeepSpeed's private `_SeqAllToAll`.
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

_TOKENS = 1
_HEADS = 2


def import_deepspeed() -> Any:
    """It takes seconds, so it waits until a layout needs it."""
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
    def __init__(self, config: ModelConfig, group: Group) -> None:
        super().__init__(config)
        self._group = group

    def _trade(self, x: Tensor, split: int, join: int) -> Tensor:
        self._group.sent_bytes += x.nbytes - x.nbytes // self._group.size
        with waits:
            traded = _all_to_all()(self._group.process_group, x, split, join, 0)
        if traded.grad_fn is not None:
            traded.grad_fn.register_prehook(lambda _: waits.__enter__())
            traded.grad_fn.register_hook(lambda *_: waits.__exit__())
        return traded

    def __call__(
        self, q: Tensor, latent: Tensor, expansion: Tensor, documents: Documents, peak: Tensor | None
    ) -> Tensor:
        ranks = self._group.size
        by_segment = (
            self._trade(x, _HEADS, _TOKENS).unflatten(1, (2 * ranks, -1)) for x in (q, *self.expand(latent, expansion))
        )
        q, k, v = (in_sequence_order(x, ranks).flatten(1, 2) for x in by_segment)
        own_peak = None if peak is None else peak.chunk(ranks)[self._group.rank]
        output = ops.causal_attention(q, k, v, documents, own_peak)
        return self._trade(in_rank_order(output.unflatten(1, (2 * ranks, -1)), ranks).flatten(1, 2), _TOKENS, _HEADS)
