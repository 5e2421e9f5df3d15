"""Runs a rank's task: joins the other ranks, and trains, evaluates or checks the cluster."""

from __future__ import annotations

import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

import torch.distributed as dist

from k3train.checkpoint.store.tiers import Checkpoint
from k3train.config import Config
from k3train.errors import InputError
from k3train.launch.agent.store_client import JobStore
from k3train.launch.agent.store_server import fork_server
from k3train.launch.agent.worker import AgentReporter
from k3train.launch.common.messages import CheckCluster, Evaluate, RunBenchmarks, SampleRollouts, Task
from k3train.launch.common.subprocesses import require_connections
from k3train.rundir.events import Evaluated
from k3train.storage import locate

if TYPE_CHECKING:
    from k3train.parallel.mesh import Mesh


@dataclass(frozen=True)
class Rendezvous:
    """The address of the key-value store through which `ranks` ranks find each other.

    Rank 0 serves it on `listener`, which its agent has opened. On the other ranks that socket is only closed.
    """

    host: str
    port: int
    ranks: int
    listener: socket.socket

    def store(self, rank: int, token: str, seconds: float) -> dist.Store:
        """Returns this rank's client of the store. Rank 0 forks the server here, so call it before CUDA starts."""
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


def run_task(config: Config, rendezvous: Rendezvous, task: Task, reporter: AgentReporter) -> int:
    """Runs `task` on this rank, and returns its exit status."""
    from k3train.orchestrator.distributed import choose_device, connected_mesh, join, leave_together

    store = rendezvous.store(reporter.rank, reporter.token, config.parallel.timeout_seconds)
    try:
        device = choose_device(config, reporter.local_rank)
    except InputError as error:
        if config.resilience.preflight:  # The preflight found the GPU, so the config is not to blame.
            raise RuntimeError(f"a GPU is lost: {error}") from None
        raise

    # These are imported only once the device is chosen, because importing them may start CUDA. Where it does not, the
    # agent has loaded them before the fork.
    from k3train.orchestrator.trainer import Trainer
    from k3train.posttrain.registry import train_module_for

    if isinstance(task, CheckCluster):
        from k3train.orchestrator.cluster_check.rank import run_cluster_check

        status = run_cluster_check(config, device, store, reporter, reporter.rank, rendezvous.ranks)
    else:
        join(config, device, store, reporter.rank, rendezvous.ranks)
        mesh = connected_mesh(config, device)
        if isinstance(task, Evaluate | SampleRollouts | RunBenchmarks):
            _evaluate(config, mesh, task, reporter)
            status = 0
        else:
            status = Trainer(config, mesh, reporter, train_module_for(config, reporter)).fit()
    leave_together(device, store, reporter.rank, rendezvous.ranks)
    return status


def _evaluate(
    config: Config, mesh: Mesh, task: Evaluate | SampleRollouts | RunBenchmarks, reporter: AgentReporter
) -> None:
    """Runs an evaluation. Rank 0 sends the result to the launching process as an event."""
    from k3train.orchestrator.benchmarks.rank import run_benchmarks
    from k3train.orchestrator.evaluation import evaluate
    from k3train.posttrain.rl.evaluate import survey

    if isinstance(task, SampleRollouts):
        result = survey(config, mesh, reporter, answers=task.answers, limit=task.limit, new=task.new, done=task.done)
    elif isinstance(task, RunBenchmarks):
        result = run_benchmarks(config, mesh, reporter, task.samples)
    else:
        checkpoint = Checkpoint(locate(task.folder), task.step or 0) if task.folder else None
        result = evaluate(config, mesh, reporter, checkpoint, task.sequences)
    if reporter.rank == 0:
        reporter.record(Evaluated(result=result))
