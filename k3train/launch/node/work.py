"""What a rank is forked for: it joins the others, and trains or evaluates."""

from __future__ import annotations

import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from k3train.config import Config
from k3train.errors import InputError
from k3train.launch.children import require_connections
from k3train.rundir.checkpoints import Checkpoint
from k3train.rundir.checkup import is_checkup
from k3train.storage import locate

if TYPE_CHECKING:
    from k3train.launch.node.rank import RankLink


@dataclass(frozen=True)
class Meeting:
    """Rank 0 serves the store on its agent's `listener`."""

    host: str
    port: int
    ranks: int
    listener: socket.socket

    def store(self, rank: int, seconds: float) -> dist.Store:
        if rank:
            self.listener.close()
        else:
            require_connections(self.ranks, "rank 0", "ranks")
        listener = None if rank else self.listener.detach()
        timeout = timedelta(seconds=seconds)
        return dist.TCPStore(self.host, self.port, None, rank == 0, timeout, False, master_listen_fd=listener)


def run(config: Config, meeting: Meeting, evaluation: dict[str, Any] | None, link: RankLink) -> int:
    # The agent has these loaded already, unless they would have started CUDA in it.
    from k3train.orchestrator.evaluation import evaluate
    from k3train.orchestrator.loop import Loop
    from k3train.orchestrator.process import choose_device, join
    from k3train.parallel.mesh import Mesh
    from k3train.posttrain.methods import method_of
    from k3train.posttrain.rl.survey import survey

    try:
        device, status = choose_device(config, link.local_rank), 0
    except InputError as error:
        if config.resilience.preflight:  # It was there then, so the config is not to blame.
            raise RuntimeError(f"a GPU is lost: {error}") from None
        raise
    store = meeting.store(link.rank, config.parallel.timeout_seconds)
    if not evaluation and is_checkup(config):
        from k3train.orchestrator.checkup.rank import check_up

        return check_up(config, device, store, link, link.rank, meeting.ranks)
    join(config, device, store, link.rank, meeting.ranks)
    mesh = Mesh(config.parallel, device)
    if evaluation:
        if "survey" in evaluation:
            result = survey(config, mesh, link, **evaluation["survey"])
        else:
            checkpoint = evaluation["folder"] and Checkpoint(locate(evaluation["folder"]), evaluation["step"])
            result = evaluate(config, mesh, link, checkpoint, evaluation["sequences"])
        if link.rank == 0:
            link.record("result", **result)
    else:
        status = Loop(config, mesh, link, method_of(config, link)).run()
    # No rank may leave while another still needs it, or rank 0's store.
    mesh.world.all_reduce(torch.zeros(1, device=device)).item()
    return status
