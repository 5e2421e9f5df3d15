"""The MTP layer as a draft: it follows what the model has read, and proposes the tokens after that."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from k3train.model.backbone import Sources
from k3train.model.generation.cache import DRAFT_FEATURE, DRAFT_LATENT, PAGE, Cache, CacheRows, CacheSlot
from k3train.model.generation.cached_layers import CachedMixers, PackedChunks
from k3train.model.generation.sequence import Generation
from k3train.model.generation.speculative import Proposal
from k3train.model.k3 import K3


class Drafter:
    """Its latent at a position comes from the model's feature there, and from the token after it."""

    def __init__(self, model: K3, cache: Cache, tokens: int) -> None:
        assert model.mtp is not None
        self._model = model
        self._layer = model.mtp
        self._cache = cache
        self._tokens = tokens
        self._mixers = CachedMixers(model)

    def propose(self, places: Mapping[Generation, CacheSlot]) -> Proposal:
        """For sequences that the model has read up to their last token. `follow` writes over the chain's latents."""
        model = self._model
        cache = self._cache
        count = min(self._tokens, max(s.sampling.max_new_tokens - len(s.tokens) for s in places))
        for place in places.values():
            cache.make_room(place, count)
        proposal = Proposal([s.sampling for s in places], [len(s.tokens) for s in places])
        feature = cache[DRAFT_FEATURE][[place.slot for place in places.values()]][None]
        ids = torch.tensor([sequence.tokens[-1] for sequence in places], device=cache.device)
        with self._mixers.in_place():
            for step in range(count):
                rows = CacheRows(
                    [CacheSlot(p.slot, p.pages, p.length - 1 + step) for p in places.values()], 1, cache.device
                )
                feature, hidden = self._layer(feature, model.embed_tokens(ids[None]), PackedChunks(cache, [rows]))
                ids = proposal.add(model.lm_head(hidden[0]))
        return proposal

    def follow(self, sources: Sources, kept: Mapping[CacheSlot, range]) -> None:
        """`kept` says where in the `sources` [1, N, d] of a pass lie the tokens that each place has gained by it."""
        cache = self._cache
        slots = [place.slot for place in kept]
        features = self._layer.fuse(sources, self._model.readout(sources)[0])[0]
        before = features.roll(1, 0)
        before[[span[0] for span in kept.values()]] = cache[DRAFT_FEATURE][slots]
        cache[DRAFT_FEATURE][slots] = features[[span[-1] for span in kept.values()]]
        tokens = []
        writes = []
        for place, span in kept.items():
            for position, token in enumerate(span, place.length - len(span) - 1):
                if position >= 0:
                    tokens.append(token)
                    writes.append(place.pages[position // PAGE] * PAGE + position % PAGE)
        if tokens:
            cache[DRAFT_LATENT].flatten(0, 1)[writes] = self._layer.latent(before[tokens], sources[0][0, tokens])
