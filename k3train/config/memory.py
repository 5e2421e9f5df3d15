"""The ``memory`` section: what happens to each kind of activation between the forward and the backward pass.

A *policy* keeps the activation on the device, recomputes it, stores it in FP8, offloads it to the host, or does both of
the last two.
"""

from __future__ import annotations

from typing import Literal

from k3train.config.fields import Positive, Section

Policy = Literal["keep", "recompute", "fp8", "offload", "fp8_offload"]
Place = Literal["device", "host"]
KINDS = ("residuals", "kda", "mla", "feed_forward", "experts", "elementwise", "vision", "dispatch")


class MemoryConfig(Section):
    """The policies for activation checkpointing, FP8 storage and offload, and where optimizer state is kept."""

    activations: Policy = "keep"
    """The policy of each kind from `residuals` to `vision` that has none of its own."""
    residuals: Policy | None = None
    """For AttnRes blocks and MoE's latents. `recompute` checkpoints whole layers."""
    kda: Policy | None = None
    """For the KDA sublayers."""
    mla: Policy | None = None
    """For the MLA sublayers."""
    feed_forward: Policy | None = None
    """For dense MLPs and shared experts."""
    experts: Policy | None = None
    """For the routed experts."""
    elementwise: Policy | None = None
    """For the results of norms, AttnRes mixes, convolutions, gates and low-rank expansions."""
    vision: Policy | None = None
    """For the vision tower."""
    dispatch: Policy = "recompute"
    """For the tokens that arrive at the experts."""
    offload_window: Positive = 2
    """How many sublayers' offloaded activations [may be on the device](memory.md#offload), each way."""
    optimizer: Place = "device"
    """Where the optimizer's state is kept."""
    gradients: Place = "device"
    """Where the sums of the gradients are kept."""

    def policy(self, kind: str) -> Policy:
        """Returns the policy of one of the `KINDS`."""
        chosen: Policy | None = getattr(self, kind)
        return chosen or self.activations

    def stored(self, kind: str) -> Policy:
        """Returns the policy for what a kind saves even if it is recomputed: the inputs of the recomputation."""
        return next((policy for policy in (self.policy(kind), self.activations) if policy != "recompute"), "keep")
