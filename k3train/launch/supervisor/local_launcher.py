"""Starts an agent on this machine: for ``k3 train``, or for one task of torchrun or srun.

An *agent* is the process that forks a node's ranks at the supervisor's command. The *watchdog*, which only a submitted
job has, is a small second Slurm job that outlives the run's own.
"""

from __future__ import annotations

import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from k3train.errors import EXIT_STOPPED, K3Error
from k3train.launch.common.rpc import SUPERVISOR_VARIABLE, SupervisorAddress
from k3train.launch.common.subprocesses import on_stop_signal, spawn
from k3train.launch.job_environment import AddressFile, JobEnvironment, slurm_nodes
from k3train.launch.slurm.client import JobState, SlurmJobStatus

_EXIT_SECONDS = 5


def start_agent(address: SupervisorAddress, job_env: JobEnvironment, log: Path | None) -> subprocess.Popen[bytes]:
    """Starts an agent on this machine, with its output in `log` if that can be opened."""
    arguments = [job_env.name, str(job_env.local_rank), str(job_env.ranks_on_node)]
    environment = {"PYTHONUNBUFFERED": "1", **os.environ, SUPERVISOR_VARIABLE: address.to_json()}
    with ExitStack() as stack:
        output = None
        with suppress(OSError):
            output = stack.enter_context(open(log, "ab")) if log else None
        return spawn(
            "k3train.launch.agent.main",
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
        )


def follow(job_env: JobEnvironment, folder: Path, timeout: float) -> str:
    """Runs a task of torchrun or srun other than the first: one agent, under the first task's supervisor.

    It waits up to `timeout` for the supervisor's `AddressFile` in `folder`. Returns "finished" or "stopped".
    """
    agent = start_agent(AddressFile(job_env, folder).read(timeout), job_env, None)
    try:
        with on_stop_signal(agent.send_signal):
            status = agent.wait()
    finally:
        agent.kill()
    if status not in (0, EXIT_STOPPED):
        raise K3Error(f"rank {job_env.rank} ends with the job. Rank 0 has the reason.")
    return "stopped" if status else "finished"


def log_file(logs: Path) -> Path:
    """Returns this node's log file in an attempt's log folder, and makes the folder if it can."""
    with suppress(OSError):
        logs.mkdir(parents=True, exist_ok=True)
    return logs / f"{socket.gethostname()}.log"


class LocalLauncher:
    """The supervisor's interface to where its agents run. This one starts a single agent, on this machine.

    Under torchrun or srun the other agents are started by their own tasks (see `follow`), and cannot be started again.
    The methods about the Slurm job do nothing here. `SlurmLauncher` implements them.
    """

    def __init__(self, job_env: JobEnvironment) -> None:
        self.job_env = job_env
        self.ranks = job_env.ranks  # Of each agent.
        self.needed = job_env.world_size // job_env.ranks  # The agents that train. Any others are spares.
        self.names = [job_env.name_of(index) for index in range(self.needed)]  # In the order of their ranks.
        self.private = job_env.stays_on_this_machine()
        self.engine_gpus = 0  # Of a node, if engines have nodes of their own.
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def known_hosts(self) -> list[str]:
        """Returns some of the job's machines. The route to them decides which address the supervisor listens on."""
        if self.job_env.kind == "slurm":
            return [socket.gethostname(), *slurm_nodes()[:2]]
        return [host for host in (self.job_env.master, socket.gethostname()) if host]

    def job_status(self) -> SlurmJobStatus | None:
        """Returns what Slurm is doing with the job, or None unless k3train submitted it."""
        return None

    def job_state(self) -> JobState | None:
        """Returns all that Slurm says of the job, or None if it does not answer or k3train did not submit it."""
        return None

    def requeue(self) -> None:
        """Puts the job back into the queue. Raises `K3Error` if Slurm refuses, or does not answer."""

    def arm_watchdog(self) -> None:
        """Has the job's watchdog wait for the job's end, and keeps it off the run's bad nodes."""

    def leave(self, *, is_end_reported: bool, was_preempted: bool) -> None:
        """Cleans up after a job that will not start again.

        Unless `is_end_reported` to MLflow and the webhook, the watchdog stays in the queue to try once more.
        """

    def on_termination(self, job: SlurmJobStatus | None) -> None:
        """Called at SIGTERM, with what Slurm is doing with the job."""

    def out_of_service(self) -> frozenset[str]:
        """Returns the nodes that Slurm has down or drained."""
        return frozenset()

    def is_viable(self) -> bool:
        """Whether the job can go on at all, which it cannot without its batch host."""
        return True

    def unusable_nodes(self) -> dict[str, str]:
        """Returns the nodes that must not be used, each with the reason. It is called often, and must not block."""
        return {}

    def start(self, names: Sequence[str], address: SupervisorAddress, logs: Path) -> None:
        """Starts an agent on each of these nodes, without waiting for it."""
        own = self.job_env.name
        if own in names:
            self._processes[own] = start_agent(address, self.job_env, log_file(logs))

    def start_engine_agents(
        self, start: int, nodes: Sequence[str], address: SupervisorAddress
    ) -> subprocess.Popen[bytes]:
        """Starts an engine agent on each node of a replica, for its start of that number."""
        environment = {**os.environ, SUPERVISOR_VARIABLE: address.to_json()}
        return spawn("k3train.launch.engines.agent", [str(start), *nodes], stdin=subprocess.DEVNULL, env=environment)

    def kill_engine_agents(self, process: subprocess.Popen[bytes]) -> None:
        """Kills what `start_engine_agents` has started, if it still runs. The servers die with their agents."""
        process.kill()
        process.wait()

    def may_start_again(self, name: str, *, silent: bool) -> bool:
        """Kills an agent that has gone or fallen `silent`, if possible, and returns whether another may be started."""
        if process := self._processes.get(name):
            process.kill()
            process.wait()
        return process is not None

    def exit_status(self, name: str) -> int | None:
        """Returns the exit status of the process that started the agent, or None while that runs."""
        return self._processes[name].poll() if name in self._processes else None

    def close(self, *, wait: bool) -> None:
        """Ends the agents.

        With `wait` they get a moment to exit by themselves, which is of no use to an agent that is still loading.
        """
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS if wait else 0)
            process.kill()
            process.wait()
