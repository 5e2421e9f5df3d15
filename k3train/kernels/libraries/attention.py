"""`causal_attention` through a library's attention over sequences of varying lengths."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.triton.attention import first_keys_of
from k3train.kernels.triton.attention.largest import raise_peak


class Layout(NamedTuple):
    """Where the sequences lie among the queries and the keys of one call."""

    query_edges: Tensor  # [sequences + 1]: cu_seqlens in int32, on the device.
    key_edges: Tensor
    most_queries: int  # In one sequence.
    most_keys: int
    causal: bool  # If so, a sequence's last query is at its last key. Otherwise its queries see all of its keys.


# Takes q, k and v [tokens, H, D]. Returns the output [tokens, H, Dv], with a gradient, and the log-sum-exp [H, tokens].
Attend = Callable[[Tensor, Tensor, Tensor, Layout], tuple[Tensor, Tensor]]


def attend_by_sequence(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, documents: Documents, peak: Tensor | None = None
) -> Tensor:
    """See `reference.attention.causal_attention`."""
    sequences = documents.sequences
    edges = sequences.edges.int()
    layout = Layout(edges, edges, sequences.longest, sequences.longest, causal=True)
    output, log_sum_exp = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), layout)
    if peak is not None:
        with torch.no_grad():
            by_row = log_sum_exp.unflatten(1, q.shape[:2]).transpose(0, 1)
            raise_peak(peak, q, k, first_keys_of(documents.device_offsets, 0), 0, by_row)
    return output.unflatten(0, q.shape[:2])


def flash_options(layout: Layout) -> dict[str, object]:
    """Returns the keyword arguments that both passes of FlashAttention 3 and 4 take."""
    return {
        "cu_seqlens_q": layout.query_edges,
        "cu_seqlens_k": layout.key_edges,
        "max_seqlen_q": layout.most_queries,
        "max_seqlen_k": layout.most_keys,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
