"""Kimi Delta Attention: a linear-time token mixer with a decay for each key channel."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from k3train.config import ModelConfig
from k3train.kernels.documents import Documents
from k3train.kernels.registry import ops
from k3train.model.layers import Linear, RMSNorm, Weight

Gate = tuple[Tensor, Tensor, float]  # dt_bias, A_log and the lower bound.


class InnerKDA:
    """The two steps of KDA that look back along the sequence."""

    def convolve(self, inputs: list[Tensor], weights: list[Tensor], documents: Documents) -> list[Tensor]:
        return [ops.short_convolution(x, weight, documents) for x, weight in zip(inputs, weights, strict=True)]

    def scan(
        self, q: Tensor, k: Tensor, v: Tensor, forget: Tensor, write: Tensor, gate: Gate, documents: Documents
    ) -> Tensor:
        return ops.gated_kda(q, k, v, forget, write, *gate, documents)[0]


class KDACore(nn.Module):
    """All of KDA between its projections. Its weights and its arithmetic stay in float32."""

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
        taps = [conv.weight[:, 0] for conv in (self.q_conv1d, self.k_conv1d, self.v_conv1d)]
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)) for x in self.recurrence.convolve([q, k, v], taps, documents))
        decay = self.dt_bias.view(-1, self.head_dim), self.A_log, self.lower_bound
        output = self.recurrence.scan(q, k, v, forget.view_as(k), write, decay, documents)
        return ops.gated_rms_norm(output, self.o_norm.weight, gate.view_as(output), self.o_norm.eps).flatten(-2)


class KDA(nn.Module):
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

    def forward(self, x: Tensor, documents: Documents) -> Tensor:
        q = self.q_proj(x)
        k = self.k_proj(x)
        v = self.v_proj(x)
        forget = self.f_b_proj(self.f_a_proj(x))
        return self.o_proj(self.core(q, k, v, forget, self.b_proj(x), self.g_proj(x), documents))
