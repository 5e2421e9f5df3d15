"""A stub for the routers' choices in a rehearsal. Its patches last as long as their process."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from k3train.config import Config
from k3train.kernels.registry import ops
from k3train.parallel.expert import dispatch
from k3train.parallel.expert.plan import balanced_quota, home_quota
from k3train.parallel.group import Group
from k3train.planner.dry_run.options import DryRunOptions


def route_evenly(group: Group, config: Config, options: DryRunOptions) -> None:
    """Makes up the experts' token counts, which the ranks of `group` would gather from their routers.

    With balanced experts, each rank also computes some experts of the next rank.
    """
    experts = config.model.num_experts
    choose = ops.choose_experts
    gather = group.stack
    each = experts // group.size
    pairs = 0  # This rank's tokens times top-k, from the router's latest call.
    shares = np.ones(experts)
    if not config.parallel.balanced_experts and group.size > 1:
        busiest = min(options.imbalance, group.size)
        shares *= (group.size - busiest) / (group.size - 1)
        shares[group.rank * each : (group.rank + 1) * each] = busiest
    # A rank's pairs are cut at the experts' cumulative shares. Each rank rounds at another offset, so that the rounding
    # evens out over the group.
    ends = np.append(0, shares.cumsum()) / shares.sum()
    roundings = (np.arange(group.size)[:, None] + 0.5) / group.size

    def choose_and_count(*arguments: Any) -> Tensor:
        nonlocal pairs
        ids = choose(*arguments)
        pairs = ids.numel()
        return ids

    def gather_counts(counts: Tensor) -> Tensor:
        gather(counts)
        return torch.from_numpy(np.diff(np.floor(pairs * ends + roundings)).astype(np.int64))

    def lend(totals: Tensor, ranks: int) -> Tensor:
        # The real plan runs for its allocations. The one returned moves the lent experts to the previous rank.
        balanced_quota(totals, ranks)
        lent = torch.arange(experts) % each < (each if options.borrowed is None else options.borrowed)
        return home_quota(totals * ~lent, ranks) + home_quota(totals * lent, ranks).roll(-1, 0)

    ops.choose_experts = choose_and_count  # type: ignore[assignment]
    group.stack = gather_counts  # type: ignore[assignment,method-assign]
    dispatch.balanced_quota = lend  # type: ignore[assignment]
