"""Kimi Delta Attention (KDA) under context parallelism, with messages whose size is independent of the length.

A sequence has a zigzag split into 2·cp segments, of which each rank has an early and a late one. KDA is a recurrence,
but the ranks need not wait for each other's states.

A segment's outputs and last state are affine in its entering state S:  O = O₀ + R·S  and  S' = S̃ + M·S. One pass from
the state [0 | I], with values [V | 0], gives [O₀ | R] and [S̃ | M] together. An all-gather of [S̃ | M] and a scan over
the segments then give each segment its S. The start of a document zeroes R and M from there on, so no state crosses it.
Autograd derives the backward pass.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from k3train.kernels.documents import Documents
from k3train.kernels.precision import widen
from k3train.kernels.registry import ops
from k3train.model.kda import Decay, InnerKDA
from k3train.parallel.context.segments import SplitDocuments, gather_segments, own_segments
from k3train.parallel.group import Group


def _segments_as_batch(x: Tensor) -> Tensor:
    """Reshapes [B, 2·L, ...] to [2·B, L, ...], so that each of the rank's two segments is a sequence of its own."""
    return x.reshape(2 * len(x), -1, *x.shape[2:])


class StateScan(InnerKDA):
    """KDA's convolution and recurrence over the segments of a context-parallel `group`."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def convolve(self, inputs: list[Tensor], weights: list[Tensor], documents: Documents) -> list[Tensor]:
        """Convolves each segment after prepending its halo: the taps − 1 tokens before it, from other ranks."""
        assert isinstance(documents, SplitDocuments)
        halo = weights[0].shape[1] - 1
        if not halo:
            return super().convolve(inputs, weights, Documents(documents.offsets[:, :1], documents.device))
        # A segment shorter than the halo sends all of itself, and the halo then spans several segments.
        tails = torch.cat([x.unflatten(1, (2, -1))[:, :, -halo:] for x in inputs], -1)
        before = F.pad(gather_segments(tails, self._group).flatten(1, 2), (0, 0, halo, 0))
        halos = torch.stack([before.narrow(1, n * tails.shape[2], halo) for n in own_segments(self._group)], 1)
        extended = [
            torch.cat([lead, _segments_as_batch(x)], 1)
            for lead, x in zip(halos.flatten(0, 1).chunk(len(inputs), -1), inputs, strict=True)
        ]
        outputs = super().convolve(extended, weights, documents.haloed(halo))
        return [y[:, halo:].reshape(x.shape) for x, y in zip(inputs, outputs, strict=True)]

    def scan(
        self, q: Tensor, k: Tensor, v: Tensor, forget: Tensor, write: Tensor, decay: Decay, documents: Documents
    ) -> Tensor:
        assert isinstance(documents, SplitDocuments)
        rows, _, heads, keys = k.shape
        widths = [v.shape[-1], keys]
        # The entering state [0 | I] of the module's docstring. `padded` is [V | 0], and `summary` is [S̃ | M].
        initial_state = F.pad(widen(torch.eye(keys, dtype=k.dtype, device=k.device)), (widths[0], 0)).expand(
            2 * rows, heads, -1, -1
        )
        q, k, padded, forget, write = map(_segments_as_batch, (q, k, F.pad(v, (0, keys)), forget, write))
        output, summary = ops.gated_kda(q, k, padded, forget, write, *decay, documents.segments, initial_state)

        # Gathering again in the backward pass keeps a layer's memory from growing with the number of ranks.
        entering = checkpoint(self._entering_states, summary, widths, use_reentrant=False, preserve_rng_state=False)
        # These are O₀ and R.
        from_zero, response = output.split(widths, -1)
        return (from_zero + torch.einsum("bthk,bhkv->bthv", response, entering.to(v.dtype))).reshape(v.shape)

    def _entering_states(self, summary: Tensor, widths: list[int]) -> Tensor:
        """Returns the entering states of this rank's segments, from their [S̃ | M] as [2·B, H, D, Dv + D]."""
        early, late = own_segments(self._group)
        summaries = gather_segments(summary.unflatten(0, (-1, 2)), self._group).unbind(1)
        states = [torch.zeros_like(summaries[0][..., : widths[0]])]
        for earlier in summaries[:late]:
            from_zero, transition = earlier.split(widths, -1)
            states.append(from_zero + transition @ states[-1])
        return torch.stack([states[early], states[late]], 1).flatten(0, 1)
