"""Attention through FlashAttention 3. A block's backward pass needs its private `_flash_attn_backward`."""

from __future__ import annotations

from functools import partial

from flash_attn_interface import _flash_attn_backward, flash_attn_varlen_func
from torch import Tensor

from k3train.kernels.libraries.attention import Layout, attend_by_sequence, flash_options
from k3train.kernels.libraries.blocks import attend_to_block, differentiate_block


def _attend(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    return flash_attn_varlen_func(q, k, v, causal=layout.causal, return_attn_probs=True, **flash_options(layout))


def _differentiate(
    q: Tensor, k: Tensor, v: Tensor, output: Tensor, d_output: Tensor, log_sum_exp: Tensor, layout: Layout
) -> tuple[Tensor, Tensor, Tensor]:
    d_q, d_k, d_v = (x.new_empty(x.shape) for x in (q, k, v))
    tensors = d_output, q, k, v, output, log_sum_exp
    _flash_attn_backward(*tensors, dq=d_q, dk=d_k, dv=d_v, is_causal=layout.causal, **flash_options(layout))
    return d_q, d_k, d_v


causal_attention = partial(attend_by_sequence, _attend)
block_attention = partial(attend_to_block, _attend)
block_attention_backward = partial(differentiate_block, _differentiate)
