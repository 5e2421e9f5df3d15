"""How many rows a dispatch sends when every token chooses its experts at random. This file imports no torch."""

from __future__ import annotations

import math
from typing import NamedTuple

from k3train.config import ModelConfig


def chance_of_any(experts: int, chosen: int, held: float) -> float:
    """Returns the chance that a token's `chosen` experts, of `experts`, include any of a given `held`.

    That is the rows that a token sends, on average, to a node or a rank with `held` experts.
    """
    return 1 - math.prod(max(experts - held - index, 0) / (experts - index) for index in range(chosen))


class HopRows(NamedTuple):
    """One all-to-all of a dispatch among `peers` ranks. A rank sends and receives `rows` for each of its tokens."""

    peers: int
    rows: float  # With those that stay on the rank.
    stride: int  # How far apart the peers' ranks are.

    @property
    def leaving(self) -> float:
        """Those of the `rows` that go to other ranks."""
        return self.rows * (1 - 1 / self.peers)


def hop_rows(model: ModelConfig, ep: int, in_node: int) -> list[HopRows]:
    """Returns the hop between the nodes and the one within a node, of those that `ep` ranks need."""
    nodes = ep // in_node
    experts = model.num_experts
    chosen = model.num_experts_per_token
    between = HopRows(nodes, nodes * chance_of_any(experts, chosen, experts / nodes), in_node)
    within = HopRows(in_node, ep * chance_of_any(experts, chosen, experts / ep), 1)
    return [hop for hop in (between, within) if hop.peers > 1]
