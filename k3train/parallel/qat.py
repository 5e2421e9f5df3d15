"""Quantization-aware training under FSDP: the experts that FSDP gathers are the master weights rounded to MXFP4.

Each rank rounds its own shard once a step, exactly as an export would. FSDP then gathers from that copy, however often
it has to. The gradient is applied to the float32 master weights, as a straight-through estimator.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from k3train.kernels.reference.quantize import E2M1
from k3train.kernels.registry import ops
from k3train.model.moe import Experts
from k3train.parallel.fsdp import parameter_groups

_VALUES_PER_CHUNK = 1 << 24


def _rounded(shard: Tensor, dtype: torch.dtype) -> Tensor:
    copy = torch.empty_like(shard, dtype=dtype)
    for target, source in zip(copy.split(_VALUES_PER_CHUNK), shard.split(_VALUES_PER_CHUNK), strict=True):
        target.copy_(ops.round_to_mx(source, E2M1))
    return copy


@contextmanager
def quantized_experts(stage: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """A context in which FSDP gathers the stage's experts from MXFP4-rounded copies of their shards.

    No expert's weights may be in a gathered state on entry. Packed experts are in MXFP4 already, and LoRA's adapters
    are served unrounded.
    """
    units: list[Any] = [module for module in stage.modules() if isinstance(module, Experts)]
    # FSDP's lazy initialization resets `_sharded_param_data`, so it must run before that is replaced.
    stage._get_fsdp_state()._lazy_init()  # type: ignore[operator]
    shards = [
        shard
        for unit in units
        for group in parameter_groups(unit)
        for shard in group.fsdp_params
        if shard.sharded_param.is_floating_point() and shard._module_info.param_name not in unit.adapter_names
    ]
    masters = [shard._sharded_param_data for shard in shards]
    try:
        for shard, master in zip(shards, masters, strict=True):
            shard._sharded_param_data = _rounded(master.detach(), dtype)
        for unit in units:
            unit.quantized = True
        yield
    finally:
        for shard, master in zip(shards, masters, strict=True):
            shard._sharded_param_data = master
        for unit in units:
            unit.quantized = False
