"""The next token of each of a rank's rollouts, from the very model that is trained."""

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

Pass = dict[Rollout, Sequence[int]]


def tempered(hidden: Tensor, temperature: float) -> Tensor:
    """The head's input, from which it gives the policy's logits."""
    return hidden if temperature == 1 else hidden / temperature


class Decoder:
    """Its caches belong to one version of the weights. A rollout from before is read again, under the new ones."""

    def __init__(self, model: ParallelModel, call: Callable[[Callable[[K3], ResidualBlocks]], ResidualBlocks]) -> None:
        self._config = model.config
        self._call = call
        self._cache = Cache(model.config.model, model.dtype, model.mesh.device)
        self._reader = ChunkedForward(model.whole, self._cache)
        self._places: dict[Rollout, CacheSlot] = {}
        self._samplings: dict[Rollout, Sampling] = {}
        self._twins: dict[Rollout, list[Rollout]] = {}  # Those that get a copy of a cache once it is filled.

    def plan(self, writing: Sequence[Rollout]) -> list[Pass]:
        """The passes after which each has a new token, however long its prompt. So the layout cannot matter."""
        first_with: dict[bytes, Rollout] = {}
        for rollout in writing:
            if rollout not in self._places:
                seed = salted(salted(self._config.run.seed, rollout.draw.serial), rollout.answer)
                self._samplings[rollout] = Sampling(1, 1.0, None, 1.0, seed, ())
                if (first := first_with.setdefault(rollout.tokens.tobytes(), rollout)) is rollout:
                    self._places[rollout] = self._cache.open()
                else:
                    self._twins.setdefault(first, []).append(rollout)
        passes: list[Pass] = [{}]
        room = most = self._config.rl.prefill_tokens
        for rollout in (rollout for rollout in writing if rollout in self._places):
            unread = rollout.tokens[self._places[rollout].length :]
            if len(unread) == 1:
                passes[0][rollout] = unread
                continue
            for start in range(0, len(unread), most):
                if len(chunk := unread[start : start + most]) > room:
                    passes.append({})
                    room = most
                passes[-1][rollout] = chunk
                room = room - len(chunk)
        return [dict(sorted(chunks.items(), key=lambda item: len(item[1]))) for chunks in passes if chunks]

    def run(self, chunks: Pass) -> Iterable[tuple[Rollout, int, float]]:
        """Tokens and their log-probabilities. A rank with no chunk still serves the others its experts and shards."""
        if not chunks:
            self._logits({(idle := self._cache.open()): [0]}, [0])
            self._cache.close(idle)
            return ()
        ready = list[Rollout]()
        rows = list[int]()
        for (rollout, ids), end in zip(chunks.items(), itertools.accumulate(map(len, chunks.values())), strict=True):
            if self._places[rollout].length + len(ids) == len(rollout.tokens):
                ready += (alike := [rollout, *self._twins.get(rollout, ())])
                rows += [end - 1] * len(alike)
        logits = self._logits({self._places[rollout]: ids for rollout, ids in chunks.items()}, rows or [0])
        if not ready:
            return ()
        for rollout in ready:
            if twins := self._twins.pop(rollout, None):
                self._places.update(zip(twins, self._cache.copies(self._places[rollout], len(twins)), strict=True))
        chosen = choose_tokens(logits, [self._samplings[r] for r in ready], [len(r.tokens) for r in ready])
        return zip(ready, *(values.tolist() for values in chosen), strict=True)

    def _logits(self, chunks: dict[CacheSlot, Sequence[int]], rows: list[int]) -> Tensor:
        def work(model: K3) -> ResidualBlocks:
            sources = self._reader.read(chunks, self._reader.embed(chunks))
            hidden = model.readout(tuple(x[0, rows] for x in sources))[1]
            return (model.lm_head(tempered(hidden, self._config.rl.temperature)),)

        return self._call(work)[0]

    def release(self, rollouts: Iterable[Rollout]) -> None:
        if places := [self._places.pop(rollout) for rollout in rollouts if rollout in self._places]:
            self._cache.close(*places)
