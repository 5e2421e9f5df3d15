"""Generates the answers of a benchmark, in any layout.

Under data and expert parallelism a sequence keeps a cache. Under tensor, context or pipeline parallelism it is read
anew for each token. All ranks follow all sequences, so they agree on which have ended without being told.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from k3train.data.tokenizer import Tokenizer
from k3train.errors import InputError
from k3train.model.backbone import ResidualBlocks
from k3train.model.generation.cache import Cache, CacheSlot
from k3train.model.generation.chunked_forward import ChunkedForward
from k3train.model.generation.sampling import Sampling, choose_tokens
from k3train.model.k3 import K3
from k3train.orchestrator.benchmarks.likelihoods import NOT_FINITE, Progress
from k3train.orchestrator.benchmarks.packed_passes import VALUES, Queries, read_logits
from k3train.parallel.parallelize import ParallelModel


@dataclass(eq=False)
class Completion:
    """A prompt, and the tokens that have been generated for it.

    With `answer_follows`, the tokens up to that text are thinking, in which the strings of `until` end nothing.
    """

    prompt: np.ndarray
    sampling: Sampling
    until: Sequence[str]
    answer_follows: str | None = None
    tokens: list[int] = field(default_factory=list)
    answer_start: int = 0  # Its index in `tokens`.

    def add(self, token: int, tokenizer: Tokenizer) -> bool:
        """Appends a token, and returns whether the completion has ended."""
        self.tokens.append(token)
        if self.answer_follows:
            if self._ends_with_any([self.answer_follows], tokenizer):
                self.answer_follows = None
                self.answer_start = len(self.tokens)
        elif self._ends_with_any(self.until, tokenizer):
            return True
        return token in self.sampling.stop_ids or len(self.tokens) >= self.sampling.max_new_tokens

    def _ends_with_any(self, strings: Sequence[str], tokenizer: Tokenizer) -> bool:
        # A token has at least a byte. One more is decoded, since a decoder may drop the first one's space.
        count = 1 + max((len(string.encode()) for string in strings), default=0)
        text = tokenizer.decode(self.tokens[max(self.answer_start, len(self.tokens) - count) :])
        return any(string in text for string in strings)

    @property
    def answer(self) -> list[int]:
        """The tokens after any thinking."""
        return [] if self.answer_follows else self.tokens[self.answer_start :]

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([self.prompt, np.array(self.tokens, self.prompt.dtype)])


# The completions under way, by their places. A place belongs to the data-parallel rank that it equals modulo dp.
Active = dict[int, Completion]
# Runs one pass, and returns [places, 2]: 1 + a place's next token, or 0 if it has none yet; and its log-probability.
Step = Callable[[Active], np.ndarray]


def generate(
    model: ParallelModel, tokenizer: Tokenizer, completions: Sequence[Completion], progress: Progress
) -> list[list[int]]:
    """Returns each completion's answer. A completion that ends gives its place to the next at once."""
    places = model.mesh.dp.size * model.config.benchmarks.batch_size
    waiting = sorted(completions, key=lambda completion: len(completion.prompt))
    active: Active = {}
    with _decoding(model, places) as step:
        while waiting or active:
            for place in range(places):
                if waiting and place not in active:
                    active[place] = waiting.pop()
            progress(len(completions) - len(waiting) - len(active), len(completions), "generations")
            chosen = step(active).tolist()
            for place, completion in list(active.items()):
                token, log_probability = chosen[place]
                if math.isnan(log_probability):
                    raise InputError(NOT_FINITE)
                if token and completion.add(int(token) - 1, tokenizer):
                    del active[place]
    progress(len(completions), len(completions), "generations")
    return [completion.answer for completion in completions]


@contextmanager
def _decoding(model: ParallelModel, places: int) -> Iterator[Step]:
    """A context that yields the fastest `Step` that the layout allows."""
    if model.mesh.world.size > model.mesh.dp.size:
        yield lambda active: _step_without_cache(model, active, places)
    else:
        with model.inferring() as call:
            yield _CachedStep(model, call, places)


def _choose(logits: Tensor, completions: Sequence[Completion]) -> Tensor:
    """Samples each completion's next token, and returns the rows of a `Step`'s result."""
    samplings = [completion.sampling for completion in completions]
    tokens, log_probabilities = choose_tokens(logits, samplings, [len(each.tokens) for each in completions])
    return torch.stack([tokens.double() + 1, log_probabilities.double()], 1)


def _step_without_cache(model: ParallelModel, active: Active, places: int) -> np.ndarray:
    sequences = []
    for place, completion in active.items():
        ids = completion.ids
        sequences.append(Queries(ids, np.array([len(ids) - 1]), np.array([place]), np.array([place])))

    def readout(logits: Tensor, of_places: np.ndarray) -> Tensor:
        return _choose(logits, [active[place] for place in of_places.tolist()])

    return read_logits(model, sequences, places, readout, lambda _: None)


class _CachedStep:
    """The `Step` in which each rank keeps the caches of its own places. `call` is from `ParallelModel.inferring`."""

    def __init__(
        self, model: ParallelModel, call: Callable[[Callable[[K3], ResidualBlocks]], ResidualBlocks], places: int
    ) -> None:
        self._mesh = model.mesh
        self._call = call
        self._places = places
        self._batch_tokens = model.config.benchmarks.batch_tokens
        self._cache = Cache(model.config.model, model.dtype, model.mesh.device)
        self._forward = ChunkedForward(model.whole, self._cache)
        self._slots: dict[Completion, CacheSlot] = {}

    def __call__(self, active: Active) -> np.ndarray:
        dp = self._mesh.dp
        own = {place: completion for place, completion in active.items() if place % dp.size == dp.rank}
        self._update_slots(list(own.values()))
        chunks = self._next_chunks(own)
        ready: list[int] = []  # The places whose last token is in this pass.
        rows: list[int] = []  # Where that token is, for each.
        end = 0
        for place, ids in chunks.items():
            end += len(ids)
            if self._slots[own[place]].length + len(ids) == len(own[place].prompt) + len(own[place].tokens):
                ready.append(place)
                rows.append(end - 1)
        logits = self._logits({self._slots[own[place]]: ids for place, ids in chunks.items()}, rows)
        chosen = torch.zeros(self._places, VALUES, dtype=torch.float64, device=self._mesh.device)
        if ready:
            chosen[ready] = _choose(logits, [own[place] for place in ready])
        return dp.all_reduce(chosen).cpu().numpy()

    def _update_slots(self, completions: list[Completion]) -> None:
        """Frees the caches of the completions that have ended, and opens those of new ones."""
        if ended := [completion for completion in self._slots if completion not in completions]:
            self._cache.close(*map(self._slots.pop, ended))
        self._slots |= {completion: self._cache.open() for completion in completions if completion not in self._slots}

    def _next_chunks(self, own: Active) -> dict[int, list[int]]:
        """Returns the tokens that each place reads in this pass, shortest first. Prompts share ``batch_tokens``."""
        room = self._batch_tokens
        chunks = {}
        for place, completion in own.items():
            if completion.tokens:
                chunks[place] = completion.tokens[-1:]
            elif room:
                read = self._slots[completion].length
                chunks[place] = completion.prompt[read : read + room].tolist()
                room -= len(chunks[place])
        return dict(sorted(chunks.items(), key=lambda item: len(item[1])))

    def _logits(self, chunks: dict[CacheSlot, list[int]], rows: list[int]) -> Tensor:
        """Reads the chunks into their caches, and returns the logits at the positions `rows`.

        A rank with nothing to do runs a dummy token, since the other ranks need its experts and its weight shards.
        """
        if not chunks:
            idle = self._cache.open()
            logits = self._logits({idle: [0]}, [])
            self._cache.close(idle)
            return logits

        def forward(model: K3) -> ResidualBlocks:
            sources = self._forward.read(chunks, self._forward.embed(chunks))
            return (model.lm_head(model.readout(tuple(x[0, rows or [0]] for x in sources))[1]),)

        return self._call(forward)[0]
