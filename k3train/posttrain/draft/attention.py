"""EAGLE-3's training-time attention. A chain of drafted tokens starts from every token at once.

Step s of the chain from token t sees what it will see in generation: the first steps of the tokens up to t, which
came from the model's own features, and steps 2 to s of its own chain.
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
    """It has the latents of the `earlier` steps, the first of them for whole rows, and is given this step's.

    They travel as an argument of the layer, so a recomputation finds them too.
    """

    def __init__(self, documents: Documents, earlier: tuple[Tensor, ...] = ()) -> None:
        super().__init__(documents.offsets, documents.device)
        self.documents = documents
        self.earlier = earlier
        self._next: list[DraftStep] | None = []

    def give(self, latent: Tensor) -> None:
        if self._next is not None:
            self._next.append(DraftStep(self.documents, (*self.earlier, latent)))

    def following(self) -> DraftStep:
        """From here on this one takes no latent. A recomputation holds it, so the graph would hold itself for ever."""
        assert self._next is not None
        (step,) = self._next
        self._next = None
        return step


class UnrolledAttention(InnerAttention):
    """Whatever is no `DraftStep` of a chain goes to the `usual` attention."""

    def __init__(self, config: ModelConfig, context: Group, usual: InnerAttention) -> None:
        super().__init__(config)
        self._blocks = LatentExchange(config, context)
        self._usual = usual

    def __call__(
        self, q: Tensor, latent: Tensor, expansion: Tensor, documents: Documents, peak: Tensor | None
    ) -> Tensor:
        if not isinstance(step := documents, DraftStep):
            return self._usual(q, latent, expansion, documents, peak)
        step.give(latent := latent if step.earlier else self._blocks.gather(latent))
        first, *own = *step.earlier, latent
        past, log_total = self._blocks.attend(q, first, expansion, step.documents, peak)
        if not own:
            return past
        folded, to_values = self.fold(q, expansion)
        latents = torch.stack(own, 2)  # [B, T, steps, rank + shared key]
        scores = widen(folded @ latents.mT) * q.shape[-1] ** -0.5  # [B, T, H, steps]
        if peak is not None:
            peak.clamp_(min=scores.detach().amax((0, 1, 3)))
        shares = torch.cat([log_total[..., None], scores], -1).softmax(-1).to(q.dtype)
        attended = shares[..., 1:] @ latents[..., : self.latent_widths[0]]
        return shares[..., :1] * past + torch.einsum("bthr,hvr->bthv", attended, to_values)
