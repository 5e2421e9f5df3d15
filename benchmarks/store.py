"""the job's store, with 4,096 clients on loopback that take turns"""

from __future__ import annotations

import os
import signal
from datetime import timedelta
from pathlib import Path

import psutil

from benchmarks.measure import report, seconds
from k3train.launch.agent.store_client import JobStore
from k3train.launch.agent.store_server import fork_server
from k3train.launch.common.subprocesses import require_connections
from k3train.network.addresses import LOOPBACK, listen

_CLIENTS = 4096


def main(folder: Path) -> None:
    require_connections(_CLIENTS, "this benchmark", "clients")
    with listen(LOOPBACK) as listener:
        endpoint = listener.getsockname()
        server = psutil.Process(fork_server(listener, "token"))
    clients = [JobStore(endpoint, "token", timedelta(seconds=60)) for _ in range(_CLIENTS)]
    clients[0].set("id", "x" * 128)

    def connect() -> None:
        for client in clients:
            client.check(["id"])

    def fetch_ids() -> None:
        for client in clients * 10:
            client.get("id")

    def post_receipts() -> None:
        for client in clients:
            client.append("lines", "x" * 200)
            client.add("count", 1)
        clients[0].get("lines")

    works = {"connect": connect, "fetch ten of NCCL's ids": fetch_ids, "post a save's receipt": post_receipts}
    try:
        for name, work in works.items():
            before = sum(server.cpu_times()[:2])
            elapsed = seconds(work)
            used = sum(server.cpu_times()[:2]) - before
            report(f"for all to {name}", f"{elapsed:.2f} s, with {used:.2f} s of the server's CPU")
    finally:
        server.send_signal(signal.SIGKILL)
        os.waitpid(server.pid, 0)
