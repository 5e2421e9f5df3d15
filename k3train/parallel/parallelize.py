"""One rank's part of the model under a layout: built on the meta device, cut, wrapped, and given empty storage."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from k3train.config import Config
from k3train.config.parallel_checks import uses_ulysses
from k3train.config.pipeline_split import incoming, stage_layers
from k3train.data.batch import Batch
from k3train.model.backbone import Sources
from k3train.model.hf.names import is_expert_stack
from k3train.model.k3 import K3
from k3train.model.kda import KDACore
from k3train.model.mla import MLA
from k3train.model.moe import LatentMoE
from k3train.model.shard import TensorShard
from k3train.parallel.activations.policies import apply_memory_policies
from k3train.parallel.context.kda import StateScan
from k3train.parallel.context.latent import LatentExchange
from k3train.parallel.context.ulysses import Ulysses
from k3train.parallel.expert.dispatch import ExpertParallel
from k3train.parallel.fsdp import FSDPStage, replicas_of
from k3train.parallel.gradients import Gradients, local
from k3train.parallel.mesh import Mesh
from k3train.parallel.pipeline.executor import LocalStage, PipelineExecutor
from k3train.parallel.pipeline.schedule import PipelineAction, evaluation_order, training_order
from k3train.parallel.pipeline.zero_bubble import DeferredWeights
from k3train.parallel.qat import quantised_experts
from k3train.parallel.sequence_layout import TokenLayout
from k3train.parallel.sharding import Placement, boxes_of, cuts_of, is_first_holder
from k3train.parallel.stage import MicroBatch, Objective, PipelineStage
from k3train.parallel.state_offload import StateOffload
from k3train.parallel.tensor import apply_tensor_parallel

M = TypeVar("M", bound=nn.Module)


class ParallelModel:
    """`weights` and `biases` are this rank's float32 pieces, by their names in the whole model.

    `boxes[name]` is every stage rank's box of a weight.
    """

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config = config
        self.mesh = mesh
        self.dtype: torch.dtype = getattr(torch, config.train.dtype)
        self.boxes: dict[str, np.ndarray] = {}
        self._cuts: dict[str, tuple[tuple[int, ...], tuple[Placement, Placement]]] = {}
        self._partial_over_tp: list[str] = []
        self.frozen = config.frozen
        ranges = stage_layers(config)
        self._incoming = [range(0)] + [
            incoming(ranges, stage, mesh.pp.size, config.model.attn_res_block_size) for stage in range(1, len(ranges))
        ]
        self._stages = {index: self._build(ranges[index]) for index in range(mesh.pp.rank, len(ranges), mesh.pp.size)}
        self._models = [stage.module.model for stage in self._stages.values()]
        self._parameters = {name: p for model in self._models for name, p in model.named_parameters()}
        self.weights = {name: self._piece(name, parameter) for name, parameter in self._parameters.items()}
        trained = {name: parameter for name, parameter in self._parameters.items() if name not in self.frozen}
        self._gradients = Gradients(trained, StateOffload(config.memory.gradients, mesh.device))
        self._replicas = {False: replicas_of(mesh.dense_shards), True: replicas_of(mesh.expert_shards)}
        self.biases = {
            name: TensorShard.whole(bias, primary=mesh.stage.rank == 0)
            for m in self._models
            for name, bias in m.named_buffers()
        }
        self._layout = functools.lru_cache(maxsize=2)(functools.partial(TokenLayout, mesh))

    def _build(self, layers: range) -> LocalStage:
        config = self.config
        mesh = self.mesh
        with torch.device("meta"):
            model = K3(config.model, layers)
        shard_dims = {}
        for name, whole in list(model.named_parameters()):
            cut, shard = cuts_of(name, tuple(whole.shape), mesh)
            self._cuts[name] = tuple(whole.shape), (cut, shard)
            self.boxes[name] = boxes_of(*self._cuts[name], mesh)
            if cut.axis == "tp" and cut.parts < mesh.tp.size:
                self._partial_over_tp.append(name)
            owner, _, attribute = name.rpartition(".")
            parameter = nn.Parameter(
                whole.detach().narrow(cut.dim, 0, -(-whole.shape[cut.dim] // cut.parts)).contiguous()
            )
            setattr(model.get_submodule(owner), attribute, parameter.requires_grad_(name not in self.frozen))
            shard_dims[parameter] = shard.dim
        self._replace_seams(model)
        deferred = DeferredWeights(model) if config.parallel.schedule == "zero_bubble" else None
        stage = PipelineStage(model)
        apply_memory_policies(stage, config.memory)
        sharding = FSDPStage(stage, mesh, shard_dims, config, self.dtype)
        stage.to_empty(device=mesh.device)
        return LocalStage(stage, sharding, deferred)

    def _replace_seams(self, model: K3) -> None:
        config = self.config
        mesh = self.mesh
        if mesh.tp.size > 1:
            apply_tensor_parallel(model, mesh.tp, config.model.vocab_size)
        for module in model.modules():
            if mesh.cp.size > 1 and isinstance(module, KDACore):
                module.recurrence = StateScan(mesh.cp)
            elif mesh.cp.size > 1 and isinstance(module, MLA):
                module.attend = (Ulysses if uses_ulysses(config) else LatentExchange)(config.model, mesh.cp)
            elif mesh.ep.size > 1 and isinstance(module, LatentMoE):
                balanced = config.parallel.balanced_experts
                module.dispatch = ExpertParallel(mesh.ep, config.model.num_experts, balanced=balanced)

    def _piece(self, name: str, parameter: Tensor) -> TensorShard:
        (shape, cuts) = self._cuts[name]
        box = self.boxes[name][self.mesh.stage.rank]
        data = local(parameter)
        assert list(data.shape) == np.diff(box)[:, 0].tolist(), f"FSDP cut {name} in another way than cuts.py"
        return TensorShard(data, shape, tuple(box[:, 0].tolist()), is_first_holder(shape, cuts, self.mesh))

    def modules(self, kind: type[M]) -> Iterator[tuple[str, M]]:
        return ((name, m) for model in self._models for name, m in model.named_modules() if isinstance(m, kind))

    @contextmanager
    def quantised(self, wanted: bool) -> Iterator[None]:
        """Within, the routed experts compute as they will be served."""
        with ExitStack() as stack:
            for stage in self._stages.values() if wanted else ():
                stack.enter_context(quantised_experts(stage.module, self.dtype))
            yield

    def skip_layers_backward(self, wanted: bool) -> None:
        """The layers then save nothing, and only what the objective calls gets a gradient."""
        for stage in self._stages.values():
            stage.module.layers_learn = not wanted

    def forward_backward(self, batch: Batch, micro_batch: int, objective: Objective) -> Tensor:
        """Accumulates the gradient of the global objective. Gives this rank's terms of its sums."""
        self._gradients.clear()
        parallel = self.config.parallel
        pp = self.mesh.pp
        count = len(batch.ids) // micro_batch
        order = training_order(parallel.schedule, pp.rank, pp.size, parallel.virtual_stages, count)
        sums = self._run(batch, micro_batch, objective, order)
        self._free_weights()
        for experts, group in self._replicas.items():
            self._gradients.sum_over(group, (name for name in self.weights if is_expert_stack(name) == experts))
        # A weight that every tensor rank holds whole has seen only that rank's tokens or heads.
        self._gradients.sum_over(self.mesh.tp, self._partial_over_tp)
        return sums

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch], objective: Objective) -> Tensor:
        """This rank's terms of the objective's sums, over micro-batches."""
        order = evaluation_order(self.mesh.pp.rank, self.mesh.pp.size, self.config.parallel.virtual_stages)
        sums = torch.zeros(objective.terms, dtype=torch.float64, device=self.mesh.device)
        with self._evaluating():
            for batch in batches:
                sums += self._run(batch, len(batch.ids), objective, order)
        return sums

    @property
    def whole(self) -> K3:
        """All the layers, in a layout without a pipeline. It can be called only within `inferring`."""
        (model,) = self._models
        return model

    @contextmanager
    def inferring(self) -> Iterator[Callable[[Callable[[K3], Sources]], Sources]]:
        """Gives a call that does work on `whole`. All ranks must call the same modules, equally often.

        The last step's gradients are dropped, to make room for caches.
        """
        (stage,) = self._stages.values()
        self._gradients.clear()

        def call(work: Callable[[K3], Sources]) -> Sources:
            stage.sharding.forget_passes()
            return stage.module(work)

        with torch.no_grad(), self._evaluating():
            yield call

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        for model in self._models:
            model.eval()
        yield
        for model in self._models:
            model.train()
        for stage in self._stages.values():
            stage.sharding.forget_passes()
        self._free_weights()

    def gradients(self) -> dict[str, Tensor]:
        """By weight, in the shape of its piece, and perhaps on the host. A weight that has no effect has none."""
        return self._gradients.pieces()

    def _run(self, batch: Batch, micro_batch: int, objective: Objective, order: list[PipelineAction]) -> Tensor:
        layout = self._layout(micro_batch, batch.ids.shape[1])
        parts = [slice(first, first + micro_batch) for first in range(0, len(batch.ids), micro_batch)]
        micros = [MicroBatch(batch.rows(rows.start, rows.stop), rows, layout, objective) for rows in parts]
        shape = layout.rows, layout.local_length, self.config.model.hidden_size
        empty = functools.partial(torch.empty, shape, dtype=self.dtype, device=self.mesh.device)
        PipelineExecutor(self._stages, self._incoming, self.mesh.pp, micros, empty).run(order)
        # Tensor ranks all compute the same losses.
        return torch.stack([micro.sums for micro in micros]).sum(0) * (self.mesh.tp.rank == 0)

    def _free_weights(self) -> None:
        """A gathered copy must not outlive a change to the master weights."""
        for stage in self._stages.values():
            stage.sharding.free_weights()
