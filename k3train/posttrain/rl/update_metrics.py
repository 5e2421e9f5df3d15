"""Sums the figures of an RL step's forward and backward passes over the ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from k3train.config import Config
from k3train.data.batch import batch_hash
from k3train.orchestrator.lm_module import batch_totals
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.objective import PolicyObjective
from k3train.posttrain.rl.packing import PackedRollouts


def update_metrics(
    config: Config,
    mesh: Mesh,
    hashes: list[int],
    packed: PackedRollouts,
    objective: PolicyObjective,
    sums: Tensor,
    generated: int,
) -> dict[str, Any]:
    """Returns the metrics of the batch that a step trained on. All ranks call it together.

    `hashes` and `generated` are of the rollouts that this rank held, and `sums` are its terms of the objective's.
    """
    of_batch = [0.0] * 4
    if mesh.sequence.rank == 0 and mesh.pp.rank == 0:  # All ranks of a data-parallel replica have the same batch.
        totals = batch_totals(packed.batch, config)
        of_batch = [totals.targets[0], totals.megaflops]
        of_batch += [float(values.sum(dtype="float64")) for values in (packed.staleness, packed.log_probs)]
    summed = mesh.world.all_reduce(torch.cat([sums, sums.new_tensor([generated, *hashes, *of_batch])])).tolist()
    # `high` and `low` are the two terms of the batch hash.
    loss, clipped, teacher_gap, generated, high, low, tokens, megaflops, staleness, log_probs = summed
    gap = objective.largest_gap
    largest_gap, stalest = mesh.world.all_max(torch.stack([gap, gap.new_tensor(packed.staleness.max())])).tolist()
    metrics = {"loss": loss, "tokens": int(tokens), "batch_hash": batch_hash(int(high), int(low))}
    metrics |= {"flops": megaflops * 1e6, "positions": tokens, "generated_tokens": int(generated)}
    metrics |= {"staleness": staleness / tokens, "max_staleness": int(stalest), "clipped": clipped / tokens}
    metrics |= {"entropy": -log_probs / tokens, "log_prob_gap": largest_gap}
    metrics |= packed.replay.metrics() if packed.replay else {}
    return metrics | ({"teacher_gap": teacher_gap / tokens} if config.distill.teachers else {})
