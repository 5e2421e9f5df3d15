"""Per-Head Muon over sharded weights.

Muon orthogonalizes a weight's momentum to make its update. Here that is done in *blocks* of rows, such as each
attention head's, and not for the whole matrix at once.

For each a × b block of a weight W on its own, with gradient g, momentum M and the Newton-Schulz iteration NS:
    M ← μ·M + g
    W ← W − lr·(0.2·√max(a, b)·NS(M) + decay·W)

Each rank keeps the momentum of its own shard. One rank, a block's *owner*, assembles the block, orthogonalizes it and
sends the update back. `muon_plan.py` chooses the owners and defines jobs, transfers and rounds. `muon_exchange.py`
sends the messages.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from k3train.config.optim import OptimConfig
from k3train.kernels import cpu
from k3train.model.shard import TensorShard
from k3train.optim.muon_exchange import MuonExchange
from k3train.optim.muon_plan import MuonJob, Round, Transfer, plan_rounds
from k3train.parallel.group import Group
from k3train.parallel.state_offload import StateOffload

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Of the quintic Newton-Schulz iteration.
# This makes an update's RMS about that of AdamW's, so that one learning rate serves both.
_MATCHED_RMS = 0.2
_CACHED_VALUES = 1 << 18  # A CPU thread takes no more at once, so that all the iterations stay in its cache.


def newton_schulz(x: Tensor, steps: int) -> Tensor:
    """Approximately orthogonalizes each matrix of `x` [n, a, b], by pushing its singular values toward 1."""
    tall = x.shape[1] > x.shape[2]
    x = x.mT if tall else x
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float32).clamp(min=1e-20).to(x.dtype)
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(steps):
        gram = cpu.bmm(x, x.mT)
        x = cpu.baddbmm(x, cpu.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.mT if tall else x


class Muon:
    """Updates the weights named in `rows`, together with the other ranks of `group`.

    `rows` gives the numbers of rows in each weight's blocks, as a pattern that repeats down the matrix
    (`ParameterSpec.muon_blocks`). `slices` has every rank's slice of each weight. Newton-Schulz and the messages are in
    `dtype`; momentum and weights are float32.
    """

    def __init__(
        self,
        weights: Mapping[str, TensorShard],
        slices: Mapping[str, np.ndarray],
        rows: Mapping[str, tuple[int, ...]],
        group: Group,
        settings: OptimConfig,
        dtype: torch.dtype,
        state_offload: StateOffload,
        gradient_offload: StateOffload,
    ) -> None:
        self._weights = {name: weights[name] for name in rows}
        self._settings = settings
        self._dtype = dtype
        self._state_offload = state_offload
        self._gradient_offload = gradient_offload
        self._device = state_offload.device
        self._exchange = MuonExchange(group, dtype, self._device)
        self.momentum = state_offload.zero_shards(self._weights)
        self.rounds = plan_rounds(slices, rows, group.rank)[0]

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], lr: float, scale: float = 1.0) -> None:
        """Updates the weights by `scale` times the gradients, which it may overwrite."""
        if not self._weights:
            return
        torch._foreach_mul_([shard.data for shard in self._weights.values()], 1 - lr * self._settings.weight_decay)

        def update_momentum(transfer: Transfer) -> Tensor:
            return self._update_momentum(transfer, gradients[transfer.job.name], scale)

        for current in self.rounds:
            self._run_round(current, update_momentum, lr)

    def _update_momentum(self, transfer: Transfer, gradients: Tensor, scale: float) -> Tensor:
        """Adds the gradient to one transfer's slice of the momentum, and returns the direction to orthogonalize."""
        shard = self.momentum[transfer.job.name]
        settings = self._settings
        gradient = self._gradient_offload.fetch_scaled(_view(shard.holding(gradients), transfer), scale)
        stored = _view(shard, transfer)
        momentum = self._state_offload.fetch(stored)
        torch.add(gradient, momentum, alpha=settings.momentum, out=momentum)
        self._state_offload.put_back(stored, momentum)
        return gradient.add_(momentum, alpha=settings.momentum) if settings.nesterov else momentum

    def _run_round(self, current: Round, update_momentum: Callable[[Transfer], Tensor], lr: float) -> None:
        """Sends the momentum to the owners, orthogonalizes this rank's jobs, and applies the returned updates."""
        supplied = {transfer.job for transfer in current.supplies}
        for transfer in current.updates:
            # Another rank with the same slice sends this momentum, but this rank's copy must be updated too.
            if transfer.job not in supplied:
                update_momentum(transfer)
        jobs = {job: self._buffer(job) for job in current.owned}
        self._exchange.exchange(
            current.supplies,
            current.fetches,
            current.relayed_supplies,
            update_momentum,
            lambda transfer, values: _view(jobs[transfer.job], transfer).copy_(values),
        )
        self._orthogonalize(jobs)
        for wave in range(current.waves):
            self._exchange.exchange(
                [transfer for transfer in current.returns if transfer.replica % current.waves == wave],
                [transfer for transfer in current.updates if transfer.replica % current.waves == wave],
                [part for part in current.relayed_returns if part.replica % current.waves == wave],
                lambda transfer: _view(jobs[transfer.job], transfer),
                lambda transfer, update: _view(self._weights[transfer.job.name], transfer).add_(update, alpha=-lr),
            )

    def _buffer(self, job: MuonJob) -> TensorShard:
        """Allocates the buffer in which this rank assembles a job."""
        shape = self._weights[job.name].shape
        data = torch.empty(job.stop - job.start, *shape[1:], dtype=self._dtype, device=self._device)
        return TensorShard(data, shape, (job.start, *(0 for _ in shape[1:])))

    def _orthogonalize(self, jobs: Mapping[MuonJob, TensorShard]) -> None:
        """Turns each job's buffer into its update. Blocks of one shape form a batch, across heads and layers."""
        batches: dict[torch.Size, list[Tensor]] = {}
        for job, shard in jobs.items():
            for blocks in shard.data.view(-1, sum(job.rows), shard.shape[-1]).split(job.rows, 1):
                batches.setdefault(blocks.shape[1:], []).append(blocks)
        for shape, members in batches.items():
            updates = torch.cat(members)
            blocks_per_call = len(updates)
            if updates.is_cpu:
                blocks_per_call = max(1, _CACHED_VALUES * torch.get_num_threads() // math.prod(shape))
            for part in updates.split(blocks_per_call):
                part.copy_(newton_schulz(part, self._settings.newton_schulz_steps))
            for blocks, update in zip(members, updates.split([len(blocks) for blocks in members]), strict=True):
                torch.mul(update, _MATCHED_RMS * math.sqrt(max(shape)), out=blocks)


def _view(shard: TensorShard, transfer: Transfer) -> Tensor:
    """Returns the part of `shard` that `transfer` covers."""
    overlap = shard.overlap(transfer.offset, transfer.size)
    assert overlap is not None
    return overlap[0]
