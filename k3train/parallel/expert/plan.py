"""Which rank computes how many of each expert's token-expert pairs. Tensor arithmetic only, on the device.

Shapes: R ranks, E experts. Rank r is the home of experts r·E/R onward.
"""

from __future__ import annotations

import torch
from torch import Tensor


def overlap(ends_a: Tensor, sizes_a: Tensor, ends_b: Tensor, sizes_b: Tensor) -> Tensor:
    """The common length of intervals that are given by their ends and sizes."""
    return (torch.minimum(ends_a, ends_b) - torch.maximum(ends_a - sizes_a, ends_b - sizes_b)).clamp(min=0)


def home_quota(pairs: Tensor, ranks: int) -> Tensor:
    """[R, E], for `pairs` [E] in the whole group: every expert is computed at home."""
    at_home = torch.eye(ranks, dtype=pairs.dtype, device=pairs.device).repeat_interleave(len(pairs) // ranks, 1)
    return at_home * pairs


def balanced_quota(pairs: Tensor, ranks: int) -> Tensor:
    """[R, E] in which every rank has exactly the mean, and takes pairs from one other rank at most (MoonEP).

    Line up the shortfalls of the light ranks, and beside them the excesses of the heavy ones. A light rank is
    filled whole by the heavy rank at which its shortfall begins. That may leave the donor short in turn, and the
    next heavy rank fills it. A donor gives its busiest experts first, which keeps the copies few.
    """
    by_home = pairs.view(ranks, -1)
    surplus = by_home.sum(1) - pairs.sum() // ranks
    shortfall = (-surplus).clamp(min=0)
    excess = surplus.clamp(min=0)
    shortfall_ends = shortfall.cumsum(0)
    excess_ends = excess.cumsum(0)
    overdrawn = shortfall_ends[torch.searchsorted(shortfall_ends, excess_ends).clamp(max=ranks - 1)] - excess_ends
    heavy = excess > 0
    taken = torch.where(heavy, overdrawn, shortfall)
    begins = torch.where(heavy, excess_ends, shortfall_ends - shortfall)
    donor = torch.searchsorted(excess_ends, begins, right=True).clamp(max=ranks - 1)

    asked = taken[:, None] * (donor[:, None] == torch.arange(ranks, device=pairs.device))  # [taker, donor]
    busiest, order = by_home.sort(dim=1, descending=True, stable=True)
    moved = overlap(asked.cumsum(0)[..., None], asked[..., None], busiest.cumsum(1), busiest)
    moved = torch.zeros_like(moved).scatter_(2, order.expand_as(moved), moved).flatten(1)
    return moved + home_quota(pairs - moved.sum(0), ranks)
