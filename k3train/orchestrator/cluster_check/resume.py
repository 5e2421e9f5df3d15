"""Checks recovery: a rank is killed after a checkpoint, and the restarted run must end as an unbroken one does."""

from __future__ import annotations

import os
import signal

import torch

from k3train.orchestrator.cluster_check.group import CheckGroup
from k3train.orchestrator.distributed import connected_mesh
from k3train.orchestrator.lm_module import LMTrainModule
from k3train.orchestrator.trainer import Trainer
from k3train.rundir.cluster_check import Finding


def train_and_die(group: CheckGroup) -> None:
    """Trains for half the steps and kills the last rank. The others wait in a collective until they are ended."""
    halfway = group.config.replace(train={"steps": group.config.train.steps // 2})
    with group.together("the run that is to be killed"):
        Trainer(halfway, connected_mesh(halfway, group.device), group.reporter).fit()
        group.wait_for_all()
        if group.rank == group.size - 1:
            os.kill(os.getpid(), signal.SIGKILL)


def check_resume(group: CheckGroup) -> None:
    """Resumes the run, and compares its weights and optimizer state with those of an unbroken run."""
    config = group.config
    with group.together("the resumed run"):
        mesh = connected_mesh(config, group.device)
        resumed = Trainer(config, mesh, group.reporter)
        resumed.fit()
        group.reporter.set_deadline("main", "the unbroken run", config.resilience.hang_timeout_seconds)
        unbroken = LMTrainModule(config, mesh)
        unbroken.start()
        while unbroken.step < resumed.step:
            unbroken.train_step()
        unbroken.close()
    ours, theirs = (t.model.weights | t.model.biases | t.optimizer.state() for t in (resumed.module, unbroken))
    wrong = [name for name, shard in ours.items() if not torch.equal(shard.data, theirs[name].data)]
    if found := [(names, who) for names, who in group.share([wrong, group.me]) if names]:
        names, who = found[0]
        detail = f"{names[0]} differs from an unbroken run's, at {who}"
    else:
        detail = "weights and optimizer state are an unbroken run's, bit for bit"
    group.report(Finding("resume", "after SIGKILL of a rank", "failed" if found else "passed", detail))
