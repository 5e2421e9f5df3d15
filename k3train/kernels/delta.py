"""Kimi Delta Attention, chunk by chunk.

One token does  S ← Diag(e^g)·S;  S ← S + β·k·(v − Sᵀk)ᵀ;  o = Sᵀq.
With G the running sum of g in a chunk, K⁺ = K·e^G, K⁻ = K·e^−G, Q⁺ = Q·e^G and Kᵉ = K·e^(G_last − G):

    [W, U] = (I + StrictLower(β·K⁺·K⁻ᵀ))⁻¹·β·[K⁺, V]
    Δ = U − W·S;   O = Q⁺·S + Lower(Q⁺·K⁻ᵀ)·Δ;   S ← Diag(e^G_last)·S + Kᵉᵀ·Δ
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.errors import InputError
from k3train.kernels.documents import Documents
from k3train.kernels.elementwise import l2_normalise
from k3train.kernels.precision import widen

CHUNK = 16
L2_EPS = 1e-6
# The largest −G of a chunk. K3 bounds g by −5, which is what makes a chunk 16 tokens long.
_MAX_EXPONENT = 80.0
# e^−80 times a small key is subnormal. This power of two moves e^G and e^−G to the middle of float32's range.
_CENTRE = 2.0**58


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Kimi Delta Attention, differentiable in every tensor.

    `q`, `k` and `log_decay` (at most 0) are [B, T, H, D], `v` is [B, T, H, Dv] and `beta` is [B, T, H]. `q` and `k`
    are used as given: neither scaled nor normalised. `cu_seqlens` gives document edges in the B·T tokens; the state
    is zeroed at each edge inside a row. `initial_state` [B, H, D, Dv] enters each row's first document.

    Returns the output [B, T, H, Dv] in `v`'s dtype, and the float32 state after each row's last token.
    """
    if backend not in ("auto", "torch"):
        raise InputError(f"backend={backend!r} is not available; use 'auto' or 'torch'")
    if q.ndim != 4 or not q.shape == k.shape == log_decay.shape or not v.shape[:-1] == beta.shape == q.shape[:3]:
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v, log_decay, beta))
        raise InputError(f"kda takes q, k, v and log_decay as [B, T, H, D] and beta as [B, T, H]; got {shapes}")
    documents = None
    if cu_seqlens is not None:
        documents = Documents.from_cu_seqlens(cu_seqlens, q.shape[0], q.shape[1], q.device)
        documents.offsets[:, 0] = 1
    # A decay beyond K3's bound needs shorter chunks. Past e^−80 it is zero in any case.
    log_decay = log_decay.clamp(min=-_MAX_EXPONENT)
    strongest = -float(log_decay.detach().min()) if log_decay.numel() else 0.0
    chunk = int(_MAX_EXPONENT / strongest) if strongest * CHUNK > _MAX_EXPONENT else CHUNK
    with torch.autocast(q.device.type, enabled=False):
        output, state = chunked_kda(q, k, v, log_decay, beta, documents, initial_state, chunk)
    return output.to(v.dtype), state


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
    """KDA as K3 uses it. `q`, `k` and `forget` are [B, T, H, D], `write` [B, T, H], `dt_bias` [H, D] and `A_log` [H].

    q and k are normalised, and q is scaled by D^−½;  g = lower_bound·σ(e^A_log·(forget + dt_bias));  β = σ(write).
    Gives the output in `v`'s dtype, and the last state in float32 or wider. From the state [0 | I] and with the
    values [V | 0], that state is a segment's summary: its state from zero, and its transition.
    """
    q, k = l2_normalise(widen(q), L2_EPS, q.shape[-1] ** -0.5), l2_normalise(widen(k), L2_EPS)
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
    chunk: int = CHUNK,
) -> tuple[Tensor, Tensor]:
    """`kda` for a decay that is known to be within the bound. Both results are float32 or wider."""
    rows, length, heads, width = q.shape
    padding = -length % chunk

    def by_chunk(x: Tensor) -> Tensor:
        """[B, T, H, D] to [N, B, H, C, D]. Padding neither decays nor writes."""
        x = F.pad(x, (0, 0, 0, 0, 0, padding)) if padding else x
        return widen(x).unflatten(1, (-1, chunk)).permute(1, 0, 3, 2, 4).contiguous()

    q, k, v, g, beta = (by_chunk(x) for x in (q, k, v, log_decay, beta[..., None]))
    visible = torch.ones(chunk, chunk, dtype=torch.bool, device=q.device).tril()
    continues = stays = None
    if documents is not None and (documents.packed or initial_state is not None):
        starts = F.pad(documents.device_offsets == 0, (0, padding))
        segment = starts.unflatten(1, (-1, chunk)).transpose(0, 1).cumsum(-1)[:, :, None, :, None]
        visible = visible & (segment == segment.mT)
        continues = segment == 0  # Tokens that see the entering state.
        stays = segment == segment[..., -1:, :]  # Tokens that reach the leaving state.

    # The masked product restarts the sum at each document, so that none rounds differently for its neighbours' sake.
    # Squaring e^(G/2) keeps the gradient's intermediate values in range as well.
    centred = (((0.5 * visible.to(g.dtype)) @ g).exp() * _CENTRE**0.5).square()
    q_up, k_up, k_down = q * centred, k * centred * beta, k / centred
    scores = torch.where(visible, q_up @ k_down.mT, 0)
    overlaps = torch.where(visible, k_up @ k_down.mT, 0)
    identity = torch.eye(chunk, dtype=q.dtype, device=q.device)
    inverse = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)

    entering: Tensor | float = 1 / _CENTRE
    k_end, chunk_decay = k_down * centred[..., -1:, :], centred[..., -1:, :].mT / _CENTRE
    if continues is not None and stays is not None:
        entering = continues.to(q.dtype) / _CENTRE
        k_end, chunk_decay = k_end * stays, chunk_decay * continues[..., -1:, :]

    state = q.new_zeros(rows, heads, width, v.shape[-1]) if initial_state is None else initial_state.to(q.dtype)
    terms = (q_up * entering, inverse @ (k_up * entering), inverse @ (v * beta), k_end, chunk_decay)
    from_state, delta, state = _Scan.apply(*(x.flatten(1, 2) for x in terms), state.flatten(0, 1))
    output = from_state.view_as(v) + scores @ delta.view_as(v)
    return output.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length], state.unflatten(0, (rows, heads))


class _Scan(torch.autograd.Function):
    """The part that runs chunk after chunk. Takes Q⁺, W, U, Kᵉ and e^G_last as [N, B·H, ...]; gives Q⁺·S, Δ and S."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, w: Tensor, u: Tensor, k: Tensor, decay: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        states = state.new_empty(len(u) + 1, *state.shape)
        states[0] = state
        delta = u.clone()
        each = states.unbind()
        for before, after, w_n, delta_n, k_n, decay_n in zip(each, each[1:], w, delta, k.mT, decay, strict=False):
            delta_n.baddbmm_(w_n, before, alpha=-1)
            torch.mul(before, decay_n, out=after).baddbmm_(k_n, delta_n)
        ctx.save_for_backward(q, w, k, decay, states, delta)
        return q @ states[:-1], delta, states[-1].clone()

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_delta: Tensor, d_state: Tensor) -> tuple[Tensor, ...]:
        q, w, k, decay, states, delta = ctx.saved_tensors
        d_states = torch.empty_like(states)
        d_states[-1] = d_state
        torch.matmul(q.mT, d_output, out=d_states[:-1])
        d_delta = d_delta.clone(memory_format=torch.contiguous_format)
        each = d_states.unbind()
        steps = list(zip(each, each[1:], w.mT, d_delta, k, decay, strict=False))
        for d_before, d_after, w_n, d_delta_n, k_n, decay_n in reversed(steps):
            d_delta_n.baddbmm_(k_n, d_after)
            d_before.addcmul_(d_after, decay_n).baddbmm_(w_n, d_delta_n, alpha=-1)
        before, d_after = states[:-1], d_states[1:]
        d_decay = torch.einsum("...kv,...kv->...k", d_after, before)[..., None]
        return d_output @ before.mT, -(d_delta @ before.mT), d_delta, delta @ d_after.mT, d_decay, d_states[0]
