"""The draft's training objective: unrolls chains of its own outputs, and compares them with the frozen model."""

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


def draft_masks(batch: Batch, unroll: int) -> np.ndarray:
    """Returns a mask [unroll, sequences, T] of the targets that each of the draft's `unroll` steps predicts.

    A chain is a run of drafted tokens, one for each step. As in generation, a chain starts after a token that the model
    wrote, and stays within what the model writes. Here those are the tokens that have a loss.
    """
    written = batch.targets >= 0
    reached = written
    masks = []
    for _ in range(unroll):
        # A step reaches a position if the step before reached the previous one, in the same document.
        reached = written & ~batch.starts & np.pad(reached[:, :-1], ((0, 0), (1, 0)))
        masks.append(reached)
    return np.stack(masks)


def draft_hidden_states(
    model: K3, micro: MicroBatch, sources: ResidualBlocks, mix: Tensor, unroll: int
) -> Iterator[Tensor]:
    """Yields each step's input to the head, shifted to the position at which the model predicts the same target.

    `sources` are the model's attention-residual (AttnRes) blocks: the token embeddings, and then the summed outputs of
    each block of layers. `mix` is their last weighted combination, before the final norm.
    """
    assert model.mtp is not None
    feature = model.mtp.fuse(sources, mix)
    embedding = sources[0]
    step = DraftStep(micro.documents)
    for ahead in range(1, unroll + 1):
        embedding = micro.layout.shifted(embedding, 1)
        feature, hidden = model.mtp(feature, embedding, step)
        step = step.next_step()
        yield micro.layout.shifted(hidden, -ahead)


@dataclass(frozen=True)
class AcceptanceObjective:
    """The `Objective` that tunes the draft. `weight` is the weight of each drafted token's loss.

    It writes `terms` metrics into ``micro.sums``: the unweighted loss, and then, for each unrolled step, the sum of its
    tokens' acceptance probabilities.
    """

    unroll: int
    weight: float = 0.0

    @property
    def terms(self) -> int:
        return 1 + self.unroll

    def __call__(self, model: K3, micro: MicroBatch, sources: ResidualBlocks) -> Tensor:
        with torch.no_grad():
            mix, target = model.readout(sources)
        # `layout.context` selects this context-parallel rank's positions.
        masks = draft_masks(micro.batch, self.unroll)[:, :, micro.layout.context].reshape(self.unroll, -1)
        wanted = np.flatnonzero(masks[0])  # The later steps' positions are a subset of the first step's.
        positions = torch.from_numpy(wanted).to(mix.device, non_blocking=True)
        counted = torch.from_numpy(masks[:, wanted]).to(mix.device, non_blocking=True)

        def loss(hidden: Tensor, head: Tensor, vocab: VocabShard) -> tuple[Tensor, Tensor]:
            by_step = hidden.reshape(self.terms, -1, hidden.shape[-1])
            return acceptance_loss(by_step, head, positions, counted * self.weight, vocab)

        objective, accepted = model.lm_head(
            [target, *draft_hidden_states(model, micro, sources, mix, self.unroll)], loss
        )
        micro.sums[0] = -(accepted.log() * counted).sum(dtype=torch.float64)
        micro.sums[1:] = (accepted * counted).sum(1, dtype=torch.float64)
        return objective
