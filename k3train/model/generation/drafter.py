"""The multi-token prediction (MTP) layer as the draft model of speculative decoding."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from k3train.model.backbone import ResidualBlocks
from k3train.model.generation.cache import DRAFT_FEATURE, DRAFT_LATENT, PAGE, Cache, CacheRows, CacheSlot
from k3train.model.generation.cached_layers import CachedMixers, PackedChunks
from k3train.model.generation.sequence import Generation
from k3train.model.generation.speculative import Proposal
from k3train.model.k3 import K3


class Drafter:
    """Proposes up to `tokens` next tokens for each sequence, and keeps the draft's cache in step with the model's.

    A *feature* is the hidden state that the draft takes from the backbone (`MTPLayer.fuse`). The draft's MLA latent at
    a position comes from the feature there and from the token after it, so its cache is one token behind the model's.
    """

    def __init__(self, model: K3, cache: Cache, tokens: int) -> None:
        assert model.mtp is not None
        self._model = model
        self._layer = model.mtp
        self._cache = cache
        self._tokens = tokens
        self._mixers = CachedMixers(model)

    def propose(self, entries: Mapping[Generation, CacheSlot]) -> Proposal:
        """Drafts tokens for sequences that the model has read up to, but not including, their last token.

        The latents that this writes to the cache are provisional: `follow` overwrites them.
        """
        model = self._model
        cache = self._cache
        count = min(self._tokens, max(s.sampling.max_new_tokens - len(s.tokens) for s in entries))
        for entry in entries.values():
            cache.make_room(entry, count)
        proposal = Proposal([s.sampling for s in entries], [len(s.tokens) for s in entries])
        feature = cache[DRAFT_FEATURE][[entry.slot for entry in entries.values()]][None]
        ids = torch.tensor([sequence.tokens[-1] for sequence in entries], device=cache.device)
        with self._mixers.installed():
            for step in range(count):
                rows = CacheRows(
                    [CacheSlot(entry.slot, entry.pages, entry.length - 1 + step) for entry in entries.values()],
                    1,
                    cache.device,
                )
                feature, hidden = self._layer(feature, model.embed_tokens(ids[None]), PackedChunks(cache, [rows]))
                ids = proposal.add(model.lm_head(hidden[0]))
        return proposal

    def follow(self, residual_blocks: ResidualBlocks, kept: Mapping[CacheSlot, range]) -> None:
        """Updates the draft's cache after a pass of the model.

        `kept` gives the indices, in that pass's `residual_blocks` [1, N, d], of the tokens that each sequence has kept.
        """
        cache = self._cache
        slots = [entry.slot for entry in kept]
        features = self._layer.fuse(residual_blocks, self._model.readout(residual_blocks)[0])[0]
        # Each token is paired with the feature of the token before it. For a sequence's first token in this pass, that
        # feature was cached by the previous pass.
        previous_features = features.roll(1, 0)
        previous_features[[span[0] for span in kept.values()]] = cache[DRAFT_FEATURE][slots]
        cache[DRAFT_FEATURE][slots] = features[[span[-1] for span in kept.values()]]
        tokens = []
        write_indices = []
        for entry, span in kept.items():
            for position, token in enumerate(span, entry.length - len(span) - 1):
                if position >= 0:
                    tokens.append(token)
                    write_indices.append(entry.pages[position // PAGE] * PAGE + position % PAGE)
        if tokens:
            # The first of the residual blocks is the tokens' embeddings.
            cache[DRAFT_LATENT].flatten(0, 1)[write_indices] = self._layer.latent(
                previous_features[tokens], residual_blocks[0][0, tokens]
            )
