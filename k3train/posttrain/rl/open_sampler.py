"""Chooses a run's sampler."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from k3train.parallel.parallelize import ParallelModel
from k3train.posttrain.rl.builtin_sampler import BuiltinSampler
from k3train.posttrain.rl.episodes import EpisodeRunner
from k3train.posttrain.rl.sampler import Sampler
from k3train.rundir.reporter import RankReporter


def open_sampler(
    model: ParallelModel,
    episodes: EpisodeRunner,
    reporter: RankReporter,
    heartbeat: Callable[[], None],
    updates: Callable[[], int] = lambda: 0,
    untraced: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Sampler:
    """Returns the sampler of ``rl.engine`` if that is set, and else the built-in one. All ranks call it together."""
    if not model.config.rl.engine.enabled:
        return BuiltinSampler(model, episodes, updates, heartbeat, untraced)
    from k3train.posttrain.rl.engine_sampler import EngineSampler

    return EngineSampler(model, episodes, updates, heartbeat, reporter)
