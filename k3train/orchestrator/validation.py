"""Computes the loss, and the bits per byte, on data that is not trained on."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3train.data.batch import Batch
from k3train.data.validation import SampledBatch, ValidationPlan
from k3train.model.backbone import ResidualBlocks
from k3train.model.k3 import K3
from k3train.parallel.parallelize import ParallelModel
from k3train.parallel.stage import MicroBatch


class Score(NamedTuple):
    """The model's result on some sequences."""

    loss: float  # The mean cross-entropy of the targets, in nats.
    tokens: int  # The number of targets.
    bits_per_byte: float | None  # Over the targets that are text. None without any, or without a tokenizer.
    bytes: int | None


class Scores(NamedTuple):
    """The result of a validation. A mixture or a set that has no target has no score."""

    mixture: Score | None
    by_name: dict[str, Score]

    def metrics(self) -> dict[str, float]:
        """Returns the scores as a metrics record has them."""
        scores = {"": self.mixture} if self.mixture else {}
        scores |= {f"/{name}": score for name, score in self.by_name.items()}
        losses = {f"val_loss{suffix}": score.loss for suffix, score in scores.items()}
        bits = {f"val_bits_per_byte{suffix}": score.bits_per_byte for suffix, score in scores.items()}
        return losses | {name: value for name, value in bits.items() if value is not None}


class _LossBySample:
    """An objective with two sums for each sample: the cross-entropy of all its targets, and of those that are text."""

    def __init__(self, samples: int, token_bytes: np.ndarray | None) -> None:
        self.terms = 2 * samples
        self.counts = np.zeros((samples, 2), np.int64)  # This rank's targets, and their bytes.
        self._token_bytes = token_bytes
        self._row_samples: list[int] = []
        self._is_text = np.zeros(0, bool)

    def expect(self, sampled: SampledBatch) -> None:
        """Counts the batch that the model runs next."""
        targets = sampled.batch.targets
        sizes = np.zeros_like(targets)
        if self._token_bytes is not None:
            sizes[targets >= 0] = self._token_bytes[targets[targets >= 0]]
        self._row_samples = sampled.samples
        self._is_text = sizes > 0
        for row, sample in enumerate(sampled.samples):
            self.counts[sample] += (targets[row] >= 0).sum(), sizes[row].sum()

    def __call__(self, model: K3, micro: MicroBatch, sources: ResidualBlocks) -> Tensor:
        targets = micro.on_device(micro.batch.targets)
        objective, losses = model.lm_head(model.readout(sources)[1], targets, torch.zeros_like(targets).float())
        both = torch.stack([losses, losses.where(micro.on_device(self._is_text), 0)], 1)
        row_sums = both.sum(2, dtype=torch.float64)
        for row, sample in enumerate(self._row_samples):
            micro.sums.view(-1, 2)[sample] += row_sums[row]
        return objective


def score_batches(
    model: ParallelModel,
    plan: ValidationPlan,
    batches: Iterable[SampledBatch],
    token_bytes: np.ndarray | None,
    on_progress: Callable[[int, int, str], None],
    *,
    qat: bool,
) -> Scores:
    """Runs this rank's `batches` of the plan, and returns the scores over all ranks.

    `token_bytes` has the bytes of text of each id, if they are known. `on_progress` is called around every batch.
    """
    if not plan.samples:
        return Scores(None, {})
    objective = _LossBySample(len(plan.samples), token_bytes)

    def expected() -> Iterator[Batch]:
        on_progress(0, plan.rows, "sequences")
        for sampled in batches:
            objective.expect(sampled)
            yield sampled.batch
            on_progress(sampled.done, plan.rows, "sequences")

    mesh = model.mesh
    with model.quantized(qat):
        own_sums = model.evaluate(expected(), objective)
    sums = mesh.world.all_reduce(own_sums).view(-1, 2).cpu().numpy()
    counts = mesh.dp.all_reduce(torch.from_numpy(objective.counts).to(mesh.device)).cpu().numpy()

    def score(samples: list[int]) -> Score | None:
        nats, text_nats = sums[samples].sum(0).tolist()
        tokens, size = counts[samples].sum(0).tolist()
        if not tokens:
            return None
        return Score(nats / tokens, tokens, text_nats / math.log(2) / size if size else None, size or None)

    by_name = {name: found for name, sample in plan.by_name.items() if (found := score([sample]))}
    return Scores(score(plan.mixture), by_name)
