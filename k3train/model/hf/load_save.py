"""Loads and saves a whole model, in one process, in the Hugging Face format."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch
from torch import nn

from k3train.config import ModelConfig, hf_config
from k3train.config.lora import LoraConfig
from k3train.config.lora_parameters import adapter_specs
from k3train.config.parameters import parameter_specs
from k3train.errors import InputError
from k3train.kernels.reference.quantize import E2M1, GROUP, round_to_mx
from k3train.model.hf.names import storage_dtype
from k3train.model.hf.reader import HFReader
from k3train.model.hf.writer import HFLayout
from k3train.model.k3 import K3
from k3train.model.lora import add_adapters
from k3train.model.moe import Experts
from k3train.model.shard import TensorShard, whole_shards
from k3train.storage import locate

_SINGLE_FILE_BYTES = 1 << 30


def load_model(
    folder: str | os.PathLike[str], dtype: torch.dtype = torch.float32, *, qat: bool = False, draft: bool = True
) -> nn.Module:
    """Reads a local or ``s3://`` folder in the Hugging Face format, plain or MXFP4, into a model on the CPU.

    Router biases and KDA's decay, convolutions and output norm stay in float32 under a narrower `dtype`. With `qat`,
    the routed experts compute as under ``train.qat``: in MXFP4, on inputs in MXFP8. With `draft`, the folder's draft
    model for speculative decoding is loaded too, if there is one, and generation then uses it.
    """
    location = locate(folder)
    config = hf_config.read_config(location)
    config, unroll = hf_config.with_draft(location, config) if draft else (config, 0)
    model = filled_model(config, HFReader(location, config).fill, dtype, qat=qat)
    model.draft_tokens = unroll
    return model


def filled_model(
    config: ModelConfig,
    fill: Callable[[dict[str, TensorShard]], None],
    dtype: torch.dtype,
    *,
    qat: bool,
    lora: LoraConfig | None = None,
) -> K3:
    """Builds a model on the CPU, and has `fill` write the values of its tensors. `qat` is as in `load_model`.

    With `lora`, the model has those adapters beside its weights.
    """
    if qat and config.width_unfit_for_mxfp4:
        raise InputError(f"qat needs a model whose experts' widths are multiples of {GROUP}")
    with torch.device("meta"):
        model = K3(config)
    specs = dict(parameter_specs(config))
    if lora:
        add_adapters(model, config, lora)
        specs |= adapter_specs(config, lora)
    empty = {name: torch.empty(spec.shape, dtype=storage_dtype(spec, dtype)) for name, spec in specs.items()}
    model.load_state_dict(empty, assign=True)
    shards = whole_shards(model)
    rounded = [name for name, spec in specs.items() if qat and spec.is_expert_stack and not spec.adapts]
    stacks = {name: shards.pop(name) for name in rounded}
    fill(shards)
    for name, stack in stacks.items():
        # Quantized from float32, because rounding to `dtype` first would move some ties.
        exact = torch.empty(stack.shape)
        fill({name: TensorShard.whole(exact)})
        for matrix, values in zip(stack.data, exact, strict=True):
            matrix.copy_(round_to_mx(values, E2M1))
    for module in model.modules():
        if isinstance(module, Experts):
            module.quantized = qat
    return model


def save_model(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a model from `load_model` in the Hugging Face format and its own dtype, over any model that is there."""
    if not isinstance(model, K3):
        raise InputError(f"save_model takes a model from load_model, not a {type(model).__name__}")
    state = model.state_dict()
    dtype = model.lm_head.weight.dtype
    unroll = max(1, model.draft_tokens)
    layout = HFLayout(model.config, dtype, packed=False, single_file_bytes=_SINGLE_FILE_BYTES, unroll=unroll)
    layout.write(locate(folder), lambda name, rows: state[name][rows])
