"""Computes the log-likelihoods of continuations, in any layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3train.errors import InputError
from k3train.orchestrator.benchmarks.packed_passes import Queries, read_logits
from k3train.parallel.parallelize import ParallelModel

NOT_FINITE = "the model's logits are not finite: its weights hold NaN or have diverged"
Progress = Callable[[int, int, str], None]  # Gets the work done, all of it, and its unit.


class Continuation(NamedTuple):
    """A context with its continuation, which is the last `length` of the `ids`."""

    ids: np.ndarray
    length: int


def log_likelihoods(
    model: ParallelModel, requests: Sequence[Continuation], progress: Progress
) -> list[tuple[float, bool]]:
    """Returns each continuation's log-likelihood, and whether greedy decoding would write it."""
    # Requests that differ only in their last token, such as the letters of a multiple choice, are read once.
    by_input: dict[bytes, list[int]] = {}
    for index, request in enumerate(requests):
        by_input.setdefault(request.ids[:-1].tobytes(), []).append(index)
    sequences = [_queries([requests[index] for index in indices], indices) for indices in by_input.values()]
    tokens = sum(len(sequence.ids) for sequence in sequences)
    progress(0, tokens, "tokens")
    sums = read_logits(model, sequences, len(requests), _score_targets, lambda done: progress(done, tokens, "tokens"))
    if np.isnan(sums).any():
        raise InputError(NOT_FINITE)
    return [(log_likelihood, not misses) for log_likelihood, misses in sums.tolist()]


def _queries(alike: list[Continuation], results: list[int]) -> Queries:
    """Returns the queries of requests that have the same input."""
    ids = alike[0].ids[:-1]
    return Queries(
        ids,
        positions=np.concatenate([np.arange(len(ids) - request.length, len(ids)) for request in alike]),
        arguments=np.concatenate([request.ids[len(request.ids) - request.length :] for request in alike]),
        results=np.repeat(results, [request.length for request in alike]),
    )


def _score_targets(logits: Tensor, host_targets: np.ndarray) -> Tensor:
    """Returns [n, 2]: each target's log-probability, and 1 where it is not the likeliest token."""
    targets = torch.from_numpy(host_targets).to(logits.device)
    log_probabilities = logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(1)
    return torch.stack([log_probabilities, logits.argmax(1) != targets], 1)
