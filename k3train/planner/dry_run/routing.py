"""A stub for the routers' choices in a rehearsal. Its patch lasts as long as its process."""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor

from k3train.config import Config
from k3train.config.parallel_checks import ranks_per_node_asked, world_size
from k3train.parallel.expert import dispatch
from k3train.parallel.expert.plan import Placement, Plan, Sizes, Splits, plan_dispatch
from k3train.parallel.group import Group
from k3train.planner.dry_run.options import DryRunOptions
from k3train.planner.expert_rows import chance_of_any
from k3train.planner.hardware import Hardware


def with_planned_nodes(config: Config, gpu: bool) -> Config:
    """Returns `config` with the ``parallel.ranks_per_node`` that its job would find."""
    default = Hardware.gpus_per_node if gpu else 1 if config.slurm.nodes > 1 else world_size(config)
    return config.replace(parallel={"ranks_per_node": ranks_per_node_asked(config) or default})


def route_evenly(options: DryRunOptions) -> None:
    """Gives each dispatch the sizes of `even_sizes`. The real plan still runs, for its operators and collectives."""
    sizes_for = functools.cache(even_sizes)

    def plan(ids: Tensor, placement: Placement, group: Group) -> Plan:
        real = plan_dispatch(ids, placement, group)
        tokens, chosen = ids.shape

        def read_sizes() -> Sizes:
            real.read_sizes()
            across_nodes, in_node, quota = sizes_for(tokens, chosen, placement, options.imbalance, options.borrowed)
            return Sizes(across_nodes, in_node, torch.from_numpy(quota))

        return Plan(real.slots, read_sizes)

    dispatch.plan_dispatch = plan


def even_sizes(
    tokens: int, chosen: int, placement: Placement, imbalance: float, borrowed: int | None
) -> tuple[Splits, Splits, np.ndarray]:
    """Returns the expected fields of `Sizes`, if each rank's `tokens` choose `chosen` experts at random.

    With balanced experts, each rank computes `borrowed` experts of the next rank in its node, or all of them if that is
    None. Without, this rank's experts are chosen `imbalance` times as often as the mean.
    """
    nodes = placement.nodes
    node_ranks = placement.node_ranks
    ranks = nodes * node_ranks
    each = placement.rank_experts
    loads = np.ones((nodes, node_ranks))
    if not placement.balanced:
        busiest = min(imbalance, ranks)
        loads *= (ranks - busiest) / (ranks - 1)
        loads[placement.node, placement.local_rank] = busiest

    def rows(load: float) -> float:
        """Returns the rows that one rank sends to experts that have the load of `load` mean ranks."""
        return tokens * chance_of_any(placement.experts, chosen, load * each)

    across_nodes = _whole_splits([rows(load) for load in loads.sum(1)], placement.node)
    in_node = _whole_splits([nodes * rows(load) for load in loads[placement.node]], placement.local_rank)

    # A rank's pairs are cut into equal parts for its experts: [node's rank, its expert].
    pairs = np.diff(np.floor(loads[placement.node, :, None] * tokens * chosen * np.arange(each + 1) / each + 1e-6))
    lent = np.arange(each) < (each if borrowed is None else borrowed) * placement.balanced
    at_home = np.eye(node_ranks)[..., None]
    quota = at_home * pairs * ~lent + np.roll(at_home, -1, 0) * pairs * lent
    return across_nodes, in_node, quota.reshape(node_ranks, -1).astype(np.int64)


def _whole_splits(expected: list[float], rank: int) -> Splits:
    """Returns `rank`'s splits in an all-to-all in which every rank sends the `expected` rows to each.

    The rounding goes by the distance from sender to receiver, so that two ranks agree, and keeps the totals.
    """
    peers = len(expected)

    def rounded(by_distance: np.ndarray) -> np.ndarray:
        return np.diff(np.ceil(by_distance.cumsum().round(6)), prepend=0).astype(int)

    send = rounded(np.roll(expected, -rank))[(np.arange(peers) - rank) % peers]
    receive = rounded(np.full(peers, expected[rank]))[(rank - np.arange(peers)) % peers]
    return Splits(send.tolist(), receive.tolist())
