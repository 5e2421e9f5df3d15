"""Takes a rank's rollouts through their turns: the model writes, the environment answers, the verifier scores."""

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
from k3train.posttrain.rl.transcript import Transcript, Turn

_POLL_SECONDS = 0.1


def begin(rollout: Rollout, opening: ResetResult, transcript: Transcript, config: Config) -> None:
    """Raises `EnvironmentFault` for a problem that the run cannot pose."""
    rollout.id = opening.id
    rollout.prompt = opening.prompt
    rollout.reference_length = opening.reference_length
    ids = transcript.opening(opening, rollout.draw.effort)
    room = config.data.seq_len
    if not 0 < len(ids) < room:
        raise EnvironmentFault(f"the prompt has {len(ids)} tokens, and needs from 1 to below data.seq_len={room}")
    _keep_state(rollout, opening.state, config)
    rollout.counts_thinking = rollout.draw.effort is not None and not opening.tools
    rollout.turns_left = opening.max_turns
    own_limit = config.rl.tasks[rollout.draw.task].max_new_tokens or config.rl.max_new_tokens
    rollout.tokens_left = min(limit for limit in (opening.max_tokens, own_limit, room) if limit)
    rollout.read(ids)


def _keep_state(rollout: Rollout, state: Any, config: Config) -> None:
    if (size := len(json.dumps(state))) > config.rl.snapshot_kb << 10:
        raise EnvironmentFault(f"its snapshot has {size:,} bytes, more than rl.snapshot_kb={config.rl.snapshot_kb}")
    rollout.state = state


class EpisodeRunner:
    """Calls run beside the model. Their results count only in `settle`, so a run does not depend on their timing."""

    def __init__(self, config: Config, pool: EnvironmentPool, transcript: Transcript) -> None:
        self._config = config
        self._pool = pool
        self._transcript = transcript
        self._calls: dict[Rollout, Future[Any]] = {}
        self._slow: set[Future[Any]] = set()
        self._turns: dict[Rollout, Turn] = {}

    def calling(self, rollouts: Iterable[Rollout]) -> list[Rollout]:
        """Those that wait for their environment. Each has a call under way afterwards."""
        waiting = [rollout for rollout in rollouts if rollout.is_open and rollout.phase is not RolloutPhase.WRITING]
        for rollout in waiting:
            if rollout not in self._calls:
                self._calls[rollout] = self._call(rollout)
        return waiting

    def _call(self, rollout: Rollout) -> Future[Any]:
        task = rollout.draw.task
        if rollout.phase is RolloutPhase.STARTING:
            return self._pool.start(task, rollout.draw.problem)
        if rollout.phase is RolloutPhase.VERIFYING:
            return self._pool.verify(task, rollout.state)
        reply = rollout.messages[-1]
        last = not (rollout.turns_left and self._has_room(rollout, 0))
        return self._pool.act(task, rollout.state, reply, last=last, verify=self._is_verified(rollout))

    def _is_verified(self, rollout: Rollout) -> bool:
        return self._config.rl.tasks[rollout.draw.task].judge_weight < 1

    def _has_room(self, rollout: Rollout, more: int) -> bool:
        return rollout.tokens_left > 0 and len(rollout.tokens) + more < self._config.data.seq_len

    def write(self, rollout: Rollout, token: int, log_prob: float, step: int) -> None:
        rollout.write(token, log_prob, step)
        if chat := not isinstance(rollout.prompt, str):
            if (turn := self._turns.get(rollout)) is None:
                turn = self._turns[rollout] = Turn(self._transcript.tokenizer, rollout.draw.effort)
            turn.extend(rollout.tokens[rollout.turn_start + turn.length :])
        ended = self._transcript.ends_turn(token, chat=chat)
        if not ended and self._has_room(rollout, 0):
            return
        if turn := self._turns.pop(rollout, None):
            reply = turn.reply.message()
            rollout.thought = rollout.thought + turn.thought
            if not ended:
                reply["tool_calls"] = []  # Half of its calls could do what the whole would not.
                reply.pop("invalid_tool_calls", None)
        else:
            reply = self._transcript.plain_reply(rollout.tokens[rollout.turn_start :])
        rollout.messages.append(reply)
        rollout.phase, rollout.turns_left, rollout.truncated = RolloutPhase.ACTING, rollout.turns_left - 1, not ended

    def wait_for_any(self, rollouts: Iterable[Rollout]) -> None:
        """For a moment at most."""
        wait([self._calls[rollout] for rollout in rollouts], _POLL_SECONDS, FIRST_COMPLETED)

    def settle(self, rollouts: Sequence[Rollout], patience: float, beat: Callable[[], None]) -> None:
        """Takes the results that come within `patience` seconds. No call is waited for twice."""
        awaited = {self._calls[rollout] for rollout in rollouts} - self._slow
        deadline = time.monotonic() + patience
        while awaited and (left := deadline - time.monotonic()) > 0:
            awaited = wait(awaited, min(left, _POLL_SECONDS)).not_done
            beat()
        self._slow = {call for call in self._slow | awaited if not call.done()}
        for rollout in rollouts:
            if self._calls[rollout].done():
                try:
                    self._take(rollout, self._calls.pop(rollout).result())
                except EnvironmentFault as fault:
                    rollout.phase, rollout.fault = RolloutPhase.FAILED, f"problem {rollout.draw.problem}: {fault}"
                if not rollout.is_open:
                    rollout.state = None

    def forget(self, rollouts: Iterable[Rollout]) -> None:
        for rollout in rollouts:
            self._calls.pop(rollout, None)
            self._turns.pop(rollout, None)

    def _take(self, rollout: Rollout, result: ResetResult | StepResult | float) -> None:
        if isinstance(result, ResetResult):
            return begin(rollout, result, self._transcript, self._config)
        if not isinstance(result, StepResult) or not result.messages:
            rollout.phase = RolloutPhase.DONE
            rollout.score = result.score if isinstance(result, StepResult) else result
            return
        _keep_state(rollout, result.state, self._config)
        chat = not isinstance(rollout.prompt, str)
        effort = rollout.draw.effort
        ids = self._transcript.between_turns(rollout.messages[-1], result.messages, chat=chat, effort=effort)
        if self._has_room(rollout, len(ids)):
            rollout.messages += result.messages
            rollout.read(ids)
        else:
            rollout.phase = RolloutPhase.VERIFYING if self._is_verified(rollout) else RolloutPhase.DONE
            rollout.truncated = True
