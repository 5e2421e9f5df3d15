"""Attention Residuals by fla's `fused_attnres`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from fla.ops.attnres import fused_attnres
from torch import Tensor

from k3train.errors import InputError

_ALIGNMENT_BYTES = 16


def mix_and_norm(sources: Sequence[Tensor], query: Tensor, weight: Tensor, eps: float) -> Tensor:
    dtype = sources[-1].dtype
    if len(query) * dtype.itemsize % _ALIGNMENT_BYTES:  # Its kernels assume this without checking.
        raise InputError(f"fla needs hidden states of a multiple of {_ALIGNMENT_BYTES} bytes, not {len(query)} {dtype}")
    # The weight of the keys' norm is in `query` already.
    return fused_attnres(query, [x.to(dtype) for x in sources], torch.ones_like(query), weight, rms_eps=eps)
