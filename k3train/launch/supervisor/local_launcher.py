"""Where agents run, and how one is started there."""

from __future__ import annotations

import json
import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from k3train.launch.common.rpc import INVITATION, Message
from k3train.launch.common.subprocesses import spawn
from k3train.launch.job_environment import JobEnvironment, slurm_nodes
from k3train.launch.slurm.client import JobState
from k3train.launch.supervisor.restart_policy import SlurmJobStatus

_GOODBYE_SECONDS = 5


def start_agent(invitation: Message, placement: JobEnvironment, log: Path | None) -> subprocess.Popen[bytes]:
    """On this machine."""
    seat = {"name": placement.name, "local_rank": placement.local_rank, "ranks_on_node": placement.ranks_on_node}
    environment = {"PYTHONUNBUFFERED": "1", **os.environ, INVITATION: json.dumps(invitation | seat)}
    with ExitStack() as stack:
        output = None
        with suppress(OSError):
            output = stack.enter_context(open(log, "ab")) if log else None
        return spawn(
            "k3train.launch.agent.main", [], stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        )


def log_file(logs: Path) -> Path:
    """One for each node."""
    with suppress(OSError):
        logs.mkdir(parents=True, exist_ok=True)
    return logs / f"{socket.gethostname()}.log"


class LocalLauncher:
    """This machine. Under torchrun or srun, the other agents come by themselves or not at all."""

    def __init__(self, placement: JobEnvironment) -> None:
        self.placement = placement
        self.ranks = placement.ranks
        self.needed = placement.world_size // placement.ranks
        self.names = [placement.name_of(index) for index in range(self.needed)]  # In the order of their ranks.
        self.private = placement.stays_on_this_machine()
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def known_hosts(self) -> list[str]:
        """Some of the job's machines, this one among them. The route to them gives the supervisor's address."""
        if self.placement.kind == "slurm":
            return [socket.gethostname(), *slurm_nodes()[:2]]
        return [host for host in (self.placement.master, socket.gethostname()) if host]

    def job(self) -> SlurmJobStatus | None:
        """Nothing, unless k3train submitted the job."""
        return None

    def state(self) -> JobState | None:
        """All that Slurm says of a job that k3train submitted."""
        return None

    def requeue(self) -> None:
        """Raises `K3Error` if Slurm refuses, or does not answer."""

    def arm_watchdog(self) -> None:
        """Has the job's watchdog wait for the job's end, off the run's bad nodes."""

    def leave(self, *, is_all_told: bool, was_preempted: bool) -> None:
        """The last call of a job that is not to start again. Unless `is_all_told`, its watchdog tries once more."""

    def on_termination(self, job: SlurmJobStatus | None) -> None:
        """At SIGTERM."""

    def out_of_service(self) -> frozenset[str]:
        return frozenset()

    def is_viable(self) -> bool:
        return True

    def shunned(self) -> dict[str, str]:
        """The nodes that must not be used, each with the reason. Asked often."""
        return {}

    def start(self, names: Sequence[str], invitation: Message, logs: Path) -> None:
        if (own := self.placement.name) in names:
            self._processes[own] = start_agent(invitation, self.placement, log_file(logs))

    def may_start_again(self, name: str, *, silent: bool) -> bool:
        """After its agent has gone or fallen `silent`, and been ended if that is possible."""
        if process := self._processes.get(name):
            process.kill()
            process.wait()
        return process is not None

    def exit_status(self, name: str) -> int | None:
        """Of the process that started the agent, if that has ended."""
        return self._processes[name].poll() if name in self._processes else None

    def close(self, *, wait: bool) -> None:
        """An agent that is still loading would not hear the goodbye for seconds."""
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GOODBYE_SECONDS * wait)
            process.kill()
            process.wait()
