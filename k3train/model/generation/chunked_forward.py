"""One forward pass that advances each of some cached sequences by a chunk of tokens: prefill and decode alike."""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor

from k3train.model.backbone import ResidualBlocks
from k3train.model.generation.cache import Cache, CacheRows, CacheSlot
from k3train.model.generation.cached_layers import CachedMixers, PackedChunks
from k3train.model.k3 import K3

Chunks = Mapping[CacheSlot, Sequence[int]]  # The ids by which each sequence advances.


class ChunkedForward:
    """Runs the backbone on chunks that are packed in one row. Neighbouring chunks of one length form a batch."""

    def __init__(self, model: K3, cache: Cache) -> None:
        self._model = model
        self._cache = cache
        self._mixers = CachedMixers(model)
        self._uncommitted: list[CacheRows] = []

    def embed(self, chunks: Chunks) -> Tensor:
        """Returns the embeddings [1, N, d] of all the chunks' tokens."""
        ids = list(itertools.chain.from_iterable(chunks.values()))
        return self._model.embed_tokens(torch.tensor([ids], device=self._cache.device))

    def read(self, chunks: Chunks, embeddings: Tensor, speculative: Container[CacheSlot] = ()) -> ResidualBlocks:
        """Runs the layers on the chunks' `embeddings`, updates the cache, and returns the residual tensors.

        If any sequence is in `speculative`, `keep` must be called before the cache is used again.
        """
        cache = self._cache
        batches = []
        for (length, is_speculative), alike in itertools.groupby(
            chunks, lambda entry: (len(chunks[entry]), entry in speculative)
        ):
            entries = list(alike)
            for entry in entries:
                cache.make_room(entry, length)
            batches.append(CacheRows(entries, length, cache.device, speculative=is_speculative))
        self._uncommitted = [rows for rows in batches if rows.speculative]
        with self._mixers.installed():
            residual_blocks = self._model.run_layers((embeddings,), PackedChunks(cache, batches))
        for entry, ids in chunks.items():
            entry.length += len(ids)
        return residual_blocks

    def keep(self, counts: Mapping[CacheSlot, int]) -> None:
        """Leaves the cache as if each speculative chunk had ended after its count of tokens.

        The latents of the rejected tokens stay in their pages, but are never read.
        """
        for rows in self._uncommitted:
            kept = torch.tensor([counts[entry] for entry in rows.entries], device=self._cache.device)
            while rows.pending_commits:
                rows.pending_commits.pop()(kept)
            for entry in rows.entries:
                entry.length -= rows.shape[1] - counts[entry]
