"""Picks the `TrainModule` for a config."""

from __future__ import annotations

import functools
from collections.abc import Callable

from k3train.config import Config
from k3train.orchestrator.lm_module import LMTrainModule
from k3train.orchestrator.train_module import TrainModule
from k3train.parallel.mesh import Mesh
from k3train.posttrain.draft.train_module import DraftTrainModule
from k3train.posttrain.rl.train_module import RLTrainModule
from k3train.rundir.reporter import RankReporter


def train_module_for(config: Config, reporter: RankReporter) -> Callable[[Config, Mesh], TrainModule]:
    """Returns what builds the config's train module: for RL, for a draft, or for next-token training."""
    if config.rl.tasks:
        return functools.partial(RLTrainModule, reporter=reporter)
    return DraftTrainModule if config.draft.tune else LMTrainModule
