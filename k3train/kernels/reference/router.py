"""The router's top-k choice of experts, and the statistics that load balancing needs.

Quantile Balancing (`model.balancing`) sets each expert's bias to the one that would have given all experts equal loads.
It reads that bias from the histogram of margins that is filled here.
"""

from __future__ import annotations

import torch
from torch import Tensor

from k3train.kernels.reference.permute import count


@torch.no_grad()
def choose_experts(scores: Tensor, bias: Tensor, k: int, load: Tensor | None, histogram: Tensor | None) -> Tensor:
    """Returns the ids [tokens, k] of the `k` largest of `scores` [tokens, E] + `bias` [E], the largest first.

    NaN ranks above everything, and a tie goes to the lower id.

    It adds each expert's number of tokens to `load` [E], and counts each token's margin for each expert in `histogram`
    [E, bins], where those are given. The margin is cutoff − score: the bias at which the expert would tie with the
    cutoff, which is the token's best biased score that was not chosen.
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
    """Returns the lower edge of the histogram, and the width of a bin.

    Scores lie in (0, 1), so every margin is within 1 of the range of the biases.
    """
    lowest, highest = bias.aminmax()
    return lowest - 1, (highest - lowest + 2) / bins
