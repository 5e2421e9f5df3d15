"""What a submitted job's batch script runs."""

from __future__ import annotations

import os
import signal
import sys

from k3train.errors import K3Error
from k3train.launch.common.subprocesses import die_with, handle_stop_signals


def run_job(path: str, ranks: int) -> None:
    """submitit's handlers ignore SIGTERM and requeue from inside a signal, before any save. Ours replace them."""
    signals: list[int] = []
    handle_stop_signals(signals.append)
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    die_with(os.getppid())

    from k3train.launch.slurm.launcher import SlurmLauncher
    from k3train.launch.supervisor.supervisor import Supervisor
    from k3train.rundir import RunDir

    try:
        config = RunDir(path).config()
        Supervisor(config, SlurmLauncher(config, ranks), signals).run()
    except K3Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
