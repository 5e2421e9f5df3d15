"""Kimi Delta Attention through a library's scan over sequences of varying lengths, each with a state of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from k3train.kernels.documents import Documents, Sequences

# Takes q, k, v, forget and write as [tokens, H, ...], the sequences, and their entering states [N, H, D, Dv] or None.
# Returns the output [tokens, H, Dv] and the sequences' last states.
Scan = Callable[[Sequence[Tensor], Sequences, Tensor | None], tuple[Tensor, Tensor]]


def continued_states(initial_state: Tensor | None, documents: Documents | None) -> Tensor | None:
    """Returns the rows' initial states in float32, with zeros for a row that starts a document."""
    if initial_state is None:
        return None
    if documents is None:
        return initial_state.float()
    return torch.where(documents.device_offsets[:, 0, None, None, None] > 0, initial_state.float(), 0)


def scan_by_sequence(
    scan: Scan, inputs: Sequence[Tensor], documents: Documents | None, initial_state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the results of `reference.kda.gated_kda`. `inputs` are its q, k, v, forget and write."""
    rows, length = inputs[0].shape[:2]
    states = continued_states(initial_state, documents)
    sequences = (documents or Documents.from_cu_seqlens(None, rows, length, inputs[0].device)).sequences
    if states is not None:
        # Only the first document of each row gets that row's initial state. The others start from zero.
        states = states.new_zeros(sequences.count, *states.shape[1:]).index_copy(0, sequences.firsts, states)
    output, last_states = scan([x.flatten(0, 1).contiguous() for x in inputs], sequences, states)
    return output.unflatten(0, (rows, length)), last_states.index_select(0, sequences.lasts)
