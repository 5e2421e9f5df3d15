"""The router's choice of experts, and the counts that balancing needs."""

from __future__ import annotations

import torch
from torch import Tensor

from k3train.kernels.reference.experts import count


@torch.no_grad()
def choose_experts(scores: Tensor, bias: Tensor, k: int, load: Tensor | None, histogram: Tensor | None) -> Tensor:
    """The `k` best of `scores` [tokens, E] + `bias` [E], best first. NaN beats all, and a tie goes to the lower id.

    Adds each expert's tokens to `load` [E], and each cutoff − score to `histogram` [E, bins]. A token's cutoff is the
    best biased score that was not chosen.
    """
    best, ids = (scores + bias).sort(descending=True, stable=True)  # `topk` breaks ties differently on each device.
    ids = ids[:, :k].contiguous()
    if load is not None:
        load += count(ids, len(bias))
    if histogram is not None:
        low, width = bin_edges(bias, histogram.shape[1])
        bins = (best[:, k, None] - scores).sub_(low).div_(width).nan_to_num_(0).clamp_(0, histogram.shape[1] - 1)
        histogram.scatter_add_(1, bins.long().T, histogram.new_ones(()).expand(bins.T.shape))
    return ids


def bin_edges(bias: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """The first edge and the width. Scores lie in (0, 1), so cutoff − score is within 1 of the biases."""
    lowest, highest = bias.aminmax()
    return lowest - 1, (highest - lowest + 2) / bins
