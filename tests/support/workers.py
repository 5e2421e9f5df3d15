"""One node's real ranks, forked by `LocalWorkers`, with the test in the place of the agent."""

import socket
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

from k3train import load_config
from k3train.launch.agent.context import NodeContext
from k3train.launch.agent.workers import LocalWorkers
from k3train.launch.common.messages import EventReport
from k3train.launch.common.rpc import Connection, readable


@dataclass
class Node:
    workers: LocalWorkers
    supervisor: Connection
    faults: list = field(default_factory=list)
    events: list = field(default_factory=list)


@contextmanager
def workers_of(task, ranks, folder, *settings, name="a", compile_caches=()):
    """Each rank runs ``task(reporter)``. The node's log is in `folder`."""
    ours, theirs = socket.socketpair()
    context = NodeContext(
        Connection(theirs), name, ranks, first_local_rank=0, private=True, requeues=False, compile_caches=compile_caches
    )
    config = load_config("tiny", [f"run.dir={folder}/run", *settings])
    node = Node(LocalWorkers(config, context, task, first_rank=0, attempt=1, logs=str(folder)), Connection(ours))
    try:
        yield node
    finally:
        node.workers.stop()
        ours.close()
        theirs.close()


def wait_until(node, condition):
    """Polls the ranks as an agent does, and keeps its faults and events in `node`."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, node
        readable(node.workers.sources(), 0.05)
        node.faults += node.workers.poll()
        node.events += [message.entry for message in node.supervisor.receive() if isinstance(message, EventReport)]
