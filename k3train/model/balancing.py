"""Quantile Balancing: sets the router's bias to the one that would have given every expert the same load last step."""

from __future__ import annotations

import torch
from torch import Tensor

from k3train.kernels.reference.router import bin_edges

BINS = 1000


class RouterStats:
    """One router's counts over a step. They are integers, so their sums do not depend on the order of addition.

    `load` [E] counts each expert's tokens. `histogram` [E, BINS], if wanted, counts each expert's margins. A token's
    margin for an expert is cutoff − score, where the cutoff is the token's best biased score outside its top k.
    """

    def __init__(self, experts: int, device: torch.device, *, histogram: bool) -> None:
        self.load = torch.zeros(experts, dtype=torch.long, device=device)
        self.histogram = torch.zeros(experts, BINS, dtype=torch.int32, device=device) if histogram else None

    def clear(self) -> None:
        self.load.zero_()
        if self.histogram is not None:
            self.histogram.zero_()


def balanced_bias(histogram: Tensor, bias: Tensor, chosen_per_token: int) -> Tensor:
    """Returns the next bias, from the global batch's histogram [E, BINS] that was taken under `bias`.

    An expert is chosen where its bias exceeds the margin cutoff − score. So with the k/E quantile of that margin as its
    bias, it gets an even share of the tokens.
    """
    cumulative = histogram.cumsum(1)
    target = cumulative[:, -1:].double() * chosen_per_token / len(bias)
    # Finds the bin in which the count reaches `target`, and interpolates linearly within it.
    index = (cumulative < target.ceil()).sum(1, keepdim=True)
    inside = histogram.gather(1, index)
    fraction = ((target - (cumulative.gather(1, index) - inside)) / inside.clamp(min=1)).clamp(0, 1)
    low, width = bin_edges(bias, BINS)
    quantiles = low + (index + fraction)[:, 0] * width
    return (quantiles - quantiles.mean()).to(bias.dtype)
