"""Computes the loss on data that is not trained on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import torch

from k3train.data.batch import Batch
from k3train.orchestrator.losses.next_token import NextTokenObjective
from k3train.parallel.parallelize import ParallelModel


def validation_loss(
    model: ParallelModel, batches: Iterable[Batch], on_batch: Callable[[], None], *, qat: bool
) -> tuple[float | None, int]:
    """Returns the mean next-token cross-entropy over all ranks, or None without a target, and the number of targets."""
    counted = 0

    def counting() -> Iterator[Batch]:
        nonlocal counted
        for batch in batches:
            on_batch()
            counted += int((batch.targets >= 0).sum())
            yield batch

    mesh = model.mesh
    with model.quantized(qat):
        sums = model.evaluate(counting(), NextTokenObjective())
    total = mesh.world.all_reduce(sums)
    count = int(mesh.dp.all_reduce(torch.tensor(counted, device=mesh.device)))
    return total[0].item() / count if count else None, count
