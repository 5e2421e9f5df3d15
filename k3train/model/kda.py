"""Kimi Delta Attention (KDA): linear attention by the delta rule, with a decay for each key channel.

Each head has a state S, and each token updates it and reads it:  S ← Diag(e^g)·S;  S ← S + β·k·(v − Sᵀk)ᵀ;  o = Sᵀq.
The forget gate gives the log-decay g = lower_bound·σ(e^A_log·(forget + dt_bias)), and the write gate β = σ(write).
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from k3train.config import ModelConfig
from k3train.kernels.documents import Documents
from k3train.kernels.registry import ops
from k3train.model.injection import HasActivationPolicy, HasTensorParallel, sublayer
from k3train.model.layers import Linear, RMSNorm, Weight, project


class Decay(NamedTuple):
    """The parameters that turn the forget gate's logits into each key channel's decay."""

    dt_bias: Tensor  # [H, D]
    A_log: Tensor  # [H]
    lower_bound: float  # The lowest log-decay that one token can have.


class InnerKDA(HasActivationPolicy):
    """The two steps of KDA that read earlier tokens. Context parallelism and generation replace them."""

    def __call__(
        self,
        inputs: list[Tensor],
        weights: list[Tensor],
        forget: Tensor,
        write: Tensor,
        decay: Decay,
        documents: Documents,
    ) -> Tensor:
        """Returns [B, T, H, D]: the `scan` of the `inputs` q, k and v, after their convolution with `weights`."""
        convolved = self.convolve(inputs, weights, documents)
        q, k, v, forget = (x.unflatten(-1, decay.dt_bias.shape) for x in (*convolved, forget))
        return self.scan(q, k, v, forget, write, decay, documents)

    def convolve(self, inputs: list[Tensor], weights: list[Tensor], documents: Documents) -> list[Tensor]:
        """Applies a short causal convolution to each of q, k and v [B, T, H·D], with its weight [H·D, taps]."""
        return [
            self.activations.elementwise(ops.short_convolution, x, weight, documents)
            for x, weight in zip(inputs, weights, strict=True)
        ]

    def scan(
        self, q: Tensor, k: Tensor, v: Tensor, forget: Tensor, write: Tensor, decay: Decay, documents: Documents
    ) -> Tensor:
        """Runs the gated delta rule along the sequence, and returns its output [B, T, H, D].

        `q`, `k`, `v` and the forget gate's logits are [B, T, H, D]. The write gate's logits are [B, T, H].
        """
        return ops.gated_kda(q, k, v, forget, write, *decay, documents)[0]


class KDACore(nn.Module, HasActivationPolicy):
    """All of KDA between its input and output projections. Its weights and arithmetic stay in float32."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim = config.kda_head_dim
        self.lower_bound = config.gate_lower_bound
        channels = config.kda_num_heads * config.kda_head_dim
        self.q_conv1d = Weight(channels, 1, config.short_conv_kernel_size)
        self.k_conv1d = Weight(channels, 1, config.short_conv_kernel_size)
        self.v_conv1d = Weight(channels, 1, config.short_conv_kernel_size)
        self.A_log = nn.Parameter(torch.empty(config.kda_num_heads))
        self.dt_bias = nn.Parameter(torch.empty(channels))
        self.o_norm = RMSNorm(config.kda_head_dim, config.rms_norm_eps)
        self.recurrence = InnerKDA()

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, forget: Tensor, write: Tensor, gate: Tensor, documents: Documents
    ) -> Tensor:
        """Returns [B, T, H·D], from inputs of that shape. `write` is [B, T, H], and `gate` is the output gate."""
        taps = [conv.weight[:, 0] for conv in (self.q_conv1d, self.k_conv1d, self.v_conv1d)]
        decay = Decay(self.dt_bias.view(-1, self.head_dim), self.A_log, self.lower_bound)
        output = self.recurrence([q, k, v], taps, forget, write, decay, documents)
        gate = gate.view_as(output)
        gated = self.activations.elementwise(ops.gated_rms_norm, output, self.o_norm.weight, gate, self.o_norm.eps)
        return gated.flatten(-2)


class KDA(nn.Module, HasTensorParallel, HasActivationPolicy):
    """The KDA sublayer. `f_a_proj` and `f_b_proj` give the forget gate, and `b_proj` the write gate (β)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.hidden_size
        channels = config.kda_num_heads * config.kda_head_dim
        self.q_proj = Linear(width, channels)
        self.k_proj = Linear(width, channels)
        self.v_proj = Linear(width, channels)
        self.f_a_proj = Linear(width, config.kda_head_dim)
        self.f_b_proj = Linear(config.kda_head_dim, channels)
        self.b_proj = Linear(width, config.kda_num_heads)
        self.g_proj = Linear(width, channels)
        self.core = KDACore(config)
        self.o_proj = Linear(channels, width)

    @sublayer("kda")
    def forward(self, x: Tensor, documents: Documents) -> Tensor:
        x = self.tp.gather(x)
        layers = self.q_proj, self.k_proj, self.v_proj, self.f_a_proj, self.b_proj, self.g_proj
        q, k, v, low_rank_forget, write, gate = project(x, *layers)
        # This matmul has so few input channels that it is as cheap to repeat as an elementwise operation.
        forget = self.activations.elementwise(self.f_b_proj, low_rank_forget)
        heads = self.core(q, k, v, forget, write, gate, documents)
        return self.tp.reduce_scatter(self.o_proj(heads))
