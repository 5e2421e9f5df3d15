"""A rank's entry point in the cluster check."""

from __future__ import annotations

import torch
import torch.distributed as dist

from k3train.checkpoint.store.tiers import newest_step
from k3train.config import Config
from k3train.orchestrator.cluster_check.group import CheckGroup
from k3train.orchestrator.cluster_check.layouts import check_layouts
from k3train.orchestrator.cluster_check.links import check_links
from k3train.orchestrator.cluster_check.resume import check_resume, train_and_die
from k3train.rundir.reporter import RankReporter


def run_cluster_check(
    config: Config, device: torch.device, store: dist.Store, reporter: RankReporter, rank: int, ranks: int
) -> int:
    """Runs this start's part of the check, and returns the exit status.

    The first start checks links and layouts, and ends by killing a rank. The restart finds a checkpoint, and checks the
    resume.
    """
    group = CheckGroup(config, device, store, reporter, rank, ranks)
    if any(group.share(newest_step(reporter.run))):
        check_resume(group)
    else:
        check_links(group)
        check_layouts(group)
        train_and_die(group)
    return 0
