"""Kimi Delta Attention in chunks of 64 tokens.

With G the running sum of g in a chunk and K̃ = β·K, let Q⁺ = Q·e^G, K⁺ = K·e^G, K⁻ = K̃·e^−G and Kᵉ = K̃·e^(G_last − G):

    P = Lower(Q⁺·K⁻ᵀ);   M = (I + StrictLower(K⁺·K⁻ᵀ))⁻¹
    E = M·(V − K⁺·S);   O = Q⁺·S + P·E;   S ← Diag(e^G_last)·S + Kᵉᵀ·E

E holds each token's surprise, v − Sᵀk. Only the inputs are saved: the backward pass computes the rest again.
If q, k and v are bfloat16, so are the operands of the products; otherwise they are float32. Sums are float32.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.triton.kda.gradients import chunk_gradients
from k3train.kernels.triton.kda.prepare import prepare_chunks
from k3train.kernels.triton.kda.scan import scan_backward, scan_forward
from k3train.kernels.triton.kda.tiles import CHUNK, LEVELS, MASKS, describe_chunks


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
    offsets = None if documents is None else documents.device_offsets
    return _KDA.apply(float(lower_bound), v.dtype, q, k, forget, dt_bias, A_log, offsets, write, v, initial_state)


def chunked_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    documents: Documents | None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The same kernels without the norm and the gates. `log_decay` is within [−5, 0]. Both results are float32."""
    offsets = None if documents is None else documents.device_offsets
    return _KDA.apply(0.0, torch.float32, q, k, log_decay, None, None, offsets, beta, v, initial_state)


class _Terms(NamedTuple):
    """For each tile: Q⁺, −K⁺, Kᵉ, P, M and e^G_last."""

    q_entry: Tensor
    k_entry: Tensor
    k_exit: Tensor
    scores: Tensor
    inverse: Tensor
    decay: Tensor


def _padded(width: int) -> int:
    return max(16, triton.next_power_of_2(width))


class _Plan:
    """A call's sizes and launch settings. DP and VP are D and Dv padded; BD and BV are blocks of them."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, lower_bound: float) -> None:
        rows, length, heads, width = q.shape
        values = v.shape[-1]
        self.lower_bound = lower_bound
        self.device = q.device
        self.work = torch.bfloat16 if q.dtype == k.dtype == v.dtype == torch.bfloat16 else torch.float32
        self.length = length
        self.chunks = rows * triton.cdiv(length, CHUNK.value)
        self.tiles = self.chunks * heads
        self.state_shape = rows, heads, width, values
        self.width = _padded(width)
        # At K3's sizes, a program takes a whole head: 96 of them fit an H100 at once, and each term is read once.
        roomy = self.work == torch.bfloat16 and self.width <= 128
        scanned = min(_padded(values), 128 if roomy else 32)
        self.scan_grid = rows * heads, triton.cdiv(values, scanned)
        self.values = self.scan_grid[1] * scanned

        keys = {"length": length, "H": heads, "D": width, "DP": self.width}
        both = keys | {"V": values, "VP": self.values}
        self.scan = both | {"BV": scanned, "num_warps": 8 if scanned == 128 else 4, "num_stages": 2 if roomy else 1}
        self.prepare = keys | {"BD": min(self.width, 32), "num_warps": 4, "num_stages": 1}
        # Blocks of 32 channels just overflow the registers. Without maxnreg, ptxas may choose to spill even these.
        self.gradients = both | {"BD": 16, "BV": min(scanned, 32), "num_warps": 4, "num_stages": 1, "maxnreg": 255}

    def for_each_tile(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(self.tiles, *shape, dtype=dtype or self.work, device=self.device)

    def describe(self, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
        chunk = CHUNK.value
        fine = torch.float16 if self.work == torch.bfloat16 else self.work
        firsts = torch.empty(self.chunks, chunk, dtype=torch.int32, device=self.device)
        masks = torch.empty(self.chunks, MASKS.value, chunk, chunk, dtype=fine, device=self.device)
        describe_chunks[(self.chunks,)](offsets, firsts, masks, self.length)
        return firsts, masks

    def terms(self, inputs: list[Any], write: Tensor) -> tuple[Tensor, _Terms]:
        chunk = CHUNK.value
        q_entry, k_entry, k_exit = (self.for_each_tile(chunk, self.width) for _ in range(3))
        scores, inverse = (self.for_each_tile(chunk, chunk) for _ in range(2))
        terms = _Terms(q_entry, k_entry, k_exit, scores, inverse, self.for_each_tile(self.width, dtype=torch.float32))
        scales = self.for_each_tile(3, chunk, dtype=torch.float32)
        prepare_chunks[(self.tiles,)](*inputs, write, scales, *terms, self.lower_bound, **self.prepare)
        return scales, terms


def _contiguous(tensors: tuple[Tensor | None, ...]) -> list[Any]:
    return [x if x is None else x.contiguous() for x in tensors]


class _KDA(torch.autograd.Function):
    """`tensors` are q, k, forget, dt_bias, A_log, the offsets, write, v and the entering state.

    Without dt_bias and A_log, q and k are used as given, and forget and write are g and β themselves.
    """

    @staticmethod
    def forward(ctx: Any, lower_bound: float, dtype: torch.dtype, *tensors: Tensor | None) -> tuple[Tensor, Tensor]:
        *inputs, offsets, write, v, initial = _contiguous(tensors)
        plan = ctx.plan = _Plan(inputs[0], inputs[1], v, lower_bound)
        ctx.save_for_backward(*tensors)
        inputs += plan.describe(offsets)
        output = torch.empty_like(v, dtype=dtype)
        final = v.new_empty(plan.state_shape, dtype=torch.float32)
        _, terms = plan.terms(inputs, write)
        scan_forward[plan.scan_grid](*terms, v, initial, output, final, None, None, **plan.scan)
        return output, final

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, offsets, write, v, initial = _contiguous(ctx.saved_tensors)
        plan: _Plan = ctx.plan
        _, heads, width, _ = plan.state_shape
        inputs += plan.describe(offsets)
        scales, terms = plan.terms(inputs, write)
        states, d_states = (plan.for_each_tile(plan.values, plan.width) for _ in range(2))
        surprises = plan.for_each_tile(plan.values, CHUNK.value)
        scan_forward[plan.scan_grid](*terms, v, initial, None, None, states, surprises, **plan.scan)

        d_output = d_output.to(plan.work).contiguous()
        d_v = torch.empty_like(d_output)
        d_initial = torch.empty_like(initial) if ctx.needs_input_grad[-1] else None
        scan_backward[plan.scan_grid](*terms, d_output, d_final.contiguous(), d_v, d_initial, d_states, **plan.scan)

        inputs += scales, terms.decay, states, d_states, surprises, d_output, d_v
        del terms
        d_pairs = plan.for_each_tile(2, LEVELS.value, CHUNK.value, CHUNK.value)
        d_own = plan.for_each_tile(CHUNK.value, dtype=torch.float32)
        d_q, d_k, d_forget, d_write = (torch.empty_like(x) for x in (*inputs[:3], write))
        d_gate = None if inputs[3] is None else plan.for_each_tile(2, width, dtype=torch.float32)
        chunk_gradients[(plan.tiles,)](
            *inputs, d_pairs, d_own, d_q, d_k, d_forget, d_write, d_gate, plan.lower_bound, **plan.gradients
        )
        d_dt_bias = d_A_log = None
        if d_gate is not None:
            d_dt_bias, by_channel = d_gate.view(plan.chunks, heads, 2, width).sum(0).unbind(1)
            d_A_log = by_channel.sum(1)
        return None, None, d_q, d_k, d_forget, d_dt_bias, d_A_log, None, d_write, d_v, d_initial
