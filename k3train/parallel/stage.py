"""A range of layers on one rank's tokens: from ids or from the previous stage, to the next stage or to the loss."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from k3train.data.batch import Batch
from k3train.kernels.documents import Documents
from k3train.model.backbone import Sources
from k3train.model.k3 import K3
from k3train.parallel.activations.saved_tensors import opened
from k3train.parallel.context.segments import SplitDocuments
from k3train.parallel.sequence_layout import TokenLayout
from k3train.parallel.vision_balance import share_media


class Objective(Protocol):
    """What is minimised. It also adds to `terms` sums for the journal, in each micro-batch's `sums`."""

    @property
    def terms(self) -> int: ...

    def __call__(self, model: K3, micro: MicroBatch, sources: Sources) -> Tensor:
        """The micro-batch's term of the objective, from the last layer's `sources`."""


class MicroBatch:
    """`rows` says where it lies in this rank's batch."""

    def __init__(self, batch: Batch, rows: slice, layout: TokenLayout, objective: Objective) -> None:
        self.batch = batch
        self.rows = rows
        self.layout = layout
        self.objective = objective
        self.sums = torch.zeros(objective.terms, dtype=torch.float64, device=layout.mesh.device)

    def on_device(self, values: np.ndarray) -> Tensor:
        """This context rank's columns."""
        return torch.from_numpy(values[:, self.layout.context]).to(self.layout.mesh.device, non_blocking=True)

    @cached_property
    def documents(self) -> Documents:
        mesh = self.layout.mesh
        whole = Documents.from_starts(torch.from_numpy(self.batch.starts), mesh.device)
        return SplitDocuments(whole, mesh.cp) if mesh.cp.size > 1 else whole


class PipelineStage(nn.Module):
    def __init__(self, model: K3) -> None:
        super().__init__()
        self.model = model
        self.layers_learn = True

    def forward(self, micro: MicroBatch | Callable[[K3], Sources], *sources: Tensor) -> Sources:
        """The sources after this stage's layers; from the last stage, the micro-batch's term of the objective.

        Other work on the model comes through here too, since FSDP must see every pass begin at its root.
        """
        if not isinstance(micro, MicroBatch):
            return micro(self.model)
        if self.layers_learn:
            sources = self._run_layers(micro, sources)
        else:
            with torch.no_grad(), opened(None):
                sources = self._run_layers(micro, sources)
            # A pipeline runs every stage's backward pass. This one's ends at once.
            sources = tuple(x.detach().requires_grad_(not self.model.is_last) for x in sources)
        return (micro.objective(self.model, micro, sources),) if self.model.is_last else sources

    def _run_layers(self, micro: MicroBatch, sources: Sources) -> Sources:
        return self.model.run_layers((self._embed(micro),) if self.model.is_first else sources, micro.documents)

    def _embed(self, micro: MicroBatch) -> Tensor:
        x = self.model.embed_tokens(micro.on_device(micro.batch.ids))
        if torch.is_grad_enabled() and not x.requires_grad and not self.model.is_last:
            x.requires_grad_()  # A pipeline runs every stage's backward pass, also that of a frozen one.
        if self.model.vision is None:
            return x
        share = share_media(micro.batch.media, micro.layout, self.model.config)
        return share.route.move(self.model.vision(share.pixel_values, share.grids), x)
