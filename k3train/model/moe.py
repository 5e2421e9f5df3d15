"""Stable LatentMoE: routed experts in a narrow latent space, beside shared experts at full width."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from k3train.config import ModelConfig
from k3train.kernels.reference.experts import count, grouped_linear, inverse_permutation, permute
from k3train.kernels.reference.quantize import E4M3
from k3train.kernels.reference.router_scores import router_scores
from k3train.kernels.registry import ops
from k3train.model.balancing import RouterStats
from k3train.model.layers import FeedForward, Linear, RMSNorm, Weight


class Router(Weight):
    e_score_correction_bias: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.num_experts, config.hidden_size)
        self.chosen = config.num_experts_per_token
        self.scale = config.routed_scaling_factor
        self.register_buffer("e_score_correction_bias", torch.empty(config.num_experts, dtype=torch.float32))
        # The trainer puts a tally here, to balance and to report the load.
        self.tally: RouterStats | None = None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, both [tokens, k]."""
        scores = router_scores(x, self.weight)
        ids = self.choose(scores.detach())
        weights = scores.gather(1, ids)
        if self.chosen > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return ids, weights * self.scale

    def choose(self, scores: Tensor) -> Tensor:
        tables = (self.tally.load, self.tally.histogram) if self.training and self.tally else (None, None)
        return ops.choose_experts(scores, self.e_score_correction_bias, self.chosen, *tables)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        """Casting a model must not round the bias: its differences decide near ties."""
        bias = self.e_score_correction_bias
        super()._apply(fn, *args, **kwargs)
        if self.e_score_correction_bias.dtype != bias.dtype:
            self.e_score_correction_bias = bias.to(self.e_score_correction_bias.device)
        return self


class ReplicatedWeights(Protocol):
    """Copies of other ranks' experts, which have `rows` rows to compute here."""

    rows: int

    def start(self, stacks: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Lends from this rank's `stacks`. The returned call waits for the copies that it borrows."""


class Experts(nn.Module):
    """The routed experts' matrices, stacked. As in the release, w1 is the gate, w3 goes up and w2 goes down."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        experts = config.num_experts
        latent = config.routed_expert_hidden_size
        width = config.moe_intermediate_size
        self.caps = config.activation_situ_beta, config.activation_situ_linear_beta
        self.w1 = nn.Parameter(torch.empty(experts, width, latent))
        self.w2 = nn.Parameter(torch.empty(experts, latent, width))
        self.w3 = nn.Parameter(torch.empty(experts, width, latent))
        self.product: Callable[[Tensor, Tensor, Tensor], Tensor] = grouped_linear
        # Whoever gives it weights in MXFP4 sets this, and the inputs of its products are then rounded to MXFP8.
        self.quantised = False

    def as_input(self, x: Tensor) -> Tensor:
        """It works row by row, so a token is rounded once, before it is copied to its experts."""
        return ops.round_to_mx(x, E4M3) if self.quantised else x

    def forward(self, x: Tensor, weights: Tensor, counts: Tensor, loan: ReplicatedWeights | None = None) -> Tensor:
        """`x` [pairs, latent] and its routing `weights` [pairs] are sorted by expert, with `counts` rows each.

        The experts of a `loan`, and their rows, follow those that are at home here.
        """
        stacks = self.w1, self.w2, self.w3
        if loan is None:
            return self.feed_forward(x, weights, counts, *stacks)
        own_counts = counts[: len(self.w1)]
        borrowed_counts = counts[len(self.w1) :]
        own, guests = x.tensor_split([len(x) - loan.rows])
        own_weights, guest_weights = weights.tensor_split([len(own)])
        copies = loan.start(stacks)
        at_home = self.feed_forward(own, own_weights, own_counts, *stacks)
        return torch.cat([at_home, self.feed_forward(guests, guest_weights, borrowed_counts, *copies())])

    def feed_forward(self, x: Tensor, weights: Tensor, counts: Tensor, w1: Tensor, w2: Tensor, w3: Tensor) -> Tensor:
        hidden = ops.situ_glu(self.product(x, w1, counts), self.product(x, w3, counts), *self.caps, weights)
        return self.product(self.as_input(hidden), w2, counts)


class TokenDispatcher:
    """Takes tokens to their experts and brings the results back."""

    def start(
        self, project: Callable[[], Tensor], ids: Tensor, weights: Tensor, experts: Experts
    ) -> Callable[[], Tensor]:
        """Sets ``project()`` on its way. The returned call waits, and gives the weighted sums [tokens, latent]."""
        order = ids.flatten().argsort(stable=True)
        inverse = inverse_permutation(order)
        arrived = self.spread(project(), order, inverse), permute(weights.flatten(), order, inverse)
        return lambda: ops.combine(experts(*arrived, count(ids, len(experts.w1))), order, inverse, ids.shape[1])

    def spread(self, latent: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        return ops.permute(latent, order, inverse)


class LatentMoE(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        latent = config.routed_expert_hidden_size
        self.gate = Router(config)
        self.routed_expert_down_proj = Linear(config.hidden_size, latent)
        self.experts = Experts(config)
        self.routed_expert_norm = RMSNorm(latent, config.rms_norm_eps)
        self.routed_expert_up_proj = Linear(latent, config.hidden_size)
        self.shared_experts = FeedForward(config, config.num_shared_experts * config.moe_intermediate_size)
        self.dispatch = TokenDispatcher()

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        ids, weights = self.gate(tokens)
        wait = self.dispatch.start(
            lambda: self.experts.as_input(self.routed_expert_down_proj(tokens)), ids, weights, self.experts
        )
        shared = self.shared_experts(x)
        routed = self.routed_expert_up_proj(self.routed_expert_norm(wait()))
        return shared + routed.view_as(x)
