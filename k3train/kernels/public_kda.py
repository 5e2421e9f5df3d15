"""The public `k3train.kernels.kda`: it validates its arguments, and dispatches to the PyTorch or Triton backend."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

from k3train.errors import InputError
from k3train.kernels.documents import Documents
from k3train.kernels.kda_constants import DECAY_RUN, MAX_EXPONENT
from k3train.kernels.reference.kda import chunked_kda


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Kimi Delta Attention, differentiable in every tensor.

    `q`, `k` and `log_decay` (at most 0) are [B, T, H, D], `v` is [B, T, H, Dv] and `beta` is [B, T, H]. `q` and `k`
    are used as given: neither scaled nor normalized. `cu_seqlens` gives document edges in the B·T tokens; the state
    is zeroed at each edge inside a row. `initial_state` [B, H, D, Dv] enters each row's first document.

    Returns the output [B, T, H, Dv] in `v`'s dtype, and the float32 state after each row's last token.
    """
    if backend not in ("auto", "torch", "triton"):
        raise InputError(f"backend={backend!r} is not available; use 'auto', 'torch' or 'triton'")
    keys_match = q.ndim == 4 and q.shape == k.shape == log_decay.shape
    tokens_match = v.shape[:-1] == beta.shape == q.shape[:3]
    if not (keys_match and tokens_match):
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v, log_decay, beta))
        raise InputError(f"kda takes q, k, v and log_decay as [B, T, H, D] and beta as [B, T, H]; got {shapes}")
    state_shape = (q.shape[0], *q.shape[2:], v.shape[-1])
    if initial_state is not None and initial_state.shape != state_shape:  # A kernel would read beyond its end.
        raise InputError(
            f"kda takes initial_state as [B, H, D, Dv], which is {list(state_shape)}; got {list(initial_state.shape)}"
        )
    documents = None
    if cu_seqlens is not None:
        documents = Documents.from_cu_seqlens(cu_seqlens, q.shape[0], q.shape[1], q.device)
        documents.offsets[:, 0] = 1  # Each row continues a document, so that `initial_state` enters it.
    # The chunked algorithms compute e^−(the log decay summed over DECAY_RUN tokens), which must fit float32.
    strongest = -float(log_decay.detach().min()) if log_decay.numel() else 0.0
    within_bound = strongest * DECAY_RUN <= MAX_EXPONENT
    auto_picks_triton = backend == "auto" and q.is_cuda and within_bound and _suits_triton(q, v)
    if backend == "triton" or auto_picks_triton:
        if not within_bound:
            raise InputError(f"backend='triton' needs a log_decay of at least {-MAX_EXPONENT / DECAY_RUN:g}")
        with torch.cuda.device_of(q):  # Triton launches on the current GPU, wherever the tensors are.
            output, state = _load_triton_kda(q)(q, k, v, log_decay, beta, documents, initial_state)
    elif within_bound:
        output, state = chunked_kda(q, k, v, log_decay, beta, documents, initial_state)
    else:  # A stronger decay needs shorter chunks. Below e^−80, a decay is as good as zero.
        chunk = int(MAX_EXPONENT / strongest) if strongest < MAX_EXPONENT else 1
        log_decay = log_decay.clamp(min=-MAX_EXPONENT)
        output, state = chunked_kda(q, k, v, log_decay, beta, documents, initial_state, chunk)
    return output.to(v.dtype), state


def _suits_triton(q: Tensor, v: Tensor) -> bool:
    return find_spec("triton") is not None and q.dtype != torch.float64 and q.shape[-1] <= 128 and v.shape[-1] <= 256


def _load_triton_kda(q: Tensor) -> Callable[..., tuple[Tensor, Tensor]]:
    if find_spec("triton") is None or not (q.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"):
        raise InputError("backend='triton' needs Triton, and either tensors on a GPU or TRITON_INTERPRET=1")
    from k3train.kernels.triton import kda as triton_kda  # Triton is optional, and slow to import.

    return triton_kda.chunked_kda
