"""Decides how many of each expert's token-expert pairs each rank computes. It runs on the device, without a sync.

A *pair* is one token with one of its top-k experts, and a *quota* [R, E] counts them by computing rank and expert.
Letters in shapes: R ranks, E experts. Rank r owns (is the *home* of) experts r·E/R to (r + 1)·E/R − 1.
"""

from __future__ import annotations

import torch
from torch import Tensor


def overlap(ends_a: Tensor, sizes_a: Tensor, ends_b: Tensor, sizes_b: Tensor) -> Tensor:
    """Returns the length of the intersection of intervals, each given by its end and its size."""
    return (torch.minimum(ends_a, ends_b) - torch.maximum(ends_a - sizes_a, ends_b - sizes_b)).clamp(min=0)


def home_quota(pairs: Tensor, ranks: int) -> Tensor:
    """Returns the quota [R, E] in which each expert's `pairs` [E], from the whole group, are computed by its owner."""
    at_home = torch.eye(ranks, dtype=pairs.dtype, device=pairs.device).repeat_interleave(len(pairs) // ranks, 1)
    return at_home * pairs


def balanced_quota(pairs: Tensor, ranks: int) -> Tensor:
    """Returns a quota [R, E] in which every rank computes exactly the mean number of pairs, as in MoonEP.

    A rank takes pairs from at most one other rank, its donor. The shortfalls of the underloaded ranks are laid end to
    end, and so are the excesses of the overloaded ones. An underloaded rank is filled wholly by the overloaded rank
    within whose excess its shortfall begins. That may leave the donor short in turn, and the next overloaded rank then
    fills it. A donor gives from its busiest experts first, so that few experts have to be replicated.
    """
    by_home = pairs.view(ranks, -1)
    surplus = by_home.sum(1) - pairs.sum() // ranks
    shortfall = (-surplus).clamp(min=0)
    excess = surplus.clamp(min=0)
    shortfall_ends = shortfall.cumsum(0)
    excess_ends = excess.cumsum(0)
    # How much an overloaded rank gives beyond its excess, to finish filling the last rank that it fills.
    overdrawn = shortfall_ends[torch.searchsorted(shortfall_ends, excess_ends).clamp(max=ranks - 1)] - excess_ends
    heavy = excess > 0
    # The pairs that each rank takes, and the point along the excesses at which that need begins.
    taken = torch.where(heavy, overdrawn, shortfall)
    begins = torch.where(heavy, excess_ends, shortfall_ends - shortfall)
    donor = torch.searchsorted(excess_ends, begins, right=True).clamp(max=ranks - 1)

    asked = taken[:, None] * (donor[:, None] == torch.arange(ranks, device=pairs.device))  # [taker, donor]
    busiest, order = by_home.sort(dim=1, descending=True, stable=True)
    # Each donor's experts, busiest first, are dealt out to its takers in order: [taker, donor, donor's expert].
    moved = overlap(asked.cumsum(0)[..., None], asked[..., None], busiest.cumsum(1), busiest)
    moved = torch.zeros_like(moved).scatter_(2, order.expand_as(moved), moved).flatten(1)
    return moved + home_quota(pairs - moved.sum(0), ranks)
