"""Starts the agents of a submitted job with srun, and requeues the job and manages its watchdog for the supervisor.

The supervisor runs in the batch script, on the *batch host*. Two things guard against its death. The *monitor* is a
step of the same job, on another node if possible (see `supervisor_monitor`). The *watchdog* is a small Slurm job of its
own that outlives this one (see `watchdog_job`).
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from k3train.config import Config
from k3train.config.slurm import SlurmConfig
from k3train.errors import K3Error
from k3train.launch.common.rpc import SUPERVISOR_VARIABLE, SupervisorAddress
from k3train.launch.job_environment import JobEnvironment, are_this_machine, slurm_nodes
from k3train.launch.slurm import client, exclusion
from k3train.launch.slurm.client import SlurmJobStatus
from k3train.launch.slurm.code_snapshot import CodeSnapshot
from k3train.launch.slurm.resources import node_gpus
from k3train.launch.slurm.watchdog_job import FIRST_LOOK_SECONDS, WatchdogJob
from k3train.launch.supervisor.local_launcher import LocalLauncher
from k3train.rundir import RunDir
from k3train.storage.timeouts import in_background

# With these options a step outlives the loss of any of its nodes or tasks.
_STEP = ("srun", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--overlap", "--export=ALL", "--ntasks-per-node=1")
# The code comes from the job's own copy, also in a container that has a PYTHONPATH of its own.
_CALL = (
    "import sys; sys.path[:0] = sys.argv[1].split(':'); "
    "from k3train.launch.common.subprocesses import call; call(*sys.argv[2:])"
)
_CHECK_SECONDS = 10.0
_EXIT_SECONDS = 3.0
_TAKEN_OUT = "was taken out of the job by Slurm"


def agent_step(slurm: SlurmConfig, cpus: int) -> list[str]:
    """Returns the srun command that starts agents, up to and including the interpreter.

    It names the `cpus` of each task, because srun does not inherit the job's.
    """
    options = (f"--{name}" if value is True else f"--{name}={value}" for name, value in slurm.srun_flags.items())
    return [*_STEP, "--unbuffered", f"--cpus-per-task={cpus}", *options, slurm.python or sys.executable]


def _fewest_cpus() -> int:
    """Returns the CPUs of the job's smallest node, or 0 if unknown. An exclusive job has more than it asked for.

    Slurm gives them in the form ``224(x3),192``.
    """
    return min(map(int, re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))), default=0)


class _Monitor(NamedTuple):
    """The step that runs `supervisor_monitor`."""

    node: str
    step: subprocess.Popen[bytes]


class SlurmLauncher(LocalLauncher):
    """The launcher inside a submitted job, with `ranks` ranks on each node. `LocalLauncher` describes the methods."""

    def __init__(self, config: Config, ranks: int) -> None:
        slurm = config.slurm.resolved()
        self._run = RunDir(config.run.dir)
        self.id = os.environ["SLURM_JOB_ID"]
        self.restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self.job_env = JobEnvironment("slurm", slurm.nodes * ranks, ranks, job=self.id, restarts=self.restarts)
        self.ranks = ranks
        self.needed = slurm.nodes
        self.names = slurm_nodes()
        self.private = are_this_machine(self.names)
        self.engine_gpus = node_gpus(config)
        self._slurm = exclusion.whole_job(config).resolved()
        self._cpus = int(os.environ.get("SLURM_CPUS_PER_TASK", 1))
        self._batch_host = os.environ.get("SLURMD_NODENAME", self.names[0])
        self._processes = {}
        self._monitor: _Monitor | None = None
        self._address: SupervisorAddress | None = None
        bad = exclusion.request(self._run, self._slurm, os.environ.get("SLURM_JOB_PARTITION")).bad
        self._unusable = dict.fromkeys(bad, "is one of the run's bad nodes")
        self._checked_at = time.monotonic()
        self._check: Future[None] | None = None
        self._failed_monitor_nodes: list[str] = []  # Nodes on which a monitor has ended.
        self._is_ending = False
        self._watchdog = WatchdogJob(self._run, config.slurm, self.id)
        self._watchdog_lock = threading.Lock()
        self._is_requeued = False

    def job_status(self) -> SlurmJobStatus:
        now = client.job_state(self.id)
        return now.fate(self.restarts) if now else SlurmJobStatus.RUNNING

    def requeue(self) -> None:
        if not self._is_requeued:
            self._is_requeued = exclusion.requeue(self._run, self._slurm, self.id, self.restarts, self._cpus)
            # The watchdog now starts after a delay and not at the job's end, which never comes if Slurm holds the job.
            with self._watchdog_lock, suppress(K3Error, OSError):
                self._watchdog.schedule(FIRST_LOOK_SECONDS if self._is_requeued else None)

    def arm_watchdog(self) -> None:
        def arm() -> None:
            with self._watchdog_lock, suppress(K3Error, OSError):
                if not (self._is_requeued or self._is_ending):
                    self._watchdog.schedule(None)

        in_background(arm)

    def job_state(self) -> client.JobState | None:
        return client.job_state(self.id)

    def leave(self, *, is_end_reported: bool, was_preempted: bool) -> None:
        self._is_ending = True
        with self._watchdog_lock:
            if is_end_reported:
                self._watchdog.cancel()
        # From Slurm 24.05 on, a job that has left in a preemption's grace time is requeued once more as it ends. The
        # run is over, so the job cancels itself to prevent that.
        state = None if was_preempted else self.job_state()
        if was_preempted or (state and state.in_grace_time):
            with suppress(K3Error):
                client.cancel(self.id)

    def on_termination(self, job: SlurmJobStatus | None) -> None:
        """Requeues a job that Slurm is ending, without waiting for the save, since SIGKILL may come first."""
        if job != SlurmJobStatus.RUNNING:
            self._is_ending = True
            self.requeue()

    def unusable_nodes(self) -> dict[str, str]:
        """Returns the run's bad nodes, and those that Slurm has taken out of the job.

        In a job with spares, Slurm takes a failed node out and tells no one, so a background thread asks from time to
        time.
        """
        if time.monotonic() - self._checked_at > _CHECK_SECONDS and (self._check is None or self._check.done()):
            self._checked_at = time.monotonic()
            self._ensure_monitor()
            self._check = in_background(self._find_removed_nodes) if self._slurm.spare_nodes else None
        return self._unusable

    def _find_removed_nodes(self) -> None:
        now = client.job_state(self.id)
        if now is None or now.fate(self.restarts) != SlurmJobStatus.RUNNING:
            return
        if left := set(client.expand(now.nodes)):
            lost = dict.fromkeys(set(self.names) - left, _TAKEN_OUT)
            self._unusable = lost | self._unusable

    def out_of_service(self) -> frozenset[str]:
        nodes = client.nodes_in_service(os.environ.get("SLURM_JOB_PARTITION")) or {}
        return frozenset(name for name, serves in nodes.items() if not serves)

    def is_viable(self) -> bool:
        return self._unusable.get(self._batch_host) != _TAKEN_OUT

    def _srun(self, command: Sequence[str], names: Sequence[str], *call: str) -> subprocess.Popen[bytes]:
        """Starts a step with one task on each node. `call` is a module, and the arguments of its ``main``."""
        where = f"--nodes={len(names)}", f"--ntasks={len(names)}", f"--nodelist={','.join(names)}"
        code = CodeSnapshot.running().python_path()
        assert self._address is not None
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, SUPERVISOR_VARIABLE: self._address.to_json()}
        environment.pop("SLURM_TRES_PER_TASK", None)  # srun refuses CPUs for each task that differ from the job's.
        environment.pop("SLURM_CPUS_PER_TASK", None)
        arguments = [command[0], *where, *command[1:], "-P", "-c", _CALL, code, *call]
        return subprocess.Popen(arguments, stdin=subprocess.DEVNULL, env=environment)

    def start(self, names: Sequence[str], address: SupervisorAddress, logs: Path) -> None:
        self._address = address
        if names:
            step = self._srun(agent_step(self._slurm, _fewest_cpus() or self._cpus), names, "k3train.launch.agent.main")
            self._processes |= dict.fromkeys(names, step)
        self._ensure_monitor()

    def start_engine_agents(
        self, start: int, nodes: Sequence[str], address: SupervisorAddress
    ) -> subprocess.Popen[bytes]:
        step = agent_step(self._slurm, _fewest_cpus() or self._cpus)
        return self._srun(step, nodes, "k3train.launch.engines.agent", str(start))

    def kill_engine_agents(self, process: subprocess.Popen[bytes]) -> None:
        process.terminate()  # At this signal, srun has Slurm kill all processes of its step.

    def _ensure_monitor(self) -> None:
        """Starts the supervisor's monitor, unless one is running on a usable node.

        It runs as far from the batch host as possible, and outside any container, where it has Slurm's commands.
        """
        if self._monitor and (self._monitor.step.poll() is not None or self._monitor.node in self._unusable):
            self._failed_monitor_nodes.append(self._monitor.node)
            self._monitor = None
        if self._monitor is None and self._address and not self._is_ending:
            usable = [name for name in self.names if name not in self._unusable] or [self._batch_host]
            name = min(reversed(usable), key=self._monitor_penalty)
            call = "k3train.launch.slurm.supervisor_monitor", str(self._run), self._batch_host, str(self._cpus)
            self._monitor = _Monitor(name, self._srun([*_STEP, "--cpus-per-task=1", sys.executable], [name], *call))

    def _monitor_penalty(self, node: str) -> float:
        """Ranks a node as the monitor's place. The batch host is chosen only once it has failed twice on all others."""
        failures = self._failed_monitor_nodes.count(node)
        return failures + 1.5 if node == self._batch_host else failures

    def may_start_again(self, name: str, *, silent: bool) -> bool:
        """Allows it unless the agent is only `silent`: it may wake up, and its ranks still hold the GPUs."""
        if self._monitor and self._monitor.node == name:
            self._failed_monitor_nodes.append(name)
            self._monitor = None
            self._ensure_monitor()
        return not silent

    def close(self, *, wait: bool) -> None:
        """Gives the agents a moment to exit. Slurm ends whatever is left when the job ends."""
        deadline = time.monotonic() + (_EXIT_SECONDS if wait and not self._is_ending else 0)
        for step in set(self._processes.values()):
            with suppress(subprocess.TimeoutExpired):
                step.wait(max(0, deadline - time.monotonic()))
