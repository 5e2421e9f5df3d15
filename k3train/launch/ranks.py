"""Starts this launcher's ranks as a process of their own, and waits for them. The launcher never loads torch."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from k3train.config import Config
from k3train.config.saving import as_dict
from k3train.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_STOPPED, InputError, K3Error
from k3train.launch.children import spawn
from k3train.launch.node import killed_by
from k3train.launch.placement import Placement
from k3train.rundir.failures import first_failure, report_failure


def log_file(logs: Path) -> Path:
    """One for each node."""
    logs.mkdir(parents=True, exist_ok=True)
    return logs / f"{socket.gethostname()}.log"


class Ranks:
    def __init__(
        self,
        config: Config,
        placement: Placement,
        meeting: dict[str, Any],
        listener: socket.socket | None,
        logs: Path,
        evaluate: dict[str, Any] | None = None,
    ) -> None:
        self._placement, self._logs = placement, logs
        defaults = {"OMP_NUM_THREADS": str(placement.threads_per_rank()), "PYTHONUNBUFFERED": "1"}
        if placement.stays_on_this_machine():
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            defaults |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        descriptors = [listener.fileno()] if listener else []
        with open(log_file(logs), "ab") as log:
            self._process = spawn(
                "k3train.launch.node",
                [],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=defaults | dict(os.environ),
                pass_fds=descriptors,
            )
        order = {"config": as_dict(config), "placement": asdict(placement), "logs": str(logs), "evaluate": evaluate}
        assert self._process.stdin is not None
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(json.dumps(order | meeting | {"listener": listener and listener.fileno()}).encode())

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def wait(self) -> int:
        """0 or 75. Anything else is raised, as the first error that any node has recorded."""
        try:
            status = self._process.wait()
        finally:
            self._process.kill()
        if status in (0, EXIT_STOPPED):
            return status
        ending = killed_by(status) if status < 0 else f"exited with status {status}"
        report_failure(self._logs, self._placement.first_rank, ending, EXIT_FAILED, explained=False)
        failure = first_failure(self._logs)
        if failure and failure.explained:
            raise (InputError if failure.exit_code == EXIT_BAD_INPUT else K3Error)(str(failure))
        raise K3Error(f"{failure or ending}. The logs are in {self._logs}")
