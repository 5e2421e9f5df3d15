"""Applies every kind of parallelism to the model, and runs its forward and backward passes.

Each of a rank's pipeline stages is built on the meta device, divided for tensor and expert parallelism, given its
collectives and its memory policy (activation checkpointing, FP8 storage and offload), wrapped in FSDP, and only then
given storage.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from k3train.config import Config
from k3train.config.context_methods import exchanges_kda_heads
from k3train.config.lora_parameters import specs_with_lora
from k3train.config.parallel_checks import uses_ulysses
from k3train.config.parameters import ParameterSpec
from k3train.config.pipeline_split import incoming_residuals, stage_layers
from k3train.data.batch import Batch
from k3train.model.backbone import ResidualBlocks
from k3train.model.k3 import K3
from k3train.model.kda import KDACore
from k3train.model.lora import add_adapters
from k3train.model.mla import MLA
from k3train.model.moe import LatentMoE
from k3train.model.shard import TensorShard
from k3train.parallel.activations.policies import MemoryPolicy, apply_memory_policy
from k3train.parallel.activations.window import OffloadWindow
from k3train.parallel.context.kda import StateScan
from k3train.parallel.context.kda_heads import HeadExchange
from k3train.parallel.context.latent import LatentExchange
from k3train.parallel.context.ulysses import Ulysses
from k3train.parallel.expert.dispatch import ExpertParallel
from k3train.parallel.fsdp import FSDPStage, replicas_of
from k3train.parallel.gradients import Gradients, local
from k3train.parallel.matmuls import apply_training_matmuls, precision_of
from k3train.parallel.mesh import Mesh
from k3train.parallel.overlap.fsdp_states import separate_states
from k3train.parallel.overlap.turns import PassOverlap
from k3train.parallel.pipeline.executor import LocalStage, PipelineExecutor
from k3train.parallel.pipeline.overlapped import overlapped_slots
from k3train.parallel.pipeline.overlapped_executor import OverlappedExecutor
from k3train.parallel.pipeline.schedule import evaluation_order, training_order
from k3train.parallel.pipeline.zero_bubble import DeferredWeights
from k3train.parallel.qat import quantized_experts
from k3train.parallel.sequence_layout import TokenLayout
from k3train.parallel.sharding import is_first_holder, placements_of, slices_of
from k3train.parallel.stage import MicroBatch, Objective, PipelineStage
from k3train.parallel.state_offload import StateOffload
from k3train.parallel.tensor import apply_tensor_parallel

M = TypeVar("M", bound=nn.Module)


class ParallelModel:
    """One rank's part of the model under a parallel layout. Its weights start uninitialized.

    Attributes:
        specs: The table of the whole model's parameters.
        weights: This rank's shards of the float32 master weights, by their names in the whole model. Under LoRA only
            the adapters are such: the base is in the precision of the passes, or packed.
        biases: The routers' biases, which every rank of a stage holds whole.
        slices: For each weight, the slice of it on every rank of the pipeline stage, as `slices_of` gives them.
        frozen: The names of the tensors that are not updated.
    """

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config = config
        self.mesh = mesh
        self.dtype: torch.dtype = getattr(torch, config.train.dtype)
        self.slices: dict[str, np.ndarray] = {}
        self.specs = specs_with_lora(config.model, config.lora)
        self._replicated_over_tp: list[str] = []
        self.frozen = config.frozen
        ranges = stage_layers(config)
        # For each stage, the indices of the residual tensors (AttnRes blocks) that the stage before it sends.
        self._incoming = [range(0)] + [
            incoming_residuals(ranges, stage, mesh.pp.size, config.model) for stage in range(1, len(ranges))
        ]
        self._window = OffloadWindow(config.memory.offload_window)
        self._stages = {index: self._build(ranges[index]) for index in range(mesh.pp.rank, len(ranges), mesh.pp.size)}
        self._models = [stage.module.model for stage in self._stages.values()]
        self._parameters = {name: p for model in self._models for name, p in model.named_parameters()}
        self.weights = {name: self._shard(name, parameter) for name, parameter in self._parameters.items()}
        trained = {name: parameter for name, parameter in self._parameters.items() if name not in self.frozen}
        self._gradients = Gradients(trained, StateOffload(config.memory.gradients, mesh.device))
        self._dense_replicas = replicas_of(mesh.dense_shards)
        self._expert_replicas = replicas_of(mesh.expert_shards)
        self.biases = {
            name: TensorShard.whole(bias, primary=mesh.stage.rank == 0)
            for model in self._models
            for name, bias in model.named_buffers()
        }
        self._overlap = PassOverlap(mesh.device)
        self._token_layout = functools.lru_cache(maxsize=2)(functools.partial(TokenLayout, mesh))

    def _build(self, layers: range) -> LocalStage:
        """Builds the pipeline stage with these layers."""
        config = self.config
        with torch.device("meta"):
            model = K3(config.model, layers)
        if config.lora:
            add_adapters(model, config.model, config.lora)
        fsdp_dims = self._split_parameters(model)
        self._inject_parallelism(model)
        deferred = DeferredWeights() if config.parallel.schedule == "zero_bubble" else None
        apply_training_matmuls(model, self.mesh.tp.size, deferred, precision_of(config, self.mesh.device))
        memory_policy = MemoryPolicy(config.memory, self._window)
        apply_memory_policy(model, memory_policy)
        stage = PipelineStage(model, memory_policy)
        sharding = FSDPStage(stage, self.mesh, fsdp_dims, config, self.dtype)
        if config.parallel.schedule == "overlapped":
            separate_states(stage)
        stage.to_empty(device=self.mesh.device)
        return LocalStage(stage, sharding, deferred, self._window)

    def _split_parameters(self, model: K3) -> dict[nn.Parameter, int]:
        """Replaces each parameter by one of the size that tensor or expert parallelism leaves on this rank.

        Returns the dimension along which FSDP is to shard each of the new parameters.
        """
        mesh = self.mesh
        fsdp_dims = {}
        for name, _ in list(model.named_parameters()):
            spec = self.specs[name]
            placements = placements_of(spec, mesh)
            self.slices[name] = slices_of(spec.shape, placements, mesh)
            split = placements.model_parallel
            if split.axis == "tp" and split.parts < mesh.tp.size:
                self._replicated_over_tp.append(name)
            whole = torch.empty(spec.shape, dtype=self._stored_dtype(spec), device="meta")
            part = whole.narrow(split.dim, 0, -(-spec.shape[split.dim] // split.parts)).contiguous()
            parameter = nn.Parameter(part, requires_grad=name not in self.frozen)
            module_name, _, attribute = name.rpartition(".")
            model.get_submodule(module_name).register_parameter(attribute, parameter)
            fsdp_dims[parameter] = placements.fsdp.dim
        return fsdp_dims

    def _stored_dtype(self, spec: ParameterSpec) -> torch.dtype:
        """Returns the dtype of a weight's shards. LoRA's base is never updated, so it needs no float32 master."""
        if spec.packed:
            return torch.uint8
        return self.dtype if self.config.lora and not spec.adapts and not spec.float32 else torch.float32

    def _inject_parallelism(self, model: K3) -> None:
        """Assigns tensor, context and expert parallelism to the model's injection points."""
        config = self.config
        mesh = self.mesh
        if mesh.tp.size > 1:
            apply_tensor_parallel(model, mesh.tp, config.model.vocab_size)
        for module in model.modules():
            if mesh.cp.size > 1 and isinstance(module, KDACore):
                recurrence_class = HeadExchange if exchanges_kda_heads(config) else StateScan
                module.recurrence = recurrence_class(mesh.cp)
            elif mesh.cp.size > 1 and isinstance(module, MLA):
                attention_class = Ulysses if uses_ulysses(config) else LatentExchange
                module.attend = attention_class(config.model, mesh.cp)
            elif mesh.ep.size > 1 and isinstance(module, LatentMoE):
                module.dispatch = ExpertParallel(
                    mesh.ep,
                    config.model.num_experts,
                    balanced=config.parallel.balanced_experts,
                    nodes=(mesh.ep_across_nodes, mesh.ep_in_node),
                    deepep=mesh.deepep,
                )

    def _shard(self, name: str, parameter: Tensor) -> TensorShard:
        """Returns this rank's shard of an FSDP parameter. The two share their storage."""
        spec = self.specs[name]
        bounds = self.slices[name][self.mesh.stage.rank]
        data = local(parameter)
        assert list(data.shape) == np.diff(bounds)[:, 0].tolist(), f"FSDP and sharding.py disagree on {name}"
        primary = is_first_holder(spec.shape, placements_of(spec, self.mesh), self.mesh)
        return TensorShard(data, spec.shape, tuple(bounds[:, 0].tolist()), primary)

    def modules(self, kind: type[M]) -> Iterator[tuple[str, M]]:
        """Yields this rank's modules of a class, with their names in the whole model."""
        return ((name, m) for model in self._models for name, m in model.named_modules() if isinstance(m, kind))

    @contextmanager
    def quantized(self, wanted: bool) -> Iterator[None]:
        """A context in which, if `wanted`, the routed experts compute in MXFP4, as they will be served."""
        with ExitStack() as stack:
            if wanted:
                for stage in self._stages.values():
                    stack.enter_context(quantized_experts(stage.module, self.dtype))
            yield

    def skip_layers_backward(self, wanted: bool) -> None:
        """If `wanted`, runs the decoder layers without gradients from now on.

        They then save no activations, and only the modules that the objective calls get gradients.
        """
        for stage in self._stages.values():
            stage.module.layers_need_gradients = not wanted

    def forward_backward(self, batch: Batch, micro_batch: int, objective: Objective) -> Tensor:
        """Computes the gradient of the global objective, for this rank's `batch` in parts of `micro_batch` sequences.

        Returns this rank's contribution to the objective's metrics, as a vector of sums. `gradients()` then has the
        gradient.
        """
        self._gradients.clear()
        micros = self._micro_batches(batch, micro_batch, objective)
        for stage in self._stages.values():
            stage.sharding.before_passes()
        self._run_schedule(micros)
        for stage in self._stages.values():
            stage.sharding.after_passes()
        self._free_weights()
        dense = [name for name in self.weights if not self.specs[name].is_expert_stack]
        experts = [name for name in self.weights if self.specs[name].is_expert_stack]
        # Hybrid sharding's all-reduce over the replicas, which FSDP is not asked to do. See `replicas_of`.
        self._gradients.sum_over(self._dense_replicas, dense)
        self._gradients.sum_over(self._expert_replicas, experts)
        # A weight that every tensor-parallel rank holds whole has seen only that rank's tokens or heads.
        self._gradients.sum_over(self.mesh.tp, self._replicated_over_tp)
        return self._sums(micros)

    def _run_schedule(self, micros: list[MicroBatch]) -> None:
        """Runs the forward and backward passes of `micros` in the order of the configured schedule."""
        parallel = self.config.parallel
        pp = self.mesh.pp
        place = (pp.rank, pp.size, parallel.virtual_stages, len(micros))
        if parallel.schedule == "overlapped":
            executor = OverlappedExecutor(self._stages, self._incoming, pp, micros, self._new_block, self._overlap)
            executor.run_slots(overlapped_slots(*place))
        else:
            order = training_order(parallel.schedule, *place)
            PipelineExecutor(self._stages, self._incoming, pp, micros, self._new_block).run(order)

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch], objective: Objective) -> Tensor:
        """Runs each of `batches` forward as one micro-batch, and returns this rank's terms of the objective's sums."""
        order = evaluation_order(self.mesh.pp.rank, self.mesh.pp.size, self.config.parallel.virtual_stages)
        sums = torch.zeros(objective.terms, dtype=torch.float64, device=self.mesh.device)
        with self._evaluating():
            for batch in batches:
                micros = self._micro_batches(batch, len(batch.ids), objective)
                PipelineExecutor(self._stages, self._incoming, self.mesh.pp, micros, self._new_block).run(order)
                sums += self._sums(micros)
        return sums

    @property
    def whole(self) -> K3:
        """The model with all its layers, in a layout without a pipeline. Call it only within `inferring`."""
        (model,) = self._models
        return model

    @contextmanager
    def inferring(self) -> Iterator[Callable[[Callable[[K3], ResidualBlocks]], ResidualBlocks]]:
        """A context for inference. It yields a function that runs ``work(self.whole)`` under FSDP.

        All ranks must call the same modules, equally often. The last step's gradients are dropped, to make room for
        caches.
        """
        (stage,) = self._stages.values()
        self._gradients.clear()

        def call(work: Callable[[K3], ResidualBlocks]) -> ResidualBlocks:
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
        """Returns the gradient of each weight that was used, in the shape of its shard and perhaps on the host."""
        return self._gradients.shards()

    def _micro_batches(self, batch: Batch, micro_batch: int, objective: Objective) -> list[MicroBatch]:
        layout = self._token_layout(micro_batch, batch.ids.shape[1])
        parts = [slice(first, first + micro_batch) for first in range(0, len(batch.ids), micro_batch)]
        return [MicroBatch(batch.rows(rows.start, rows.stop), rows, layout, objective) for rows in parts]

    def _new_block(self, micro: MicroBatch) -> Tensor:
        """Allocates a tensor in which to receive one of a micro-batch's AttnRes blocks, or its gradient."""
        shape = (micro.layout.rows, micro.layout.local_length, self.config.model.hidden_size)
        return torch.empty(shape, dtype=self.dtype, device=self.mesh.device)

    def _sums(self, micros: list[MicroBatch]) -> Tensor:
        """Returns this rank's terms of the objective's sums."""
        # Tensor-parallel ranks all compute the same losses, so only the first one's count.
        weight = 1 if self.mesh.tp.rank == 0 else 0
        return torch.stack([micro.sums for micro in micros]).sum(0) * weight

    def _free_weights(self) -> None:
        """Frees the gathered weights, which would be stale once the master weights change."""
        for stage in self._stages.values():
            stage.sharding.free_weights()
