"""One pipeline stage's forward pass, and the micro-batch and the objective that it works on.

K3 has no single residual stream. Under Block Attention Residuals (AttnRes), a layer reads the summed outputs of each
earlier block of layers and the running sum of the current one. These tensors are the *AttnRes blocks*
(`residual_blocks`), and they are what one stage passes to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from k3train.data.batch import Batch
from k3train.kernels.documents import Documents
from k3train.model.backbone import ResidualBlocks
from k3train.model.k3 import K3
from k3train.model.moe import ExpertOverride
from k3train.parallel.activations.policies import MemoryPolicy
from k3train.parallel.activations.saved_tensors import managed_by
from k3train.parallel.context.segments import SplitDocuments
from k3train.parallel.sequence_layout import TokenLayout
from k3train.parallel.vision_balance import assign_media


class Objective(Protocol):
    """The function that training minimizes, called by the last pipeline stage for each micro-batch.

    It also adds its metrics to the micro-batch's `sums`, a vector of `terms` values.
    """

    @property
    def terms(self) -> int: ...

    def __call__(self, model: K3, micro: MicroBatch, residual_blocks: ResidualBlocks, /) -> Tensor:
        """Returns the micro-batch's term of the objective, from the last layer's AttnRes blocks."""


@runtime_checkable
class OverridesExperts(Protocol):
    """An `Objective` that also says which experts the tokens go to. Every stage calls it for each micro-batch."""

    def expert_overrides(self, micro: MicroBatch, /) -> Mapping[int, ExpertOverride]:
        """Returns the overrides of this rank's routers, by the index of the layer."""


class MicroBatch:
    """The sequences of one forward pass, with their layout over the ranks and their objective.

    `batch` has the micro-batch's sequences at their full length, on the host. `rows` is their range within this rank's
    batch for the whole step. The objective adds its metrics to `sums`.
    """

    def __init__(self, batch: Batch, rows: slice, layout: TokenLayout, objective: Objective) -> None:
        self.batch = batch
        self.rows = rows
        self.layout = layout
        self.objective = objective
        self.sums = torch.zeros(objective.terms, dtype=torch.float64, device=layout.mesh.device)

    def on_device(self, values: np.ndarray) -> Tensor:
        """Moves this context-parallel rank's tokens of `values` [B, T] to the device."""
        return torch.from_numpy(values[:, self.layout.context]).to(self.layout.mesh.device, non_blocking=True)

    @cached_property
    def documents(self) -> Documents:
        """The boundaries of the packed documents, as the attention layers (KDA and MLA) need them."""
        mesh = self.layout.mesh
        whole = Documents.from_starts(torch.from_numpy(self.batch.starts), mesh.device)
        return SplitDocuments(whole, mesh.cp) if mesh.cp.size > 1 else whole


class PipelineStage(nn.Module):
    """A range of layers, as the root module for FSDP. The first stage embeds tokens; the last computes the loss.

    `memory_policy` decides which activations are kept, recomputed, stored in FP8 or offloaded.
    """

    def __init__(self, model: K3, memory_policy: MemoryPolicy) -> None:
        super().__init__()
        self.model = model
        # False while only the draft model for speculative decoding is trained.
        self.layers_need_gradients = True
        self._memory_policy = memory_policy

    def forward(self, micro: MicroBatch | Callable[[K3], ResidualBlocks], *residual_blocks: Tensor) -> ResidualBlocks:
        """Returns the AttnRes blocks after this stage's layers or, from the last stage, the micro-batch's loss.

        `micro` may instead be a function, such as a step of generation, and the result is then ``micro(self.model)``.
        Such work has to come through this call, because FSDP must see every forward pass begin at its root module.
        """
        return self._memory_policy.run_stage(self._forward, micro, residual_blocks)

    def _forward(
        self, micro: MicroBatch | Callable[[K3], ResidualBlocks], residual_blocks: ResidualBlocks
    ) -> ResidualBlocks:
        if not isinstance(micro, MicroBatch):
            return micro(self.model)
        if self.layers_need_gradients:
            residual_blocks = self._run_layers(micro, residual_blocks)
        else:
            with torch.no_grad(), managed_by(None):
                residual_blocks = self._run_layers(micro, residual_blocks)
            # The pipeline calls backward on every stage's outputs, so they must require gradients. As leaves of the
            # graph, they make that backward pass stop before it reaches any layer.
            residual_blocks = tuple(x.detach().requires_grad_(not self.model.is_last) for x in residual_blocks)
        if self.model.is_last:
            return (micro.objective(self.model, micro, residual_blocks),)
        return residual_blocks

    def _run_layers(self, micro: MicroBatch, residual_blocks: ResidualBlocks) -> ResidualBlocks:
        inputs = (self._embed(micro),) if self.model.is_first else residual_blocks
        overrides = micro.objective.expert_overrides(micro) if isinstance(micro.objective, OverridesExperts) else None
        return self.model.run_layers(inputs, micro.documents, overrides)

    def _embed(self, micro: MicroBatch) -> Tensor:
        """Returns this rank's token embeddings, with those of images and videos in their places."""
        x = self.model.embed_tokens(micro.on_device(micro.batch.ids))
        if torch.is_grad_enabled() and not x.requires_grad and not self.model.is_last:
            x.requires_grad_()  # A pipeline runs every stage's backward pass, even that of a frozen stage.
        if self.model.vision is None:
            return x
        media = assign_media(micro.batch.media, micro.layout, self.model.config)
        # This rank encodes its share of the images and videos. An all-to-all then takes each embedding to the rank that
        # has its placeholder token, and writes it over that token's row of `x`.
        return media.exchange.move(self.model.vision(media.pixel_values, media.grids), x)
