"""Balances the vision tower's work: divides a micro-batch's images and videos among its tp × cp ranks, by FLOPs."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from k3train.config import ModelConfig
from k3train.config.flops import image_flops
from k3train.config.parameters import MERGE, PATCH
from k3train.data.batch import MediaSpan
from k3train.model.vision import Grid
from k3train.parallel.sequence_layout import RowExchange, TokenLayout


@dataclass(frozen=True)
class MediaAssignment:
    """The images and videos that this rank encodes, and the all-to-all that takes their embeddings to their tokens."""

    pixel_values: Tensor
    grids: list[Grid]
    exchange: RowExchange


def assign_by_cost(costs: Sequence[float], ranks: int) -> list[int]:
    """Returns a rank for each item. The costliest items go first, each to the rank with the least work so far."""
    loads = [(0.0, rank) for rank in range(ranks)]
    owners = [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank = loads[0]
        owners[index] = rank
        heapq.heapreplace(loads, (load + costs[index], rank))
    return owners


def assign_media(media: Sequence[MediaSpan], layout: TokenLayout, config: ModelConfig) -> MediaAssignment:
    """Returns this rank's part of a micro-batch's `media`. All ranks compute the same assignment."""
    group = layout.mesh.sequence
    device = layout.mesh.device
    owners = assign_by_cost([image_flops(config, span.item.grid) for span in media], group.size)
    produced = [0] * group.size  # The embeddings that each rank has made so far.
    # For each media token: the rank that encodes it, its index there, and its row and column in the micro-batch.
    tokens = [np.zeros((4, 0), np.int64)]
    for span, owner in zip(media, owners, strict=True):
        steps = np.arange(span.count)
        # The end of a row can cut an item. It is encoded whole, and the span uses its tokens from `skip` on.
        features = produced[owner] + span.skip + steps
        tokens.append(np.stack(np.broadcast_arrays(owner, features, span.row, span.column + steps)))
        produced[owner] += span.item.tokens
    source, index, row, column = np.concatenate(tokens, 1)

    own_items = [span.item for span, owner in zip(media, owners, strict=True) if owner == group.rank]
    # A rank with no item encodes a blank one and uses none of it. So every rank joins the tower's collectives,
    # and the tower's gradient is zero rather than missing.
    patches = np.concatenate([item.patches for item in own_items] or [np.zeros((MERGE**2, 3, PATCH, PATCH), np.uint8)])
    # Normalizes bytes to [−1, 1].
    pixel_values = (torch.from_numpy(patches).to(device) / 255 - 0.5) / 0.5
    exchange = RowExchange(group, device, source, index, *layout.place(row, column))
    return MediaAssignment(pixel_values, [item.grid for item in own_items] or [(1, MERGE, MERGE)], exchange)
