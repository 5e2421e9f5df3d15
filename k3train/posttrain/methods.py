"""The method by which a config has the step loop learn."""

from __future__ import annotations

import functools
from collections.abc import Callable

from k3train.config import Config
from k3train.orchestrator.learner import Learner
from k3train.orchestrator.trainer import Trainer
from k3train.parallel.mesh import Mesh
from k3train.posttrain.draft.trainer import DraftTrainer
from k3train.posttrain.rl.learner import PolicyLearner
from k3train.rundir.link import Link


def method_of(config: Config, link: Link) -> Callable[[Config, Mesh], Learner]:
    if config.rl.tasks:
        return functools.partial(PolicyLearner, link=link)
    return DraftTrainer if config.draft.tune else Trainer
