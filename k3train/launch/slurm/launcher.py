"""The nodes of a submitted job. Agents start in a step that outlives the loss of any of them."""

from __future__ import annotations

import json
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

import k3train
from k3train.config import Config
from k3train.config.slurm import SlurmConfig
from k3train.errors import K3Error
from k3train.launch.common.rpc import INVITATION, Message
from k3train.launch.job_environment import JobEnvironment, are_this_machine, slurm_nodes
from k3train.launch.slurm import client, exclusion
from k3train.launch.slurm.watchdog_job import FIRST_LOOK_SECONDS, WatchdogJob
from k3train.launch.supervisor.local_launcher import LocalLauncher
from k3train.launch.supervisor.restart_policy import SlurmJobStatus
from k3train.rundir import RunDir
from k3train.storage.timeouts import in_background

_STEP = ("srun", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--overlap", "--export=ALL", "--ntasks-per-node=1")
# The code comes from the job's own copy, also in a container that has a PYTHONPATH of its own.
_CALL = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from k3train.launch.common.subprocesses import call; call(*sys.argv[2:])"
)
_LOOK_SECONDS = 10.0
_GOODBYE_SECONDS = 3.0
_TAKEN_OUT = "was taken out of the job by Slurm"


def agent_step(slurm: SlurmConfig, cpus: int) -> list[str]:
    """srun does not inherit the job's CPUs for each task."""
    options = (f"--{name}" if value is True else f"--{name}={value}" for name, value in slurm.srun_flags.items())
    return [*_STEP, "--unbuffered", f"--cpus-per-task={cpus}", *options, slurm.python or sys.executable]


def _fewest_cpus() -> int:
    """Those of the job's smallest node. An exclusive job has more than it asked for. The form is ``224(x3),192``."""
    return min(map(int, re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))), default=0)


class SlurmLauncher(LocalLauncher):
    def __init__(self, config: Config, ranks: int) -> None:
        slurm = config.slurm.resolved()
        self._run = RunDir(config.run.dir)
        self.id = os.environ["SLURM_JOB_ID"]
        self.restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self.placement = JobEnvironment("slurm", slurm.nodes * ranks, ranks, job=self.id, restarts=self.restarts)
        self.ranks = ranks
        self.needed = slurm.nodes
        self.names = slurm_nodes()
        self.private = are_this_machine(self.names)
        self._slurm = slurm
        self._cpus = int(os.environ.get("SLURM_CPUS_PER_TASK", 1))
        self._host = os.environ.get("SLURMD_NODENAME", self.names[0])
        self._processes = {}
        self._sentinel: tuple[str, subprocess.Popen[bytes]] | None = None
        self._invitation: Message | None = None
        bad = exclusion.request(self._run, slurm, os.environ.get("SLURM_JOB_PARTITION")).bad
        self._shunned = dict.fromkeys(bad, "is one of the run's bad nodes")
        self._looked_at = time.monotonic()
        self._look: Future[None] | None = None
        self._unwatched: list[str] = []  # Nodes on which a sentinel has ended.
        self._ending = False
        self._watchdog = WatchdogJob(self._run, config.slurm, self.id)
        self._watchdog_lock = threading.Lock()
        self._is_requeued = False

    def job(self) -> SlurmJobStatus:
        now = client.job_state(self.id)
        return now.fate(self.restarts) if now else SlurmJobStatus.RUNNING

    def requeue(self) -> None:
        if not self._is_requeued:
            self._is_requeued = exclusion.requeue(self._run, self._slurm, self.id, self.restarts, self._cpus)
            with self._watchdog_lock, suppress(K3Error, OSError):  # Its end would never come for a job that is held.
                self._watchdog.schedule(FIRST_LOOK_SECONDS if self._is_requeued else None)

    def arm_watchdog(self) -> None:
        def arm() -> None:
            with self._watchdog_lock, suppress(K3Error, OSError):
                if not (self._is_requeued or self._ending):
                    self._watchdog.schedule(None)

        in_background(arm)

    def state(self) -> client.JobState | None:
        return client.job_state(self.id)

    def leave(self, *, is_all_told: bool, was_preempted: bool) -> None:
        self._ending = True
        with self._watchdog_lock:
            if is_all_told:
                self._watchdog.cancel()
        # From Slurm 24.05 on, a job that has left in a preemption's grace time is requeued once more as it ends.
        if was_preempted or ((now := self.state()) and now.in_grace_time):
            with suppress(K3Error):
                client.cancel(self.id)

    def on_termination(self, job: SlurmJobStatus | None) -> None:
        """SIGKILL may come before the save ends, so the job's return is arranged first."""
        if job != SlurmJobStatus.RUNNING:
            self._ending = True
            self.requeue()

    def shunned(self) -> dict[str, str]:
        """With spares, Slurm takes a failed node out of the job and tells no one."""
        if time.monotonic() - self._looked_at > _LOOK_SECONDS and (self._look is None or self._look.done()):
            self._looked_at = time.monotonic()
            self._post_sentinel()
            self._look = in_background(self._look_for_losses) if self._slurm.spare_nodes else None
        return self._shunned

    def _look_for_losses(self) -> None:
        now = client.job_state(self.id)
        if now and now.fate(self.restarts) == SlurmJobStatus.RUNNING and (left := set(client.expand(now.nodes))):
            lost = dict.fromkeys(set(self.names) - left, _TAKEN_OUT)
            self._shunned = lost | self._shunned

    def out_of_service(self) -> frozenset[str]:
        nodes = client.nodes_in_service(os.environ.get("SLURM_JOB_PARTITION")) or {}
        return frozenset(name for name, serves in nodes.items() if not serves)

    def is_viable(self) -> bool:
        return self._shunned.get(self._host) != _TAKEN_OUT

    def _srun(self, command: Sequence[str], names: Sequence[str], *call: str) -> subprocess.Popen[bytes]:
        where = f"--nodes={len(names)}", f"--ntasks={len(names)}", f"--nodelist={','.join(names)}"
        code = str(Path(k3train.__file__).parents[1])
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, INVITATION: json.dumps(self._invitation)}
        environment.pop("SLURM_TRES_PER_TASK", None)  # srun refuses CPUs for each task that differ from the job's.
        environment.pop("SLURM_CPUS_PER_TASK", None)
        arguments = [command[0], *where, *command[1:], "-P", "-c", _CALL, code, *call]
        return subprocess.Popen(arguments, stdin=subprocess.DEVNULL, env=environment)

    def start(self, names: Sequence[str], invitation: Message, logs: Path) -> None:
        self._invitation = invitation
        if names:
            step = self._srun(agent_step(self._slurm, _fewest_cpus() or self._cpus), names, "k3train.launch.agent.main")
            self._processes |= dict.fromkeys(names, step)
        self._post_sentinel()

    def _post_sentinel(self) -> None:
        """As far from the batch host as may be, and outside any container, where it has Slurm's commands."""
        if self._sentinel and (self._sentinel[1].poll() is not None or self._sentinel[0] in self._shunned):
            self._unwatched = [*self._unwatched, self._sentinel[0]]
            self._sentinel = None
        if self._sentinel is None and self._invitation and not self._ending:
            usable = [name for name in self.names if name not in self._shunned] or [self._host]
            name = min(reversed(usable), key=lambda name: self._unwatched.count(name) + 1.5 * (name == self._host))
            call = "k3train.launch.slurm.supervisor_monitor", str(self._run), self._host, str(self._cpus)
            self._sentinel = name, self._srun([*_STEP, "--cpus-per-task=1", sys.executable], [name], *call)

    def may_start_again(self, name: str, *, silent: bool) -> bool:
        """A silent agent may wake up, and its ranks still hold the GPUs."""
        if self._sentinel and self._sentinel[0] == name:
            self._unwatched = [*self._unwatched, name]
            self._sentinel = None
            self._post_sentinel()
        return not silent

    def close(self, *, wait: bool) -> None:
        """Slurm ends whatever is left when the job does."""
        deadline = time.monotonic() + _GOODBYE_SECONDS * (wait and not self._ending)
        for step in set(self._processes.values()):
            with suppress(subprocess.TimeoutExpired):
                step.wait(max(0, deadline - time.monotonic()))
