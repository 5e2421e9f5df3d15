"""Stable LatentMoE: routed experts in a narrow latent space, beside shared experts at the model's full width.

A *pair* is one token with one of its k chosen experts. The experts compute one row for each pair.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from k3train.config import ModelConfig
from k3train.config.lora_parameters import adapter_names
from k3train.kernels.reference.permute import count, inverse_permutation, permute
from k3train.kernels.reference.quantize import E4M3
from k3train.kernels.reference.router_scores import chosen_scores, router_scores
from k3train.kernels.registry import ops
from k3train.model.balancing import RouterStats
from k3train.model.injection import HasActivationPolicy, HasMatmuls, sublayer
from k3train.model.layers import FeedForward, Linear, RMSNorm, Weight
from k3train.model.lora import Adapter, HasAdapters, adapted

# Maps the experts that a router chose [tokens, k] to those that are used instead.
ExpertOverride = Callable[[Tensor], Tensor]


class Router(Weight, HasActivationPolicy):
    """Chooses each token's top k experts by score plus bias.

    The bias balances the load. It affects only the choice: the routing weights come from the scores alone.
    """

    e_score_correction_bias: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.num_experts, config.hidden_size)
        self.chosen = config.num_experts_per_token
        self.scale = config.routed_scaling_factor
        self.register_buffer("e_score_correction_bias", torch.empty(config.num_experts, dtype=torch.float32))
        # The optimizer puts its statistics here, to balance the experts and to report their load.
        self.stats: RouterStats | None = None

    def forward(self, x: Tensor, override: ExpertOverride | None = None) -> tuple[Tensor, Tensor]:
        """Returns each token's experts and their routing weights, both [tokens, k].

        The experts of an `override` get their weights from this router's scores, with their gradient.
        """
        scores = router_scores(x, self.weight)
        ids = self.activations.once(lambda: override(self.choose(scores)) if override else self.choose(scores))
        weights = chosen_scores(x, self.weight, scores, ids)
        if self.chosen > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return ids, weights * self.scale

    def choose(self, scores: Tensor) -> Tensor:
        """Returns the chosen experts [tokens, k]. In training it also adds them to the step's statistics."""
        tables = (self.stats.load, self.stats.histogram) if self.training and self.stats else (None, None)
        return ops.choose_experts(scores, self.e_score_correction_bias, self.chosen, *tables)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        """Keeps the bias in float32 when the model is cast, because its small differences decide near ties."""
        bias = self.e_score_correction_bias
        super()._apply(fn, *args, **kwargs)
        if self.e_score_correction_bias.dtype != bias.dtype:
            self.e_score_correction_bias = bias.to(self.e_score_correction_bias.device)
        return self


class ReplicatedWeights(Protocol):
    """Temporary copies of other ranks' experts, with which this rank computes some of their pairs."""

    def start(self, stacks: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Starts sending experts from this rank's `stacks`. Returns a call that waits for the copies that it gets."""


class Experts(nn.Module, HasActivationPolicy, HasMatmuls, HasAdapters):
    """The routed experts' matrices, stacked. As in the release, w1 is the gate projection, w3 up and w2 down."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        experts = config.num_experts
        latent = config.routed_expert_hidden_size
        width = config.moe_intermediate_size
        # The soft caps of the activation, SiTU-GLU, on the gate and on the up projection.
        self.caps = config.activation_situ_beta, config.activation_situ_linear_beta
        self.w1 = nn.Parameter(torch.empty(experts, width, latent))
        self.w2 = nn.Parameter(torch.empty(experts, latent, width))
        self.w3 = nn.Parameter(torch.empty(experts, width, latent))
        # Set while the weights are rounded to MXFP4. The inputs of the matmuls are then rounded to MXFP8.
        self.quantized = False

    def as_input(self, x: Tensor) -> Tensor:
        """Rounds a matmul's input to MXFP8 if the experts are quantized.

        Rounding is row by row, so a token can be rounded once, before it is copied to its k experts.
        """
        return self.activations.elementwise(ops.round_to_mx, x, E4M3) if self.quantized else x

    def forward(
        self,
        x: Sequence[Tensor],
        weights: Sequence[Tensor],
        counts: Sequence[Tensor],
        replicas: ReplicatedWeights | None = None,
    ) -> list[Tensor]:
        """Returns each pair's output [pairs, latent], already multiplied by its routing weight.

        `x` [pairs, latent] and the routing `weights` [pairs] are sorted by expert, and `counts` has each expert's
        number of rows. The three, and the result, have one tensor for this rank's own experts and, with `replicas`, a
        second for those. The two are kept apart because joining them would copy every row.
        """
        stacks = (self.w1, self.w2, self.w3, *(getattr(self, name) for name in self.adapter_names))
        if replicas is None:
            return [self.feed_forward(x[0], weights[0], counts[0], *stacks)]
        wait_for_copies = replicas.start(stacks)
        own_output = self.feed_forward(x[0], weights[0], counts[0], *stacks)
        return [own_output, self.feed_forward(x[1], weights[1], counts[1], *wait_for_copies())]

    @sublayer("experts")
    def feed_forward(self, x: Tensor, weights: Tensor, counts: Tensor, *stacks: Tensor) -> Tensor:
        """Computes with `stacks`, which are w1, w2, w3 and any adapters: this rank's own, or replicas."""
        by_name = dict(zip(("w1", "w2", "w3", *self.adapter_names), stacks, strict=True))
        hidden = self.activations.situ_glu(self._project(x, counts, by_name, "w1", "w3"), self.caps, weights)
        return self._project(self.as_input(hidden), counts, by_name, "w2")[0]

    def _project(self, x: Tensor, counts: Tensor, stacks: dict[str, Tensor], *names: str) -> Sequence[Tensor]:
        """Returns the output for `x` of each of the stacks `names`, with its adapter if it has one."""
        matrices = [stacks[name] for name in names]
        if not self.adapter_names:
            return self.matmuls.grouped(x, matrices, counts)
        adapters = [
            Adapter(stacks[a], stacks[b], self.adapter_scale) if a in stacks else None
            for a, b in map(adapter_names, names)
        ]
        return adapted(partial(self.matmuls.grouped, counts=counts), adapters, x, matrices)


class TokenDispatcher(HasActivationPolicy):
    """Copies tokens to their experts and sums the results, on one rank. Expert parallelism replaces it."""

    def start(
        self, project: Callable[[], Tensor], ids: Tensor, weights: Tensor, experts: Experts
    ) -> Callable[[], Tensor]:
        """Starts the dispatch, and returns a call that finishes it and gives the weighted sums [tokens, latent].

        The caller can run the shared experts in between. `project()` gives the tokens in the latent space; it is a
        call so that a dispatcher can start its own communication first. `ids` and `weights` are [tokens, k].
        """
        # `order` sorts the pairs by expert. `permute` copies each token's row once for each of its pairs.
        order = ids.flatten().argsort(stable=True)
        inverse = inverse_permutation(order)
        rows = self.activations.dispatch(ops.permute, project(), order, inverse)
        row_weights = permute(weights.flatten(), order, inverse)

        def finish() -> Tensor:
            (outputs,) = experts([rows], [row_weights], [count(ids, len(experts.w1))])
            return ops.combine(outputs, order, inverse, ids.shape[1])

        return finish


class LatentMoE(nn.Module):
    """The MoE sublayer: shared(x) + up(norm(Σ weight · expert(down(x))))."""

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

    def forward(self, x: Tensor, override: ExpertOverride | None = None) -> Tensor:
        shared_experts = self.shared_experts
        wait_for_all_tokens = shared_experts.tp.start_gather(x)
        tokens = x.flatten(0, -2)
        ids, weights = self.gate(tokens, override)
        wait = self.dispatch.start(
            lambda: self.experts.as_input(self.routed_expert_down_proj(tokens)), ids, weights, self.experts
        )
        wait_for_shared = shared_experts.tp.start_reduce_scatter(shared_experts.partial_output(wait_for_all_tokens()))
        routed = wait()
        # A recomputation ends at the up-projection's input, so this comes before it and leaves no collective open.
        shared = wait_for_shared()
        routed = self.routed_expert_up_proj(self.routed_expert_norm(routed))
        return shared + routed.view_as(x)
