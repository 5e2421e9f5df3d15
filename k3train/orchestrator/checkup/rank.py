"""The order of the checks. The first start of the ranks ends with a kill, and the next finds its checkpoint."""

from __future__ import annotations

import torch
import torch.distributed as dist

from k3train.config import Config
from k3train.orchestrator.checkup.layouts import check_layouts
from k3train.orchestrator.checkup.links import check_links
from k3train.orchestrator.checkup.resume import check_resume, train_and_die
from k3train.orchestrator.checkup.team import Team
from k3train.rundir.checkpoints import newest_step
from k3train.rundir.link import Link


def check_up(config: Config, device: torch.device, store: dist.Store, link: Link, rank: int, ranks: int) -> int:
    team = Team(config, device, store, link, rank, ranks)
    if any(team.share(newest_step(link.run))):
        check_resume(team)
    else:
        check_links(team)
        check_layouts(team)
        train_and_die(team)
    return 0
