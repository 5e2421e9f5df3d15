"""A task of torchrun or srun other than the first: it runs one agent for the first task's supervisor."""

from __future__ import annotations

from pathlib import Path

from k3train.errors import EXIT_STOPPED, K3Error
from k3train.launch.common.subprocesses import on_stop_signal
from k3train.launch.job_environment import AddressFile, JobEnvironment
from k3train.launch.supervisor.local_launcher import start_agent


def follow(placement: JobEnvironment, folder: Path, patience: float) -> str:
    """How the job ended: finished or stopped."""
    agent = start_agent(AddressFile(placement, folder).read(patience), placement, None)
    try:
        with on_stop_signal(agent.send_signal):
            status = agent.wait()
    finally:
        agent.kill()
    if status not in (0, EXIT_STOPPED):
        raise K3Error(f"rank {placement.rank} ends with the job. Rank 0 has the reason.")
    return "stopped" if status else "finished"
