"""Attention over whole sequences through FlashAttention 4. Blocks of keys, whose masks it lacks, stay with Triton."""

from __future__ import annotations

from functools import partial

import torch
from flash_attn.cute import flash_attn_varlen_func
from torch import Tensor

from k3train.kernels.documents import Sequences
from k3train.kernels.libraries.attention import attend_by_sequence
from k3train.kernels.triton.attention import block_attention, block_attention_backward

__all__ = ["block_attention", "block_attention_backward", "causal_attention"]


def _attend(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
    edges = sequences.edges.int()
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q=edges,
        cu_seqlens_k=edges,
        max_seqlen_q=sequences.longest,
        max_seqlen_k=sequences.longest,
        causal=True,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        return_lse=True,
    )


causal_attention = partial(attend_by_sequence, _attend)
