"""The basic layers. Their weights start uninitialized: `init.py` or a checkpoint fills them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from k3train.config import ModelConfig
from k3train.kernels.registry import ops
from k3train.model.injection import HasActivationPolicy, HasMatmuls, HasTensorParallel, sublayer
from k3train.model.lora import Adapter, HasAdapters, Multiply, adapted


class Weight(nn.Module):
    """A module that only holds a `weight`, so that the tensor has the name that the release gives it."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))

    def extra_repr(self) -> str:
        return " × ".join(map(str, self.weight.shape))


class Linear(Weight, HasActivationPolicy, HasMatmuls, HasAdapters):
    """A linear layer without a bias. Unless `allow_fp8` is false, its input and output may be stored in FP8."""

    # Only under LoRA.
    lora_A: Tensor
    lora_B: Tensor

    def __init__(self, in_width: int, out_width: int, *, allow_fp8: bool = True) -> None:
        super().__init__(out_width, in_width)
        self.allow_fp8 = allow_fp8

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self)[0]

    def adapter(self) -> Adapter | None:
        return Adapter(self.lora_A, self.lora_B, self.adapter_scale) if self.adapter_names else None


def project(x: Tensor, *layers: Linear) -> Sequence[Tensor]:
    """Returns each layer's output for `x`. Given together, their backward pass needs no sums of the input's gradients.

    The layers belong to one module, and the first one's settings apply to all. Their `forward` is not called.
    """
    first = layers[0]
    weights = [layer.weight for layer in layers]
    multiply: Multiply = first.matmuls.linear
    if any(layer.adapter_names for layer in layers):
        multiply = partial(adapted, multiply, [layer.adapter() for layer in layers])
    return first.activations.matmul(multiply, x, weights) if first.allow_fp8 else multiply(x, weights)


class Embedding(Weight, HasTensorParallel):
    """The token embeddings. Under tensor parallelism each rank looks up its part of the vocabulary."""

    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__(vocab_size, width)
        self.lookup: Callable[[Tensor, Tensor], Tensor] = F.embedding

    def forward(self, ids: Tensor) -> Tensor:
        return self.tp.reduce_scatter(self.lookup(ids, self.weight))


class RMSNorm(Weight, HasActivationPolicy):
    """RMS normalization over the last dimension, with a gain."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.activations.elementwise(lambda x: ops.rms_norm(x, self.weight, self.eps), x)


class FeedForward(nn.Module, HasTensorParallel, HasActivationPolicy):
    """A gated MLP with SiTU-GLU, a soft-capped SwiGLU. It is both the dense layer's MLP and the shared experts.

    SiTU-GLU is β₁·tanh(gate/β₁) · σ(gate) · β₂·tanh(up/β₂), and `caps` is (β₁, β₂).
    """

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.caps = (config.activation_situ_beta, config.activation_situ_linear_beta)
        self.gate_proj = Linear(config.hidden_size, width)
        self.up_proj = Linear(config.hidden_size, width)
        self.down_proj = Linear(width, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.tp.reduce_scatter(self.partial_output(self.tp.gather(x)))

    @sublayer("feed_forward")
    def partial_output(self, x: Tensor) -> Tensor:
        """Returns the output's term from this rank's channels, for the gathered tokens `x`."""
        hidden = self.activations.situ_glu(project(x, self.gate_proj, self.up_proj), self.caps)
        return self.down_proj(hidden)
