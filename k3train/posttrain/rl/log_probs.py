"""Computes the trainer's log-probabilities of given sequences, in any layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from k3train.orchestrator.benchmarks.packed_passes import VALUES, Queries, read_logits
from k3train.parallel.parallelize import ParallelModel


def sequence_log_probs(
    model: ParallelModel,
    sequences: Sequence[Sequence[int]],
    temperature: float,
    heartbeat: Callable[[], None] = lambda: None,
) -> list[np.ndarray]:
    """Returns, for each sequence, the log-probability at `temperature` of every token after its first.

    All ranks call it together, with the same sequences of two tokens or more, and all get the same results. The model
    computes as in training, with the run's QAT. `heartbeat` is called after every few passes.
    """
    edges = np.cumsum([0, *(len(ids) - 1 for ids in sequences)])
    queries = []
    for sequence, first in zip(sequences, edges, strict=False):
        ids = np.array(sequence, np.int64)
        positions = np.arange(len(ids) - 1)
        queries.append(Queries(ids[:-1], positions, ids[1:], first + positions))

    def read(logits: Tensor, host_targets: np.ndarray) -> Tensor:
        targets = torch.from_numpy(host_targets).to(logits.device)
        return (logits / temperature).log_softmax(1).gather(1, targets[:, None]).expand(-1, VALUES)

    with model.quantized(model.config.train.qat):
        values = read_logits(model, queries, int(edges[-1]), read, lambda _: heartbeat())
    return np.split(values[:, 0], edges[1:])[:-1]
