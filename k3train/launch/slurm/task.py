"""What runs on each node of a submitted job."""

from __future__ import annotations

import signal
import sys

from k3train.errors import K3Error
from k3train.launch.attempt import Launcher
from k3train.launch.placement import Placement
from k3train.launch.slurm.scheduler import job_state, requeue
from k3train.rundir import RunDir


def run_task(path: str, ranks: int) -> None:
    """submitit's handlers ignore SIGTERM and requeue from inside a signal, before any save. Ours replace them."""
    early: list[int] = []
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: early.append(number))
    placement = Placement.slurm_task(ranks)
    job = placement.job or ""

    def may_requeue() -> bool:
        """Not after scancel, and not where Slurm is already requeueing the job itself."""
        now = job_state(job)
        return now is None or now.is_running or now.reason == "TimeLimit"

    try:
        outcome = Launcher(RunDir(path).config(), placement, may_requeue, early).run()
        if outcome == "requeued":
            requeue(job)
    except K3Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
