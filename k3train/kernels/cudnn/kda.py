"""Kimi Delta Attention through cuDNN, which holds states transposed.

On Hopper, cuDNN's backward pass lacks the L2 norms and the gates, so there the backward pass is Triton's.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from cudnn.linear_attention.ops import kimi_delta_attention
from torch import Tensor

from k3train.kernels.documents import Documents, Sequences
from k3train.kernels.libraries.kda import scan_by_sequence
from k3train.kernels.triton.kda import with_triton_backward

_BLACKWELL = 10  # The major number of its compute capability.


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
    is_blackwell = torch.cuda.get_device_capability(q.device)[0] >= _BLACKWELL

    def scan(inputs: Sequence[Tensor], sequences: Sequences, states: Tensor | None) -> tuple[Tensor, Tensor]:
        if states is None and not is_blackwell:
            # Otherwise each of Hopper's plans, one for each number of sequences, keeps such zeros for good.
            states = q.new_zeros(sequences.count, *q.shape[2:], v.shape[-1], dtype=torch.float32)
        output, last_states = kimi_delta_attention(
            *inputs,
            sequences.edges.int(),
            initial_state=None if states is None else states.mT.contiguous(),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            safe_gate=True,
            gate_lower_bound=lower_bound,
            a_log=A_log.float().contiguous(),
            dt_bias=dt_bias.float().contiguous(),
            # Unpinned, a batch that this plan declined would get another, which no trial has checked.
            plan_name="kda_frost" if is_blackwell else "kda_hopper_cuda",
        )
        return output, last_states.mT

    forward = partial(scan_by_sequence, scan, (q, k, v, forget, write), documents, initial_state)
    if is_blackwell:
        return forward()
    return with_triton_backward(forward, q, k, v, forget, write, dt_bias, A_log, lower_bound, documents, initial_state)
