"""A rank is killed once there is a checkpoint. What the supervisor restarts must end as an unbroken run does."""

from __future__ import annotations

import os
import signal

import torch

from k3train.orchestrator.cluster_check.group import CheckGroup
from k3train.orchestrator.distributed import connected_mesh
from k3train.orchestrator.lm_module import LMTrainModule
from k3train.orchestrator.trainer import Trainer
from k3train.rundir.cluster_check import Finding


def train_and_die(team: CheckGroup) -> None:
    """The last rank dies, and leaves the others waiting in a collective until their agents end them."""
    halfway = team.config.replace(train={"steps": team.config.train.steps // 2})
    with team.together("the run that is to be killed"):
        Trainer(halfway, connected_mesh(halfway, team.device), team.link).fit()
        team.wait_for_all()
        if team.rank == team.size - 1:
            os.kill(os.getpid(), signal.SIGKILL)


def check_resume(team: CheckGroup) -> None:
    config = team.config
    with team.together("the resumed run"):
        mesh = connected_mesh(config, team.device)
        resumed = Trainer(config, mesh, team.link)
        resumed.fit()
        team.link.expect("main", "the unbroken run", config.resilience.hang_timeout_seconds)
        unbroken = LMTrainModule(config, mesh)
        unbroken.start()
        while unbroken.step < resumed.step:
            unbroken.train_step()
        unbroken.close()
    ours, theirs = (t.model.weights | t.model.biases | t.optimizer.state() for t in (resumed.module, unbroken))
    wrong = [name for name, piece in ours.items() if not torch.equal(piece.data, theirs[name].data)]
    if found := [(names, who) for names, who in team.share([wrong, team.me]) if names]:
        detail = f"{found[0][0][0]} differs from an unbroken run's, at {found[0][1]}"
    else:
        detail = "weights and optimizer state are an unbroken run's, bit for bit"
    team.report(Finding("resume", "after SIGKILL of a rank", "failed" if found else "passed", detail))
