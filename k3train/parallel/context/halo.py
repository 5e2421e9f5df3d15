"""KDA's short convolution across the edges of segments. A segment's *halo* is the taps − 1 tokens before it.

Each segment is convolved as if nothing came before it. Only its first taps − 1 outputs are wrong then. Those are
computed again with the halo and written over the wrong ones, so no whole segment is copied in either pass.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.kernels.registry import ops
from k3train.parallel.context.segments import SplitDocuments, gather_segments, own_segments
from k3train.parallel.group import Group


def with_halos(inputs: list[Tensor], halo: int, group: Group) -> list[tuple[Tensor, Tensor]]:
    """Returns each of `inputs` [2·B, L, C] with its *opening*: the halo, followed by the segment's first tokens."""
    whole, firsts, lasts = zip(*(_Ends.apply(x, halo) for x in inputs), strict=True)
    # A segment shorter than the halo sends all of itself, and the halo then spans several segments.
    tails = torch.cat(lasts, -1).unflatten(0, (-1, 2))
    before = F.pad(gather_segments(tails, group).flatten(1, 2), (0, 0, halo, 0))
    halos = torch.stack([before.narrow(1, n * tails.shape[2], halo) for n in own_segments(group)], 1).flatten(0, 1)
    openings = [torch.cat(pair, 1) for pair in zip(halos.chunk(len(inputs), -1), firsts, strict=True)]
    return list(zip(whole, openings, strict=True))


def convolve_segments(x: Tensor, opening: Tensor, weight: Tensor, documents: SplitDocuments) -> Tensor:
    """Returns the convolution of the segments `x` [2·B, L, C], whose `opening` is from `with_halos`."""
    halo = weight.shape[1] - 1
    first_outputs = ops.short_convolution(opening, weight, documents.openings(halo))[:, halo:]
    return _ReplaceFirst.apply(ops.short_convolution(x, weight, documents.segments), first_outputs)


class _Ends(torch.autograd.Function):
    """Returns `x` [2·B, L, C], and copies of its first and last `count` tokens.

    Autograd's slices would each fill and add a whole tensor in the backward pass. This adds to the gradient of `x` in
    place, so the returned `x` must have only one reader.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        return x.view_as(x), x[:, :count].clone(), x[:, -count:].clone()

    @staticmethod
    def backward(ctx: Any, d_x: Tensor, d_first: Tensor, d_last: Tensor) -> tuple[Tensor, None]:
        count = d_first.shape[1]
        d_x[:, :count].add_(d_first)
        d_x[:, -count:].add_(d_last)
        return d_x, None


class _ReplaceFirst(torch.autograd.Function):
    """Writes `first` over the first tokens of `y` [2·B, L, C]. The backward pass changes the gradient in place too."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, first: Tensor) -> Tensor:
        ctx.count = first.shape[1]
        ctx.mark_dirty(y)
        y[:, : ctx.count] = first
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor]:
        d_first = d_y[:, : ctx.count].clone()
        d_y[:, : ctx.count].zero_()
        return d_y, d_first
