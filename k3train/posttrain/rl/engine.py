"""Rollouts on all ranks in lockstep: in one tick, each that is writing gets one token."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch

from k3train.orchestrator.callbacks.determinism import is_exact
from k3train.parallel.parallelize import ParallelModel
from k3train.posttrain.environments.pool import EnvironmentPool
from k3train.posttrain.rl.decoder import Decoder
from k3train.posttrain.rl.episodes import EpisodeRunner
from k3train.posttrain.rl.prompt_sampler import PromptRef
from k3train.posttrain.rl.rollout import Rollout, RolloutPhase
from k3train.posttrain.rl.transcript import Transcript

_EXACT_PATIENCE_SECONDS = 10.0
_BEAT_SECONDS = 0.5
_TRACED_PASSES = 16  # A profiler keeps every operator in memory, and sampling may make 100,000 passes.


class RolloutEngine:
    """All ranks call it together. `beat` is called often while they make progress or wait for an environment.

    While one rank waits for its environments, up to `patience` seconds, the others wait for it without a beat.
    """

    def __init__(
        self,
        model: ParallelModel,
        pool: EnvironmentPool,
        transcript: Transcript,
        beat: Callable[[], None],
        untraced: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._model = model
        self._config = model.config
        self._ranks = model.mesh.dp
        self.episodes = EpisodeRunner(model.config, pool, transcript)
        usual = _EXACT_PATIENCE_SECONDS * is_exact(model.config, model.mesh.device)
        self.patience = usual if (given := model.config.rl.patience_seconds) is None else given
        self._beat = beat
        self._last_beat = 0.0
        self._untraced = untraced

    def sample(
        self, rollouts: Sequence[Rollout], step: int, enough: Callable[[int, int], bool] = lambda *_: False
    ) -> int:
        """Goes on with this rank's open `rollouts`, and gives the number of tokens that it made for them.

        It ends once no rank has an open one, or by `enough` of all ranks' counts of those done and still open.
        """
        episodes = self.episodes
        still_open = list(rollouts)
        done = 0
        made = 0
        passed = 0
        with self._model.quantized(self._config.train.qat), self._model.inferring() as call, ExitStack() as stack:
            self._beat()
            decoder = Decoder(self._model, call)
            due = episodes.calling(still_open)
            while True:
                episodes.settle(due, self.patience, self.beat)
                if closed := [rollout for rollout in due if not rollout.is_open]:
                    decoder.release(closed)
                    done += sum(rollout.phase is RolloutPhase.DONE for rollout in closed)
                    still_open = [rollout for rollout in still_open if rollout.is_open]
                # A call has the time of one tick, which it shares with the model.
                due = episodes.calling(still_open)
                writing = [rollout for rollout in still_open if rollout.phase is RolloutPhase.WRITING]
                plan = decoder.plan(writing)
                all_done, all_open, passes = self._agree(done, len(still_open), len(plan))
                if not all_open or enough(all_done, all_open):
                    return made
                if not passes:
                    episodes.wait_for_any(due)
                for index in range(passes):
                    for rollout, token, log_prob in decoder.run(plan[index] if index < len(plan) else {}):
                        episodes.write(rollout, token, log_prob, step)
                    if (passed := passed + 1) == _TRACED_PASSES:
                        stack.enter_context(self._untraced())
                    self.beat()
                made += len(writing)
                episodes.calling(writing)
                self.beat()

    def _agree(self, done: int, still_open: int, passes: int) -> tuple[int, int, int]:
        """The sums of the first two, and the most passes. For each token, a gather would go round all the ranks."""
        own = torch.tensor([done, still_open, passes > 0, passes > 1], device=self._model.mesh.device)
        done, still_open, some, several = self._ranks.all_reduce(own).tolist()
        return done, still_open, int(self._ranks.all_max(own.new_tensor(passes))) if several else min(some, 1)

    def beat(self) -> None:
        if (now := time.monotonic()) - self._last_beat >= _BEAT_SECONDS:
            self._last_beat = now
            self._beat()

    def complete(self, draws: Sequence[PromptRef], answers: int = 1) -> Iterator[list[Rollout]]:
        """Whole answers that are not for training: this rank's share, of as many at a time as a step has."""
        at_once = max(1, self._config.rl.prompts * self._config.rl.answers // answers)
        ranks = self._ranks
        for first in range(0, len(draws), at_once):
            wanted = [(draw, answer) for draw in draws[first : first + at_once] for answer in range(answers)]
            share = wanted[ranks.rank * len(wanted) // ranks.size : (ranks.rank + 1) * len(wanted) // ranks.size]
            rollouts = [Rollout(*pair) for pair in share]
            self.sample(rollouts, 1)
            yield rollouts
