"""Continuous batching with chunked prefill: a batch that sequences join and leave between steps."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from k3train.config.draft import MOST_DRAFT_TOKENS
from k3train.errors import InputError
from k3train.model.backbone import ResidualBlocks
from k3train.model.generation.cache import DRAFT_FEATURE, DRAFT_LATENT, Cache, CacheSlot
from k3train.model.generation.chunked_forward import ChunkedForward
from k3train.model.generation.drafter import Drafter
from k3train.model.generation.sampling import Sampling, choose_tokens
from k3train.model.generation.sequence import Generation
from k3train.model.k3 import K3

Ids = Tensor | Sequence[int]


class Generator:
    """Generates for many sequences at once. Each step gives a sequence tokens, or prefills a chunk of its prompt.

    Args:
        model: A model from `load_model`.
        max_batch: The most sequences that have a cache at a time. The rest wait.
        chunk: The most prompt tokens that one step reads.
        draft_tokens: The tokens that the MTP layer drafts for each step. The default is as many as it was tuned for,
            and none if it was not tuned.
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
        self._chunked_forward = ChunkedForward(model, self._cache)
        self._waiting: dict[Generation, None] = {}  # An ordered set.
        self._running: dict[Generation, CacheSlot] = {}

    def __len__(self) -> int:
        """Returns the number of sequences that are neither finished nor paused."""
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
        """Adds a prompt to the batch, and returns the `Generation` that `step` will extend."""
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
        """Takes a sequence out of the batch, and moves its cache to the host."""
        self._waiting.pop(sequence, None)
        if entry := self._running.pop(sequence, None):
            sequence._cache = self._cache.read(entry)
            sequence._seen = entry.length
            self._cache.close(entry)

    def resume(self, sequence: Generation) -> None:
        """Returns a sequence to the batch. It may come from another generator, for a model of the same sizes."""
        shapes = {name: tuple(tensor.shape) for name, tensor in sequence._cache.items()}
        ours = self._cache.shapes(sequence._seen)
        draft_only = (shapes.keys() ^ ours.keys()) & {DRAFT_FEATURE, DRAFT_LATENT}
        # The cache tensors that only one side has, or whose shapes differ. Only the draft's may be one-sided.
        differing = {name for name, _ in shapes.items() ^ ours.items()}
        if shapes and differing - draft_only:
            raise InputError("this sequence was paused under a model of other sizes, so its cache does not fit")
        self._model.check_ids(torch.tensor([sequence.prompt + sequence.tokens]))
        if not sequence.finished and sequence not in self._running:
            self._waiting[sequence] = None

    @torch.no_grad()
    def step(self) -> list[Generation]:
        """Runs one forward pass, and returns the sequences that got a token or, with a draft, several.

        A sequence that is finished has left the batch.
        """
        self._admit()
        chunks = self._next_chunks()
        if not chunks:
            return []
        entries = {sequence: self._running[sequence] for sequence in chunks}
        # The sequences that this pass reads to their end, and which therefore get a token.
        ready = [s for s, ids in chunks.items() if entries[s].length + len(ids) == len(s.prompt) + len(s.tokens)]
        speculating: dict[Generation, CacheSlot] = {}
        proposal = None
        if self._drafter:
            speculating = {sequence: entries[sequence] for sequence in ready if sequence.tokens}
            if speculating:
                proposal = self._drafter.propose(speculating)
                for sequence, drafted in zip(speculating, proposal.tokens.tolist(), strict=True):
                    chunks[sequence] += drafted

        residual_blocks = self._forward(chunks, set(speculating.values()))
        edges = itertools.accumulate(map(len, chunks.values()), initial=0)
        # Each sequence's tokens, as indices in the packed row.
        spans = dict(zip(chunks, itertools.starmap(range, itertools.pairwise(edges)), strict=True))

        undrafted = [sequence for sequence in ready if sequence not in speculating]
        if undrafted:
            _append_sampled(undrafted, self._logits(residual_blocks, [spans[sequence][-1] for sequence in undrafted]))
        if proposal:
            logits = self._logits(residual_blocks, [index for sequence in speculating for index in spans[sequence]])
            results = proposal.verify(logits.unflatten(0, (len(speculating), -1)))
            for sequence, verified in zip(speculating, results, strict=True):
                kept = _append_verified(sequence, verified)
                spans[sequence] = spans[sequence][:kept]
            self._chunked_forward.keep({entry: len(spans[sequence]) for sequence, entry in speculating.items()})
        if self._drafter:
            self._drafter.follow(residual_blocks, {entries[sequence]: span for sequence, span in spans.items()})
        for sequence in ready:
            if sequence.finished:
                self._cache.close(self._running.pop(sequence))
        return ready

    def _logits(self, residual_blocks: ResidualBlocks, indices: list[int]) -> Tensor:
        return self._model.lm_head(self._model.readout(tuple(x[0, indices] for x in residual_blocks))[1])

    def _admit(self) -> None:
        """Gives waiting sequences a cache entry, as far as `max_batch` allows."""
        for sequence in list(itertools.islice(self._waiting, self._max_batch - len(self._running))):
            del self._waiting[sequence]
            saved = sequence._cache
            seen = sequence._seen
            sequence._cache = {}
            sequence._seen = 0
            # A sequence that was paused without a draft is prefilled again, since the draft needs every token's
            # features.
            usable = saved and seen and (DRAFT_FEATURE in saved or not self._drafter)
            self._running[sequence] = self._cache.restore(saved, seen) if usable else self._cache.open()

    def _next_chunks(self) -> dict[Generation, list[int]]:
        """Returns the ids by which each sequence advances in this step, shortest first.

        Prompts share a budget of `chunk` tokens, so a long one does not hold up the sequences that are decoding.
        """
        chunks = {}
        budget = self._chunk
        for sequence, entry in self._running.items():
            new_tokens_seen = entry.length - len(sequence.prompt)
            if new_tokens_seen >= 0 and new_tokens_seen == len(sequence.tokens) - 1:
                chunks[sequence] = sequence.tokens[-1:]
            elif budget:
                # A resumed sequence may have to prefill its generated tokens too. With a draft, the last one is left
                # for a speculative step, so that the random draws are the same as if it had never been paused.
                unread_tokens = sequence.tokens[new_tokens_seen : -1 if self._drafter else None]
                unread = sequence.prompt[entry.length : entry.length + budget] or unread_tokens[:budget]
                chunks[sequence] = unread
                budget -= len(unread)
        # Neighbouring chunks of one length run as one batch, so the order keeps like chunks together.
        return dict(sorted(chunks.items(), key=lambda item: (len(item[1]), not item[0].tokens)))

    def _forward(self, chunks: dict[Generation, list[int]], speculative: set[CacheSlot]) -> ResidualBlocks:
        by_entry = {self._running[sequence]: ids for sequence, ids in chunks.items()}
        x = self._chunked_forward.embed(by_entry)
        for (sequence, ids), part in zip(chunks.items(), x[0].split(list(map(len, chunks.values()))), strict=True):
            self._insert_media(sequence, ids, part)
        return self._chunked_forward.read(by_entry, x, speculative)

    def _insert_media(self, sequence: Generation, ids: list[int], embeddings: Tensor) -> None:
        """Overwrites the `embeddings` of the media placeholders among `ids` with those of the images and videos."""
        media_id = self._model.config.media_placeholder_token_id
        seen = self._running[sequence].length
        if sequence._media is not None and seen < len(sequence.prompt):
            here = [index for index, token in enumerate(ids) if token == media_id]
            first = sequence.prompt[:seen].count(media_id or 0)
            embeddings[here] = sequence._media[first : first + len(here)].to(embeddings)


def _append_sampled(sequences: list[Generation], logits: Tensor) -> None:
    """Samples one token for each sequence from its row of `logits`."""
    tokens, log_probs = choose_tokens(logits, [s.sampling for s in sequences], [len(s.tokens) for s in sequences])
    for sequence, token, log_prob in zip(sequences, tokens.tolist(), log_probs.tolist(), strict=True):
        sequence.tokens.append(token)
        sequence.log_probs.append(log_prob)


def _append_verified(sequence: Generation, verified: list[tuple[int, float]]) -> int:
    """Appends the `verified` tokens until the sequence is finished, and returns how many it took."""
    taken = 0
    for token, log_prob in verified:
        if sequence.finished:
            break
        sequence.tokens.append(token)
        sequence.log_probs.append(log_prob)
        taken += 1
    sequence._verified = sequence._verified.after_pass(taken)
    return taken
