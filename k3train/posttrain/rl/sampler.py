"""The interface of the two samplers: the built-in one, and the one that uses a serving engine."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from k3train.config import Config
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.episodes import EpisodeRunner
from k3train.posttrain.rl.holders import is_holder
from k3train.posttrain.rl.prompt_sampler import PromptRef
from k3train.posttrain.rl.rollout import Rollout

ShouldPause = Callable[[int, int], bool]  # Takes the numbers of done and of open rollouts, over all ranks.
_HEARTBEAT_SECONDS = 0.5


class Sampler(ABC):
    """Drives a rank's rollouts through their episodes. All ranks call its methods together.

    `updates` returns the number of steps that the weights have had. New tokens are marked with the step after that.
    The callback `heartbeat` renews the hang deadline, and is called often while the ranks make progress or wait for an
    environment. While one rank waits for its environments, for up to `patience` seconds, the others wait in a
    collective and cannot call it.
    """

    patience = 0.0

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        episodes: EpisodeRunner,
        updates: Callable[[], int],
        heartbeat: Callable[[], None],
    ) -> None:
        self._config = config
        self._mesh = mesh
        self._episodes = episodes
        self._updates = updates
        self._heartbeat = heartbeat
        self._last_heartbeat = 0.0

    @abstractmethod
    def sample(
        self, rollouts: Sequence[Rollout], should_pause: ShouldPause | None = None, temperature: float | None = None
    ) -> int:
        """Continues this rank's `rollouts`, and returns the number of tokens that it generated for them.

        It stops when no rank has an open rollout, or when `should_pause` says so. `temperature` replaces
        ``rl.temperature``, and 0 is greedy.
        """

    def complete(
        self, prompt_refs: Sequence[PromptRef], answers: int = 1, temperature: float | None = None
    ) -> Iterator[list[Rollout]]:
        """Samples `answers` whole answers to each prompt, for evaluation, and yields this rank's share of them.

        It works in waves of as many rollouts as a training step has.
        """
        self.pause()
        at_once = max(1, self._config.rl.prompts * self._config.rl.answers // answers)
        ranks = self._mesh.dp
        for first in range(0, len(prompt_refs), at_once):
            wanted = [
                (prompt_ref, answer) for prompt_ref in prompt_refs[first : first + at_once] for answer in range(answers)
            ]
            share = wanted[ranks.rank * len(wanted) // ranks.size : (ranks.rank + 1) * len(wanted) // ranks.size]
            rollouts = [Rollout(*pair) for pair in share if is_holder(self._mesh)]
            self.sample(rollouts, temperature=temperature)
            yield rollouts

    def run_on(self, rollouts: Sequence[Rollout]) -> None:  # noqa: B027
        """Continues `rollouts` in the background, if it can. They must not be touched until `pause` or `sample`."""

    def pause(self) -> None:  # noqa: B027
        """Ends all sampling in the background. The rollouts then have every token that was sampled for them."""

    def forget(self, rollouts: Sequence[Rollout]) -> None:
        """Drops what is kept for rollouts that were abandoned."""
        self.pause()
        self._episodes.forget(rollouts)

    def state_dict(self) -> dict[str, str]:
        """Pauses for a save, and returns what the checkpoint records of the sampler."""
        return {}

    def take_metrics(self) -> dict[str, float]:
        """Returns the sampler's own metrics since the last call."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Ends its threads. A rank may call it alone."""

    def heartbeat(self) -> None:
        """Renews the hang deadline, at most every `_HEARTBEAT_SECONDS`."""
        now = time.monotonic()
        if now - self._last_heartbeat >= _HEARTBEAT_SECONDS:
            self._last_heartbeat = now
            self._heartbeat()
