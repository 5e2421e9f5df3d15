"""Moves a rank's rollouts through their turns: the model writes, the environment answers, the verifier scores."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from k3train.config import Config
from k3train.posttrain.environments.pool import EnvironmentPool
from k3train.posttrain.environments.protocol import EnvironmentFault, ResetResult, StepResult
from k3train.posttrain.rl.rollout import Rollout, RolloutPhase
from k3train.posttrain.rl.transcript import Transcript, TurnParser

_POLL_SECONDS = 0.1


def begin_episode(rollout: Rollout, problem: ResetResult, transcript: Transcript, config: Config) -> None:
    """Gives a rollout its prompt and its limits. Raises `EnvironmentFault` for a problem that the run cannot pose."""
    rollout.id = problem.id
    rollout.reference_length = problem.reference_length
    rollout.prompt, ids, rollout.images = transcript.encode_prompt(problem, rollout.prompt_ref.effort, config)
    room = config.data.seq_len
    if not 0 < len(ids) < room:
        fix = ". A lower rl.engine.max_patches shrinks its images" if rollout.images else ""
        raise EnvironmentFault(f"the prompt has {len(ids)} tokens, and needs from 1 to below data.seq_len={room}{fix}")
    _store_state(rollout, problem.state, config)
    # An effort budget limits only the thinking tokens if the model thinks and has no tools, and else all it generates.
    rollout.counts_thinking = rollout.prompt_ref.effort is not None and not problem.tools
    rollout.turns_left = problem.max_turns
    own_limit = config.rl.tasks[rollout.prompt_ref.task].max_new_tokens or config.rl.max_new_tokens
    rollout.tokens_left = min(limit for limit in (problem.max_tokens, own_limit, room) if limit)
    rollout.append_context(ids)


def _store_state(rollout: Rollout, state: Any, config: Config) -> None:
    size = len(json.dumps(state))
    if size > config.rl.snapshot_kb << 10:
        raise EnvironmentFault(f"its snapshot has {size:,} bytes, more than rl.snapshot_kb={config.rl.snapshot_kb}")
    rollout.state = state


class EpisodeRunner:
    """Connects rollouts to the environment pool.

    Calls run in the background while the model generates. Their results take effect only in `collect_results`, so a run
    does not depend on their timing as long as they return within ``rl.patience_seconds``. A rank that holds no
    rollouts has no pool.
    """

    def __init__(self, config: Config, pool: EnvironmentPool | None, transcript: Transcript) -> None:
        self._config = config
        self._pool = pool
        self._transcript = transcript
        self.tokenizer_info = transcript.tokenizer.info
        self._calls: dict[Rollout, Future[Any]] = {}
        self._slow: set[Future[Any]] = set()  # Calls that have outlasted one wait.
        self._turns: dict[Rollout, TurnParser] = {}

    def submit_calls(self, rollouts: Iterable[Rollout]) -> list[Rollout]:
        """Returns the rollouts that wait for their environment, after submitting a call for each that has none."""
        waiting = [rollout for rollout in rollouts if rollout.is_open and rollout.phase is not RolloutPhase.WRITING]
        for rollout in waiting:
            if rollout not in self._calls:
                self._calls[rollout] = self._submit_call(rollout)
        return waiting

    def _submit_call(self, rollout: Rollout) -> Future[Any]:
        assert self._pool
        task = rollout.prompt_ref.task
        if rollout.phase is RolloutPhase.STARTING:
            return self._pool.start(task, rollout.prompt_ref.problem)
        if rollout.phase is RolloutPhase.VERIFYING:
            return self._pool.verify(task, rollout.state)
        reply = rollout.messages[-1]
        last = not (rollout.turns_left and self._has_room(rollout, 0))
        return self._pool.act(task, rollout.state, reply, last=last, verify=self._uses_verifier(rollout))

    def _uses_verifier(self, rollout: Rollout) -> bool:
        return self._config.rl.tasks[rollout.prompt_ref.task].judge_weight < 1

    def _has_room(self, rollout: Rollout, more: int) -> bool:
        """Returns whether the rollout could generate a token after `more` further tokens of context."""
        return rollout.tokens_left > 0 and len(rollout.tokens) + more < self._config.data.seq_len

    def room(self, rollout: Rollout) -> int:
        """Returns the most tokens that the model may still add to its turn."""
        return min(rollout.tokens_left, self._config.data.seq_len - len(rollout.tokens))

    def stop_ids(self, rollout: Rollout) -> list[int]:
        """Returns the tokens that end the model's turn."""
        return sorted(self._transcript.stop_ids(chat=not isinstance(rollout.prompt, str)))

    def add_token(self, rollout: Rollout, token: int, log_prob: float, step: int) -> None:
        """Appends a sampled token. If that ends the model's turn, the reply is parsed and waits for the environment."""
        rollout.append_generated(token, log_prob, step)
        chat = not isinstance(rollout.prompt, str)
        if chat:
            if rollout not in self._turns:
                self._turns[rollout] = TurnParser(self._transcript.tokenizer, rollout.prompt_ref.effort)
            parser = self._turns[rollout]
            parser.extend(rollout.tokens[rollout.turn_start + parser.length :])
        ended = self._transcript.ends_turn(token, chat=chat)
        if not ended and self._has_room(rollout, 0):
            return
        if turn := self._turns.pop(rollout, None):
            reply = turn.reply.message()
            rollout.thought += turn.thought
            if not ended:
                reply["tool_calls"] = []  # It was cut short, and running only some of its calls could do harm.
                reply.pop("invalid_tool_calls", None)
        else:
            reply = self._transcript.decode_plain_reply(rollout.tokens[rollout.turn_start :])
        rollout.messages.append(reply)
        rollout.phase = RolloutPhase.ACTING
        rollout.turns_left -= 1
        rollout.truncated = not ended

    def wait_for_any(self, rollouts: Iterable[Rollout]) -> None:
        """Waits briefly for the call of any of these rollouts to finish."""
        wait([self._calls[rollout] for rollout in rollouts], _POLL_SECONDS, FIRST_COMPLETED)

    def collect_results(self, rollouts: Sequence[Rollout], patience: float, heartbeat: Callable[[], None]) -> None:
        """Waits up to `patience` seconds for these rollouts' calls, and applies the results that have come.

        A call that has outlasted one such wait is not waited for again.
        """
        awaited = {self._calls[rollout] for rollout in rollouts} - self._slow
        deadline = time.monotonic() + patience
        while awaited:
            left = deadline - time.monotonic()
            if left <= 0:
                break
            awaited = wait(awaited, min(left, _POLL_SECONDS)).not_done
            heartbeat()
        self._slow = {call for call in self._slow | awaited if not call.done()}
        for rollout in rollouts:
            if self._calls[rollout].done():
                try:
                    self._apply_result(rollout, self._calls.pop(rollout).result())
                except EnvironmentFault as fault:
                    self.fail(rollout, str(fault))
                if not rollout.is_open:
                    rollout.state = None

    def fail(self, rollout: Rollout, reason: str) -> None:
        """Ends a rollout without a reward."""
        rollout.phase = RolloutPhase.FAILED
        rollout.fault = f"problem {rollout.prompt_ref.problem}: {reason}"
        rollout.state = None
        self.forget([rollout])

    def forget(self, rollouts: Iterable[Rollout]) -> None:
        """Drops the pending calls and the half-parsed turns of rollouts that were abandoned."""
        for rollout in rollouts:
            self._calls.pop(rollout, None)
            self._turns.pop(rollout, None)

    def _apply_result(self, rollout: Rollout, result: ResetResult | StepResult) -> None:
        if isinstance(result, ResetResult):
            begin_episode(rollout, result, self._transcript, self._config)
            return
        if not result.messages:  # The episode is over.
            rollout.phase = RolloutPhase.DONE
            rollout.score = result.score
            rollout.parts = result.parts
            return
        _store_state(rollout, result.state, self._config)
        chat = not isinstance(rollout.prompt, str)
        effort = rollout.prompt_ref.effort
        ids = self._transcript.encode_between_turns(rollout.messages[-1], result.messages, chat=chat, effort=effort)
        if self._has_room(rollout, len(ids)):
            rollout.messages += result.messages
            rollout.append_context(ids)
        else:
            # The environment's messages leave no room for another turn, so the episode ends before them.
            rollout.phase = RolloutPhase.VERIFYING if self._uses_verifier(rollout) else RolloutPhase.DONE
            rollout.truncated = True
