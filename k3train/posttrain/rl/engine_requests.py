"""Runs one rank's rollouts on the engine's replicas, with one request for each turn of the model.

A rollout is *placed* on a replica, and stays there between its turns, since that replica's cache has its prefix.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple

from k3train.config import Config
from k3train.data.sampler import salted
from k3train.errors import InputError
from k3train.posttrain.engines.client import EngineClient, EngineError
from k3train.posttrain.engines.protocol import GenerateReply, GenerateRequest
from k3train.posttrain.engines.routed_experts import checked_experts
from k3train.posttrain.rl.episodes import EpisodeRunner
from k3train.posttrain.rl.rollout import Rollout, RolloutPhase

_MOST_TRIES = 5  # A rollout fails once this many requests in a row have. It may be what brings the replicas down.
_ABORT_SECONDS = 0.2  # An abort is repeated this often, since it misses a request that the server has not read yet.
_REFUSALS = 400, 413, 422  # The statuses with which a working server refuses one request.


class Policy(NamedTuple):
    """What the requests sample from."""

    version: str  # The label of the weights.
    step: int  # The training step with which their tokens are marked.
    model: str | None  # The name of their adapter on the replicas.
    temperature: float
    keeps_experts: bool = False  # Whether their rollouts get the experts that the engine chose.


class _Pending(NamedTuple):
    """A request that has not returned."""

    url: str
    request: GenerateRequest
    policy: Policy
    reply: Future[GenerateReply]


class EngineRequests:
    """A rank's requests to the replicas. It uses no collectives, and one thread at a time may call it."""

    def __init__(self, config: Config, client: EngineClient, episodes: EpisodeRunner) -> None:
        self._config = config
        self._client = client
        self._episodes = episodes
        self._places: dict[Rollout, str] = {}
        self._pending: dict[Rollout, _Pending] = {}
        self._tries = Counter[Rollout]()
        # The caller reads and clears these two.
        self.generated = 0
        self.failures = Counter[str]()  # Failed requests, by replica.

    def loads(self) -> Counter[str]:
        """Returns the number of this rank's rollouts on each replica."""
        return Counter(self._places.values())

    def unplaced(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Returns the open `rollouts` that have no replica, oldest first."""
        waiting = [rollout for rollout in rollouts if rollout.is_open and rollout not in self._places]
        return sorted(waiting, key=lambda rollout: (rollout.prompt_ref.serial, rollout.answer))

    def place(self, rollouts: Sequence[Rollout], urls: Sequence[str]) -> None:
        """Puts one of the unplaced `rollouts` on each of `urls`, as far as they go."""
        if urls:
            self._places.update(zip(self.unplaced(rollouts), urls, strict=False))

    def keep_to(self, serving: Collection[str]) -> None:
        """Takes the rollouts off all other replicas. They lose only the tokens of the requests under way."""
        for rollout, url in list(self._places.items()):
            if url not in serving:
                del self._places[rollout]
                if pending := self._pending.pop(rollout, None):
                    pending.reply.cancel()
                    self.failures[url] += 1

    def advance(self, rollouts: Sequence[Rollout], policy: Policy) -> list[str]:
        """Applies the replies of replicas and environments, and sends what follows from them. It does not wait.

        Returns the replica of each rollout that has ended.
        """
        self._collect()
        episodes = self._episodes
        episodes.collect_results(episodes.submit_calls(rollouts), 0, lambda: None)
        episodes.submit_calls(rollouts)
        freed = []
        for rollout, url in list(self._places.items()):
            if not rollout.is_open:
                freed.append(self._places.pop(rollout))
            elif rollout.phase is RolloutPhase.WRITING and rollout not in self._pending:
                request = self._request(rollout, policy)
                self._pending[rollout] = _Pending(url, request, policy, self._client.generate(url, request))
        return freed

    def abort(self, heartbeat: Callable[[], None]) -> None:
        """Ends all requests, keeps their tokens so far, and takes every rollout off its replica."""
        deadline = time.monotonic() + self._config.rl.engine.timeout_seconds
        aborts: dict[str, Future[object]] = {}
        self._collect()
        while self._pending and time.monotonic() < deadline:
            by_replica: dict[str, list[GenerateRequest]] = {}
            for pending in self._pending.values():
                by_replica.setdefault(pending.url, []).append(pending.request)
            for url, requests in by_replica.items():
                if url not in aborts or aborts[url].done():
                    aborts[url] = self._client.abort(url, requests)
            wait([pending.reply for pending in self._pending.values()], _ABORT_SECONDS)
            self._collect()
            heartbeat()
        self.keep_to(())

    def _request(self, rollout: Rollout, policy: Policy) -> GenerateRequest:
        # The seed depends on the position, so that a resubmitted rollout does not draw the same numbers again.
        seed = salted(salted(self._config.run.seed, rollout.prompt_ref.serial), rollout.answer)
        return GenerateRequest(
            tokens=rollout.tokens.tolist(),
            max_tokens=self._episodes.room(rollout),
            temperature=policy.temperature,
            seed=salted(seed, len(rollout.tokens)) % 2**63,
            stop_ids=self._episodes.stop_ids(rollout),
            model=policy.model,
            # Earlier tokens keep the experts with which they were sampled, although newer weights read them again.
            experts_from=rollout.positions_with_experts if policy.keeps_experts else None,
            images=rollout.images,
        )

    def _collect(self) -> None:
        for rollout, pending in list(self._pending.items()):
            if pending.reply.done():
                del self._pending[rollout]
                try:
                    self._apply(rollout, pending, pending.reply.result())
                except EngineError as error:
                    self._note_failure(rollout, pending.url, error)

    def _apply(self, rollout: Rollout, pending: _Pending, reply: GenerateReply) -> None:
        policy = pending.policy
        versions = {span.version for span in reply.versions if span.start < span.end}
        if reply.tokens and versions != {policy.version}:  # As after a restart at the same address.
            raise EngineError(f"it sampled from the weights {sorted(versions)}, and not from {policy.version}")
        if not all(0 <= token < self._config.model.vocab_size for token in reply.tokens):
            raise EngineError(f"it sampled a token outside model.vocab_size={self._config.model.vocab_size}")
        self._tries.pop(rollout, None)
        for token, log_prob in zip(reply.tokens, reply.log_probs, strict=True):
            if rollout.phase is not RolloutPhase.WRITING:
                break
            self._episodes.add_token(rollout, token, log_prob, policy.step)
            self.generated += 1
        if reply.tokens and pending.request.experts_from is not None:
            rollout.append_experts(checked_experts(pending.url, pending.request, reply, self._config.model))

    def _note_failure(self, rollout: Rollout, url: str, error: EngineError) -> None:
        """Frees the rollout for another replica, or fails it if none would do better."""
        if error.status in (401, 403):
            variable = self._config.rl.engine.key_variable
            raise InputError(f"the engine at {url} refuses the key ({error}). Export its key as {variable}.")
        del self._places[rollout]
        if error.status not in _REFUSALS:
            self.failures[url] += 1
            self._tries[rollout] += 1
        if error.status in _REFUSALS or self._tries[rollout] == _MOST_TRIES:
            self._tries.pop(rollout, None)
            self._episodes.fail(rollout, f"the engine at {url} failed: {error}")
