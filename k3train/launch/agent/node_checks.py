"""The ranks' side of the checks that compare nodes (see `supervisor.node_checks`). They run in throwaway processes."""

from __future__ import annotations

from collections.abc import Sequence

from k3train.config import Config
from k3train.launch.agent.preflight import check_all_reduce
from k3train.launch.agent.tasks import Rendezvous
from k3train.launch.agent.worker import AgentReporter
from k3train.launch.common.messages import MissingPaths
from k3train.orchestrator.distributed import choose_device, join, leave_together
from k3train.storage import is_visible

_STORAGE_SECONDS = 60.0
# The all-reduce between two nodes gets the hang timeout, clamped to this range. NCCL needs much of that time to start.
_LINK_SECONDS = {"cpu": (10.0, 20.0), "cuda": (60.0, 180.0)}


def report_missing_paths(paths: Sequence[str], reporter: AgentReporter) -> int:
    """Tells the supervisor which of the paths this node does not see."""
    if reporter.index == 0:
        reporter.set_deadline("main", "its look at the storage", _STORAGE_SECONDS)
        reporter.agent.send(MissingPaths([path for path in paths if not is_visible(path)]))
    return 0


def exchange_with_peer(config: Config, rendezvous: Rendezvous, reporter: AgentReporter) -> int:
    """Runs an all-reduce among all ranks of two nodes, over the network that training uses."""
    store = rendezvous.store(reporter.rank, reporter.token, config.parallel.timeout_seconds)
    device = choose_device(config, reporter.local_rank)
    least, most = _LINK_SECONDS[device.type]
    reporter.set_deadline(
        "main", "an all-reduce with another node", min(max(config.resilience.hang_timeout_seconds, least), most)
    )
    join(config, device, store, reporter.rank, rendezvous.ranks)
    check_all_reduce(device, reporter.rank, rendezvous.ranks)
    leave_together(device, store, reporter.rank, rendezvous.ranks)
    return 0
