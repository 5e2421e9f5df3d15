"""Attention Residuals (AttnRes): a sublayer's input is a softmax-weighted mix of the residual blocks before it.

In place of one residual stream, the model keeps a list of *blocks*: the token embeddings, and for each group of layers
the sum of its sublayers' outputs so far. These are the *sources* vᵢ of the mix. A learned query scores each of them for
each token.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from k3train.kernels.precision import widen
from k3train.kernels.reference.norms import inverse_norm, rms_gradients


def mix(sources: Sequence[Tensor], query: Tensor, eps: float) -> Tensor:
    """Returns Σᵢ softmaxᵢ(query · vᵢ / rms(vᵢ))·vᵢ for `sources` vᵢ [..., d] and `query` [d], computed in float32."""
    return _Mix.apply(query, None, eps, *sources)


def mix_and_norm(sources: Sequence[Tensor], query: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Returns the RMSNorm of `mix`, with `weight` [d], in the last source's dtype."""
    return _Mix.apply(query, weight, eps, *sources)


def _weighted_sum(sources: Sequence[Tensor], probabilities: Tensor) -> Tensor:
    mixed = sources[0] * probabilities[0, ..., None]
    for source, probability in zip(sources[1:], probabilities[1:, ..., None], strict=True):
        mixed.addcmul_(source, probability)
    return mixed


class _Mix(torch.autograd.Function):
    """The mix, followed by an RMSNorm if there is a `weight`.

    It saves the sources themselves, which all layers share, and two numbers for each token and source.
    """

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
        mixed = _weighted_sum(sources, scores.softmax(0))
        if weight is not None:
            mixed.mul_(inverse_norm(mixed, 1 / len(query), eps)).mul_(weight)
        return mixed.to(sources[-1].dtype)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        query, weight, inverse_rms, scores, *sources = ctx.saved_tensors
        d_mixed = widen(d_y)
        d_weight = None
        probabilities = scores.softmax(0)
        if weight is not None:
            mixed = _weighted_sum(sources, probabilities)
            inverse = inverse_norm(mixed, 1 / len(query), ctx.eps)
            d_mixed, d_weight = rms_gradients(d_mixed, mixed.mul_(inverse), inverse, weight)[:2]
            del mixed
        d_probabilities = torch.stack([(d_mixed * source).sum(-1) for source in sources])
        d_dots = probabilities * (d_probabilities - (probabilities * d_probabilities).sum(0)) * inverse_rms
        # A source gets three gradients: as a term of the mix, through its dot with the query, and through its RMS.
        through_rms = d_dots * scores * inverse_rms / -len(query)
        d_query = torch.zeros_like(query)
        d_sources = []
        for source, probability, d_dot, rms_term in zip(sources, probabilities, d_dots, through_rms, strict=True):
            d_query += d_dot.flatten() @ widen(source).flatten(0, -2)
            d_source = (d_mixed * probability[..., None]).addcmul_(d_dot[..., None], query)
            d_sources.append(d_source.addcmul_(source, rms_term[..., None]).to(source.dtype))
        return d_query, d_weight, None, *d_sources
