"""One forward pass in which each of some cached sequences goes on by a chunk of tokens."""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor

from k3train.model.backbone import Sources
from k3train.model.generation.cache import Cache, CacheRows, CacheSlot
from k3train.model.generation.cached_layers import CachedMixers, PackedChunks
from k3train.model.k3 import K3

Chunks = Mapping[CacheSlot, Sequence[int]]


class ChunkedForward:
    """The tokens of all chunks lie in one row, in their order. Neighbours of one length are computed as a batch."""

    def __init__(self, model: K3, cache: Cache) -> None:
        self._model = model
        self._cache = cache
        self._mixers = CachedMixers(model)
        self._trials: list[CacheRows] = []

    def embed(self, chunks: Chunks) -> Tensor:
        ids = list(itertools.chain.from_iterable(chunks.values()))
        return self._model.embed_tokens(torch.tensor([ids], device=self._cache.device))

    def read(self, chunks: Chunks, embeddings: Tensor, on_trial: Container[CacheSlot] = ()) -> Sources:
        """If any chunk is `on_trial`, `keep` must follow before the cache is used again."""
        cache = self._cache
        batches = []
        for (length, trial), alike in itertools.groupby(chunks, lambda place: (len(chunks[place]), place in on_trial)):
            places = list(alike)
            for place in places:
                cache.make_room(place, length)
            batches.append(CacheRows(places, length, cache.device, on_trial=trial))
        self._trials = [rows for rows in batches if rows.on_trial]
        with self._mixers.in_place():
            sources = self._model.run_layers((embeddings,), PackedChunks(cache, batches))
        for place, ids in chunks.items():
            place.length += len(ids)
        return sources

    def keep(self, counts: Mapping[CacheSlot, int]) -> None:
        """Leaves the cache as if each chunk on trial had ended after that many tokens. Later latents are never read."""
        for rows in self._trials:
            kept = torch.tensor([counts[place] for place in rows.places], device=self._cache.device)
            while rows.pending:
                rows.pending.pop()(kept)
            for place in rows.places:
                place.length -= rows.shape[1] - counts[place]
