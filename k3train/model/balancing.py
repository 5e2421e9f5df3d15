"""Quantile Balancing: the router bias that would have given every expert the same load in the last step."""

from __future__ import annotations

import torch
from torch import Tensor

from k3train.kernels.experts import count

BINS = 1000


class RoutingTally:
    """What one router saw in a step. Both tables are integers, so their sums do not depend on the order."""

    def __init__(self, experts: int, device: torch.device, *, histogram: bool) -> None:
        self.load = torch.zeros(experts, dtype=torch.long, device=device)
        self.histogram = torch.zeros(experts, BINS, dtype=torch.int32, device=device) if histogram else None

    @torch.no_grad()
    def add(self, scores: Tensor, cutoffs: Tensor, chosen: Tensor, bias: Tensor) -> None:
        """`scores` [tokens, E] are raw; `cutoffs` [tokens, 1] are the best biased scores that were not chosen."""
        self.load += count(chosen, len(bias))
        if self.histogram is not None:
            low, width = _bins(bias)
            # The clamp comes last so that even a NaN lands in some bin.
            bins = (cutoffs - scores).sub_(low).div_(width).long().clamp_(0, BINS - 1).T
            self.histogram.scatter_add_(1, bins, self.histogram.new_ones(()).expand(bins.shape))

    def clear(self) -> None:
        self.load.zero_()
        if self.histogram is not None:
            self.histogram.zero_()


def _bins(bias: Tensor) -> tuple[Tensor, Tensor]:
    """The first edge and the width. Scores lie in (0, 1), so cutoff − score is within 1 of the biases."""
    lowest, highest = bias.aminmax()
    return lowest - 1, (highest - lowest + 2) / BINS


def balanced_bias(histogram: Tensor, bias: Tensor, chosen_per_token: int) -> Tensor:
    """The next bias, from the global batch's histogram [E, BINS] that was taken under `bias`.

    An expert is chosen where its bias exceeds cutoff − score, so the k/E quantile of that margin gives it its share.
    """
    cumulative = histogram.cumsum(1)
    target = cumulative[:, -1:].double() * chosen_per_token / len(bias)
    index = (cumulative < target.ceil()).sum(1, keepdim=True)
    inside = histogram.gather(1, index)
    fraction = ((target - (cumulative.gather(1, index) - inside)) / inside.clamp(min=1)).clamp(0, 1)
    low, width = _bins(bias)
    quantiles = low + (index + fraction)[:, 0] * width
    return (quantiles - quantiles.mean()).to(bias.dtype)
