"""Per-Head Muon over sharded weights.

M ← μ·M + g;   W ← W − lr·(0.2·√max(a, b)·NS(M) + decay·W),   for each a × b block on its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from k3train.config.schema import OptimConfig
from k3train.model.pieces import Piece
from k3train.optim.ownership import Move, Round, Task, plan_rounds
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
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.mT if tall else x


class Muon:
    """Orthogonalises, and exchanges, in `dtype`. Momentum and weights are float32."""

    def __init__(
        self,
        weights: Mapping[str, Piece],
        boxes: Mapping[str, np.ndarray],
        rows: Mapping[str, tuple[int, ...]],
        group: Group,
        settings: OptimConfig,
        dtype: torch.dtype,
    ) -> None:
        self._weights = {name: weights[name] for name in rows}
        self._group, self._settings, self._dtype = group, settings, dtype
        self._device = next(iter(self._weights.values())).data.device
        self.momentum = {name: piece.holding(torch.zeros_like(piece.data)) for name, piece in self._weights.items()}
        self.rounds = plan_rounds(boxes, rows, group.rank)[0]

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        """Overwrites the gradients."""
        settings = self._settings
        directions = {}
        for name, momentum in self.momentum.items():
            torch.add(gradients[name], momentum.data, alpha=settings.momentum, out=momentum.data)
            ahead = gradients[name].add_(momentum.data, alpha=settings.momentum) if settings.nesterov else momentum.data
            directions[name] = momentum.holding(ahead)
        torch._foreach_mul_([piece.data for piece in self._weights.values()], 1 - lr * settings.weight_decay)
        for current in self.rounds:
            self._round(current, directions, lr)

    def _round(self, current: Round, directions: Mapping[str, Piece], lr: float) -> None:
        tasks = {task: self._buffer(task) for task in current.owned}
        supplied = self._exchange(
            current, current.supplies, current.fetches, lambda m: _box(directions[m.task.name], m)
        )
        for move, values in zip(current.fetches, supplied, strict=True):
            _box(tasks[move.task], move).copy_(values)
        self._orthogonalise(tasks)
        returned = self._exchange(current, current.returns, current.updates, lambda m: _box(tasks[m.task], m))
        for move, update in zip(current.updates, returned, strict=True):
            _box(self._weights[move.task.name], move).add_(update, alpha=-lr)

    def _buffer(self, task: Task) -> Piece:
        shape = self._weights[task.name].shape
        data = torch.empty(task.stop - task.start, *shape[1:], dtype=self._dtype, device=self._device)
        return Piece(data, shape, (task.start, *(0 for _ in shape[1:])))

    def _orthogonalise(self, tasks: Mapping[Task, Piece]) -> None:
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

    def _exchange(
        self, current: Round, leaving: Sequence[Move], arriving: Sequence[Move], read: Callable[[Move], Tensor]
    ) -> list[Tensor]:
        """The values of the `arriving` moves. Those from this rank itself are read in place."""
        me = self._group.rank
        remote = iter(())
        if current.travels:
            sizes = [[0] * self._group.size, [0] * self._group.size]
            for counts, moves in zip(sizes, (leaving, arriving), strict=True):
                for move in moves:
                    counts[move.peer] += math.prod(move.size) * (move.peer != me)
            packed = [read(move).to(self._dtype).flatten() for move in leaving if move.peer != me]
            nothing = torch.empty(0, dtype=self._dtype, device=self._device)
            received, wait = self._group.begin_all_to_all(torch.cat([nothing, *packed]), *sizes)
            wait()
            remote = iter(received.split([math.prod(move.size) for move in arriving if move.peer != me]))
        return [read(move) if move.peer == me else next(remote).view(move.size) for move in arriving]


def _box(piece: Piece, move: Move) -> Tensor:
    overlap = piece.overlap(move.offset, move.size)
    assert overlap is not None
    return overlap[0]
