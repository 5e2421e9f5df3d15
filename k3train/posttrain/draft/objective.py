"""The draft's objective: chains of its own outputs, held against the frozen model's distributions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from k3train.data.batch import Batch
from k3train.kernels.reference.loss import VocabShard
from k3train.model.backbone import ResidualBlocks
from k3train.model.k3 import K3
from k3train.parallel.stage import MicroBatch
from k3train.posttrain.draft.acceptance import acceptance_loss
from k3train.posttrain.draft.attention import DraftStep


def drafted(batch: Batch, unroll: int) -> np.ndarray:
    """[unroll, rows, T]: whether a step of some chain guesses the target here.

    As in generation, a chain follows a token that the model wrote, and stays within what it writes.
    """
    written = batch.targets >= 0
    reached = written
    masks = []
    for _ in range(unroll):
        reached = written & ~batch.starts & np.pad(reached[:, :-1], ((0, 0), (1, 0)))
        masks.append(reached)
    return np.stack(masks)


def guesses(model: K3, micro: MicroBatch, sources: ResidualBlocks, mix: Tensor, unroll: int) -> Iterator[Tensor]:
    """Each step's input to the head, moved to the token at which the model predicts the same target."""
    assert model.mtp is not None
    feature = model.mtp.fuse(sources, mix)
    embedding = sources[0]
    step = DraftStep(micro.documents)
    for ahead in range(1, unroll + 1):
        embedding = micro.layout.shifted(embedding, 1)
        feature, hidden = model.mtp(feature, embedding, step)
        step = step.following()
        yield micro.layout.shifted(hidden, -ahead)


@dataclass(frozen=True)
class Acceptance:
    """`weight` is what one guess adds to the objective. Its sums are the loss, and each step's chance of acceptance."""

    unroll: int
    weight: float = 0.0

    @property
    def terms(self) -> int:
        return 1 + self.unroll

    def __call__(self, model: K3, micro: MicroBatch, sources: ResidualBlocks) -> Tensor:
        with torch.no_grad():
            mix, target = model.readout(sources)
        masks = drafted(micro.batch, self.unroll)[:, :, micro.layout.context].reshape(self.unroll, -1)
        wanted = np.flatnonzero(masks[0])  # The later steps guess at no other token.
        places, counted = (torch.from_numpy(x).to(mix.device, non_blocking=True) for x in (wanted, masks[:, wanted]))

        def loss(hidden: Tensor, head: Tensor, share: VocabShard) -> tuple[Tensor, Tensor]:
            by_step = hidden.reshape(self.terms, -1, hidden.shape[-1])
            return acceptance_loss(by_step, head, places, counted * self.weight, share)

        objective, accepted = model.lm_head(
            torch.cat([target, *guesses(model, micro, sources, mix, self.unroll)]), loss
        )
        micro.sums[0] = -(accepted.log() * counted).sum(dtype=torch.float64)
        micro.sums[1:] = (accepted * counted).sum(1, dtype=torch.float64)
        return objective
