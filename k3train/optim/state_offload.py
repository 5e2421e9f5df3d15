"""Where the optimizers find their state and the gradients."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from k3train.model.shard import TensorShard
from k3train.parallel.state_offload import StateOffload


@dataclass(frozen=True)
class Homes:
    state: StateOffload
    gradients: StateOffload

    def new_state(self, weights: Mapping[str, TensorShard]) -> dict[str, TensorShard]:
        zeros = self.state.zeros_like({name: piece.data for name, piece in weights.items()})
        return {name: piece.holding(zeros[name]) for name, piece in weights.items()}

    def gradient(self, part: Tensor, scale: float) -> Tensor:
        """On the device, and clipped. A part is asked for once in a step."""
        fetched = self.gradients.fetch(part)
        return fetched if scale == 1 else fetched.mul_(scale)
