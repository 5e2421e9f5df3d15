"""The mix of Attention Residuals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from k3train.kernels.elementwise import rms_normalise
from k3train.kernels.precision import widen


def mix(sources: Sequence[Tensor], query: Tensor, eps: float) -> Tensor:
    """Σᵢ softmaxᵢ(query · vᵢ / rms(vᵢ))·vᵢ over `sources`, each [..., d], computed in float32."""
    return _Mix.apply(query, eps, *sources)


def mix_and_norm(sources: Sequence[Tensor], query: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The RMSNorm of `mix`, by `weight` [d], in the last source's dtype."""
    return weight * rms_normalise(mix(sources, query, eps), eps)


class _Mix(torch.autograd.Function):
    """Saves the sources themselves, which all layers share, and two numbers for each token and source."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, eps: float, *sources: Tensor) -> Tensor:
        norms, dots = [], []
        for source in map(widen, sources):
            norms.append(torch.linalg.vector_norm(source, dim=-1))
            dots.append(source @ query)
        inverse_rms = (torch.stack(norms).square_() / len(query) + eps).rsqrt_()
        scores = torch.stack(dots) * inverse_rms
        ctx.save_for_backward(query, inverse_rms, scores, *sources)
        weights = scores.softmax(0)[..., None]
        mixed = sources[0] * weights[0]
        for source, weight in zip(sources[1:], weights[1:], strict=True):
            mixed.addcmul_(source, weight)
        return mixed.to(sources[-1].dtype)

    @staticmethod
    def backward(ctx: Any, d_mixed: Tensor) -> tuple[Tensor | None, ...]:
        query, inverse_rms, scores, *sources = ctx.saved_tensors
        d_mixed, weights = widen(d_mixed), scores.softmax(0)
        d_weights = torch.stack([(d_mixed * source).sum(-1) for source in sources])
        d_dots = weights * (d_weights - (weights * d_weights).sum(0)) * inverse_rms
        through_rms = d_dots * scores * inverse_rms / -len(query)
        d_query, d_sources = torch.zeros_like(query), []
        for source, weight, d_dot, shrink in zip(sources, weights, d_dots, through_rms, strict=True):
            d_query += d_dot.flatten() @ widen(source).flatten(0, -2)
            d_source = (d_mixed * weight[..., None]).addcmul_(d_dot[..., None], query)
            d_sources.append(d_source.addcmul_(source, shrink[..., None]).to(source.dtype))
        return d_query, None, *d_sources
