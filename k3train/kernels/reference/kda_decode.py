"""Kimi Delta Attention for one token, the decode step of generation."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.kernels.kda_constants import L2_EPS
from k3train.kernels.precision import widen


def gated_kda_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forget: Tensor,
    write: Tensor,
    dt_bias: Tensor,
    A_log: Tensor,
    lower_bound: float,
    initial_state: Tensor,
) -> tuple[Tensor, Tensor]:
    """Computes `kda.gated_kda` at T = 1, without a gradient. It updates `initial_state` [B, H, D, Dv] in place."""
    query, key = (x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt() for x in (widen(q[:, 0]), widen(k[:, 0])))
    decay = (lower_bound * F.sigmoid(widen(A_log).exp()[:, None] * (widen(forget[:, 0]) + dt_bias))).exp_()
    # The delta rule, with the state S: S ← Diag(decay)·S, then S ← S + σ(write)·k·(v − Sᵀk)ᵀ. The output is Sᵀq/√D.
    state = initial_state.mul_(decay[..., None])
    update = (v[:, 0, :, None] - key[:, :, None] @ state) * widen(write[:, 0, :, None, None]).sigmoid()
    state.addcmul_(key[..., None], update)
    output = torch.matmul(query[:, :, None] * q.shape[-1] ** -0.5, state)
    return output.transpose(1, 2).to(v.dtype), state
