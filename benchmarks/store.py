"""the job's store beside torch's TCPStore, each in a process of its own, with 4,096 clients on loopback"""

from __future__ import annotations

import os
import signal
import socket
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

from benchmarks.measure import report, seconds
from k3train.launch.children import require_connections
from k3train.launch.node.store import JobStore
from k3train.launch.node.store_server import fork_server
from k3train.network.addresses import LOOPBACK, listen

_CLIENTS = 4096
_TIMEOUT = timedelta(seconds=60)


def _fork_tcpstore(listener: socket.socket) -> int:
    if child := os.fork():
        return child
    try:
        _server = dist.TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())
        signal.pause()
    finally:
        os._exit(1)


def _measure(server: int, new_client: Callable[[], dist.Store]) -> dict[str, tuple[float, float]]:
    """For each piece of work, which the clients do in turn: its seconds, and the server's CPU seconds."""
    process = psutil.Process(server)
    clients: list[dist.Store] = []
    new_client().set("id", "x" * 128)

    def connect() -> None:
        for _ in range(_CLIENTS):
            clients.append(new_client())
            clients[-1].check(["id"])

    def fetch_ids() -> None:
        for client in clients * 10:
            client.get("id")

    def post_receipts() -> None:
        for client in clients:
            client.append("lines", "x" * 200)
            client.add("count", 1)
        clients[0].get("lines")

    works = {"connect": connect, "fetch ten of NCCL's ids": fetch_ids, "post a save's receipt": post_receipts}
    figures = {}
    try:
        for name, work in works.items():
            before = sum(process.cpu_times()[:2])
            figures[name] = seconds(work), sum(process.cpu_times()[:2]) - before
    finally:
        os.kill(server, signal.SIGKILL)
        os.waitpid(server, 0)
    return figures


def main(folder: Path) -> None:
    require_connections(_CLIENTS, "this benchmark", "clients")
    with listen(LOOPBACK) as listener:
        endpoint = listener.getsockname()
        server = fork_server(listener, "token")
    ours = _measure(server, lambda: JobStore(endpoint, "token", _TIMEOUT))
    with listen(LOOPBACK) as listener:
        endpoint = listener.getsockname()
        server = _fork_tcpstore(listener)
    theirs = _measure(server, lambda: dist.TCPStore(*endpoint, timeout=_TIMEOUT))
    report("seconds, and the server's CPU seconds, for all to", f"{'k3train':>16}{'TCPStore':>16}")
    for name in ours:
        report(f"    {name}", "".join(f"{figure:8.2f}" for figure in (*ours[name], *theirs[name])))
