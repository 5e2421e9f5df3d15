"""Watches the supervisor from another node, and requeues the job if that goes without a word.

Slurm does not: with spares, a job whose batch host has died stays RUNNING with nothing in it, and a batch script that
is killed leaves it FAILED. It also acts for a supervisor that has lost the run directory.
"""

from __future__ import annotations

import itertools
import math
import os
import subprocess
import time
from collections.abc import Callable

from k3train.config import Config
from k3train.launch.common.rpc import HEARTBEAT_SECONDS, SENTINEL, Connection, dial, invitation
from k3train.launch.common.subprocesses import handle_stop_signals
from k3train.launch.slurm import client, exclusion
from k3train.launch.slurm.watchdog_job import FIRST_LOOK_SECONDS, WatchdogJob
from k3train.launch.supervisor.restart_policy import SlurmJobStatus
from k3train.rundir import RunDir
from k3train.rundir.bad_nodes import record_bad_node
from k3train.rundir.lease import latest_attempt

_PROBE_SECONDS = 30
_ASK_SECONDS = 5


class _MountComparison:
    """Tells a batch host that has lost the run directory from an outage that ends on one node before another."""

    def __init__(self, run: RunDir, seconds: float) -> None:
        self._run = run
        self._seconds = seconds
        self._seen_since = self._asked_at = -math.inf

    def blames_the_batch_host(self) -> bool:
        """Called while the supervisor says that it lacks the directory. True once this node has seen it for long."""
        is_mounted = self._run.is_mounted()
        now = time.monotonic()
        if not is_mounted or now - self._asked_at > _ASK_SECONDS:
            self._seen_since = now
        self._asked_at = now
        return now - self._seen_since > self._seconds


def main(path: str, batch_host: str, cpus: str) -> int:
    handle_stop_signals(lambda _: None)
    run = RunDir(path)
    job = os.environ["SLURM_JOB_ID"]
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    config = run.config()
    invited = invitation()
    names = (f"{SENTINEL} {os.environ['SLURM_STEP_ID']}.{number}" for number in itertools.count())
    supervisor: Connection | None = Connection.to_supervisor(next(names), invited)
    comparison = _MountComparison(run, config.resilience.lost_mount_seconds)
    fault = None
    while supervisor and not fault:
        for message in supervisor.receive(HEARTBEAT_SECONDS):
            if message["type"] == "end":
                return 0
            if message["type"] == "unmounted" and comparison.blames_the_batch_host():
                fault = f"{batch_host} does not see {run}, which other nodes do. It may have lost a mount"
        supervisor.beat()
        if supervisor.closed:
            supervisor = _find_again(run, config, batch_host, job, restarts, lambda: dial(next(names), invited))
    last = latest_attempt(run)
    if last and (last.job, last.restarts) == (job, restarts) and last.state in ("finished", "stopped", "failed"):
        return 0  # The supervisor's last word was lost.
    if not fault and _is_dead(batch_host, job, restarts):
        fault = f"{batch_host} was lost while it was the batch host"
    if fault:
        record_bad_node(run, batch_host, fault)
    # If Slurm has taken the batch host out of a job with spares, that still holds the job's remains, and would refuse
    # the job's return.
    avoid = batch_host if config.slurm.spare_nodes else None
    if exclusion.requeue(run, config.slurm, job, restarts, int(cpus), avoid, even_if_failed=True):
        WatchdogJob(run, config.slurm, job).schedule(FIRST_LOOK_SECONDS)
    return 0


def _find_again(
    run: RunDir, config: Config, host: str, job: str, restarts: int, call: Callable[[], Connection | None]
) -> Connection | None:
    """A new channel to a supervisor that was only cut off, or None for one that is gone.

    One whose heartbeat goes on is left to decide for itself: the cut may be at this end.
    """
    deadline = time.monotonic() + config.resilience.link_timeout_seconds
    asked_at = 0.0
    while True:
        try:
            if channel := call():
                time.sleep(HEARTBEAT_SECONDS)  # In case it hangs up at once.
                return channel
        except ConnectionRefusedError:
            return None
        if time.monotonic() - asked_at > _ASK_SECONDS:
            asked_at = time.monotonic()
            now = client.job_state(job)
            if now and (now.fate(restarts) != SlurmJobStatus.RUNNING or _is_out_of_service(host, now)):
                return None
            if time.monotonic() > deadline and not ((attempt := latest_attempt(run)) and attempt.is_live()):
                return None


def _is_out_of_service(host: str, now: client.JobState | None) -> bool:
    return not (client.nodes_in_service(now.partition if now else None) or {}).get(host, True)


def _is_dead(host: str, job: str, restarts: int) -> bool:
    """If Slurm says so, or if the job runs and nothing can be started there."""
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
