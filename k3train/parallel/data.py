"""Data parallelism by FSDP2: weights, gradients and optimizer state sharded over the ranks that hold the same cut."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from k3train.model.backbone import Head, Layer, Readout
from k3train.model.kda import KDACore
from k3train.model.layers import Embedding
from k3train.model.moe import Experts
from k3train.model.vision import Vision
from k3train.parallel.mesh import Mesh


class DataSharding:
    """Shards a pipeline stage, and decides for each backward pass what is reduced and what is freed.

    ``zero1`` reduces gradients once a step. ``zero2`` reduces them after every micro-batch, so that only a shard is
    kept. Both gather weights once a step. ``zero3`` also frees each layer's weights after every use.
    """

    def __init__(
        self, stage: nn.Module, mesh: Mesh, dims: dict[nn.Parameter, int], sharding: str, dtype: torch.dtype
    ) -> None:
        self._frees_weights = sharding == "zero3"
        self._reduces_each = sharding != "zero1" and mesh.stage.size > mesh.tp.size
        units = (Layer, Experts, Embedding, Vision, Readout, Head, *((KDACore,) if dtype != torch.float32 else ()))
        self._units: list[FSDPModule] = []
        for module in [*(m for m in reversed(list(stage.modules())) if isinstance(m, units)), stage]:
            # Master weights and the sum of gradients are float32 under any compute precision.
            compute = torch.float32 if isinstance(module, KDACore) else dtype
            unit: Any = fully_shard(
                module,
                mesh=mesh.expert_shards if isinstance(module, Experts) else mesh.dense_shards,
                reshard_after_forward=self._frees_weights,
                shard_placement_fn=lambda parameter: Shard(dims[parameter]),
                mp_policy=MixedPrecisionPolicy(compute, torch.float32, cast_forward_inputs=False),
            )
            # Each token's loss is already divided by the global count, so gradients are summed, never averaged.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            self._units.append(unit)

    def _set(self, *, reduce: bool, last: bool) -> None:
        self._units[-1].set_is_last_backward(last)
        for unit in self._units:
            unit.set_requires_gradient_sync(reduce, recurse=False)
            unit.set_reshard_after_backward(last or self._frees_weights, recurse=False)

    def before_backward(self, *, last: bool, weights_follow: bool) -> None:
        """With `weights_follow`, most weight gradients come later, and `after_weight_gradients` reduces."""
        self._set(reduce=not weights_follow and (last or self._reduces_each), last=last and not weights_follow)

    def after_weight_gradients(self, *, last: bool) -> None:
        """Takes in gradients that were added outside a backward pass: first into float32, then across ranks."""
        self._set(reduce=False, last=False)
        self._end_backward()
        if last or self._reduces_each:
            self._set(reduce=True, last=last)
            self._end_backward()

    def _end_backward(self) -> None:
        """What FSDP runs when a backward pass ends. It has no public name; torch's own pipelining calls it too."""
        self._units[-1]._get_fsdp_state()._root_post_backward_final_callback()

    def free_weights(self) -> None:
        for unit in self._units:
            unit.reshard()
