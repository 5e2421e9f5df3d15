"""A batch that sequences join and leave. Each step gives every sequence tokens, or reads a chunk of its prompt."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from k3train.config.draft import MOST_DRAFT_TOKENS
from k3train.errors import InputError
from k3train.model.backbone import Sources
from k3train.model.generation.cache import DRAFT_FEATURE, DRAFT_LATENT, Cache, CacheSlot
from k3train.model.generation.chunked_forward import ChunkedForward
from k3train.model.generation.drafter import Drafter
from k3train.model.generation.sampling import Sampling, choose_tokens
from k3train.model.generation.sequence import Generation
from k3train.model.k3 import K3

Ids = Tensor | Sequence[int]


class Generator:
    """At most `max_batch` sequences have a cache at a time; the rest wait. A step reads `chunk` tokens of prompts.

    A step verifies `draft_tokens` from the MTP layer: by default as many as that was tuned for, and none if it was not.
    """

    def __init__(
        self, model: nn.Module, *, max_batch: int = 64, chunk: int = 512, draft_tokens: int | None = None
    ) -> None:
        if not isinstance(model, K3):
            raise InputError(f"generation takes a model from load_model, not a {type(model).__name__}")
        if min(max_batch, chunk) < 1:
            raise InputError(f"max_batch={max_batch} and chunk={chunk} must be at least 1")
        drafted = model.draft_tokens if draft_tokens is None else draft_tokens
        if not isinstance(drafted, int) or not 0 <= drafted <= MOST_DRAFT_TOKENS:
            raise InputError(f"draft_tokens={drafted} must be a count from 0 to {MOST_DRAFT_TOKENS}")
        if drafted and model.mtp is None:
            raise InputError(
                f"draft_tokens={drafted} needs a model with a draft. A run with draft.tune=true makes one."
            )
        self._model = model
        self._max_batch = max_batch
        self._chunk = chunk
        self._cache = Cache(model.config, model.lm_head.weight.dtype, model.lm_head.weight.device, draft=drafted > 0)
        self._drafter = Drafter(model, self._cache, drafted) if drafted else None
        self._reader = ChunkedForward(model, self._cache)
        self._waiting: dict[Generation, None] = {}
        self._running: dict[Generation, CacheSlot] = {}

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
            sequence._cache = self._cache.read(place)
            sequence._seen = place.length
            self._cache.close(place)

    def resume(self, sequence: Generation) -> None:
        """In this generator or another, for a model of the same sizes."""
        shapes = {name: tuple(tensor.shape) for name, tensor in sequence._cache.items()}
        ours = self._cache.shapes(sequence._seen)
        unshared = (shapes.keys() ^ ours.keys()) & {DRAFT_FEATURE, DRAFT_LATENT}
        if shapes and {name for name, _ in shapes.items() ^ ours.items()} - unshared:
            raise InputError("this sequence was paused under a model of other sizes, so its cache does not fit")
        self._model.check_ids(torch.tensor([sequence.prompt + sequence.tokens]))
        if not sequence.finished and sequence not in self._running:
            self._waiting[sequence] = None

    @torch.no_grad()
    def step(self) -> list[Generation]:
        """Gives the sequences that got a token, or with a draft several. A finished one has left the batch."""
        self._admit()
        chunks = self._next_chunks()
        if not chunks:
            return []
        places = {sequence: self._running[sequence] for sequence in chunks}
        ready = [s for s, ids in chunks.items() if places[s].length + len(ids) == len(s.prompt) + len(s.tokens)]
        trying = {s: places[s] for s in ready if s.tokens and self._drafter}
        proposal = self._drafter.propose(trying) if self._drafter and trying else None
        for sequence, drafted in zip(trying, proposal.tokens.tolist() if proposal else (), strict=True):
            chunks[sequence] += drafted
        sources = self._forward(chunks, set(trying.values()))
        edges = itertools.accumulate(map(len, chunks.values()), initial=0)
        spans = dict(zip(chunks, itertools.starmap(range, itertools.pairwise(edges)), strict=True))

        if plain := [sequence for sequence in ready if sequence not in trying]:
            logits = self._logits(sources, [spans[sequence][-1] for sequence in plain])
            chosen = choose_tokens(logits, [s.sampling for s in plain], [len(s.tokens) for s in plain])
            for sequence, token, log_prob in zip(plain, *(x.tolist() for x in chosen), strict=True):
                sequence.tokens.append(token)
                sequence.log_probs.append(log_prob)
        if proposal:
            logits = self._logits(sources, [index for sequence in trying for index in spans[sequence]])
            for sequence, given in zip(trying, proposal.verify(logits.unflatten(0, (len(trying), -1))), strict=True):
                spans[sequence] = spans[sequence][: _extend(sequence, given)]
            self._reader.keep({place: len(spans[sequence]) for sequence, place in trying.items()})
        if self._drafter:
            self._drafter.follow(sources, {places[sequence]: span for sequence, span in spans.items()})
        for sequence in ready:
            if sequence.finished:
                self._cache.close(self._running.pop(sequence))
        return ready

    def _logits(self, sources: Sources, indices: list[int]) -> Tensor:
        return self._model.lm_head(self._model.readout(tuple(x[0, indices] for x in sources))[1])

    def _admit(self) -> None:
        for sequence in list(itertools.islice(self._waiting, self._max_batch - len(self._running))):
            del self._waiting[sequence]
            saved = sequence._cache
            seen = sequence._seen
            sequence._cache = {}
            sequence._seen = 0
            # One that was paused without a draft is read again, since the draft needs every token's features.
            usable = saved and seen and (DRAFT_FEATURE in saved or not self._drafter)
            self._running[sequence] = self._cache.restore(saved, seen) if usable else self._cache.open()

    def _next_chunks(self) -> dict[Generation, list[int]]:
        """The ids that each sequence goes on by, shortest first. No long prompt holds up those that are under way."""
        chunks = {}
        budget = self._chunk
        for sequence, place in self._running.items():
            into_tokens = place.length - len(sequence.prompt)
            if into_tokens >= 0 and into_tokens == len(sequence.tokens) - 1:
                chunks[sequence] = sequence.tokens[-1:]
            elif budget:
                # With a draft the last token waits for its trial, so that the draws are those of an unbroken run.
                again = sequence.tokens[into_tokens : -1 if self._drafter else None]
                unread = sequence.prompt[place.length : place.length + budget] or again[:budget]
                chunks[sequence] = unread
                budget = budget - len(unread)
        return dict(sorted(chunks.items(), key=lambda item: (len(item[1]), not item[0].tokens)))

    def _forward(self, chunks: dict[Generation, list[int]], on_trial: set[CacheSlot]) -> Sources:
        by_place = {self._running[sequence]: ids for sequence, ids in chunks.items()}
        x = self._reader.embed(by_place)
        for (sequence, ids), part in zip(chunks.items(), x[0].split(list(map(len, chunks.values()))), strict=True):
            self._put_media(sequence, ids, part)
        return self._reader.read(by_place, x, on_trial)

    def _put_media(self, sequence: Generation, ids: list[int], embeddings: Tensor) -> None:
        media_id = self._model.config.media_placeholder_token_id
        seen = self._running[sequence].length
        if sequence._media is not None and seen < len(sequence.prompt):
            here = [index for index, token in enumerate(ids) if token == media_id]
            first = sequence.prompt[:seen].count(media_id or 0)
            embeddings[here] = sequence._media[first : first + len(here)].to(embeddings)


def _extend(sequence: Generation, given: list[tuple[int, float]]) -> int:
    """Gives the number of tokens that it took before it was finished."""
    before = len(sequence.tokens)
    for token, log_prob in itertools.takewhile(lambda _: not sequence.finished, given):
        sequence.tokens.append(token)
        sequence.log_probs.append(log_prob)
    taken = len(sequence.tokens) - before
    sequence._verified = sequence._verified[0] + 1, sequence._verified[1] + taken
    return taken
