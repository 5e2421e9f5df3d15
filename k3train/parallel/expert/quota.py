"""Decides how many of each expert's token-expert pairs each rank of a node computes, on the device and without a sync.

A *pair* is one token with one of its top-k experts, and a *quota* [R, E] counts them by computing rank and expert.
Letters in shapes: a node has R ranks and E experts. Its rank r owns (is the *home* of) its experts r·E/R to
(r + 1)·E/R − 1. Any leading dimensions are for several nodes.
"""

from __future__ import annotations

import torch
from torch import Tensor


def overlap(ends_a: Tensor, sizes_a: Tensor, ends_b: Tensor, sizes_b: Tensor) -> Tensor:
    """Returns the length of the intersection of intervals, each given by its end and its size."""
    return (torch.minimum(ends_a, ends_b) - torch.maximum(ends_a - sizes_a, ends_b - sizes_b)).clamp(min=0)


def home_quota(pairs: Tensor, ranks: int) -> Tensor:
    """Returns the quota [R, E] in which each expert's `pairs` [E], from the whole group, are computed by its owner."""
    at_home = torch.eye(ranks, dtype=pairs.dtype, device=pairs.device)[..., None]
    return (at_home * pairs.unflatten(-1, (1, ranks, -1))).flatten(-2)


def balanced_quota(pairs: Tensor, ranks: int) -> Tensor:
    """Returns a quota [R, E] in which every rank computes the mean number of pairs, to within one, as in MoonEP.

    A rank takes pairs from at most one other rank, its donor. The shortfalls of the underloaded ranks are laid end to
    end, and so are the excesses of the overloaded ones. An underloaded rank is filled wholly by the overloaded rank
    within whose excess its shortfall begins. That may leave the donor short in turn, and the next overloaded rank then
    fills it. A donor gives from its busiest experts first, so that few experts have to be replicated.
    """
    by_home = pairs.unflatten(-1, (ranks, -1))
    indices = torch.arange(ranks, device=pairs.device)
    surplus = by_home.sum(-1) - (pairs.sum(-1, keepdim=True) + indices) // ranks
    shortfall = (-surplus).clamp(min=0)
    excess = surplus.clamp(min=0)
    shortfall_ends = shortfall.cumsum(-1)
    excess_ends = excess.cumsum(-1)
    # How much an overloaded rank gives beyond its excess, to finish filling the last rank that it fills.
    last_filled = torch.searchsorted(shortfall_ends, excess_ends).clamp(max=ranks - 1)
    overdrawn = shortfall_ends.gather(-1, last_filled) - excess_ends
    heavy = excess > 0
    # The pairs that each rank takes, and the point along the excesses at which that need begins.
    taken = torch.where(heavy, overdrawn, shortfall)
    begins = torch.where(heavy, excess_ends, shortfall_ends - shortfall)
    donor = torch.searchsorted(excess_ends, begins, right=True)

    asked = (taken[..., None] * (donor[..., None] == indices))[..., None]  # [taker, donor, 1]
    busiest, order = by_home.unsqueeze(-3).sort(dim=-1, descending=True, stable=True)
    # Each donor's experts, busiest first, are dealt out to its takers in order: [taker, donor, donor's expert].
    moved = overlap(asked.cumsum(-3), asked, busiest.cumsum(-1), busiest)
    moved = torch.zeros_like(moved).scatter_(-1, order.expand_as(moved), moved).flatten(-2)
    return moved + home_quota(pairs - moved.sum(-2), ranks)
