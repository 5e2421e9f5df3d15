"""One forward pass in which each of some cached sequences goes on by a chunk of tokens."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from k3train.model.backbone import Sources
from k3train.model.generation.cache import Cache, Place, Rows
from k3train.model.generation.mixers import CachedMixers, Continuations
from k3train.model.k3 import K3

Chunks = Mapping[Place, Sequence[int]]


class Reader:
    """The tokens of all chunks lie in one row, in their order. Neighbours of one length are computed as a batch."""

    def __init__(self, model: K3, cache: Cache) -> None:
        self._model, self._cache, self._mixers = model, cache, CachedMixers(model)

    def embed(self, chunks: Chunks) -> Tensor:
        ids = list(itertools.chain.from_iterable(chunks.values()))
        return self._model.embed_tokens(torch.tensor([ids], device=self._cache.device))

    def read(self, chunks: Chunks, embeddings: Tensor) -> Sources:
        cache, batches = self._cache, []
        for length, alike in itertools.groupby(chunks, lambda place: len(chunks[place])):
            places = list(alike)
            for place in places:
                cache.make_room(place, length)
            batches.append(Rows(places, length, cache.device))
        with self._mixers.in_place():
            sources = self._model.run_layers((embeddings,), Continuations(cache, batches))
        for place, ids in chunks.items():
            place.length += len(ids)
        return sources
