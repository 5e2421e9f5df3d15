"""Attention through FlashAttention 4. A block's backward pass needs its private `_flash_attn_bwd`."""

from __future__ import annotations

from functools import partial

from flash_attn.cute.interface import _flash_attn_bwd, flash_attn_varlen_func
from torch import Tensor

from k3train.kernels.libraries.attention import Layout, attend_by_sequence, flash_options
from k3train.kernels.libraries.blocks import attend_to_block, differentiate_block


def _attend(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    return flash_attn_varlen_func(q, k, v, causal=layout.causal, return_lse=True, **flash_options(layout))


def _differentiate(
    q: Tensor, k: Tensor, v: Tensor, output: Tensor, d_output: Tensor, log_sum_exp: Tensor, layout: Layout
) -> tuple[Tensor, Tensor, Tensor]:
    return _flash_attn_bwd(q, k, v, output, d_output, log_sum_exp, causal=layout.causal, **flash_options(layout))


causal_attention = partial(attend_by_sequence, _attend)
block_attention = partial(attend_to_block, _attend)
block_attention_backward = partial(differentiate_block, _differentiate)
