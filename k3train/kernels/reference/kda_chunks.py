"""Kimi Delta Attention's recurrence in PyTorch, a chunk of C tokens at a time, with an explicit backward pass.

`kda` has the recurrence for one token. Here Q, K, V and O hold a chunk's q, k, v and o as rows, S [D, Dv] is the state
before the chunk, and [a; b] stacks rows. With the variables that hold them:

    G                        [C, D]    the running sum of g within the chunk; G_last is its last row
    K⁺ = K·e^G, Q⁺ = Q·e^G   [C, D]    keys and queries that read S, with the decay since the chunk's start
    X = [K⁺; Q⁺]             [2C, D]   `x`
    K⁻ = β·K·e^−G            [C, D]    `k_down`: keys that write, with that decay undone
    L = K⁺·K⁻ᵀ               [C, C]    `overlaps`, below the diagonal only
    A = Q⁺·K⁻ᵀ               [C, C]    `scores`, on and below the diagonal
    T = (I + L)⁻¹            [C, C]    `minus_t` holds −T
    R = V − K⁺·S             [C, Dv]   `minus_r` holds −R
    E = T·R                  [C, Dv]   `e`: each token's prediction error, v − Sᵀk

    O = Q⁺·S + A·E;      S ← Diag(e^G_last)·(S + K⁻ᵀ·E)

Chunks are processed in blocks that fit a CPU's cache, and only the state before each block is saved. The backward pass
sweeps a block twice, backward with dS and then forward with S, so it never holds a state for each chunk.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.reference.kda_blocks import CENTRE, ChunkBlock, Chunks, iterate_blocks


def recurrence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, documents: Documents | None, chunk: int
) -> tuple[Tensor, Tensor]:
    """Returns the output [B, T, H, Dv] and the final state, from the initial `state` [B, H, D, Dv].

    All tensors have one dtype, float32 or wider. −g·`chunk` must be at most 80.
    """
    length = q.shape[1]
    padding = -length % chunk
    starts = None if documents is None else documents.offsets == 0
    tensors = [q, k, v, g, beta[..., None]]
    if padding:  # Padding has g = 0 and β = 0, so it leaves the state unchanged.
        tensors = [F.pad(x, (0, 0, 0, 0, 0, padding)) for x in tensors]
        starts = None if starts is None else F.pad(starts, (0, padding))
    output, state = _Recurrence.apply(*tensors, state, starts, chunk)
    return output[:, :length] if padding else output, state


class _SavedBlock(NamedTuple):
    """What the forward pass saves for each block."""

    entering: Tensor  # [B·H, D, Dv]: the state before the block, divided by CENTRE.
    minus_t: Tensor  # [N, B·H, C, C]: −T.
    scores: Tensor  # [N, B·H, C, C]: A.
    e: Tensor  # [N, B·H, C, Dv]: E.


class _Recurrence(torch.autograd.Function):
    """The chunked recurrence, for a length that is a multiple of `chunk`. `beta` is [B, T, H, 1]."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, entering: Tensor, starts: Any, chunk: int
    ) -> tuple[Tensor, Tensor]:
        output = v.new_empty(v.shape)
        state = (entering / CENTRE).flatten(0, 1).contiguous()
        minus_one = -torch.eye(chunk, dtype=q.dtype, device=q.device)
        saved: list[Tensor] = []
        for block, (*inputs, values, out) in iterate_blocks((q, k, g, beta, v, output), starts, chunk):
            _, x, k_down, decay = block.apply_decays(*inputs)
            pairs = torch.matmul(x.values, k_down.transposed.values).masked_fill_(block.masked_pairs(diagonal=True), 0)
            overlaps, scores = pairs.chunk(2, 2)
            minus_t = torch.linalg.solve_triangular(overlaps, minus_one, upper=False, unitriangular=True)
            # y starts as [−V; 0], and the loop adds X·S, which gives [−R; Q⁺·S].
            y = block.scratch("y", 2 * chunk, v.shape[-1])
            e = block.new(chunk, v.shape[-1])
            minus_r, from_state = y.halves
            torch.neg(values, out=minus_r.tokens)
            from_state.values.zero_()
            if any(ctx.needs_input_grad):
                saved += _SavedBlock(state.clone(), minus_t, scores, e.values)
            x, k_down = block.mask_for_state(x, k_down, in_place=True)
            steps = zip(x.each, y.each, minus_r.each, minus_t, e.each, k_down.transposed.each, decay, strict=True)
            for n, (x_n, y_n, minus_r_n, minus_t_n, e_n, k_n, decay_n) in enumerate(steps):
                y_n.baddbmm_(x_n, state)
                torch.bmm(minus_t_n, minus_r_n, out=e_n)
                block.reset_at_start(state, n)
                state.baddbmm_(k_n, e_n).mul_(decay_n)
            torch.add(from_state.tokens, Chunks(scores @ e.values, block.rows).tokens, out=out)
        ctx.save_for_backward(q, k, g, beta, starts, *saved)
        ctx.chunk = chunk
        return output, (state * CENTRE).view(entering.shape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor, d_leaving: Tensor) -> tuple[Tensor | None, ...]:
        q, k, g, beta, starts, *saved = ctx.saved_tensors
        gradients = [x.new_empty(x.shape) for x in (q, k, d_output, g, beta)]
        d_state = (d_leaving * CENTRE).flatten(0, 1).contiguous()
        per_block = len(_SavedBlock._fields)
        for block, parts in iterate_blocks((q, k, g, beta, d_output, *gradients), starts, ctx.chunk, backward=True):
            _block_backward(block, parts, _SavedBlock(*saved[-per_block:]), d_state)
            del saved[-per_block:]
        return *gradients, (d_state / CENTRE).view(d_leaving.shape), None, None


def _block_backward(block: ChunkBlock, parts: Sequence[Tensor], saved: _SavedBlock, d_state: Tensor) -> None:
    """Writes one block's part of the gradients, and moves `d_state` in place from the block's end to its start.

    `parts` holds the block's part of the inputs and of the gradients. With Y = [−R; O], whose gradient is `d`:

        dE = Aᵀ·dO + K⁻·dS;          dY = [−Tᵀ·dE; dO];          d[L; A] = dY·Eᵀ
        dX = dY·Sᵀ + d[L; A]·K⁻;     dK⁻ = E·dSᵀ + d[L; A]ᵀ·X
    """
    q, k, g, beta, d_output, d_q, d_k, d_v, d_g, d_beta = parts
    entering, minus_t, scores, e = saved
    chunk = block.chunk
    width = k.shape[-1]
    values = e.shape[-1]
    each_e = e.unbind()
    decay_up, x, k_down, decay = block.apply_decays(q, k, g, beta)
    x_seen, k_seen = block.mask_for_state(x, k_down)
    d = block.scratch("d", 2 * chunk, values)
    d_e = block.scratch("d_e", chunk, values)
    d_x = block.scratch("d_x", 2 * chunk, width)
    d_k_down = block.scratch("d_k", chunk, width)
    minus_d_r, d_o = d.halves
    d_o.tokens.copy_(d_output)
    torch.bmm(scores.flatten(0, 1).mT, d_o.flat, out=d_e.flat)
    d_leaving = d_state.clone()
    transposed = d_state.mT
    each_t = minus_t.mT.unbind()
    # Backward through the chunks with dS, for the terms that need it.
    for n in reversed(range(block.count)):
        d_state.mul_(decay[n])
        torch.bmm(each_e[n], transposed, out=d_k_down.each[n])
        minus_d_r.each[n].copy_(torch.bmm(each_t[n], d_e.each[n].baddbmm_(k_seen.each[n], d_state)))
        block.reset_at_start(d_state, n)
        d_state.baddbmm_(x_seen.transposed.each[n], d.each[n])
    # Forward through the chunks, recomputing S, for the terms that need it.
    state = entering.clone()
    transposed = state.mT
    for n in range(block.count):
        torch.bmm(d.each[n], transposed, out=d_x.each[n])
        block.reset_at_start(state, n)
        state.baddbmm_(k_seen.transposed.each[n], each_e[n]).mul_(decay[n])

    # The terms within each chunk, for all chunks at once.
    block.mask_for_state(d_x, d_k_down, in_place=True)
    d_pairs = d.values @ e.mT
    # A's diagonal does not depend on g, so it is added after dg is computed. Its terms would cancel in dg, and their
    # rounding error would swamp the terms that do depend on g.
    d_diagonal = Chunks(d_pairs.diagonal(-chunk, 2, 3)[..., None].clone(), block.rows).tokens
    d_pairs = d_pairs.masked_fill_(block.masked_pairs(diagonal=False), 0).flatten(0, 1)
    d_x.flat.baddbmm_(d_pairs, k_down.flat)
    d_k_down.flat.baddbmm_(d_pairs.mT, x.flat)

    # From the gradients of X and K⁻ to those of the inputs.
    torch.neg(minus_d_r.tokens, out=d_v)
    torch.mul(d_x.halves[0].tokens, decay_up, out=d_k)
    torch.mul(d_x.halves[1].tokens, decay_up, out=d_q)
    d_written = torch.div(d_k_down.tokens, decay_up, out=decay_up)  # The gradient of β·k.
    # g at token t scales every pair of a write before t and a read at or after t. So dg is the sum from t onward of
    # reads minus writes, in which the pairs that lie wholly after t cancel.
    d_sums = torch.addcmul(d_k, d_written, beta, value=-1).mul_(k).addcmul_(d_q, q)
    block.sum_to_document_end(d_sums.flatten(3), state.mul_(d_leaving).sum(-1).view(block.rows, -1), d_g.flatten(3))
    d_written.addcmul_(q, d_diagonal)
    d_q.addcmul_(k, d_diagonal * beta)
    d_k.addcmul_(d_written, beta)
    torch.sum(d_written.mul_(k), -1, keepdim=True, out=d_beta)
