"""The state that an agent shares with the ranks that it forks."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from k3train.launch.common.rpc import Connection
from k3train.launch.job_environment import Route, route_in
from k3train.network.addresses import LOOPBACK
from k3train.network.handshake import new_token


@dataclass
class NodeContext:
    """An agent's node, its part of the job, and its connection to the supervisor."""

    supervisor: Connection
    node: str
    ranks: int  # How many this agent runs.
    first_local_rank: int  # Not 0 under torchrun or srun, where one machine has an agent for each rank.
    private: bool  # Whether the whole job is on this machine, and listens on loopback only.
    requeues: bool  # Whether k3train submitted the job, so that a stop signal is followed by another start.
    signals: list[int] = field(default_factory=list)  # The stop signals so far. The signal handler appends to it.
    compile_caches: list[Path] = field(default_factory=list)  # The folders that k3train chose, and so may clear.
    address: str = LOOPBACK  # Where the other nodes reach this one. It listens on no other address.
    token: str = field(default_factory=new_token, repr=False)  # The secret that guards k3train's own ports.

    @property
    def route(self) -> Route:
        """The network switches above this node, from the top down. The supervisor orders the nodes by them.

        In a job that k3train did not submit it is just the machine's name, so that under torchrun or srun the agents of
        one machine get neighbouring ranks.
        """
        return route_in(os.environ) if self.requeues else (self.node,)
