"""KDA across ranks. What is exchanged has the same size at any length.

A segment's outputs and last state are affine in its entering state S:  O = O₀ + R·S  and  S' = S̃ + M·S.
One pass from the state [0 | I], with values [V | 0], gives [O₀ | R] and [S̃ | M] together. An all-gather of
[S̃ | M] and a scan over the segments give each its S. A document's start zeroes R and M from there on, so no state
crosses it. The backward pass is the same in reverse, by autograd.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from k3train.kernels.documents import Documents
from k3train.kernels.precision import widen
from k3train.kernels.registry import ops
from k3train.model.kda import Gate, InnerKDA
from k3train.parallel.context.segments import SplitDocuments, gather_segments, own_segments
from k3train.parallel.group import Group


def _as_rows(x: Tensor) -> Tensor:
    """[B, 2·S, ...] to [2·B, S, ...]."""
    return x.reshape(2 * len(x), -1, *x.shape[2:])


class StateScan(InnerKDA):
    def __init__(self, group: Group) -> None:
        self._group = group

    def convolve(self, inputs: list[Tensor], weights: list[Tensor], documents: Documents) -> list[Tensor]:
        assert isinstance(documents, SplitDocuments)
        halo = weights[0].shape[1] - 1
        if not halo:
            return super().convolve(inputs, weights, Documents(documents.offsets[:, :1], documents.device))
        # A segment shorter than the halo sends all of itself, and the halo then spans several segments.
        tails = torch.cat([x.unflatten(1, (2, -1))[:, :, -halo:] for x in inputs], -1)
        before = F.pad(gather_segments(tails, self._group).flatten(1, 2), (0, 0, halo, 0))
        halos = torch.stack([before.narrow(1, n * tails.shape[2], halo) for n in own_segments(self._group)], 1)
        extended = [
            torch.cat([lead, _as_rows(x)], 1)
            for lead, x in zip(halos.flatten(0, 1).chunk(len(inputs), -1), inputs, strict=True)
        ]
        outputs = super().convolve(extended, weights, documents.haloed(halo))
        return [y[:, halo:].reshape(x.shape) for x, y in zip(inputs, outputs, strict=True)]

    def scan(
        self, q: Tensor, k: Tensor, v: Tensor, forget: Tensor, write: Tensor, gate: Gate, documents: Documents
    ) -> Tensor:
        assert isinstance(documents, SplitDocuments)
        rows, _, heads, keys = k.shape
        widths = [v.shape[-1], keys]
        start = F.pad(widen(torch.eye(keys, dtype=k.dtype, device=k.device)), (widths[0], 0)).expand(
            2 * rows, heads, -1, -1
        )
        q, k, padded, forget, write = map(_as_rows, (q, k, F.pad(v, (0, keys)), forget, write))
        output, summary = ops.gated_kda(q, k, padded, forget, write, *gate, documents.segments, start)

        # Gathering again in the backward pass keeps a layer's memory from growing with the number of ranks.
        entering = checkpoint(self._entering, summary, widths, use_reentrant=False, preserve_rng_state=False)
        from_zero, response = output.split(widths, -1)
        return (from_zero + torch.einsum("bthk,bhkv->bthv", response, entering.to(v.dtype))).reshape(v.shape)

    def _entering(self, summary: Tensor, widths: list[int]) -> Tensor:
        """From [S̃ | M] of this rank's segments, [2·B, H, D, Dv + D], their entering states."""
        early, late = own_segments(self._group)
        summaries = gather_segments(summary.unflatten(0, (-1, 2)), self._group).unbind(1)
        states = [torch.zeros_like(summaries[0][..., : widths[0]])]
        for from_zero, transition in (earlier.split(widths, -1) for earlier in summaries[:late]):
            states.append(from_zero + transition @ states[-1])
        return torch.stack([states[early], states[late]], 1).flatten(0, 1)
