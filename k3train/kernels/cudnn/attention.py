"""Attention over whole sequences through cuDNN. Blocks of keys, whose masks it lacks, stay with Triton."""

from __future__ import annotations

from functools import partial

import torch.nn.functional as F
from cudnn import sdpa_torch
from torch import Tensor
from triton import next_power_of_2

from k3train.kernels.documents import Sequences
from k3train.kernels.libraries.attention import attend_by_sequence
from k3train.kernels.triton.attention import block_attention, block_attention_backward

__all__ = ["block_attention", "block_attention_backward", "causal_attention"]

# cuDNN builds a plan for each number of sequences and each greatest length. So both are rounded up to a power of two,
# and to at least these. The added sequences are empty.
_FEWEST_SEQUENCES = 8
_LEAST_LENGTH = 1024


def _attend(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
    count = max(next_power_of_2(sequences.count), _FEWEST_SEQUENCES)
    longest = max(next_power_of_2(sequences.longest), _LEAST_LENGTH)
    edges = F.pad(sequences.edges.int(), (0, count - sequences.count), value=len(q))
    output, log_sum_exp = sdpa_torch(
        q,
        k,
        v,
        is_causal=True,
        cu_seqlens_q=edges,
        cu_seqlens_kv=edges,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
        return_lse=True,
    )
    return output, log_sum_exp[..., 0].T


causal_attention = partial(attend_by_sequence, _attend)
