"""Replays in training the experts that an engine chose when it sampled (``rl.engine.replay_experts``).

The engine and the trainer round differently, so near a tie their routers choose other experts, and the two
log-probabilities of a token then differ by far more than rounding.

K3's choices take 3 KB a token. So a rank is sent only those of its own layers and its own tokens.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3train.config import Config
from k3train.config.pipeline_split import stage_layers
from k3train.model.moe import ExpertOverride
from k3train.parallel.mesh import Mesh
from k3train.parallel.sequence_layout import TokenLayout
from k3train.posttrain.rl.exchange import replica_ranks, send

_UNKNOWN = -1  # In place of the experts of a token that the router chooses for.


class PlacedExperts(NamedTuple):
    """A rollout's experts [tokens, layers, k], and where it begins in a micro-batch of some replica."""

    experts: np.ndarray
    replica: int
    row: int
    column: int


class ExpertReplay:
    """The engine's experts for one step's batch, at this rank's MoE layers and tokens. All ranks call it together.

    The batch has `micro_batches` of `micro_batch` rows. The rollouts of all replicas fill `positions` of their tokens.
    """

    def __init__(self, config: Config, mesh: Mesh, micro_batches: int, micro_batch: int, positions: int) -> None:
        model = config.model
        self._mesh = mesh
        self._layout = TokenLayout(mesh, micro_batch, config.data.seq_len)
        stages = stage_layers(config)
        self._layers_by_rank = [  # The MoE layers of each pipeline rank.
            [layer for stage in stages[rank :: mesh.pp.size] for layer in stage if layer >= model.first_k_dense_replace]
            for rank in range(mesh.pp.size)
        ]
        self._layers = self._layers_by_rank[mesh.pp.rank]
        tokens = micro_batch * self._layout.local_length
        shape = micro_batches, len(self._layers), tokens, model.num_experts_per_token
        self._experts = np.full(shape, _UNKNOWN, np.int16)
        self._is_counted = np.zeros((micro_batches, tokens), bool)  # False on padding, which depends on the layout.
        self._all_choices = positions * sum(map(len, self._layers_by_rank)) * model.num_experts_per_token
        self._mismatches = torch.zeros((), dtype=torch.int64, device=mesh.device)

    def deliver(self, micro: int, own: Iterable[PlacedExperts]) -> None:
        """Sends this rank's rollouts' experts for the micro-batch number `micro`, and takes those that it needs."""
        for tokens, experts in send(self._mesh, (part for placed in own for part in self._parts(placed))):
            self._experts[micro][:, tokens] = experts.swapaxes(0, 1)
            self._is_counted[micro, tokens] = True

    def _parts(self, placed: PlacedExperts) -> Iterator[tuple[list[int], tuple[np.ndarray, np.ndarray]]]:
        """Yields each rank that needs some of the experts, with their tokens' indices on it, and those experts."""
        columns = placed.column + np.arange(len(placed.experts))
        holders, indices = self._layout.place(np.full_like(columns, placed.row), columns)
        ranks = replica_ranks(self._mesh, placed.replica)
        for holder in np.unique(holders):
            tokens = np.flatnonzero(holders == holder)
            for rank, layers in zip(ranks[:, holder].tolist(), self._layers_by_rank, strict=True):
                if layers:
                    yield [rank], (indices[tokens], placed.experts[tokens[:, None], layers])

    def deliver_padding(self, own: np.ndarray | None, period: int, filled: np.ndarray) -> None:
        """Gives the padding the experts of the rollout that it repeats, so that it computes nothing new.

        `own` has them on the rank with that rollout. Each row repeats its first `period` tokens from the column that
        `filled` has for the row.
        """
        mesh = self._mesh
        by_stage = np.arange(mesh.world.size).reshape(mesh.pp.size, -1).tolist()
        pairs = zip(by_stage, self._layers_by_rank, strict=True)
        outgoing = [] if own is None else [(ranks, own[:period, layers]) for ranks, layers in pairs]
        rows, columns = np.indices((self._layout.rows, self._layout.length))
        holders, indices = self._layout.place(rows, columns)
        for experts in send(mesh, outgoing):
            for micro, starts in enumerate(filled.reshape(-1, self._layout.rows, 1)):
                offsets = (columns - starts) % period
                here = (holders == mesh.sequence.rank) & (columns >= starts) & (offsets < len(experts))
                self._experts[micro][:, indices[here]] = experts[offsets[here]].swapaxes(0, 1)

    def overrides(self, first_row: int) -> dict[int, ExpertOverride]:
        """Returns the override of each of this rank's MoE layers, for the micro-batch that begins at `first_row`."""
        micro = first_row // self._layout.rows
        by_layer = zip(self._layers, self._experts[micro], strict=True)
        return {layer: partial(self._replace, experts, self._is_counted[micro]) for layer, experts in by_layer}

    def _replace(self, host_experts: np.ndarray, host_is_counted: np.ndarray, chosen: Tensor) -> Tensor:
        """Returns the engine's experts [tokens, k] where it gave any, and elsewhere those `chosen` by the router."""
        experts = torch.from_numpy(host_experts).to(chosen.device, non_blocking=True).to(chosen.dtype)
        is_counted = torch.from_numpy(host_is_counted).to(chosen.device, non_blocking=True)
        not_chosen = (experts[:, :, None] != chosen[:, None, :]).all(2)
        self._mismatches += (not_chosen & is_counted[:, None]).sum()
        return torch.where(experts == _UNKNOWN, chosen, experts)

    def metrics(self) -> dict[str, float]:
        """Returns the share of the tokens that were replayed, and the share of their experts that differed."""
        own = int(self._is_counted.sum()) * len(self._layers) * self._experts.shape[-1]
        counts = torch.stack([self._mismatches, self._mismatches.new_tensor(own)])
        mismatches, replayed = self._mesh.world.all_reduce(counts).tolist()
        if not replayed:
            return {"replayed_tokens": 0.0}
        return {"replayed_tokens": replayed / self._all_choices, "expert_mismatch": mismatches / replayed}
