"""The order of the checks. The first start of the ranks ends with a kill, and the next finds its checkpoint."""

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


def check_up(config: Config, device: torch.device, store: dist.Store, link: RankReporter, rank: int, ranks: int) -> int:
    team = CheckGroup(config, device, store, link, rank, ranks)
    if any(team.share(newest_step(link.run))):
        check_resume(team)
    else:
        check_links(team)
        check_layouts(team)
        train_and_die(team)
    return 0
