"""The mix of Attention Residuals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from k3train.kernels.precision import widen
from k3train.kernels.reference.norms import inverse_norm, rms_gradients


def mix(sources: Sequence[Tensor], query: Tensor, eps: float) -> Tensor:
    """Σᵢ softmaxᵢ(query · vᵢ / rms(vᵢ))·vᵢ over `sources`, each [..., d], computed in float32."""
    return _Mix.apply(query, None, eps, *sources)


def mix_and_norm(sources: Sequence[Tensor], query: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The RMSNorm of `mix`, by `weight` [d], in the last source's dtype."""
    return _Mix.apply(query, weight, eps, *sources)


def _mixed(sources: Sequence[Tensor], shares: Tensor) -> Tensor:
    mixed = sources[0] * shares[0, ..., None]
    for source, share in zip(sources[1:], shares[1:, ..., None], strict=True):
        mixed.addcmul_(source, share)
    return mixed


class _Mix(torch.autograd.Function):
    """Saves the sources themselves, which all layers share, and two numbers for each token and source."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, weight: Tensor | None, eps: float, *sources: Tensor) -> Tensor:
        norms = []
        dots = []
        for source in map(widen, sources):
            norms.append(torch.linalg.vector_norm(source, dim=-1))
            dots.append(source @ query)
        inverse_rms = (torch.stack(norms).square_() / len(query) + eps).rsqrt_()
        scores = torch.stack(dots) * inverse_rms
        ctx.save_for_backward(query, weight, inverse_rms, scores, *sources)
        ctx.eps = eps
        mixed = _mixed(sources, scores.softmax(0))
        if weight is not None:
            mixed.mul_(inverse_norm(mixed, 1 / len(query), eps)).mul_(weight)
        return mixed.to(sources[-1].dtype)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        query, weight, inverse_rms, scores, *sources = ctx.saved_tensors
        d_mixed = widen(d_y)
        d_weight = None
        shares = scores.softmax(0)
        if weight is not None:
            mixed = _mixed(sources, shares)
            inverse = inverse_norm(mixed, 1 / len(query), ctx.eps)
            d_mixed, d_weight = rms_gradients(d_mixed, mixed.mul_(inverse), inverse, weight)[:2]
            del mixed
        d_shares = torch.stack([(d_mixed * source).sum(-1) for source in sources])
        d_dots = shares * (d_shares - (shares * d_shares).sum(0)) * inverse_rms
        through_rms = d_dots * scores * inverse_rms / -len(query)
        d_query = torch.zeros_like(query)
        d_sources = []
        for source, share, d_dot, shrink in zip(sources, shares, d_dots, through_rms, strict=True):
            d_query += d_dot.flatten() @ widen(source).flatten(0, -2)
            d_source = (d_mixed * share[..., None]).addcmul_(d_dot[..., None], query)
            d_sources.append(d_source.addcmul_(source, shrink[..., None]).to(source.dtype))
        return d_query, d_weight, None, *d_sources
