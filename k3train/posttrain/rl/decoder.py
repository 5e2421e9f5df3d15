"""Samples the next token of each of a rank's rollouts, from the same sharded model that is being trained.

The weights stay sharded, so all ranks must run the same number of forward passes, each through the same modules.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from k3train.data.sampler import salted
from k3train.model.backbone import ResidualBlocks
from k3train.model.generation.cache import Cache, CacheSlot
from k3train.model.generation.chunked_forward import ChunkedForward
from k3train.model.generation.sampling import Sampling, choose_tokens
from k3train.model.k3 import K3
from k3train.parallel.parallelize import ParallelModel
from k3train.posttrain.rl.rollout import Rollout

Pass = dict[Rollout, Sequence[int]]  # The tokens that one forward pass reads for each rollout.


def tempered(hidden: Tensor, temperature: float) -> Tensor:
    """Divides the head's input by the temperature, which divides the logits by it, since the head is linear."""
    return hidden if temperature == 1 else hidden / temperature


class Decoder:
    """Keeps the generation caches of a rank's rollouts, and runs prefill and decoding passes over them.

    The caches are valid for one version of the weights, so a rollout from an earlier step is prefilled again. `call`
    comes from `ParallelModel.inferring`, and runs a function on the model. A `temperature` of 0 is greedy.
    """

    def __init__(
        self, model: ParallelModel, call: Callable[[Callable[[K3], ResidualBlocks]], ResidualBlocks], temperature: float
    ) -> None:
        self._config = model.config
        self._temperature = temperature
        self._call = call
        self._cache = Cache(model.config.model, model.dtype, model.mesh.device)
        self._forward = ChunkedForward(model.whole, self._cache)
        self._slots: dict[Rollout, CacheSlot] = {}
        self._samplings: dict[Rollout, Sampling] = {}
        # For a rollout in prefill, the others with the same tokens. They get copies of its cache once that is filled.
        self._duplicates: dict[Rollout, list[Rollout]] = {}

    def plan(self, writing: Sequence[Rollout]) -> list[Pass]:
        """Returns the forward passes after which each of the `writing` rollouts has exactly one new token.

        Prefill is split into passes of at most ``rl.prefill_tokens``. Since every rollout advances by one token however
        long its prompt is, the parallel layout cannot change which rollouts finish first.
        """
        self._open_slots(writing)
        limit = self._config.rl.prefill_tokens
        room = limit
        passes: list[Pass] = [{}]
        for rollout in writing:
            if rollout not in self._slots:  # It is a duplicate.
                continue
            unread = rollout.tokens[self._slots[rollout].length :]
            if len(unread) == 1:  # Plain decoding does not count against the limit.
                passes[0][rollout] = unread
                continue
            for start in range(0, len(unread), limit):
                chunk = unread[start : start + limit]
                if len(chunk) > room:
                    passes.append({})
                    room = limit
                passes[-1][rollout] = chunk
                room -= len(chunk)
        return [dict(sorted(chunks.items(), key=lambda item: len(item[1]))) for chunks in passes if chunks]

    def _open_slots(self, rollouts: Sequence[Rollout]) -> None:
        """Seeds each new rollout and gives it a cache slot. Of those with equal tokens, only the first is prefilled."""
        first_with_tokens: dict[bytes, Rollout] = {}
        for rollout in rollouts:
            if rollout in self._slots:
                continue
            seed = salted(salted(self._config.run.seed, rollout.prompt_ref.serial), rollout.answer)
            # One token at temperature 1, without top-k, top-p or stop ids. `tempered` applies the real temperature.
            self._samplings[rollout] = Sampling(1, 1.0 if self._temperature else 0.0, None, 1.0, seed, ())
            first = first_with_tokens.setdefault(rollout.tokens.tobytes(), rollout)
            if first is rollout:
                self._slots[rollout] = self._cache.open()
            else:
                self._duplicates.setdefault(first, []).append(rollout)

    def run(self, chunks: Pass) -> Iterable[tuple[Rollout, int, float]]:
        """Runs one pass, and returns (rollout, token, log-probability) for each rollout that it completes.

        A rank with no chunks runs a dummy token, since the other ranks need its experts and its weight shards.
        """
        if not chunks:
            idle = self._cache.open()
            self._logits({idle: [0]}, [0])
            self._cache.close(idle)
            return ()
        ready: list[Rollout] = []  # Those whose last token is in this pass.
        rows: list[int] = []  # The position of that token in the pass, for each.
        for (rollout, ids), end in zip(chunks.items(), itertools.accumulate(map(len, chunks.values())), strict=True):
            if self._slots[rollout].length + len(ids) == len(rollout.tokens):
                alike = [rollout, *self._duplicates.get(rollout, ())]
                ready += alike
                rows += [end - 1] * len(alike)
        # The head runs even if no rollout is ready, since all ranks must call the same modules.
        logits = self._logits({self._slots[rollout]: ids for rollout, ids in chunks.items()}, rows or [0])
        if not ready:
            return ()
        for rollout in ready:
            if duplicates := self._duplicates.pop(rollout, None):
                self._slots.update(
                    zip(duplicates, self._cache.copies(self._slots[rollout], len(duplicates)), strict=True)
                )
        chosen = choose_tokens(logits, [self._samplings[r] for r in ready], [len(r.tokens) for r in ready])
        return zip(ready, *(values.tolist() for values in chosen), strict=True)

    def _logits(self, chunks: dict[CacheSlot, Sequence[int]], rows: list[int]) -> Tensor:
        """Reads the chunks into their caches, and returns the logits at the positions `rows`."""

        def forward(model: K3) -> ResidualBlocks:
            sources = self._forward.read(chunks, self._forward.embed(chunks))
            hidden = model.readout(tuple(x[0, rows] for x in sources))[1]
            return (model.lm_head(tempered(hidden, self._temperature or 1.0)),)

        return self._call(forward)[0]

    def release(self, rollouts: Iterable[Rollout]) -> None:
        """Frees the caches of rollouts that have ended."""
        if slots := [self._slots.pop(rollout) for rollout in rollouts if rollout in self._slots]:
            self._cache.close(*slots)
