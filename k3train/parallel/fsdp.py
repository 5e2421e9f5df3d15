"""Data parallelism by FSDP2: shards weights, gradients and optimizer state over the ranks with the same weights.

This file holds nearly all uses of FSDP2's private API; docs/development.md lists them.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.overrides import TorchFunctionMode

from k3train.config import Config
from k3train.model.backbone import DecoderLayer, FinalNorm, LMHead
from k3train.model.kda import KDACore
from k3train.model.layers import Embedding
from k3train.model.moe import Experts
from k3train.model.vision import Vision
from k3train.parallel.comm_timer import waits
from k3train.parallel.gloo_pair import FSDPAllGather, FSDPReduceScatter, is_gloo_pair
from k3train.parallel.group import Group
from k3train.parallel.mesh import Mesh
from k3train.parallel.weight_gradients import sum_gradients_in_float32

# FSDP warns against changing such an output in place, which nothing here does.
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")


def parameter_groups(unit: Any) -> list[Any]:
    """Returns a unit's private `FSDPParamGroup`s.

    FSDP has no public way to end a backward pass by hand. torch's own pipelining uses these objects too.
    """
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _time_collectives(unit: Any) -> None:
    """Makes the time in FSDP's collectives count in `waits`. That includes copies to and from their buffers."""
    for group in parameter_groups(unit):
        for name in ("unshard", "wait_for_unshard", "post_backward", "finalize_backward"):
            setattr(group, name, waits.counting(getattr(group, name)))
    state = unit._get_fsdp_state()
    state._root_post_backward_final_callback = waits.counting(state._root_post_backward_final_callback)


def replicas_of(shards: DeviceMesh) -> Group:
    """Returns the ranks that hold the same shard as this rank, under hybrid sharding (HSDP).

    `shards` has the dimensions (replicate, shard), or only the second. FSDP is given only the shard dimension, because
    its own all-reduce over the replicas would keep the summed gradients on the device, where they cannot be offloaded.
    `ParallelModel` does that all-reduce instead.
    """
    if shards.ndim == 1:
        return Group([dist.get_rank()], None, "replicas")
    return Group(dist.get_process_group_ranks(shards.get_group(0)), shards.get_group(0), "replicas")


def shards_of(shards: DeviceMesh) -> Group:
    """Returns the ranks among which FSDP gathers and reduces."""
    group = shards.get_group(shards.ndim - 1)
    return Group(dist.get_process_group_ranks(group), group, "dp")


def _within_replica(shards: DeviceMesh) -> DeviceMesh:
    """Returns the mesh without its replicate dimension, if it has one. `replicas_of` says why."""
    return shards if shards.ndim == 1 else DeviceMesh.from_group(shards.get_group(1), shards.device_type)


class _SharedChunks(TorchFunctionMode):
    """Makes `torch.chunk` of a meta tensor return the same few objects, to speed up `fully_shard`.

    FSDP makes every rank's chunk of every weight, only to learn two sizes. That is slow with thousands of ranks.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.chunk or args[0].device.type != "meta":
            return function(*args, **(kwargs or {}))
        return self._chunk(*args, **(kwargs or {}))

    @staticmethod
    def _chunk(x: torch.Tensor, chunks: int, dim: int = 0) -> list[torch.Tensor]:
        chunk_size = -(-x.shape[dim] // chunks)
        full, rest = divmod(x.shape[dim], chunk_size)
        filled = [x.narrow(dim, 0, chunk_size)] * full
        if rest:
            filled.append(x.narrow(dim, 0, rest))
        return filled + [x.new_empty(0)] * (chunks - len(filled))


class FSDPStage:
    """Wraps a pipeline stage in FSDP, and decides for each backward pass what is reduced and what is freed.

    ``zero1`` reduces gradients once a step. ``zero2`` reduces them after every micro-batch, so that only a shard is
    kept. Both gather weights once a step. ``zero3`` also frees each layer's weights after every use.

    A *unit* is a module that FSDP gathers and reduces as one. `dims` gives the dimension to shard for each parameter,
    and `dtype` is the precision of the forward and backward passes.
    """

    def __init__(
        self, stage: nn.Module, mesh: Mesh, dims: dict[nn.Parameter, int], config: Config, dtype: torch.dtype
    ) -> None:
        sharding = config.parallel.sharding
        # A unit whose mesh is one rank has nothing to reduce, but in two cases it still runs FSDP's reduction after
        # every micro-batch. With gradients on the host, the reduction is what triggers their offload. Under the
        # zero-bubble schedule it also sets the order of the additions, which must be the same with and without offload.
        reduce_when_unsharded = config.memory.gradients == "host" or config.parallel.schedule == "zero_bubble"
        dense = _within_replica(mesh.dense_shards)
        expert = _within_replica(mesh.expert_shards)
        # On a mesh of one rank, FSDP "gathers" a weight by copying it. LoRA's packed experts are used where they are.
        in_place = {parameter for parameter in dims if parameter.dtype == torch.uint8 and expert.size() == 1}
        # A tensor is asked, and not the device, because a rehearsal's tensors pass for a GPU's on the CPU.
        on_cpu = torch.empty(1, device=mesh.device).is_cpu
        self._frees_weights = sharding == "zero3"
        # A pipeline's first micro-batch visits the stages one after another, and so does its last. If they gathered
        # and reduced on their way, each stage's collectives would hold up all the others.
        self._gathers_first = mesh.pp.size > 1 and not self._frees_weights
        self._reduces_last = self._gathers_first and config.parallel.schedule != "zero_bubble"
        self._reduce_every_pass: set[nn.Module] = set()  # The units that reduce after every micro-batch.
        unit_classes: tuple[type[nn.Module], ...] = (DecoderLayer, Experts, Embedding, Vision, FinalNorm, LMHead)
        if dtype != torch.float32:
            unit_classes += (KDACore,)  # It computes in float32, and a unit has one precision.
        inner_first = [module for module in reversed(list(stage.modules())) if isinstance(module, unit_classes)]
        self._units: list[Any] = []  # The root is the last.
        for module in [*inner_first, stage]:
            # Master weights and the sum of gradients are float32 under any compute precision.
            compute = torch.float32 if isinstance(module, KDACore) else dtype
            shards = expert if isinstance(module, Experts) else dense
            reduces_every_pass = (sharding != "zero1") if shards.size() > 1 else reduce_when_unsharded
            if reduces_every_pass:
                self._reduce_every_pass.add(module)
            with _SharedChunks():
                unit: Any = fully_shard(
                    module,
                    mesh=shards,
                    reshard_after_forward=self._frees_weights,
                    shard_placement_fn=lambda parameter: Shard(dims[parameter]),
                    # The first two arguments are `param_dtype` and `reduce_dtype`.
                    mp_policy=MixedPrecisionPolicy(compute, torch.float32, cast_forward_inputs=False),
                    ignored_params=in_place,
                )
            # Each token's loss is already divided by the global count, so gradients are summed, never averaged.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            # Autograd makes these two gradients in the compute dtype, and would copy them whole to change that.
            if not isinstance(module, Embedding | LMHead):
                sum_gradients_in_float32(unit)
            if shards.size() > 1:
                _time_collectives(unit)
            if is_gloo_pair(shards.size(), on_cpu):
                unit.set_custom_all_gather(FSDPAllGather())
                unit.set_custom_reduce_scatter(FSDPReduceScatter())
            self._units.append(unit)
        self._groups = [group for unit in self._units for group in parameter_groups(unit)]
        # Maps each module to the innermost unit that contains it: inner units come later, and overwrite outer ones.
        self._unit_of = {inner: unit for unit in reversed(self._units) for inner in unit.modules()}
        # FSDP's implicit prefetch works only while the CPU runs ahead of the GPU, and expert parallelism makes the CPU
        # wait for the sizes of its all-to-all. So each layer explicitly prefetches its inner units and the next layer.
        layers: list[Any] = [module for module in stage.modules() if isinstance(module, DecoderLayer)]
        for index, layer in enumerate(layers):
            inner = [module for module in layer.modules() if isinstance(module, FSDPModule) and module is not layer]
            layer.set_modules_to_forward_prefetch([*inner, *layers[index + 1 : index + 2]])

    def _configure(self, *, reduce: bool, last: bool) -> None:
        """Tells FSDP whether the coming backward pass may `reduce` gradients, and whether it is the step's `last`."""
        self._units[-1].set_is_last_backward(last)
        for unit in self._units:
            reducing = reduce and (last or unit in self._reduce_every_pass)
            unit.set_requires_gradient_sync(reducing, recurse=False)
            unit.set_reshard_after_backward(last or self._frees_weights, recurse=False)

    def before_passes(self) -> None:
        """Begins a training step. Under a pipeline, it gathers the weights that the step will keep."""
        if self._gathers_first:
            self._units[-1]._get_fsdp_state()._lazy_init()
            for unit in self._units:
                unit.unshard()

    def after_passes(self) -> None:
        """Ends a training step's passes. Under a pipeline, it reduces the gradients that are still whole."""
        if self._reduces_last:
            self.add_weight_gradients({}, last=True)

    def before_backward(self, *, last: bool, weights_follow: bool) -> None:
        """Prepares a backward pass, which may be the step's `last`.

        `weights_follow` is for the zero-bubble schedule, in which this pass computes the input gradients and most
        weight gradients come later. The reduction is then left to `add_weight_gradients`.
        """
        self._configure(reduce=not weights_follow, last=last and not self._reduces_last)
        if last:
            # The unit that ends a backward pass prefetches for the next one. There is none now.
            for group in self._groups[0].comm_ctx.post_forward_order[:1]:
                group._post_forward_indices.clear()

    def add_weight_gradients(self, work: dict[nn.Module, list[Callable[[], None]]], *, last: bool) -> None:
        """Computes and reduces deferred weight gradients a unit at a time, so that only one unit's are unsharded.

        `work` has, for each module, the calls that the zero-bubble schedule queued to compute its weight gradients.
        """
        by_unit: dict[Any, list[Callable[[], None]]] = {}
        for module in list(work):
            by_unit.setdefault(self._unit_of[module], []).extend(work.pop(module))
        self._configure(reduce=True, last=last)
        for unit, queue in by_unit.items():
            while queue:
                queue.pop()()
            for group in parameter_groups(unit):
                group.post_backward()
        self._units[-1]._get_fsdp_state()._root_post_backward_final_callback()

    def forget_passes(self) -> None:
        """Clears FSDP's record of forward passes, which it keeps for a backward pass even if none will come."""
        for group in self._groups:
            group._post_forward_indices.clear()
            group.comm_ctx.post_forward_order = []

    def free_weights(self) -> None:
        for unit in self._units:
            unit.reshard()
