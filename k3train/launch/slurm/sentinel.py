"""Watches the supervisor from another node, and requeues the job if that goes without a word.

Slurm does not: with spares, a job whose batch host has died stays RUNNING with nothing in it, and a batch script that
is killed leaves it FAILED.
"""

from __future__ import annotations

import os
import subprocess
import time

from k3train.launch.channel import HEARTBEAT_SECONDS, Channel, invitation
from k3train.launch.children import handle_stop_signals
from k3train.launch.policy import Job
from k3train.launch.slurm import exclusion, scheduler
from k3train.rundir import RunDir
from k3train.rundir.bad_nodes import record_bad_node

_PROBE_SECONDS = 30


def main(path: str, batch_host: str, cpus: str) -> int:
    handle_stop_signals(lambda _: None)
    run, job, restarts = RunDir(path), os.environ["SLURM_JOB_ID"], int(os.environ.get("SLURM_RESTART_COUNT", 0))
    slurm = run.config().slurm
    supervisor = Channel.to_supervisor(f"sentinel {os.environ['SLURM_STEP_ID']}", invitation())
    while not supervisor.closed:
        if any(message["type"] == "end" for message in supervisor.receive(HEARTBEAT_SECONDS)):
            return 0
        supervisor.beat()
    if _is_dead(batch_host, job, restarts):
        record_bad_node(run, batch_host, f"{batch_host} was lost while it was the batch host")
    exclusion.requeue(run, slurm, job, restarts, int(cpus), batch_host)
    return 0


def _is_dead(host: str, job: str, restarts: int) -> bool:
    """If Slurm says so, or if the job runs and nothing can be started there."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_") or k == "SLURM_CONF"}
    command = ["srun", f"--jobid={job}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={host}", "true"]
    probe, deadline = (
        subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL),
        time.monotonic() + _PROBE_SECONDS,
    )
    try:
        while (status := probe.poll()) != 0:
            now = scheduler.job_state(job)
            if not (scheduler.nodes_in_service(now.partition if now else None) or {}).get(host, True):
                return True
            if now and now.fate(restarts) != Job.RUNNING:
                return False
            if status is not None or time.monotonic() > deadline:
                return True
            time.sleep(0.5)
        return False
    finally:
        probe.kill()
