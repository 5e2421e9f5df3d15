"""Kimi Delta Attention with FlashKDA's forward pass, which holds states transposed, and Triton's backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from flash_kda import fwd
from torch import Tensor

from k3train.kernels.documents import Documents, Sequences
from k3train.kernels.libraries.kda import scan_by_sequence
from k3train.kernels.triton.kda import with_triton_backward


def gated_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forget: Tensor,
    write: Tensor,
    dt_bias: Tensor,
    A_log: Tensor,
    lower_bound: float,
    documents: Documents | None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """See `reference.kda.gated_kda`."""
    _, _, heads, width = q.shape

    def scan(inputs: Sequence[Tensor], sequences: Sequences, states: Tensor | None) -> tuple[Tensor, Tensor]:
        output = torch.empty_like(inputs[2])
        last_states = q.new_empty(sequences.count, heads, v.shape[-1], width, dtype=torch.float32)
        fwd(
            *(x[None] for x in inputs),
            scale=width**-0.5,
            out=output[None],
            A_log=A_log.float().contiguous(),
            dt_bias=dt_bias.float().contiguous(),
            lower_bound=lower_bound,
            initial_state=None if states is None else states.mT.contiguous(),
            final_state=last_states,
            cu_seqlens=sequences.edges,
        )
        return output, last_states.mT

    forward = partial(scan_by_sequence, scan, (q, k, v, forget, write), documents, initial_state)
    return with_triton_backward(forward, q, k, v, forget, write, dt_bias, A_log, lower_bound, documents, initial_state)
