"""Attention over whole sequences through cuDNN. Blocks of keys, for each of which it would plan anew, use Triton."""

from __future__ import annotations

from functools import partial

import torch.nn.functional as F
from cudnn import sdpa_torch
from torch import Tensor
from triton import next_power_of_2

from k3train.kernels.libraries.attention import Layout, attend_by_sequence
from k3train.kernels.triton.attention import block_attention, block_attention_backward

__all__ = ["block_attention", "block_attention_backward", "causal_attention"]

# cuDNN builds a plan for each number of sequences and each greatest length. So both are rounded up to a power of two,
# and to at least these. The added sequences are empty.
_FEWEST_SEQUENCES = 8
_LEAST_LENGTH = 1024


def _attend(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """The queries and the keys have the same edges here."""
    count = len(layout.query_edges) - 1
    edges = F.pad(layout.query_edges, (0, max(next_power_of_2(count), _FEWEST_SEQUENCES) - count), value=len(q))
    longest = max(next_power_of_2(layout.most_queries), _LEAST_LENGTH)
    output, log_sum_exp = sdpa_torch(
        q,
        k,
        v,
        is_causal=layout.causal,
        cu_seqlens_q=edges,
        cu_seqlens_kv=edges,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
        return_lse=True,
    )
    return output, log_sum_exp[..., 0].T


causal_attention = partial(attend_by_sequence, _attend)
