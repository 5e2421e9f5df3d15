"""The operators of the routed experts: token permutation, grouped matmuls, and the SiTU-GLU activation.

A *pair* is a token with one of the experts chosen for it. `copies` is the k of top-k routing, so token t has the pairs
t·copies to t·copies + copies − 1.

`order` [pairs] lists the pairs sorted by expert, and `inverse` [pairs] is each pair's index in `order`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.kernels import cpu
from k3train.kernels.precision import widen

_ALIGNMENT_BYTES = 16


def count(ids: Tensor, bins: int) -> Tensor:
    """Returns how often each of 0 to `bins` − 1 occurs in `ids`. Unlike `bincount`, it does not wait for the device."""
    ids = ids.flatten()
    return ids.new_zeros(bins).scatter_add_(0, ids, torch.ones_like(ids))


def inverse_permutation(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def permute(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """Copies the rows of `x` [tokens, d] into expert order, once for each of a token's pairs. Returns [pairs, d]."""
    copies = len(order) // len(x) if len(x) else 1
    return PermuteFunction.apply(x, order, inverse, copies, _spread, _collect)


def combine(x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
    """Sums each token's `copies` rows of `x` [pairs, d] into [tokens, d]. This is the transpose of `permute`.

    The sum is taken in float32, and returned in `x`'s dtype.
    """
    return PermuteFunction.apply(x, order, inverse, copies, _collect, _spread)


# Moves rows in one direction, given (x, order, inverse, copies).
Move = Callable[[Tensor, Tensor, Tensor, int], Tensor]


class PermuteFunction(torch.autograd.Function):
    """Applies `move` in the forward pass, and its `transpose` in the backward pass.

    Plain indexing would add the gradients with atomics, in no fixed order, and so would not repeat bit for bit.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, order: Tensor, inverse: Tensor, copies: int, move: Move, transpose: Move
    ) -> Tensor:
        ctx.save_for_backward(order, inverse)
        ctx.copies = copies
        ctx.transpose = transpose
        return move(x, order, inverse, copies)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.transpose(d_y, *ctx.saved_tensors, ctx.copies), None, None, None, None, None


def _spread(x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
    """The `Move` from [tokens, d] to [pairs, d] in expert order."""
    return x.index_select(0, order // copies if copies > 1 else order)


def _collect(x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
    """The `Move` from [pairs, d] in expert order to each token's sum, [tokens, d]."""
    if copies == 1:
        return x.index_select(0, inverse)
    if x.is_cpu and x.dtype == torch.float32:  # In one pass, with no gathered copy.
        return F.embedding_bag(inverse.view(-1, copies), x.detach().contiguous(), mode="sum")
    return x.index_select(0, inverse).unflatten(0, (-1, copies)).sum(1)


def situ_glu(gate: Tensor, up: Tensor, gate_cap: float, up_cap: float, weights: Tensor | None = None) -> Tensor:
    """K3's gated activation, a SwiGLU with soft caps: β₁·tanh(gate/β₁) · σ(gate) · β₂·tanh(up/β₂).

    β₁ is `gate_cap`, β₂ is `up_cap`, and `gate` and `up` are [..., width]. Each row is multiplied by its routing weight
    in `weights` [...], if given. Applying the weights here means that their gradient needs no copy of the experts'
    output.
    """
    return _SituGlu.apply(gate, up, gate_cap, up_cap, weights)


def _factors(gate: Tensor, up: Tensor, gate_cap: float, up_cap: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns tanh(gate/β₁), σ(gate) and tanh(up/β₂), in float32 or wider."""
    gate = widen(gate)
    return cpu.tanh(gate, gate_cap), gate.sigmoid(), cpu.tanh(widen(up), up_cap)


class _SituGlu(torch.autograd.Function):
    """SiTU-GLU. It saves only its inputs, and works in place to limit temporary memory."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, gate_cap: float, up_cap: float, weights: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, weights)
        ctx.caps = gate_cap, up_cap
        capped_gate, sigmoid, capped_up = _factors(gate, up, gate_cap, up_cap)
        scale = gate_cap * up_cap * (1.0 if weights is None else weights[..., None])
        return capped_gate.mul_(sigmoid).mul_(capped_up).mul_(scale).to(gate.dtype)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weights = ctx.saved_tensors
        gate_cap, up_cap = ctx.caps
        scale = 1.0 if weights is None else weights[..., None]
        capped_gate, sigmoid, capped_up = _factors(gate, up, gate_cap, up_cap)
        # With a = tanh(gate/β₁), s = σ(gate), b = tanh(up/β₂) and w the routing weight, the lines below compute
        #     d_up = d_y·s·w·β₁·a·(1 − b²)
        #     d_gate = d_y·s·w·β₂·b·(1 − a² + β₁·a·(1 − s))
        #     d_weights = β₁·β₂·Σ d_y·s·a·b
        # `shared` starts as d_y·s, and is multiplied in place by b and then by a.
        shared = sigmoid * d_y
        d_up = shared * capped_gate
        torch.ops.aten.tanh_backward(d_up, capped_up, grad_input=d_up).mul_(gate_cap * scale)
        d_gate = torch.ops.aten.tanh_backward(shared.mul_(capped_up), capped_gate, grad_input=capped_up)
        d_gate.addcmul_(shared.mul_(capped_gate), sigmoid.sub_(1), value=-gate_cap).mul_(up_cap * scale)
        d_weights = None if weights is None else shared.sum(-1).mul_(gate_cap * up_cap)
        return d_gate.to(gate.dtype), d_up.to(up.dtype), None, None, d_weights


def grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """Applies each expert's matrix in `weight` [E, out, in] to its rows of `x` [pairs, in]. Returns [pairs, out].

    `x` is sorted by expert, and `counts` [E] gives each expert's number of rows.
    """
    if x.dtype == torch.float64:
        return _padded_linear(x, weight, counts)
    return _GroupedLinear.apply(x, weight, counts)


def grouped_weight_gradient(x: Tensor, d_y: Tensor, counts: Tensor) -> Tensor:
    """Returns the gradient [E, out, in] of `grouped_linear`'s weight, given that of its output, `d_y` [pairs, out]."""
    if not len(x):
        return x.new_zeros(len(counts), d_y.shape[1], x.shape[1])
    if cpu.uses_onednn(x, d_y, len(counts)):
        return cpu.grouped_transposed_matmul(d_y, x, counts)
    d_weight = F.grouped_mm(_aligned(d_y).T, _aligned(x), offs=counts.cumsum(0, dtype=torch.int32))
    if not x.is_cpu:  # Some GPU kernels leave the result of an empty group unwritten.
        d_weight.masked_fill_((counts == 0)[:, None, None], 0)
    return d_weight[:, : d_y.shape[1], : x.shape[1]]


def _grouped_matmul(x: Tensor, weight: Tensor, counts: Tensor, *, transposed: bool) -> Tensor:
    """Multiplies each group of rows by its matrix, or by its transpose, through oneDNN or `grouped_mm`."""
    width = weight.shape[1 if transposed else 2]
    if not len(x):
        return x.new_empty(0, width)
    if cpu.uses_onednn(x, weight, len(counts)):
        return cpu.grouped_matmul(x, weight.mT if transposed else weight, counts)
    weight = _aligned(weight, both=True)
    y = F.grouped_mm(_aligned(x), weight.mT if transposed else weight, offs=counts.cumsum(0, dtype=torch.int32))
    return y if y.shape[1] == width else y[:, :width].contiguous()


class _GroupedLinear(torch.autograd.Function):
    """`grouped_linear`. Even with no rows it returns gradients, of zero, because other ranks wait for them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, counts)
        return _grouped_matmul(x, weight, counts, transposed=True)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, counts = ctx.saved_tensors
        d_weight = grouped_weight_gradient(x, d_y, counts) if ctx.needs_input_grad[1] else None
        return _grouped_matmul(d_y, weight, counts, transposed=False), d_weight, None


def _aligned(x: Tensor, both: bool = False) -> Tensor:
    """Returns `x`, padded or copied if need be, so that `grouped_mm` accepts it. `both` pads the last two dimensions.

    A row's length must be a multiple of 16 bytes, as K3's are. On a GPU, so must the address at which each row starts.
    """
    multiple = _ALIGNMENT_BYTES // x.element_size()
    padding = (0, -x.shape[-1] % multiple, 0, -x.shape[-2] % multiple if both else 0)
    if any(padding):
        return F.pad(x, padding).contiguous()
    # A view into a larger buffer may be contiguous, and still start anywhere.
    misaligned = any(elements % multiple for elements in (x.storage_offset(), *x.stride()[:-1]))
    return x.clone(memory_format=torch.contiguous_format) if misaligned else x.contiguous()


def _padded_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """`grouped_linear` for float64, which checks use and `grouped_mm` lacks. It pads every group to the longest."""
    real = torch.arange(int(counts.max()), device=x.device) < counts[:, None]
    padded = x.new_zeros(*real.shape, x.shape[1]).index_put((real,), x)
    return (padded @ weight.mT)[real]
