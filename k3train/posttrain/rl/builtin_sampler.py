"""Samples rollouts from the model that is being trained, on all ranks in lockstep.

In each *tick* of the loop, every rollout in which it is the model's turn (it is *writing*) gets one token. The other
open rollouts, those that have not ended, wait for their environments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

import torch

from k3train.orchestrator.callbacks.determinism import is_exact
from k3train.parallel.parallelize import ParallelModel
from k3train.posttrain.rl.decoder import Decoder
from k3train.posttrain.rl.episodes import EpisodeRunner
from k3train.posttrain.rl.rollout import Rollout, RolloutPhase
from k3train.posttrain.rl.sampler import Sampler, ShouldPause

_EXACT_PATIENCE_SECONDS = 10.0  # The default of ``rl.patience_seconds`` in a run that must be reproducible.
# Only this many forward passes of each call to `sample` are profiled.
_TRACED_PASSES = 16  # A profiler keeps every operator in memory, and sampling may make 100,000 passes.


class BuiltinSampler(Sampler):
    """Alternates forward passes of `model` with calls to the environments. `untraced` suspends the profiler."""

    def __init__(
        self,
        model: ParallelModel,
        episodes: EpisodeRunner,
        updates: Callable[[], int],
        heartbeat: Callable[[], None],
        untraced: Callable[[], AbstractContextManager[None]],
    ) -> None:
        super().__init__(model.config, model.mesh, episodes, updates, heartbeat)
        self._model = model
        self._ranks = model.mesh.dp
        # Seconds that sampling waits for a call to an environment. Without waiting, a run depends on timing.
        default = _EXACT_PATIENCE_SECONDS if is_exact(model.config, model.mesh.device) else 0.0
        configured = model.config.rl.patience_seconds
        self.patience = default if configured is None else configured
        self._untraced = untraced

    def sample(
        self, rollouts: Sequence[Rollout], should_pause: ShouldPause | None = None, temperature: float | None = None
    ) -> int:
        step = self._updates() + 1
        episodes = self._episodes
        still_open = list(rollouts)
        done = 0
        generated = 0
        passes_run = 0
        with self._model.quantized(self._config.train.qat), self._model.inferring() as call, ExitStack() as stack:
            self._heartbeat()
            decoder = Decoder(self._model, call, self._config.rl.temperature if temperature is None else temperature)
            waiting = episodes.submit_calls(still_open)
            while True:
                episodes.collect_results(waiting, self.patience, self.heartbeat)
                if closed := [rollout for rollout in waiting if not rollout.is_open]:
                    decoder.release(closed)
                    done += sum(rollout.phase is RolloutPhase.DONE for rollout in closed)
                    still_open = [rollout for rollout in still_open if rollout.is_open]
                # These calls run during this tick's forward passes, and are collected at the start of the next.
                waiting = episodes.submit_calls(still_open)
                writing = [rollout for rollout in still_open if rollout.phase is RolloutPhase.WRITING]
                plan = decoder.plan(writing)
                all_done, all_open, passes = self._reduce_counts(done, len(still_open), len(plan))
                if not all_open or (should_pause and should_pause(all_done, all_open)):
                    return generated
                if not passes:
                    episodes.wait_for_any(waiting)
                for index in range(passes):
                    for rollout, token, log_prob in decoder.run(plan[index] if index < len(plan) else {}):
                        episodes.add_token(rollout, token, log_prob, step)
                    passes_run += 1
                    if passes_run == _TRACED_PASSES:
                        stack.enter_context(self._untraced())
                    self.heartbeat()
                generated += len(writing)
                episodes.submit_calls(writing)
                self.heartbeat()

    def _reduce_counts(self, done: int, still_open: int, passes: int) -> tuple[int, int, int]:
        """Returns the sums over all ranks of `done` and `still_open`, and the maximum of `passes`.

        It runs for every token, so it avoids an all-gather. Only a tick with a long prefill needs a second all-reduce.
        """
        own = torch.tensor([done, still_open, passes > 0, passes > 1], device=self._model.mesh.device)
        done, still_open, ranks_with_a_pass, ranks_with_more = self._ranks.all_reduce(own).tolist()
        most_passes = int(self._ranks.all_max(own.new_tensor(passes))) if ranks_with_more else min(ranks_with_a_pass, 1)
        return done, still_open, most_passes
