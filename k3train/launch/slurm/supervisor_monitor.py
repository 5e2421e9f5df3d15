"""Watches the supervisor from another node, and requeues the job if the supervisor dies without recording its end.

The supervisor runs in the batch script, on the job's *batch host*. Slurm does not requeue the job by itself: with spare
nodes, a job whose batch host has died stays RUNNING with nothing in it, and a batch script that is killed leaves it
FAILED. The monitor also requeues the job if only the batch host has lost the run directory.
"""

from __future__ import annotations

import itertools
import math
import os
import subprocess
import time
from collections.abc import Callable

from k3train.config import Config
from k3train.launch.common.messages import RunDirMissing, Shutdown
from k3train.launch.common.rpc import HEARTBEAT_SECONDS, MONITOR_PREFIX, Connection, SupervisorAddress, try_reconnect
from k3train.launch.common.subprocesses import handle_stop_signals
from k3train.launch.slurm import client, exclusion
from k3train.launch.slurm.client import SlurmJobStatus
from k3train.launch.slurm.watchdog_job import FIRST_LOOK_SECONDS, WatchdogJob
from k3train.rundir import RunDir
from k3train.rundir.bad_nodes import record_bad_node
from k3train.rundir.lease import latest_attempt

_PROBE_SECONDS = 30
_ASK_SECONDS = 5


class _MountComparison:
    """Distinguishes a batch host that has lost its mount from a general outage that ends on one node before another."""

    def __init__(self, run: RunDir, seconds: float) -> None:
        self._run = run
        self._seconds = seconds
        self._seen_since = -math.inf
        self._asked_at = -math.inf

    def blames_the_batch_host(self) -> bool:
        """Whether this node has seen the run directory for `seconds` on end, while the batch host has not.

        Call it each time that the supervisor reports the directory missing.
        """
        is_mounted = self._run.is_mounted()
        now = time.monotonic()
        # The count starts over if this node lacks the directory too, or if the supervisor's reports have paused.
        if not is_mounted or now - self._asked_at > _ASK_SECONDS:
            self._seen_since = now
        self._asked_at = now
        return now - self._seen_since > self._seconds


def main(path: str, batch_host: str, cpus: str) -> int:
    """Watches the supervisor until the job ends. `path` is the run directory, and `cpus` are those of a node."""
    handle_stop_signals(lambda _: None)
    run = RunDir(path)
    job = os.environ["SLURM_JOB_ID"]
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    config = run.config()
    address = SupervisorAddress.pop_from_environment()
    names = (f"{MONITOR_PREFIX}{os.environ['SLURM_STEP_ID']}.{number}" for number in itertools.count())
    supervisor: Connection | None = Connection.to_supervisor(next(names), address)
    comparison = _MountComparison(run, config.resilience.lost_mount_seconds)
    fault = None
    while supervisor and not fault:
        for message in supervisor.receive(HEARTBEAT_SECONDS):
            if isinstance(message, Shutdown):
                return 0
            if isinstance(message, RunDirMissing) and comparison.blames_the_batch_host():
                fault = f"{batch_host} does not see {run}, which other nodes do. It may have lost a mount"
        supervisor.heartbeat()
        if supervisor.closed:
            supervisor = _reconnect(run, config, batch_host, job, restarts, lambda: try_reconnect(next(names), address))
    last = latest_attempt(run)
    if last and (last.job, last.restarts) == (job, restarts) and last.state in ("finished", "stopped", "failed"):
        return 0  # The supervisor ended properly, and only its `Shutdown` was lost.
    if not fault and _is_dead(batch_host, job, restarts):
        fault = f"{batch_host} was lost while it was the batch host"
    if fault:
        record_bad_node(run, batch_host, fault)
    # If Slurm has taken the batch host out of a job with spares, that host still holds the job's remains, and would
    # refuse to start it again.
    slurm = exclusion.whole_job(config)
    avoid = batch_host if slurm.spare_nodes else None
    if exclusion.requeue(run, slurm, job, restarts, int(cpus), avoid, even_if_failed=True):
        WatchdogJob(run, config.slurm, job).schedule(FIRST_LOOK_SECONDS)
    return 0


def _reconnect(
    run: RunDir, config: Config, host: str, job: str, restarts: int, connect: Callable[[], Connection | None]
) -> Connection | None:
    """Returns a new connection to a supervisor that was only cut off, or None for one that is gone.

    While its heartbeat in the run directory goes on, this keeps trying past the timeout, since the cut may be at this
    end.
    """
    deadline = time.monotonic() + config.resilience.link_timeout_seconds
    asked_at = 0.0
    while True:
        try:
            if connection := connect():
                time.sleep(HEARTBEAT_SECONDS)  # In case it hangs up at once.
                return connection
        except ConnectionRefusedError:
            return None
        if time.monotonic() - asked_at > _ASK_SECONDS:
            asked_at = time.monotonic()
            now = client.job_state(job)
            if now and (now.fate(restarts) != SlurmJobStatus.RUNNING or _is_out_of_service(host, now)):
                return None
            if time.monotonic() > deadline:
                attempt = latest_attempt(run)
                if not (attempt and attempt.is_live()):
                    return None


def _is_out_of_service(host: str, now: client.JobState | None) -> bool:
    return not (client.nodes_in_service(now.partition if now else None) or {}).get(host, True)


def _is_dead(host: str, job: str, restarts: int) -> bool:
    """Whether the host is dead: Slurm has it out of service, or the job runs and nothing can be started there."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_") or k == "SLURM_CONF"}
    command = ["srun", f"--jobid={job}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={host}", "true"]
    probe = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)
    deadline = time.monotonic() + _PROBE_SECONDS
    try:
        while (status := probe.poll()) != 0:
            now = client.job_state(job)
            if _is_out_of_service(host, now):
                return True
            if now and now.fate(restarts) != SlurmJobStatus.RUNNING:
                return False
            if status is not None or time.monotonic() > deadline:
                return True
            time.sleep(0.5)
        return False
    finally:
        probe.kill()
