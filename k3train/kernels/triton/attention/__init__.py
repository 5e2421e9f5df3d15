"""Causal softmax attention within documents, fused as in FlashAttention.

Tiles of keys outside a query's document are never read. Whole sequences and blocks of keys share the same kernels, in
which query i sees the keys from first_keys[i] to i + shift. `shift` is the position of the first query minus that of
the first key, so it is 0 for whole sequences. `peak` [H] is each head's running maximum attention logit.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from k3train.kernels.documents import Documents
from k3train.kernels.launch_settings import DEFAULTS, Launch
from k3train.kernels.triton.attention.backward import attention_backward, compute_delta
from k3train.kernels.triton.attention.forward import attention_forward
from k3train.kernels.triton.matmuls import aligned


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, peak: Tensor | None = None, *, launch: Launch = DEFAULTS
) -> Tensor:
    """See `reference.attention.causal_attention`."""
    return _CausalAttention.apply(q, k, v, first_keys_of(documents.device_offsets, 0), peak, launch)


@torch.no_grad()
def block_attention(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, shift: int, *, launch: Launch = DEFAULTS
) -> tuple[Tensor, Tensor, Tensor]:
    """See `reference.attention.block_attention`."""
    q, k, v = (aligned(x[None]) for x in (q, k, v))
    output, log_sum_exp, largest = attention_forward(
        q, k, v, first_keys_of(documents.device_offsets, shift), shift, launch
    )
    return output[0], log_sum_exp[0], largest


@torch.no_grad()
def block_attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    shift: int,
    d_output: Tensor,
    log_sum_exp: Tensor,
    delta: Tensor,
    *,
    launch: Launch = DEFAULTS,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `reference.attention.block_attention_backward`."""
    q, k, v, d_output = (aligned(x[None]) for x in (q, k, v, d_output))
    first_keys = first_keys_of(documents.device_offsets, shift)
    d_q, d_k, d_v = attention_backward(
        q, k, v, first_keys, shift, d_output, log_sum_exp.contiguous(), delta.contiguous(), launch
    )
    return d_q[0], d_k[0], d_v[0]


def first_keys_of(offsets: Tensor, shift: int) -> Tensor:
    """Returns the first key that each query sees [B, Tq], from its offset in its document.

    The result never decreases along a row, on which the backward pass relies.
    """
    positions = torch.arange(shift, shift + offsets.shape[1], device=offsets.device)
    return (positions - offsets).clamp_(min=0).int().contiguous()


class _CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, first_keys: Tensor, peak: Tensor | None, launch: Launch
    ) -> Tensor:
        q, k, v = map(aligned, (q, k, v))
        output, log_sum_exp, largest = attention_forward(q, k, v, first_keys, 0, launch)
        ctx.launch = launch
        if peak is not None:
            peak.clamp_(min=largest)
        ctx.save_for_backward(first_keys, log_sum_exp, q, k, v, output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        first_keys, log_sum_exp, *tiled = ctx.saved_tensors
        q, k, v, output, d_output = map(aligned, (*tiled, d_output))  # Offloading may have changed their layout.
        delta = compute_delta(output, d_output)
        return *attention_backward(q, k, v, first_keys, 0, d_output, log_sum_exp, delta, ctx.launch), None, None, None
