"""Kimi Delta Attention through `chunk_kda` of the flash-linear-attention (fla) library.

fla takes packed documents as the variable-length sequences of one long row, each with its own state.
"""

from __future__ import annotations

from functools import lru_cache, partial
from typing import NamedTuple

import torch
from fla.ops.kda import chunk_kda
from torch import Tensor

from k3train.errors import InputError
from k3train.kernels.documents import Documents

_WIDEST_KEY = 256


class _Sequences(NamedTuple):
    """The documents of a batch as fla's sequences."""

    edges: Tensor  # [documents + 1]: cu_seqlens, on the device.
    host_edges: Tensor  # The same on the host.
    firsts: Tensor  # [B]: the first sequence of each row.
    lasts: Tensor  # [B]: the last sequence of each row.


@lru_cache(maxsize=64)
def _sequences(documents: Documents) -> _Sequences:
    """Converts the boundaries for fla.

    It is cached so that all layers pass the same tensor: fla caches its own indices by the identity of `cu_seqlens`.
    """
    starts = documents.offsets == 0
    starts[:, 0] = True
    edges = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([starts.numel()])])
    ends = starts.sum(1).cumsum(0)
    on_device = partial(Tensor.to, device=documents.device, non_blocking=True)
    return _Sequences(on_device(edges), edges, on_device(ends - starts.sum(1)), on_device(ends - 1))


def gated_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forget: Tensor,
    write: Tensor,
    dt_bias: Tensor,
    A_log: Tensor,
    lower_bound: float,
    documents: Documents | None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """See `reference.kda.gated_kda`. Raises `InputError` for heads that are too wide for fla."""
    if k.shape[-1] > _WIDEST_KEY:
        raise InputError(f"fla takes KDA heads of at most {_WIDEST_KEY} channels, and these have {k.shape[-1]}")
    scan = partial(
        chunk_kda,
        A_log=A_log.float(),
        dt_bias=dt_bias.float().flatten(),
        lower_bound=lower_bound,
        safe_gate=True,
        use_gate_in_kernel=True,
        use_qk_l2norm_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        output_final_state=True,
    )
    state = None if initial_state is None else initial_state.float()
    if state is not None and documents is not None:  # A row that starts a document ignores its initial state.
        state = torch.where(documents.device_offsets[:, 0, None, None, None] > 0, state, 0)
    if documents is None or not documents.packed:
        return scan(q, k, v, forget, write, initial_state=state)

    sequences = _sequences(documents)
    if state is not None:
        # Only the first document of each row gets that row's initial state. The others start from zero.
        state = state.new_zeros(len(sequences.edges) - 1, *state.shape[1:]).index_copy(0, sequences.firsts, state)
    output, states = scan(
        *(x.flatten(0, 1)[None] for x in (q, k, v, forget, write)),
        initial_state=state,
        cu_seqlens=sequences.edges,
        cu_seqlens_cpu=sequences.host_edges,
    )
    return output.view(v.shape), states.index_select(0, sequences.lasts)
