"""The optimizer step: gradient clipping, Muon and AdamW, QK-Clip, and the update of the routers' biases."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from k3train.model.shard import TensorShard
from k3train.optim.adamw import AdamW
from k3train.optim.muon import Muon
from k3train.optim.param_groups import param_groups
from k3train.optim.qk_clip import QKClip
from k3train.optim.router_balancing import RouterBalancer
from k3train.parallel.parallelize import ParallelModel
from k3train.parallel.state_offload import StateOffload, row_chunks


@dataclass(frozen=True)
class Update:
    """The metrics of one optimizer step, which are the same on every rank."""

    is_finite: bool  # Whether the gradient was finite. If not, the step changed nothing.
    grad_norm: float  # Before clipping.
    max_score: float | None  # MLA's maximum attention logit, if QK-Clip is on.
    expert_load: float  # In the worst layer, the busiest expert's tokens over the mean.
    idle_experts: float  # In the worst layer, the fraction of experts that got no token.
    rank_load: float  # In the worst layer, the busiest expert-parallel rank's work over the mean.


class Optimizer:
    """Updates a `ParallelModel` from its gradients. All ranks must call its methods together."""

    def __init__(self, model: ParallelModel) -> None:
        self._model = model
        self._settings = model.config.optim
        memory = model.config.memory
        device = model.mesh.device
        self._state_offload = StateOffload(memory.optimizer, device)
        self._gradient_offload = StateOffload(memory.gradients, device)
        self._qk_clip = QKClip(model, self._settings.qk_clip) if self._settings.qk_clip else None
        self._updates = torch.zeros(1, dtype=torch.long, device=device)  # The steps that were not skipped.
        self._state: dict[str, TensorShard] = {}
        self.follow_frozen()

    def follow_frozen(self) -> None:
        """Rebuilds the optimizers for the model's current `frozen`. A newly frozen weight keeps its state."""
        model = self._model
        settings = self._settings
        trained = (name for name in model.weights if name not in model.frozen)
        groups = param_groups(model.config.model, trained, model.config.lora)
        offloads = (self._state_offload, self._gradient_offload)
        self.muon = Muon(model.weights, model.slices, groups.muon, model.mesh.stage, settings, model.dtype, *offloads)
        self._adamw = AdamW(model.weights, groups.adamw, settings, *offloads)
        self._balancer = RouterBalancer(model)
        # State from before this call replaces the new optimizers' zeros.
        states = {"momentum": self.muon.momentum, "mean": self._adamw.mean, "square": self._adamw.square}
        for kind, shards in states.items():
            for name, zeros in shards.items():
                shards[name] = self._state.setdefault(f"{kind}/{name}", zeros)

    def state(self) -> dict[str, TensorShard]:
        """Returns the live state tensors. All exist from the start, so a checkpoint can never silently lack one."""
        return self._state | {"updates": TensorShard.whole(self._updates, primary=self._model.mesh.world.rank == 0)}

    def gradient_norm(self) -> float:
        """Returns the norm of the whole model's gradient. Each value counts once, however many ranks hold it."""
        total = torch.zeros((), dtype=torch.float64, device=self._model.mesh.device)
        counted = {name: g for name, g in self._model.gradients().items() if self._model.weights[name].primary}
        fetch = self._gradient_offload.fetch
        for batch in row_chunks(counted):
            # Row by row, because a float32 norm of many millions of values drifts on a CPU.
            norms = [torch.linalg.vector_norm(fetch(counted[name][rows]), dim=-1).flatten() for name, rows in batch]
            total += torch.cat(norms).double().square().sum()
        return math.sqrt(self._model.mesh.world.all_reduce(total).item())

    def step(self, lr: float) -> Update:
        """Updates the weights, the routers' biases and its own state. A gradient that is not finite changes nothing."""
        return self._end_step(lr)

    def skip_step(self) -> Update:
        """Ends a step without an update. A zero gradient would not do, since Muon would move by its momentum."""
        return self._end_step(None)

    @torch.no_grad()
    def _end_step(self, lr: float | None) -> Update:
        """Collects the step's statistics, and updates the model unless `lr` is None or the gradient is not finite."""
        norm = self.gradient_norm()
        loads = self._balancer.loads()
        # Each MLA head's maximum attention logit, [layers, heads]. Without QK-Clip it is an empty tensor.
        peaks = self._qk_clip.collect() if self._qk_clip else loads[:0]
        if lr is not None and math.isfinite(norm):
            self._update(lr, norm, peaks)
        self._balancer.clear_stats()

        score = peaks.max()[None] if peaks.numel() else loads.new_tensor([-math.inf])
        # This waits for the device, and so also for the copies of offloaded state to the host.
        highest = self._model.mesh.world.all_max(torch.cat([score, loads]))
        max_score, expert_load, idle_experts, rank_load = highest.tolist()
        return Update(
            is_finite=math.isfinite(norm),
            grad_norm=norm,
            max_score=max_score if math.isfinite(max_score) else None,
            expert_load=expert_load,
            idle_experts=idle_experts,
            rank_load=rank_load,
        )

    def _update(self, lr: float, grad_norm: float, peaks: Tensor) -> None:
        gradients = self._model.gradients()
        limit = self._settings.clip_grad_norm
        scale = limit / grad_norm if limit and grad_norm > limit else 1.0
        self.muon.step(gradients, lr, scale)
        self._adamw.step(gradients, lr, self._updates, scale)
        self._updates += 1
        if self._qk_clip:
            self._qk_clip.apply(peaks)
        self._balancer.update_biases()
