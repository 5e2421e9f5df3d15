"""A node's part in the checks that compare nodes. Each runs in processes that are then thrown away."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from k3train.config import Config
from k3train.launch.agent.preflight import check_all_reduce
from k3train.launch.agent.tasks import Rendezvous
from k3train.orchestrator.distributed import choose_device, join, leave_together
from k3train.storage import is_there

if TYPE_CHECKING:
    from k3train.launch.agent.worker import AgentReporter

_LOOK_SECONDS = 60.0
# The bounds of the time for an exchange, which is otherwise that of a step. NCCL takes much of it to start.
_LINK_SECONDS = {"cpu": (10.0, 20.0), "cuda": (60.0, 180.0)}


def look_at_storage(paths: Sequence[str], link: AgentReporter) -> int:
    """Tells the supervisor which of the paths this node does not see."""
    if link.index == 0:
        link.expect("main", "its look at the storage", _LOOK_SECONDS)
        link.agent.send("unseen", paths=[path for path in paths if not is_there(path)])
    return 0


def exchange_with_peer(config: Config, meeting: Rendezvous, link: AgentReporter) -> int:
    """An all-reduce among all ranks of two nodes, over the network that training uses."""
    store = meeting.store(link.rank, link.token, config.parallel.timeout_seconds)
    device = choose_device(config, link.local_rank)
    least, most = _LINK_SECONDS[device.type]
    link.expect(
        "main", "an all-reduce with another node", min(max(config.resilience.hang_timeout_seconds, least), most)
    )
    join(config, device, store, link.rank, meeting.ranks)
    check_all_reduce(device, link.rank, meeting.ranks)
    leave_together(device, store, link.rank, meeting.ranks)
    return 0
