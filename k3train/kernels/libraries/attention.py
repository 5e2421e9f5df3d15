"""`causal_attention` through a library's attention over sequences of varying lengths."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from k3train.kernels.documents import Documents, Sequences
from k3train.kernels.triton.attention import first_keys_of
from k3train.kernels.triton.attention.largest import raise_peak

# Takes q, k and v [tokens, H, D]. Returns the output [tokens, H, Dv], with a gradient, and the log-sum-exp [H, tokens].
Attend = Callable[[Tensor, Tensor, Tensor, Sequences], tuple[Tensor, Tensor]]


def attend_by_sequence(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, documents: Documents, peak: Tensor | None = None
) -> Tensor:
    """See `reference.attention.causal_attention`."""
    output, log_sum_exp = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), documents.sequences)
    if peak is not None:
        with torch.no_grad():
            by_row = log_sum_exp.unflatten(1, q.shape[:2]).transpose(0, 1)
            raise_peak(peak, q, k, first_keys_of(documents.device_offsets, 0), by_row)
    return output.unflatten(0, q.shape[:2])
