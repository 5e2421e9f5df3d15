"""Per-Head Muon over sharded weights.

M ← μ·M + g;   W ← W − lr·(0.2·√max(a, b)·NS(M) + decay·W),   for each a × b block on its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from k3train.config.schema import OptimConfig
from k3train.kernels import cpu
from k3train.model.shard import TensorShard
from k3train.optim.muon_exchange import MuonExchange
from k3train.optim.muon_plan import MuonJob, Round, Transfer, plan_rounds
from k3train.optim.state_offload import Homes
from k3train.parallel.group import Group

_COEFFICIENTS = 3.4445, -4.7750, 2.0315
# This makes an update's RMS about that of AdamW's, so that one learning rate serves both.
_MATCHED_RMS = 0.2
_CACHED_VALUES = 1 << 18  # A CPU thread takes no more at once, so that all the iterations stay in its cache.


def newton_schulz(x: Tensor, steps: int) -> Tensor:
    """Pushes the singular values of each matrix of `x` [n, a, b] toward 1."""
    tall = x.shape[1] > x.shape[2]
    x = x.mT if tall else x
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float32).clamp(min=1e-20).to(x.dtype)
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(steps):
        gram = cpu.bmm(x, x.mT)
        x = cpu.baddbmm(x, cpu.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.mT if tall else x


class Muon:
    """Orthogonalises, and exchanges, in `dtype`. Momentum and weights are float32."""

    def __init__(
        self,
        weights: Mapping[str, TensorShard],
        boxes: Mapping[str, np.ndarray],
        rows: Mapping[str, tuple[int, ...]],
        group: Group,
        settings: OptimConfig,
        dtype: torch.dtype,
        homes: Homes,
    ) -> None:
        self._weights = {name: weights[name] for name in rows}
        self._settings = settings
        self._dtype = dtype
        self._homes = homes
        self._device = homes.state.device
        self._transfers = MuonExchange(group, dtype, self._device)
        self.momentum = homes.new_state(self._weights)
        self.rounds = plan_rounds(boxes, rows, group.rank)[0]

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], lr: float, scale: float = 1.0) -> None:
        """For `scale` times the gradients, which it may overwrite."""
        if not self._weights:
            return
        torch._foreach_mul_([piece.data for piece in self._weights.values()], 1 - lr * self._settings.weight_decay)
        for current in self.rounds:
            self._round(current, lambda move: self._advance(move, gradients[move.task.name], scale), lr)

    def _advance(self, move: Transfer, gradients: Tensor, scale: float) -> Tensor:
        """Brings a box of the momentum up to date, and gives its direction."""
        piece = self.momentum[move.task.name]
        settings = self._settings
        gradient = self._homes.gradient(_box(piece.holding(gradients), move), scale)
        kept = _box(piece, move)
        momentum = self._homes.state.fetch(kept)
        torch.add(gradient, momentum, alpha=settings.momentum, out=momentum)
        self._homes.state.put_back(kept, momentum)
        return gradient.add_(momentum, alpha=settings.momentum) if settings.nesterov else momentum

    def _round(self, current: Round, advance: Callable[[Transfer], Tensor], lr: float) -> None:
        supplied = {move.task for move in current.supplies}
        for move in current.updates:
            if move.task not in supplied:  # A replica supplies it.
                advance(move)
        tasks = {task: self._buffer(task) for task in current.owned}
        self._transfers.exchange(
            current.supplies,
            current.fetches,
            current.relayed_supplies,
            advance,
            lambda m, values: _box(tasks[m.task], m).copy_(values),
        )
        self._orthogonalise(tasks)
        for wave in range(current.waves):
            self._transfers.exchange(
                [move for move in current.returns if move.copy % current.waves == wave],
                [move for move in current.updates if move.copy % current.waves == wave],
                [part for part in current.relayed_returns if part.copy % current.waves == wave],
                lambda m: _box(tasks[m.task], m),
                lambda m, update: _box(self._weights[m.task.name], m).add_(update, alpha=-lr),
            )

    def _buffer(self, task: MuonJob) -> TensorShard:
        shape = self._weights[task.name].shape
        data = torch.empty(task.stop - task.start, *shape[1:], dtype=self._dtype, device=self._device)
        return TensorShard(data, shape, (task.start, *(0 for _ in shape[1:])))

    def _orthogonalise(self, tasks: Mapping[MuonJob, TensorShard]) -> None:
        """In place. Blocks of one shape go as one batch, across heads, experts and layers."""
        batches: dict[torch.Size, list[Tensor]] = {}
        for task, piece in tasks.items():
            for blocks in piece.data.view(-1, sum(task.rows), piece.shape[-1]).split(task.rows, 1):
                batches.setdefault(blocks.shape[1:], []).append(blocks)
        for shape, members in batches.items():
            updates = torch.cat(members)
            at_once = (
                max(1, _CACHED_VALUES * torch.get_num_threads() // math.prod(shape)) if updates.is_cpu else len(updates)
            )
            for part in updates.split(at_once):
                part.copy_(newton_schulz(part, self._settings.newton_schulz_steps))
            for blocks, update in zip(members, updates.split([len(blocks) for blocks in members]), strict=True):
                torch.mul(update, _MATCHED_RMS * math.sqrt(max(shape)), out=blocks)


def _box(piece: TensorShard, move: Transfer) -> Tensor:
    overlap = piece.overlap(move.offset, move.size)
    assert overlap is not None
    return overlap[0]
