"""A batch that sequences join and leave. Each step gives every sequence a token, or reads a chunk of its prompt."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from k3train.errors import InputError
from k3train.model.generation.cache import Cache, Place
from k3train.model.generation.reader import Reader
from k3train.model.generation.sampling import Sampling, choose_tokens
from k3train.model.generation.sequence import Generation
from k3train.model.k3 import K3

Ids = Tensor | Sequence[int]


class Generator:
    """At most `max_batch` sequences have a cache at a time; the rest wait. A step reads `chunk` tokens of prompts."""

    def __init__(self, model: nn.Module, *, max_batch: int = 64, chunk: int = 512) -> None:
        if not isinstance(model, K3):
            raise InputError(f"generation takes a model from load_model, not a {type(model).__name__}")
        if min(max_batch, chunk) < 1:
            raise InputError(f"max_batch={max_batch} and chunk={chunk} must be at least 1")
        self._model, self._max_batch, self._chunk = model, max_batch, chunk
        self._cache = Cache(model.config, model.lm_head.weight.dtype, model.lm_head.weight.device)
        self._reader = Reader(model, self._cache)
        self._waiting: dict[Generation, None] = {}
        self._running: dict[Generation, Place] = {}

    def __len__(self) -> int:
        """The sequences that are neither finished nor paused."""
        return len(self._waiting) + len(self._running)

    @torch.no_grad()
    def add(
        self,
        input_ids: Ids,
        *,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        stop_ids: Iterable[int] = (),
        pixel_values: Tensor | None = None,
        grid_thws: Tensor | Sequence[Sequence[int]] | None = None,
    ) -> Generation:
        ids = torch.as_tensor(input_ids, device=self._cache.device)
        if ids.ndim != 1 or not len(ids):
            raise InputError(f"a prompt is a list of one or more ids; got the shape {list(ids.shape)}")
        sampling = Sampling(max_new_tokens, temperature, top_k, top_p, seed, tuple(map(int, stop_ids)))
        self._model.check_ids(ids[None])
        sequence = Generation(ids.tolist(), sampling)
        sequence._media = self._model.media_embeddings(ids, pixel_values, grid_thws)
        self.resume(sequence)
        return sequence

    @torch.no_grad()
    def pause(self, sequence: Generation) -> None:
        """Takes it out of the batch, with its cache moved to the host."""
        self._waiting.pop(sequence, None)
        if place := self._running.pop(sequence, None):
            sequence._cache, sequence._seen = self._cache.read(place), place.length
            self._cache.close(place)

    def resume(self, sequence: Generation) -> None:
        """In this generator or another, for a model of the same sizes."""
        shapes = {name: tuple(tensor.shape) for name, tensor in sequence._cache.items()}
        if shapes and shapes != self._cache.shapes(sequence._seen):
            raise InputError("this sequence was paused under a model of other sizes, so its cache does not fit")
        self._model.check_ids(torch.tensor([sequence.prompt + sequence.tokens]))
        if not sequence.finished and sequence not in self._running:
            self._waiting[sequence] = None

    @torch.no_grad()
    def step(self) -> list[Generation]:
        """Gives the sequences that got a token. A finished one has left the batch."""
        self._admit()
        chunks = self._next_chunks()
        if not chunks:
            return []
        hidden = self._forward(chunks)
        ends = dict(zip(chunks, itertools.accumulate(map(len, chunks.values())), strict=True))
        ready = [s for s in chunks if self._running[s].length == len(s.prompt) + len(s.tokens)]
        if ready:
            last = [ends[sequence] - 1 for sequence in ready]
            logits = self._model.lm_head(self._model.readout(tuple(x[0, last] for x in hidden))[1])
            chosen = choose_tokens(logits, [s.sampling for s in ready], [len(s.tokens) for s in ready])
            for sequence, token, log_prob in zip(ready, *(x.tolist() for x in chosen), strict=True):
                sequence.tokens.append(token)
                sequence.log_probs.append(log_prob)
                if sequence.finished:
                    self._cache.close(self._running.pop(sequence))
        return ready

    def _admit(self) -> None:
        for sequence in list(itertools.islice(self._waiting, self._max_batch - len(self._running))):
            del self._waiting[sequence]
            saved, seen, sequence._cache, sequence._seen = sequence._cache, sequence._seen, {}, 0
            self._running[sequence] = self._cache.restore(saved, seen) if saved and seen else self._cache.open()

    def _next_chunks(self) -> dict[Generation, list[int]]:
        """The ids that each sequence goes on by, shortest first. No long prompt holds up those that are under way."""
        chunks, budget = {}, self._chunk
        for sequence, place in self._running.items():
            into_tokens = place.length - len(sequence.prompt)
            if into_tokens >= 0 and into_tokens == len(sequence.tokens) - 1:
                chunks[sequence] = sequence.tokens[-1:]
            elif budget:
                unread = sequence.prompt[place.length : place.length + budget] or sequence.tokens[into_tokens:][:budget]
                chunks[sequence], budget = unread, budget - len(unread)
        return dict(sorted(chunks.items(), key=lambda item: len(item[1])))

    def _forward(self, chunks: dict[Generation, list[int]]) -> tuple[Tensor, ...]:
        by_place = {self._running[sequence]: ids for sequence, ids in chunks.items()}
        x = self._reader.embed(by_place)
        for (sequence, ids), part in zip(chunks.items(), x[0].split(list(map(len, chunks.values()))), strict=True):
            self._put_media(sequence, ids, part)
        return self._reader.read(by_place, x)

    def _put_media(self, sequence: Generation, ids: list[int], embeddings: Tensor) -> None:
        media_id, seen = self._model.config.media_placeholder_token_id, self._running[sequence].length
        if sequence._media is not None and seen < len(sequence.prompt):
            here = [index for index, token in enumerate(ids) if token == media_id]
            first = sequence.prompt[:seen].count(media_id or 0)
            embeddings[here] = sequence._media[first : first + len(here)].to(embeddings)
