"""KDA's recurrence in PyTorch, a chunk of tokens at a time, with its backward pass by hand.

One token does  S ← Diag(e^g)·S;  S ← S + β·k·(v − Sᵀk)ᵀ;  o = Sᵀq.
With G the running sum of g in a chunk, K⁺ = K·e^G, Q⁺ = Q·e^G, K⁻ = β·K·e^−G and X = [K⁺; Q⁺]:

    [L; A] = X·K⁻ᵀ, below the diagonal for L, and on it too for A;      T = (I + L)⁻¹
    E = T·(V − K⁺·S);      O = Q⁺·S + A·E;      S ← Diag(e^G_last)·(S + K⁻ᵀ·E)

Chunks go in blocks that fit a cache, and only a block's first state is kept. The backward pass sweeps a block twice,
backward with dS and then forward with S, so that one state is all that it ever holds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.reference.kda_blocks import CENTRE, ChunkBlock, Chunks, blocks


def recurrence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, documents: Documents | None, chunk: int
) -> tuple[Tensor, Tensor]:
    """All in one dtype, float32 or wider. −g·`chunk` is at most 80."""
    length = q.shape[1]
    padding = -length % chunk
    starts = None if documents is None else documents.offsets == 0
    tensors = [q, k, v, g, beta[..., None]]
    if padding:  # It neither decays nor writes.
        tensors = [F.pad(x, (0, 0, 0, 0, 0, padding)) for x in tensors]
        starts = None if starts is None else F.pad(starts, (0, padding))
    output, state = _Recurrence.apply(*tensors, state, starts, chunk)
    return output[:, :length] if padding else output, state


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, entering: Tensor, starts: Any, chunk: int
    ) -> tuple[Tensor, Tensor]:
        output = v.new_empty(v.shape)
        state = (entering / CENTRE).flatten(0, 1).contiguous()
        minus_one = -torch.eye(chunk, dtype=q.dtype, device=q.device)
        kept = []
        for block, (*inputs, values, out) in blocks((q, k, g, beta, v, output), starts, chunk):
            _, x, k_down, decay = block.decayed(*inputs)
            products = torch.matmul(x.values, k_down.transposed.values).masked_fill_(block.hidden(diagonal=True), 0)
            overlaps, scores = products.chunk(2, 2)
            minus_t = torch.linalg.solve_triangular(overlaps, minus_one, upper=False, unitriangular=True)
            y = block.scratch("y", 2 * chunk, v.shape[-1])
            e = block.new(chunk, v.shape[-1])
            minus_r, from_state = y.halves
            torch.neg(values, out=minus_r.tokens)
            from_state.values.zero_()
            kept += [state.clone(), minus_t, scores, e.values] if any(ctx.needs_input_grad) else []
            x, k_down = block.at_the_state(x, k_down, in_place=True)
            steps = zip(x.each, y.each, minus_r.each, minus_t, e.each, k_down.transposed.each, decay, strict=True)
            for n, (x_n, y_n, minus_r_n, minus_t_n, e_n, k_n, decay_n) in enumerate(steps):
                y_n.baddbmm_(x_n, state)
                torch.bmm(minus_t_n, minus_r_n, out=e_n)
                block.forget(state, n)
                state.baddbmm_(k_n, e_n).mul_(decay_n)
            torch.add(from_state.tokens, Chunks(scores @ e.values, block.rows).tokens, out=out)
        ctx.save_for_backward(q, k, g, beta, starts, *kept)
        ctx.chunk = chunk
        return output, (state * CENTRE).view(entering.shape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor, d_leaving: Tensor) -> tuple[Tensor | None, ...]:
        q, k, g, beta, starts, *kept = ctx.saved_tensors
        gradients = [x.new_empty(x.shape) for x in (q, k, d_output, g, beta)]
        d_state = (d_leaving * CENTRE).flatten(0, 1).contiguous()
        for block, parts in blocks((q, k, g, beta, d_output, *gradients), starts, ctx.chunk, backward=True):
            _block_backward(block, parts, kept[-4:], d_state)
            del kept[-4:]
        return *gradients, (d_state / CENTRE).view(d_leaving.shape), None, None


def _block_backward(block: ChunkBlock, parts: Sequence[Tensor], kept: list[Tensor], d_state: Tensor) -> None:
    """Fills the block's part of the gradients, and takes `d_state` from its end to its start.

    dE = Aᵀ·dO + K⁻·dS;   D = [−Tᵀ·dE; dO];   d[L; A] = D·Eᵀ;   dX = D·Sᵀ + d[L; A]·K⁻;   dK⁻ = E·dSᵀ + d[L; A]ᵀ·X
    """
    (q, k, g, beta, d_output, d_q, d_k, d_v, d_g, d_beta) = parts
    (entering, minus_t, scores, e) = kept
    chunk = block.chunk
    width = k.shape[-1]
    values = e.shape[-1]
    each_e = e.unbind()
    up, x, k_down, decay = block.decayed(q, k, g, beta)
    x_seen, k_seen = block.at_the_state(x, k_down)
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
    for n in reversed(range(block.count)):
        d_state.mul_(decay[n])
        torch.bmm(each_e[n], transposed, out=d_k_down.each[n])
        minus_d_r.each[n].copy_(torch.bmm(each_t[n], d_e.each[n].baddbmm_(k_seen.each[n], d_state)))
        block.forget(d_state, n)
        d_state.baddbmm_(x_seen.transposed.each[n], d.each[n])
    state = entering.clone()
    transposed = state.mT
    for n in range(block.count):
        torch.bmm(d.each[n], transposed, out=d_x.each[n])
        block.forget(state, n)
        state.baddbmm_(k_seen.transposed.each[n], each_e[n]).mul_(decay[n])

    block.at_the_state(d_x, d_k_down, in_place=True)
    d_products = d.values @ e.mT
    # A's diagonal does not depend on g. It is added last, since its terms would cancel and drown those that do.
    own = Chunks(d_products.diagonal(-chunk, 2, 3)[..., None].clone(), block.rows).tokens
    d_products = d_products.masked_fill_(block.hidden(diagonal=False), 0).flatten(0, 1)
    d_x.flat.baddbmm_(d_products, k_down.flat)
    d_k_down.flat.baddbmm_(d_products.mT, x.flat)

    torch.neg(minus_d_r.tokens, out=d_v)
    torch.mul(d_x.halves[0].tokens, up, out=d_k)
    torch.mul(d_x.halves[1].tokens, up, out=d_q)
    d_written = torch.div(d_k_down.tokens, up, out=up)  # Of β·k.
    # A token's g scales every pair of a later reader and an earlier writer. Pairs that are both later cancel.
    d_sums = torch.addcmul(d_k, d_written, beta, value=-1).mul_(k).addcmul_(d_q, q)
    block.sum_onward(d_sums.flatten(3), state.mul_(d_leaving).sum(-1).view(block.rows, -1), d_g.flatten(3))
    d_written.addcmul_(q, own)
    d_q.addcmul_(k, own * beta)
    d_k.addcmul_(d_written, beta)
    torch.sum(d_written.mul_(k), -1, keepdim=True, out=d_beta)
