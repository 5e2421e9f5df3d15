"""Fills LoRA's packed experts from a source that has only floats: a checkpoint, a plain folder or the seed."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from k3train.config.lora_checks import NOT_MXFP4
from k3train.errors import InputError
from k3train.kernels.reference.quantize import unpack_mxfp4, unpacked_width
from k3train.model.hf import mxfp4
from k3train.model.shard import TensorShard

Fill = Callable[[Mapping[str, TensorShard]], object]


def fill_and_pack(fill: Fill, shards: Mapping[str, TensorShard], *, may_round: bool) -> None:
    """Calls `fill` for `shards`. A packed one is filled in float32 and then packed, one at a time.

    Unless it `may_round`, a value that MXFP4 cannot hold raises `InputError`.
    """
    fill({name: shard for name, shard in shards.items() if not shard.is_packed})
    for name, shard in shards.items():
        if not shard.is_packed:
            continue
        width = unpacked_width(shard.data)
        floats = shard.data.new_empty((*shard.data.shape[:-1], width), dtype=torch.float32)
        fill({name: TensorShard(floats, (*shard.shape[:-1], width), shard.offset)})
        for packed, matrix in zip(shard.data, floats, strict=True):
            packed.copy_(torch.cat(mxfp4.encode(matrix), -1))
            if not may_round and not unpack_mxfp4(packed, torch.float32).equal(matrix):
                raise InputError(f"train.lora.packed_base=true, but the base's {name} is not in MXFP4. {NOT_MXFP4}")
