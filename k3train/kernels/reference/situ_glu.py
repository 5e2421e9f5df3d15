"""SiTU-GLU, the gated activation of the MLPs and the experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from k3train.kernels import cpu
from k3train.kernels.precision import widen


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
        d_gate, d_up, d_weights = situ_glu_gradients(gate, up, gate_cap, up_cap, weights, d_y)
        return d_gate, d_up, None, None, d_weights


def situ_glu_gradients(
    gate: Tensor, up: Tensor, gate_cap: float, up_cap: float, weights: Tensor | None, d_y: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the gradients of `situ_glu`'s gate, up and weights."""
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
    return d_gate.to(gate.dtype), d_up.to(up.dtype), d_weights
