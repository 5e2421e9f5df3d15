"""Quantile Balancing: the router bias that would have given every expert the same load in the last step."""

from __future__ import annotations

import torch
from torch import Tensor

from k3train.kernels.reference.router import bin_edges

BINS = 1000


class RouterStats:
    """What one router saw in a step. Both tables are integers, so their sums do not depend on the order."""

    def __init__(self, experts: int, device: torch.device, *, histogram: bool) -> None:
        self.load = torch.zeros(experts, dtype=torch.long, device=device)
        self.histogram = torch.zeros(experts, BINS, dtype=torch.int32, device=device) if histogram else None

    def clear(self) -> None:
        self.load.zero_()
        if self.histogram is not None:
            self.histogram.zero_()


def balanced_bias(histogram: Tensor, bias: Tensor, chosen_per_token: int) -> Tensor:
    """The next bias, from the global batch's histogram [E, BINS] that was taken under `bias`.

    An expert is chosen where its bias exceeds cutoff − score, so the k/E quantile of that margin gives it its share.
    """
    cumulative = histogram.cumsum(1)
    target = cumulative[:, -1:].double() * chosen_per_token / len(bias)
    index = (cumulative < target.ceil()).sum(1, keepdim=True)
    inside = histogram.gather(1, index)
    fraction = ((target - (cumulative.gather(1, index) - inside)) / inside.clamp(min=1)).clamp(0, 1)
    low, width = bin_edges(bias, BINS)
    quantiles = low + (index + fraction)[:, 0] * width
    return (quantiles - quantiles.mean()).to(bias.dtype)
