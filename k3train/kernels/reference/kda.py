"""Kimi Delta Attention (KDA): linear attention whose state decays per channel and is updated by the delta rule.

Each head has a state S [D, Dv]. A token has a query q [D], a key k [D], a value v [Dv], a log decay g [D] that is at
most 0, and a write strength β. It updates the state and reads its output o [Dv] from it:

    S ← Diag(e^g)·S;    S ← S + β·k·(v − Sᵀk)ᵀ;    o = Sᵀq

The state is zeroed at the start of each document. `gated_kda` is the operator that the model calls, and `chunked_kda`
is behind the public `k3train.kernels.kda`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.kda_constants import DECAY_RUN, L2_EPS
from k3train.kernels.precision import widen
from k3train.kernels.reference.kda_chunks import recurrence
from k3train.kernels.reference.norms import l2_normalize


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
    """KDA as K3 uses it, including the normalization of q and k and the two gates.

    `q`, `k` and `forget` are [B, T, H, D], `v` is [B, T, H, Dv], `write` is [B, T, H], `dt_bias` is [H, D] and `A_log`
    is [H]. q and k are L2-normalized, and q is scaled by D^−½. With σ the sigmoid, the gates are

        g = lower_bound·σ(e^A_log·(forget + dt_bias));    β = σ(write)

    `initial_state` [B, H, D, Dv] enters each row that continues a document. Returns the output [B, T, H, Dv] in `v`'s
    dtype, and the final state in float32 or wider.

    The final state is affine in the initial one: S_final = A·S_initial + S₀. Context parallelism uses that to run the
    segments of a sequence independently. Given the initial state [0 | I] and the values [V | 0], the final state is
    [S₀ | A], the segment's *summary*: its final state when started from zero, beside its transition matrix.
    """
    q = l2_normalize(widen(q), L2_EPS, q.shape[-1] ** -0.5)
    k = l2_normalize(widen(k), L2_EPS)
    log_decay = lower_bound * torch.sigmoid(widen(A_log).exp()[:, None] * (widen(forget) + dt_bias))
    output, state = chunked_kda(q, k, v, log_decay, widen(write).sigmoid(), documents, initial_state)
    return output.to(v.dtype), state


def chunked_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    documents: Documents | None,
    initial_state: Tensor | None = None,
    chunk: int = DECAY_RUN,
) -> tuple[Tensor, Tensor]:
    """KDA without normalization or gates, for a `log_decay` ≥ −80 / `chunk`. Both results are float32 or wider."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    state = q.new_zeros(len(q), *q.shape[2:], v.shape[-1]) if initial_state is None else initial_state
    if documents is not None and not documents.packed and initial_state is None:
        documents = None
    q, k, v, log_decay, beta, state = (x.to(dtype) for x in (q, k, v, log_decay, beta, state))
    with torch.autocast(q.device.type, enabled=False):
        return recurrence(q, k, v, log_decay, beta, state, documents, chunk)
