"""What a rank is forked for: it joins the others, and trains or evaluates."""

from __future__ import annotations

import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from k3train.checkpoint.store.tiers import Checkpoint
from k3train.config import Config
from k3train.errors import InputError
from k3train.launch.agent.store_client import JobStore
from k3train.launch.agent.store_server import fork_server
from k3train.launch.common.subprocesses import require_connections
from k3train.rundir.cluster_check import is_checkup
from k3train.rundir.events import Evaluated
from k3train.storage import locate

if TYPE_CHECKING:
    from k3train.launch.agent.worker import AgentReporter
    from k3train.parallel.mesh import Mesh


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks find their store. Rank 0 serves it on its agent's `listener`."""

    host: str
    port: int
    ranks: int
    listener: socket.socket

    def store(self, rank: int, token: str, seconds: float) -> dist.Store:
        """Rank 0 forks here, so this comes before CUDA has started."""
        timeout = timedelta(seconds=seconds)
        with self.listener:
            if self.ranks == 1:
                alone = dist.HashStore()
                alone.set_timeout(timeout)
                return alone
            if rank == 0:
                require_connections(self.ranks, "rank 0", "ranks")
                fork_server(self.listener, token)
        return JobStore((self.host, self.port), token, timeout)


def run(config: Config, meeting: Rendezvous, evaluation: dict[str, Any] | None, link: AgentReporter) -> int:
    from k3train.orchestrator.distributed import choose_device, connected_mesh, join, leave_together

    store = meeting.store(link.rank, link.token, config.parallel.timeout_seconds)
    try:
        device = choose_device(config, link.local_rank)
    except InputError as error:
        if config.resilience.preflight:  # It was there then, so the config is not to blame.
            raise RuntimeError(f"a GPU is lost: {error}") from None
        raise

    # The agent has these loaded already, unless they would have started CUDA in it. So they follow the device's choice.
    from k3train.orchestrator.trainer import Trainer
    from k3train.posttrain.registry import method_of

    if not evaluation and is_checkup(config):
        from k3train.orchestrator.cluster_check.rank import check_up

        status = check_up(config, device, store, link, link.rank, meeting.ranks)
    else:
        join(config, device, store, link.rank, meeting.ranks)
        mesh = connected_mesh(config, device)
        if evaluation:
            _evaluate(config, mesh, evaluation, link)
            status = 0
        else:
            status = Trainer(config, mesh, link, method_of(config, link)).run()
    leave_together(device, store, link.rank, meeting.ranks)
    return status


def _evaluate(config: Config, mesh: Mesh, evaluation: dict[str, Any], link: AgentReporter) -> None:
    from k3train.orchestrator.evaluation import evaluate
    from k3train.posttrain.rl.evaluate import survey

    if "survey" in evaluation:
        result = survey(config, mesh, link, **evaluation["survey"])
    else:
        checkpoint = evaluation["folder"] and Checkpoint(locate(evaluation["folder"]), evaluation["step"])
        result = evaluate(config, mesh, link, checkpoint, evaluation["sequences"])
    if link.rank == 0:
        link.record(Evaluated(result=result))
