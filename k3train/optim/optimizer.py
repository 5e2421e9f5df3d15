"""Everything that changes the model once the gradient is known."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from k3train.model.shard import TensorShard
from k3train.optim.adamw import AdamW
from k3train.optim.muon import Muon
from k3train.optim.param_groups import muon_rows
from k3train.optim.qk_clip import QKClip
from k3train.optim.router_balancing import RouterBalancer
from k3train.optim.state_offload import Homes
from k3train.parallel.parallelize import ParallelModel
from k3train.parallel.state_offload import StateOffload, chunks


@dataclass(frozen=True)
class Update:
    """The same on every rank."""

    is_finite: bool  # Whether the gradient was.
    grad_norm: float
    max_score: float | None
    expert_load: float
    idle_experts: float
    rank_load: float


class Optimizer:
    def __init__(self, model: ParallelModel) -> None:
        self._model = model
        self._settings = model.config.optim
        memory = model.config.memory
        device = model.mesh.device
        self._homes = Homes(StateOffload(memory.optimizer, device), StateOffload(memory.gradients, device))
        self._qk_clip = QKClip(model, self._settings.qk_clip) if self._settings.qk_clip else None
        self._updates = torch.zeros(1, dtype=torch.long, device=model.mesh.device)
        self._state: dict[str, TensorShard] = {}
        self.follow_frozen()

    def follow_frozen(self) -> None:
        """Updates what is not in the model's `frozen`. A weight that joins those keeps its state."""
        model = self._model
        homes = self._homes
        trained = {name: piece for name, piece in model.weights.items() if name not in model.frozen}
        blocks = {name: muon_rows(name, piece.shape, model.config.model) for name, piece in trained.items()}
        rows = {name: block for name, block in blocks.items() if block}
        self.muon = Muon(model.weights, model.boxes, rows, model.mesh.stage, self._settings, model.dtype, homes)
        self._adamw = AdamW({name: model.weights[name] for name in blocks if name not in rows}, self._settings, homes)
        self._balancer = RouterBalancer(model)
        kinds = {"momentum": self.muon.momentum, "mean": self._adamw.mean, "square": self._adamw.square}
        for kind, pieces in kinds.items():
            pieces |= {name: self._state.setdefault(f"{kind}/{name}", piece) for name, piece in pieces.items()}

    def state(self) -> dict[str, TensorShard]:
        """The live tensors. All exist from the start, so a checkpoint can never lack one in silence."""
        return self._state | {"updates": TensorShard.whole(self._updates, primary=self._model.mesh.world.rank == 0)}

    def gradient_norm(self) -> float:
        """Over the whole model, with each value counted once however many ranks hold it."""
        total = torch.zeros((), dtype=torch.float64, device=self._model.mesh.device)
        counted = {name: g for name, g in self._model.gradients().items() if self._model.weights[name].primary}
        fetch = self._homes.gradients.fetch
        for batch in chunks(counted):
            # Row by row, because a float32 norm of many millions of values drifts on a CPU.
            norms = [torch.linalg.vector_norm(fetch(counted[name][rows]), dim=-1).flatten() for name, rows in batch]
            total += torch.cat(norms).double().square().sum()
        return math.sqrt(self._model.mesh.world.all_reduce(total).item())

    def step(self, lr: float) -> Update:
        """Updates the weights, the routers' biases and its own state. A gradient that is not finite changes nothing."""
        return self._end_step(lr)

    def skip_step(self) -> Update:
        """Ends a step and changes nothing. Even with no gradient, Muon would move almost in full by its momentum."""
        return self._end_step(None)

    @torch.no_grad()
    def _end_step(self, lr: float | None) -> Update:
        gradients = self._model.gradients()
        norm = self.gradient_norm()
        limit = self._settings.clip_grad_norm
        applied = lr is not None and math.isfinite(norm)
        loads = self._balancer.loads()
        peaks = self._qk_clip.collect() if self._qk_clip else loads[:0]
        if lr is not None and applied:
            scale = limit / norm if limit and norm > limit else 1.0
            self.muon.step(gradients, lr, scale)
            self._adamw.step(gradients, lr, self._updates, scale)
            self._updates += 1
            if self._qk_clip:
                self._qk_clip.apply(peaks)
        self._balancer.finish_step(update=applied)

        score = peaks.max()[None] if peaks.numel() else loads.new_tensor([-math.inf])
        # This waits for the device, and so for the state's way back to the host.
        max_score, *worst = self._model.mesh.world.all_max(torch.cat([score, loads])).tolist()
        return Update(math.isfinite(norm), norm, max_score if math.isfinite(max_score) else None, *worst)
