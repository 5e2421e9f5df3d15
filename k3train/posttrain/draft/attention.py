"""EAGLE-3's training-time attention, in which a chain of drafted tokens starts from every token at once.

A chain is the run of tokens that the draft proposes, one for each unrolled step. In multi-head latent attention (MLA),
a token's keys and values are expanded from one compressed latent, so only the latents of earlier steps are kept.

Step s of the chain from token t attends to what it would see in generation: the first steps of the tokens up to t,
which came from the model's own features, and steps 2 to s of its own chain.
"""

from __future__ import annotations

import torch
from torch import Tensor

from k3train.config import ModelConfig
from k3train.kernels.documents import Documents
from k3train.kernels.precision import widen
from k3train.model.mla import InnerAttention
from k3train.parallel.context.latent import LatentExchange
from k3train.parallel.group import Group


class DraftStep(Documents):
    """The document boundaries for one step of the chains, together with the MLA latents of the `earlier` steps.

    The first step's latent covers whole sequences, gathered over the context-parallel ranks. The latents are passed to
    the layer in its `documents` argument, so that activation recomputation finds them too.
    """

    def __init__(self, documents: Documents, earlier: tuple[Tensor, ...] = ()) -> None:
        super().__init__(documents.offsets, documents.device)
        self.documents = documents
        self.earlier = earlier
        self._next: list[DraftStep] | None = []

    def record_latent(self, latent: Tensor) -> None:
        """Notes this step's latent for the next step. During recomputation it does nothing."""
        if self._next is not None:
            self._next.append(DraftStep(self.documents, (*self.earlier, latent)))

    def next_step(self) -> DraftStep:
        """Returns the step that follows, and stops recording.

        Recomputation keeps this object in the autograd graph. If it kept its latent, the graph would refer to itself
        and never be freed.
        """
        assert self._next is not None
        (step,) = self._next
        self._next = None
        return step


class UnrolledAttention(InnerAttention):
    """The inner attention of the MTP layer's MLA. Calls without a `DraftStep` go to `fallback`."""

    def __init__(self, config: ModelConfig, context: Group, fallback: InnerAttention) -> None:
        super().__init__(config)
        self._exchange = LatentExchange(config, context)
        self._fallback = fallback

    def __call__(
        self, q: Tensor, latent: Tensor, expansion: Tensor, documents: Documents, peak: Tensor | None
    ) -> Tensor:
        """Returns the heads' outputs [B, T, H, Dv] for one unrolled step.

        `expansion` is the weight that expands a latent to keys and values. `peak` [H], if given, is raised in place to
        each head's max attention logit.
        """
        if not isinstance(documents, DraftStep):
            return self._fallback(q, latent, expansion, documents, peak)
        step = documents
        if not step.earlier:
            latent = self._exchange.gather(latent)
        step.record_latent(latent)
        first, *later = (*step.earlier, latent)
        # Causal attention over all tokens' first steps. It also gives the log of its softmax's denominator.
        past, log_total = self._exchange.attend(q, first, expansion, step.documents, peak)
        if not later:
            return past
        # Each token also attends to the later steps of its own chain.
        # The key expansion is absorbed into the queries, so that they can be scored against the latents directly.
        folded, to_values = self.fold(q, expansion)
        latents = torch.stack(later, 2)  # [B, T, steps, rank + shared key]
        scores = widen(folded @ latents.mT) * q.shape[-1] ** -0.5  # [B, T, H, steps]
        if peak is not None:
            peak.clamp_(min=scores.detach().amax((0, 1, 3)))
        # One softmax over both parts, in which the causal part counts as a single score.
        probabilities = torch.cat([log_total[..., None], scores], -1).softmax(-1).to(q.dtype)
        attended = probabilities[..., 1:] @ latents[..., : self.latent_widths[0]]
        return probabilities[..., :1] * past + torch.einsum("bthr,hvr->bthv", attended, to_values)
