"""Spreads a micro-batch's pictures, by cost, over the ranks that share its rows."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from k3train.config import ModelConfig
from k3train.config.flops import item_flops
from k3train.data.batch import MediaSpan
from k3train.model.vision import MERGE, PATCH, Grid
from k3train.parallel.sequence_layout import RowExchange, TokenLayout


@dataclass(frozen=True)
class VisionBalancer:
    """What this rank's tower encodes, and where the features go."""

    pixel_values: Tensor
    grids: list[Grid]
    route: RowExchange


def spread(costs: Sequence[float], ranks: int) -> list[int]:
    """A rank for each item: the dearest first, each to the rank with the least so far."""
    loads = [(0.0, rank) for rank in range(ranks)]
    owners = [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + costs[index], owners[index]))
    return owners


def share_media(media: Sequence[MediaSpan], layout: TokenLayout, config: ModelConfig) -> VisionBalancer:
    group = layout.mesh.sequence
    device = layout.mesh.device
    owners = spread([item_flops(config, placed.item.grid) for placed in media], group.size)
    produced = [0] * group.size
    tokens = [np.zeros((4, 0), np.int64)]
    for placed, owner in zip(media, owners, strict=True):
        steps = np.arange(placed.count)
        features = produced[owner] + placed.skip + steps
        tokens.append(np.stack(np.broadcast_arrays(owner, features, placed.row, placed.column + steps)))
        produced[owner] += placed.item.tokens
    source, index, row, column = np.concatenate(tokens, 1)

    mine = [placed.item for placed, owner in zip(media, owners, strict=True) if owner == group.rank]
    # A rank with no picture encodes a blank one and uses none of it. So every rank joins the tower's collectives,
    # and the tower's gradient is zero rather than missing.
    patches = np.concatenate([item.patches for item in mine] or [np.zeros((MERGE**2, 3, PATCH, PATCH), np.uint8)])
    pixel_values = (torch.from_numpy(patches).to(device) / 255 - 0.5) / 0.5
    route = RowExchange(group, device, source, index, *layout.place(row, column))
    return VisionBalancer(pixel_values, [item.grid for item in mine] or [(1, MERGE, MERGE)], route)
