"""Kimi Delta Attention through `chunk_kda` of the flash-linear-attention (fla) library."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from fla.ops.kda import chunk_kda
from torch import Tensor

from k3train.errors import InputError
from k3train.kernels.documents import Documents, Sequences
from k3train.kernels.libraries.kda import continued_states, scan_by_sequence

_WIDEST_KEY = 256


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
    if documents is None or not documents.packed:
        return scan(q, k, v, forget, write, initial_state=continued_states(initial_state, documents))

    def scan_packed(inputs: Sequence[Tensor], sequences: Sequences, states: Tensor | None) -> tuple[Tensor, Tensor]:
        edges = {"cu_seqlens": sequences.edges, "cu_seqlens_cpu": sequences.host_edges}
        output, last_states = scan(*(x[None] for x in inputs), initial_state=states, **edges)
        return output.squeeze(0), last_states

    return scan_by_sequence(scan_packed, (q, k, v, forget, write), documents, initial_state)
